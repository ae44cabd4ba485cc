"""The flags and logs that concern speed and memory, through the command."""

import errno
import json
import threading

import pytest

from tests.jobs import run_job
from tests.support import assert_same_weights, python, read_metrics, read_weights
from tfbert import resources
from tfbert.modeling import weights
from tfbert.training.callbacks import Reporter


def test_synthetic_data_needs_no_files_and_a_profile_is_written(cli, tmp_path):
    flags = "--model tiny --synthetic-data --max-length 16 --total-batch-size 3 --steps 7 --log-every 3 --profile"
    outcome = cli("pretrain", *flags.split(), "--output", tmp_path)
    assert outcome.code == 0, outcome.err
    assert json.loads((tmp_path / "model/config.json").read_text())["vocab_size"] == 30522
    lines = read_metrics(tmp_path)
    assert [(line["tokens"], line["padding_fraction"]) for line in lines] == [(48, 0)] * 4
    assert [line["new_shapes"] for line in lines] == [1, 0, 0, 0]
    for line in lines:
        assert line["communication_seconds"] == 0 < min(line["input_seconds"], line["compute_seconds"])
        assert line["input_seconds"] + line["compute_seconds"] < line["step_seconds"]
    assert "A trace of steps 3 to 7" in outcome.err
    [trace] = (tmp_path / "tensorboard/plugins/profile").glob("*/*.xplane.pb")
    assert b"train_step" in trace.read_bytes()


def test_accumulate_takes_a_number_or_auto(cli, toy, tmp_path):
    (config := tmp_path / "config.yaml").write_text("accumulate: auto\nmicro-batch-tokens: 64\n")
    command = ["buckets", *toy.flags(), "--batching", "pack"]
    assert "64 tokens" in cli(*command, "--config", config).out
    assert "64 tokens" not in cli(*command, "--config", config, "--accumulate", 1).out
    cli(*command, "--accumulate", "many").assert_refused("--accumulate", "whole number or auto", "many")
    cli(*command, "--accumulate", 0).assert_refused("at least 1")


@pytest.mark.slow
def test_a_run_whose_largest_shape_cannot_fit_fails_before_its_first_step(toy, tmp_path):
    (corpus := tmp_path / "corpus.txt").write_text("ba be.\n\n" * 5000 + ("ba " * 500 + "\n\n") * 64)
    flags = "--model tiny --no-nsp --max-length 512 --total-batch-size 64 --batching bucket --steps 2 --no-xla"
    command = ["-m", "tfbert", "pretrain", "--train", corpus, "--vocab", toy.vocab, *flags.split()]
    # Where oneDNN is on, TensorFlow may crash on an allocation that is refused, and then raises nothing.
    small = {"TF_CPU_BFC_MEM_LIMIT_IN_MB": "256", "TF_ENABLE_ONEDNN_OPTS": "0"}
    # In a process of its own, as a fork has oneDNN set already.
    outcome = python(*command, "--accumulate", 1, "--output", tmp_path / "run", environment=small)
    assert outcome.code == 1
    assert "Error: A micro-batch does not fit in memory. Raise --accumulate, or add --recompute" in outcome.err
    assert "Traceback" not in outcome.err
    assert not (tmp_path / "run/metrics.jsonl").exists()
    fitting = ["--accumulate", "auto", "--micro-batch-tokens", 1024]
    assert run_job([*command, *fitting], tmp_path / "run", small).code == 0


def test_training_goes_on_while_a_checkpoint_is_written_which_holds_its_own_step(cli, shallow, tmp_path, monkeypatch):
    command = ["pretrain", *shallow.flags(), "--num-buckets", 1, "--warmup-ratio", 0, "--decay-power", 0]
    assert cli(*command, "--steps", 3, "--output", tmp_path / "short").code == 0
    later, after_step, write_tensors = threading.Event(), Reporter.after_step, weights.write_tensors
    monkeypatch.setattr(Reporter, "after_step", lambda *given: (after_step(*given), given[1] == 5 and later.set()))

    def write_late(path, tensors):
        assert "checkpoints" not in path.parts or later.wait(60), "training stood still"
        write_tensors(path, tensors)

    monkeypatch.setattr(weights, "write_tensors", write_late)
    assert cli(*command, "--steps", 5, "--checkpoint-every", 3, "--output", tmp_path / "long").code == 0
    (tmp_path / "long/checkpoints/step-00000003").rename(tmp_path / "model")
    assert_same_weights(read_weights(tmp_path), read_weights(tmp_path / "short"), 0)


def test_a_checkpoint_that_fails_in_the_background_ends_the_run_soon(cli, shallow, tmp_path, monkeypatch):
    def fail(path, _):
        if "checkpoints" in path.parts:
            raise OSError(errno.ENOSPC, "No space left on device", str(path))

    monkeypatch.setattr(weights, "write_tensors", fail)
    flags = ["--num-buckets", 1, "--steps", 1000, "--checkpoint-every", 50, "--log-every", 1]
    outcome = cli("pretrain", *shallow.flags(), *flags, "--output", tmp_path)
    assert outcome.code != 0
    assert "No space left" in outcome.err
    assert 50 <= read_metrics(tmp_path)[-1]["step"] < 100


@pytest.mark.usefixtures("eagerly")
def test_with_little_free_memory_a_checkpoint_is_written_before_training_goes_on(cli, shallow, tmp_path, monkeypatch):
    threads, write_tensors = set(), weights.write_tensors
    monkeypatch.setattr(
        weights, "write_tensors", lambda *given: (threads.add(threading.get_ident()), write_tensors(*given))
    )
    monkeypatch.setattr(resources, "free_memory", lambda: 1000)
    flags = ["--num-buckets", 1, "--steps", 2, "--checkpoint-every", 1]
    assert cli("pretrain", *shallow.flags(), *flags, "--output", tmp_path).code == 0
    assert threads == {threading.get_ident()}


@pytest.mark.parametrize(("own", "expected"), [({}, "glibc.malloc.hugetlb=1"), ({"GLIBC_TUNABLES": ""}, "")])
def test_a_training_command_restarts_once_with_huge_pages(tmp_path, monkeypatch, own, expected):
    monkeypatch.delenv("GLIBC_TUNABLES", raising=False)
    (tmp_path / "sitecustomize.py").write_text("import os; print('started', os.getenv('GLIBC_TUNABLES'), flush=True)")
    outcome = python("-m", "tfbert", "pretrain", "--help", environment=own | {"PYTHONPATH": str(tmp_path)})
    starts = [line for line in outcome.out.splitlines() if line.startswith("started")]
    assert starts == ["started None"] * (not own) + [f"started {expected}"]
