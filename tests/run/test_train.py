"""Whole runs, through the command."""

import json
import shutil

import psutil
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.jobs import Job, run_job, two_ranks
from tests.runs import steps_logged, steps_saved
from tests.support import (
    USUAL_MALLOC,
    assert_same_weights,
    python,
    read_metrics,
    read_weights,
    run_command,
    toy_text,
)
from tfbert.run_folder import RunFolder

STEPS = 24


@pytest.fixture(scope="module")
def command(shallow):
    flags = f"--steps {STEPS} --total-batch-size 10 --num-buckets 2 --learning-rate 1e-2 --whole-word-mask "
    flags += "--log-every 1 --eval-every 10 --checkpoint-every 7 --keep-checkpoints 3"
    return ["pretrain", *map(str, shallow.flags()), "--eval", str(shallow.held_out), *flags.split()]


@pytest.fixture(scope="module")
def unbroken(command, tmp_path_factory):
    run = tmp_path_factory.mktemp("unbroken")
    run_command(*command, "--output", run)
    return run


def copy_up_to(unbroken, run, step):
    """The folder as a kill some time after that step's checkpoint would have left it."""
    shutil.copytree(unbroken, run, dirs_exist_ok=True, ignore=shutil.ignore_patterns("model", "eval.json"))
    for checkpoint in (run / "checkpoints").iterdir():
        if checkpoint.name > f"step-{step:08d}":
            checkpoint.rename(checkpoint.with_name(f".{checkpoint.name}.0123abcd.partial"))
    return run


def repeatable(run):
    timed = ("time", "tokens_per_second", "_seconds", "new_shapes")
    return [{name: value for name, value in line.items() if not name.endswith(timed)} for line in read_metrics(run)]


def assert_identical(run, unbroken):
    assert_same_weights(read_weights(run), read_weights(unbroken), 0)
    assert repeatable(run) == repeatable(unbroken)
    assert (run / "eval.json").read_text() == (unbroken / "eval.json").read_text()
    assert not list(run.rglob("*.partial"))


def test_the_run_folder(unbroken):
    record, lines = json.loads((unbroken / "run.json").read_text()), read_metrics(unbroken)
    assert (record["format_version"], record["settings"]["total_batch_size"]) == (1, 10)
    assert {"tensorflow", "keras", "tfbert"} <= record["versions"].keys()
    assert [line["step"] for line in lines] == list(range(1, STEPS + 1))
    assert [line["step"] for line in lines if "eval_loss" in line] == [10, 20, 24]
    for line in lines:
        assert min(line[name] for name in ("loss", "grad_norm", "learning_rate", "tokens_per_second")) > 0
        assert 0 < line["padding_fraction"] < 1
        assert 0 < line["trust_ratio_min"] <= line["trust_ratio_median"] <= line["trust_ratio_max"]
        assert 0 <= line["trust_ratio_clipped"] <= 1
    scores = json.loads((unbroken / "eval.json").read_text())
    assert scores["loss"] == lines[-1]["eval_loss"] < lines[9]["eval_loss"]
    assert sorted(path.name for path in (unbroken / "checkpoints").iterdir()) == [f"step-{n:08d}" for n in (14, 21, 24)]
    model = sorted(path.name for path in (unbroken / "model").iterdir())
    assert model == ["README.md", "config.json", "model.safetensors", "tokenizer_config.json", "vocab.txt"]


def test_the_same_command_resumes_to_the_same_bits(cli, command, unbroken, tmp_path):
    with (copy_up_to(unbroken, tmp_path, 14) / "metrics.jsonl").open("a") as file:
        file.write('{"step": 25, "lo')
    outcome = cli(*command, "--output", tmp_path)
    assert outcome.json_lines() == [json.loads((unbroken / "eval.json").read_text())]
    assert "Resuming after step 14" in outcome.err
    assert_identical(tmp_path, unbroken)
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("loss")
    assert [(event.step, event.value) for event in events] == [
        (line["step"], line["loss"]) for line in read_metrics(unbroken)
    ]


def test_a_kill_after_the_last_checkpoint_only_costs_the_evaluation(cli, command, unbroken, tmp_path):
    assert cli(*command, "--output", copy_up_to(unbroken, tmp_path, STEPS)).code == 0
    assert_identical(tmp_path, unbroken)


def test_a_damaged_checkpoint_gives_way_to_the_one_before(cli, command, unbroken, tmp_path):
    state = copy_up_to(unbroken, tmp_path, STEPS) / "checkpoints/step-00000024/trainer.safetensors"
    state.write_bytes(state.read_bytes()[:-4] + b"\1\2\3\4")
    assert "step-00000024 is damaged" in cli(*command, "--output", tmp_path).err
    assert_identical(tmp_path, unbroken)


def test_a_real_kill_loses_nothing(command, unbroken, tmp_path):
    with Job(["-m", "tests.unruly", "stalls-after-step-9", *command], tmp_path) as job:
        job.wait_for_step(9).wait_for(lambda: steps_saved(tmp_path) == [7])
    assert not (tmp_path / "model").exists()
    # With one thread for all ops, a generator that waited for another op would hang.
    outcome = python("-m", "tfbert", *command, "--output", tmp_path, environment={"TF_NUM_INTEROP_THREADS": "1"})
    assert outcome.code == 0, outcome.err
    assert_identical(tmp_path, unbroken)
    assert outcome.err.startswith("Training data:"), "TensorFlow's start-up noise must not show"
    assert "\x1b" not in outcome.err


def test_pitfall_11_a_run_resumes_on_two_ranks_from_what_rank_0_restores(command, unbroken, tmp_path):
    copy_up_to(unbroken, tmp_path, 14)
    outcome = run_job(two_ranks("horovod", *command, "--accumulate", 2), tmp_path)
    assert outcome.code == 0, outcome.err
    assert outcome.err.count("Resuming after step 14") == outcome.out.count("mlm_accuracy") == 1
    assert "2 horovod worker" in outcome.err
    assert_same_weights(read_weights(tmp_path), read_weights(unbroken), 1e-5)
    for ours, theirs in zip(read_metrics(tmp_path), read_metrics(unbroken), strict=True):
        for name in theirs.keys() & {"step", "loss", "grad_norm", "eval_loss", "eval_sequences", "eval_mlm_labels"}:
            assert ours[name] == pytest.approx(theirs[name], rel=1e-5)


@pytest.mark.cluster
def test_a_mistake_that_rank_0_alone_sees_ends_the_job_with_one_message(command, unbroken):
    outcome = run_job(two_ranks("gloo", *command, "--seed", 1), unbroken)
    assert outcome.code != 0
    assert outcome.err.count("--seed was 0 and is now 1") == 1
    assert "<stderr>:Traceback" not in outcome.err


def test_a_finished_run_is_left_alone(cli, command, unbroken):
    def contents():
        return {path: path.stat().st_mtime_ns for path in unbroken.rglob("[!.]*")}

    before = contents()
    outcome = cli(*command, "--accumulate", 5, "--output", unbroken)
    assert (outcome.code, "has finished" in outcome.err, contents()) == (0, True, before)


def test_a_finished_run_does_not_pass_its_scores_off_for_other_files(cli, command, unbroken, tmp_path):
    (other := tmp_path / "other.txt").write_text(toy_text(9, seed=5))
    outcome = cli(*command, "--eval", other, "--output", unbroken)
    assert (outcome.code, outcome.out, "tfbert evaluate" in outcome.err) == (0, "", True)


def test_another_run_is_refused_by_its_difference(cli, command, unbroken, tmp_path):
    cli(*command, "--learning-rate", 0.5, "--output", unbroken).assert_refused(
        "--learning-rate was 0.01 and is now 0.5"
    )
    (tmp_path / "more.txt").write_text(toy_text(5))
    cli(*command, "--train", tmp_path / "more.txt", "--output", unbroken).assert_refused("the training data changed")


def test_a_folder_that_is_in_use_or_not_ours_is_refused(cli, command, tmp_path):
    other_job = RunFolder(tmp_path)
    other_job.claim()
    cli(*command, "--output", tmp_path).assert_refused("Another job")
    other_job.release()
    (tmp_path / "model").mkdir()
    cli(*command, "--output", tmp_path).assert_refused("holds model but no run.json")


@pytest.mark.parametrize("name", ["run.json", "checkpoints/step-00000024/checkpoint.json"])
def test_a_newer_format_is_refused(cli, command, unbroken, tmp_path, name):
    path = copy_up_to(unbroken, tmp_path, STEPS) / name
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 2}))
    cli(*command, "--output", tmp_path).assert_refused("format version 2", "newer checkout")


def test_evaluate_repeats_the_runs_scores_with_the_runs_settings(cli, toy, unbroken):
    [scores] = cli("evaluate", unbroken, "--eval", toy.held_out, "--batch-size", 3).json_lines()
    expected = json.loads((unbroken / "eval.json").read_text())
    assert scores == pytest.approx({name: expected[name] for name in scores}, rel=1e-5)
    assert {"mlm_accuracy", "nsp_accuracy"} <= scores.keys()


def test_a_run_starts_from_an_unfinished_one_in_float16(cli, toy, unbroken, tmp_path):
    source, run = copy_up_to(unbroken, tmp_path / "source", 21), tmp_path / "run"
    flags = "--no-nsp --max-length 32 --epochs 2 --precision float16 --optimizer adamw --learning-rate 0 --verbose"
    outcome = cli("pretrain", "--init-from", source, "--train", toy.train, "--output", run, *flags.split())
    assert outcome.code == 0, outcome.err
    assert "Unused weights" in outcome.err
    assert "cls.seq_relationship" in outcome.err
    assert read_metrics(run)[-1]["step"] == 2 * -(-len(toy.examples(nsp=False).store) // 32)
    assert read_metrics(run)[-1]["loss_scale"] > 1
    assert json.loads((run / "model/config.json").read_text())["architectures"] == ["BertForMaskedLM"]


@pytest.mark.slow
def test_pitfall_3_memory_is_flat_over_a_run_of_mixed_lengths(shallow, tmp_path):
    (tmp_path / "mixed.txt").write_text(toy_text(20_000, sentences=(1, 5), words=(2, 9)))
    flags = ["--train", tmp_path / "mixed.txt", "--vocab", shallow.vocab, "--model", shallow.config, "--max-length", 48]
    flags += ["--steps", 10**6, "--num-buckets", 4, "--checkpoint-every", 100, "--log-every", 100, "--xla"]

    def size_after(step):
        job.wait_for(lambda: steps_logged(job.run) > step // 100, pause=0.2)
        memory = psutil.Process(job.process.pid).memory_info()
        return (memory.rss - memory.shared) / 2**20  # The kernel may drop pages of files, and so hide growth.

    with Job(["-m", "tfbert", "pretrain", *flags], tmp_path / "run", USUAL_MALLOC) as job:
        early, late = size_after(300), size_after(1300)
    print(f"{early:.0f} MiB after 300 steps, {late:.0f} MiB after 1,300")
    assert late - early < 10
