"""Bash expands each page's commands. They then run here, in one process and for one step, on toy files and models."""

import dataclasses
import json
import random
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from tests import labelled
from tests.jobs import run_job
from tests.support import BERT_TINY, CONFIG, ROOT, VOCABULARY, WORDS, run_command, toy_text, without_graphs
from tests.test_docs import PAGES
from tfbert.modeling import save_model
from tfbert.modeling.families.modernbert import ModernBertConfig
from tfbert.tasks.pretraining import PretrainingModel

# These install, need a cluster or a server, or take long. Other tests run those that can run on one machine.
NOT_HERE = "kubectl docker curl sed pip python tensorflow_model_server scripts/setup scripts/demo scripts/test"
NOT_HERE += " scripts/finetune-squad ."
NOTE = "import json, sys; print(json.dumps([sys.stdin.read(), *sys.argv[1:]]))"
SHELL = f"""
set -e
note() {{ {sys.executable} -c '{NOTE}' "$@" >> .noted; }}
tfbert() {{ note tfbert "$@"; }}
saved_model_cli() {{ note saved_model_cli "$@"; }}
horovodrun() {{ while [ "$1" != tfbert ]; do shift; done; "$@"; }}
{" ".join(f"{name}() {{ :; }};" for name in NOT_HERE.split())}
"""
MINI_LM = "sentence-transformers/all-MiniLM-L6-v2"
ONE_STEP = ["--steps", "1", "--num-buckets", "1", "--no-xla"]
ANY_DATA = ["--init-from", "runs/mine", "--train", "texts", "--output", "runs/any"]  # For `...`.


def script_of(page):
    blocks = re.findall(r"```(bash|console)\n(.*?)```", page.read_text(), re.S)
    return "".join(
        "".join(re.findall(r"^\$ ((?:.*\\\n)*.*\n)", text, re.M)) if kind == "console" else text
        for kind, text in blocks
    )


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, draw = tmp_path_factory.mktemp("docs"), random.Random(0)

    def write(text, *names):
        for name in names:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text)

    shape = {"vocab_size": 3000, "max_position_embeddings": 512, "num_hidden_layers": 1, "hidden_size": 64}
    config = dataclasses.replace(CONFIG, **shape)
    for name in (
        BERT_TINY,
        "google-bert/bert-base-uncased",
        "google-bert/bert-base-cased",
        "uncased_L-12_H-768_A-12",
        MINI_LM,
    ):
        save_model(folder / name, PretrainingModel(config), config, VOCABULARY)
    modern = ModernBertConfig(len(VOCABULARY), 16, 1, 2, 32)
    save_model(folder / "answerdotai/ModernBERT-base", PretrainingModel(modern, nsp=False), modern, VOCABULARY)
    write(toy_text(30), "texts/a.txt", "held-out.txt")
    articles = "".join(json.dumps({"text": text}) + "\n" for text in toy_text(30).split("\n\n"))
    write(articles, "new.jsonl", *(f"wikipedia/wiki_{number}.jsonl" for number in ("00", "10", "11")))
    write(
        "text,label\n" + "".join(f"{word} ba,x\n{word} be,y\n" for word in WORDS[:5]),
        "train.csv",
        "dev.csv",
        "test.csv",
        "banking77.csv",
    )
    write("sentence\tlabel\nba\t0\nbe\t1\n", "SST-2/train.tsv", "SST-2/dev.tsv")
    write("sentence1\tsentence2\tscore\nba\tbe\t0.5\nbi\tbi\t4.5\n", "STS-B/train.tsv", "STS-B/dev.tsv")
    write("ba\tB-X\nbe\tO\n", "wnut17train.conll", "emerging.dev.conll")
    questions = [labelled.qa(draw) for _ in range(9)]
    names = ("train-v1.1-subset", "xquad.en", "squad2-train", "squad2-held-out", "dev-v2.0")
    write(json.dumps({"data": questions}), *(f"{name}.json" for name in names))
    write(json.dumps({question["id"]: "" for question in questions}), "runs/qa/predictions.json")
    pairs = [labelled.embed(draw) for _ in range(20)]
    judgements = labelled.write_beir(folder / "scifact", pairs) / "qrels"
    shutil.copy(judgements / "test.tsv", judgements / "train.tsv")
    write("ba\t0,1\ta\nbe\t1\tb\nbi\t0\tc\n", "goemotions/train.tsv", "goemotions/dev.tsv")
    brands = [{"text": f"{word} ba", "spans": [{"start": 0, "end": len(word), "label": "X"}]} for word in WORDS[:10]]
    labelled.write_lines(folder / "fashion_brands_training.jsonl", brands)
    write("ba be\nbi bo\n", "more.txt")
    write_records(folder / "records")
    with pytest.MonkeyPatch.context() as patch, without_graphs():
        patch.chdir(folder)
        run_command("pretrain", "--init-from", BERT_TINY, "--train", "texts", "--output", "runs/mine", *ONE_STEP)
        flags = ["--init-from", "runs/mine", "--train", "train.csv", "--output", "runs/topics", *ONE_STEP]
        run_command("finetune", "classify", *flags)
    return folder


def write_records(folder):
    folder.mkdir()
    with tf.io.TFRecordWriter(str(folder / "a.tfrecord")) as writer:
        for label in (0, 1):
            example = tf.train.Example()
            ids = [VOCABULARY.cls_id, VOCABULARY.mask_id, VOCABULARY.sep_id, 9, VOCABULARY.sep_id]
            numbers = {"input_ids": ids, "input_mask": np.ones(5, int), "segment_ids": [0, 0, 0, 1, 1]}
            numbers |= {"masked_lm_positions": [1], "masked_lm_ids": [8], "next_sentence_labels": [label]}
            for name, values in numbers.items():
                example.features.feature[name].int64_list.value.extend(values)
            example.features.feature["masked_lm_weights"].float_list.value.append(1)
            writer.write(example.SerializeToString())


def shrunk(words):
    words = [word for given in words for word in (ANY_DATA if given == "..." else [given])]
    for flag in ("--epochs", "--workers", "--comm-backend"):
        if flag in words:
            del words[words.index(flag) : words.index(flag) + 2]
    shutil.rmtree(words[words.index("--output") + 1], ignore_errors=True)
    return [*words, *ONE_STEP]


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES if "tfbert " in script_of(page)], ids=lambda page: page.relative_to(ROOT).as_posix()
)
def test_the_pages_commands_run(cli, folder, tmp_path, monkeypatch, page):
    monkeypatch.chdir(shutil.copytree(folder, tmp_path / "copy"))
    bash = [shutil.which("bash"), "-c", SHELL + script_of(page)]
    subprocess.run(bash, stdin=subprocess.DEVNULL, env={"PATH": str(tmp_path)}, check=True)
    commands = [json.loads(line) for line in Path(".noted").read_text().splitlines()]
    assert commands
    for piped, program, *words in commands:
        if piped:
            Path("piped.jsonl").write_text(piped)
            words += ["--input", "piped.jsonl"]
        if words[0] == "install-horovod":
            words.append("--help")
        if program != "tfbert":
            outcome = run_job([Path(sys.executable).with_name(program), *words])
        elif words[0] in ("pretrain", "finetune"):
            with without_graphs():
                outcome = cli(*shrunk(words))
        else:
            outcome = cli(*words)
        assert outcome.code == 0, (words, outcome.err)
