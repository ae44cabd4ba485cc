"""A toy corpus with its model, and ways to start jobs."""

import contextlib
import dataclasses
import importlib.metadata
import json
import os
import random
import signal
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import safetensors.numpy
import tensorflow as tf

from tfbert.cli.main import main
from tfbert.cli.root import cli
from tfbert.config import BatchSettings, PretrainSettings
from tfbert.data import Buckets, Plan, make_dataset
from tfbert.errors import UserError
from tfbert.modeling import BertConfig, ModelFolder
from tfbert.modeling.starting_point import StartingPoint
from tfbert.tasks import Pretraining
from tfbert.tasks.stores import Preparation
from tfbert.text import Normalization, Vocabulary
from tfbert.text.vocabulary import SPECIAL_TOKENS

ROOT = Path(__file__).parents[1]
USUAL_MALLOC = {"LD_PRELOAD": ""}  # `.ci/run` preloads a faster one, which tests of memory must do without.
BERT_TINY = "google/bert_uncased_L-2_H-128_A-2"
WORDS = [first + second for first in "bdfgklmnprst" for second in ("a", "e", "i", "o", "u")]
VOCABULARY = Vocabulary([*SPECIAL_TOKENS, ".", ",", *WORDS, "##x", "##y"], Normalization())
CONFIG = BertConfig(len(VOCABULARY), 16, 2, 2, 32, max_position_embeddings=48, initializer_range=0.1)


def toy_text(documents, seed=0, sentences=(1, 6), words=(2, 9)):
    """Documents of one sentence a line, in which each word tends to follow the one before it in WORDS."""
    draw = random.Random(seed)

    def sentence():
        start = draw.randrange(len(WORDS))
        chosen = [WORDS[(start + index) % len(WORDS)] for index in range(draw.randint(*words))]
        return " ".join(word + draw.choice(["", "", "", "x", "xy"]) for word in chosen) + "."

    return "\n\n".join("\n".join(sentence() for _ in range(draw.randint(*sentences))) for _ in range(documents)) + "\n"


class Toy(NamedTuple):
    train: Path
    held_out: Path
    vocab: Path
    config: Path

    @classmethod
    def at(cls, folder):
        return cls(*(Path(folder) / name for name in ("train.txt", "held-out.txt", "vocab.txt", "config.json")))

    @classmethod
    def write(cls, folder, layers=CONFIG.num_hidden_layers):
        toy = cls.at(folder)
        toy.train.write_text(toy_text(50))
        toy.held_out.write_text(toy_text(21, seed=1))
        VOCABULARY.save_tokens(toy.vocab)
        toy.config.write_text(json.dumps(dataclasses.asdict(CONFIG) | {"num_hidden_layers": layers}))
        return toy

    def flags(self):
        return ["--train", self.train, "--vocab", self.vocab, "--model", self.config, "--max-length", 32]

    def examples(self, seed=0, **settings):
        return Pretraining(PretrainSettings(**settings)).examples(self.train, VOCABULARY, 32, seed)


def surveyed(task, path, vocabulary=VOCABULARY, max_length=32):
    """The task with the head that a file calls for, and the file's items."""
    return task.survey([path], StartingPoint(CONFIG, vocabulary, None), Preparation(vocabulary, max_length))


def dataset_of(examples, ranks=None, steps=None, seed=0, **settings):
    batch = BatchSettings(**settings)
    plan = Plan(examples.lengths, Buckets.for_lengths(examples.histogram, batch, 32), seed)
    return make_dataset(examples, plan, ranks, batch.accumulate, stop=steps)


class Outcome(NamedTuple):
    code: int
    out: str
    err: str

    def json_lines(self):
        assert self.code == 0, self.err
        return [json.loads(line) for line in self.out.splitlines()]

    def assert_refused(self, *words):
        assert self.code == 2, self.err
        assert self.err.count("Error:") == 1, self.err
        assert "Traceback" not in self.err
        for word in words:
            assert str(word) in self.err


def start(*arguments, environment=None):
    """Starts Python in a process group of its own, so that it can be ended with all its ranks."""
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        cwd=ROOT,
        env=os.environ | (environment or {}),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


def python(*arguments, environment=None, timeout=900):
    with start(*arguments, environment=environment) as process:
        try:
            out, err = process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            raise
    return Outcome(process.returncode, out, err)


def horovodrun(controller="gloo", ranks=2):
    """The arguments for `python` that start real Horovod ranks of Python."""
    built = [found.version for found in importlib.metadata.distributions(name="horovod")]
    if not built or (controller == "mpi" and ".mpi." not in built[0]):
        pytest.skip(f"needs Horovod with {controller}: run `tfbert install-horovod`")
    return [Path(sys.executable).with_name("horovodrun"), f"--{controller}", "-np", ranks, sys.executable]


def published(name, with_weights=True):
    """A model from Hugging Face. Away from CI, a machine that cannot reach it skips the test."""
    try:
        return ModelFolder.find(name, with_weights)
    except UserError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(str(error))


def read_metrics(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def read_weights(run):
    return safetensors.numpy.load_file(run / "model" / "model.safetensors")


def flat(arrays):
    return np.concatenate([np.ravel(array) for array in arrays]).astype(np.float64)


def relative_error(found, expected):
    return np.linalg.norm(flat(found) - flat(expected)) / np.linalg.norm(flat(expected))


def assert_same_weights(found, expected, tolerance):
    assert found.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(found[name], expected[name], rtol=0, atol=tolerance, err_msg=name)


def run_command(*arguments):
    with pytest.raises(SystemExit) as stop:
        main([str(argument) for argument in arguments])
    assert stop.value.code == 0


def without_graphs():
    """Tracing a step takes as long as ten eager steps. For runs of a few steps, where the graph is not the subject."""
    return _running_eagerly(True)


def with_graphs():
    return _running_eagerly(False)


@contextlib.contextmanager
def _running_eagerly(eagerly):
    before = tf.config.functions_run_eagerly()
    tf.config.run_functions_eagerly(eagerly)
    try:
        yield
    finally:
        tf.config.run_functions_eagerly(before)


def all_commands(command=cli, words=()):
    """Each command and group, by the words that name it."""
    found = {" ".join(words): command}
    for name, inner in getattr(command, "commands", {}).items():
        found |= all_commands(inner, (*words, name))
    return found


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def assert_alike(found, expected):
    if isinstance(expected, dict | list):
        assert len(found) == len(expected)
        for key in expected if isinstance(expected, dict) else range(len(expected)):
            assert_alike(found[key], expected[key])
    elif isinstance(expected, str):
        assert found == expected
    else:
        assert found == pytest.approx(expected, rel=1e-4, abs=1e-6)
