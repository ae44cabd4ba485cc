"""A run that has broken fails and says why, and damage to what a run has stored costs as little as it can."""

import contextlib
import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import tensorflow as tf

import tfbert
from tests.labelled import LEARN, write_lines
from tests.support import assert_same_weights, read_lines, read_weights
from tfbert.errors import Diverged
from tfbert.modeling import weights
from tfbert.optimizers import WarmupDecay
from tfbert.run.evaluator import Evaluator
from tfbert.training.divergence import StopOnDivergence

BRIEFLY = ["--steps", 6, "--num-buckets", 1, "--total-batch-size", 8]


def zero(path, start, size=4096):
    content = bytearray(path.read_bytes())
    content[start : start + size] = bytes(len(content[start : start + size]))
    path.write_bytes(content)


@pytest.fixture
def classify(cli, labelled, tmp_path, eagerly):
    return lambda *flags: cli(*labelled["classify"].command, "--output", tmp_path / "run", *flags)


@pytest.mark.parametrize(("rate", "cause"), [(1e30, "huge or not a number"), (300, "its loss began at 0.")])
def test_a_run_that_diverges_fails_each_time_and_keeps_a_good_checkpoint(
    classify, cli, labelled, tmp_path, monkeypatch, rate, cause
):
    monkeypatch.setattr(WarmupDecay, "__call__", lambda _, step: tf.where(step < 2, 1e-3, float(rate)))
    flags = [*BRIEFLY, "--checkpoint-every", 1]
    for _ in ("first", "again"):
        outcome = classify(*flags)
        assert (outcome.code, outcome.out, outcome.err.count("Error:")) == (1, "", 1)
        assert cause in outcome.err
        assert "lower --learning-rate" in outcome.err
    assert not (tmp_path / "run/model").exists()
    good = outcome.err.partition("The last good checkpoint is ")[2].strip().removesuffix(".")
    [scores] = cli("evaluate", good, "--eval", labelled["classify"].held_out).json_lines()
    assert scores["loss"] < 1


@pytest.mark.parametrize(
    ("losses", "diverges"),
    [
        ([0.7, 0.5, 90, 80, 0.4, 0.3], False),
        ([0.01, 2, 3, 2, 4, 3], False),
        ([0.7, 0.5, 90, float("nan"), 50], True),
        ([0.7, 5000], True),
    ],
)
def test_a_spike_is_no_divergence_and_resuming_forgets_nothing(losses, diverges):
    watch = StopOnDivergence()
    for step, loss in enumerate(losses):
        watch = StopOnDivergence(json.loads(json.dumps(watch.losses, allow_nan=False)))
        watch.after_step(step, {"loss": loss, "skipped": 0})
    assert watch.has_exploded == diverges


@pytest.mark.parametrize(
    ("losses", "fails"), [([2, 30, 15, 13, 14], True), ([2, 30, 15, 1.9, 14], False), ([0.01, 1, 1, 1, 1], False)]
)
def test_a_run_that_ends_at_twice_its_first_loss_fails(losses, fails):
    watch = StopOnDivergence(batch_size=32)
    watch.set_model(SimpleNamespace(optimizer=SimpleNamespace(iterations=tf.constant(len(losses)))))
    for step, loss in enumerate(losses, 1):
        watch.after_step(step, {"loss": loss, "skipped": 0})
    with pytest.raises(Diverged, match="began at 2, and is 1") if fails else contextlib.nullcontext():
        watch.check_end(len(losses))


def scaled(labelled, tmp_path, factor, offset):
    folder = labelled["regress"].held_out.parent
    rows = (
        [row | {"label": row["label"] * factor + offset} for row in read_lines(folder / f"regress-{n}.jsonl")]
        for n in (200, 41)
    )
    train, held_out = (write_lines(tmp_path / f"{name}.jsonl", part) for name, part in zip("ab", rows, strict=True))
    flags = ["--init-from", folder / "start", "--train", train, "--eval", held_out, "--max-length", 32]
    return ["finetune", "classify", "--regression", *flags, "--output", tmp_path / "run"], held_out


def test_a_run_that_hardly_updated_fails(cli, labelled, tmp_path, eagerly):
    command, _ = scaled(labelled, tmp_path, 1e5, 450_000)
    outcome = cli(*command, *BRIEFLY, "--precision", "float16", "--no-scale-labels")
    assert (outcome.code, "Only 0 of 6 updates were made" in outcome.err) == (1, True)


@pytest.mark.parametrize(("factor", "offset", "precision"), [(1e5, 450_000, "float16"), (1e-6, 0, "float32")])
def test_regression_works_at_any_scale_of_labels(cli, labelled, tmp_path, factor, offset, precision):
    command, held_out = scaled(labelled, tmp_path, factor, offset)
    [scores] = cli(*command, *LEARN, "--precision", precision).json_lines()
    values = [answer["value"] for answer in cli("predict", tmp_path / "run", "--input", held_out).json_lines()]
    errors = np.subtract(values, [row["label"] for row in read_lines(held_out)])
    assert np.abs(errors).mean() < 0.25 * factor  # Always guessing the mean is off by 0.6.
    assert scores["loss"] == pytest.approx(np.mean(errors**2), rel=0.05)
    # Whatever loads the weights as they are, as transformers does, gets the same values.
    config = json.loads((path := tmp_path / "run/model/config.json").read_text())
    del config["tfbert_label_scale"]
    path.write_text(json.dumps(config))
    plain = tfbert.load(path.parent).predict(held_out)
    np.testing.assert_allclose([answer["value"] for answer in plain], values, rtol=0, atol=1e-4 * factor)


@pytest.mark.parametrize(("factor", "offset", "kept"), [(50, 0, True), (1, 2020, False)])
def test_a_starting_head_is_kept_unless_the_new_scores_are_out_of_its_reach(
    cli, labelled, trained, tmp_path, eagerly, factor, offset, kept
):
    flags = ["--init-from", trained("regress"), "--steps", 1, "--verbose"]
    outcome = cli(*scaled(labelled, tmp_path, factor, offset)[0], *flags)
    assert (outcome.code, "New weights" not in outcome.err) == (0, kept)


def test_a_scaled_regression_resumes_to_the_same_bits(cli, labelled, tmp_path, eagerly):
    command = [*scaled(labelled, tmp_path, 7e4, 450_001)[0], *BRIEFLY, "--checkpoint-every", 3, "--no-keep-best"]
    assert cli(*command).code == 0
    expected = read_weights(tmp_path / "run")
    for later in ("model", "checkpoints/step-00000006"):
        shutil.rmtree(tmp_path / "run" / later)
    assert "Resuming after step 3" in cli(*command).err
    assert_same_weights(read_weights(tmp_path / "run"), expected, 0)


def test_a_model_of_nans_gives_no_answers_and_no_scores(trained, labelled, tmp_path):
    model = shutil.copytree(trained("classify") / "model", tmp_path / "model")
    tensors = read_weights(tmp_path)
    weights.write_tensors(
        model / "model.safetensors", tensors | {"classifier.bias": tensors["classifier.bias"] * np.nan}
    )
    with pytest.raises(tfbert.UserError, match="not numbers"):
        tfbert.load(model).predict(["ba"])
    with pytest.raises(Diverged, match="not numbers"):
        tfbert.load(model).evaluate(labelled["classify"].held_out)


NEVER_BETTER = [*BRIEFLY, "--learning-rate", 1e-9, "--eval-every", 2, "--checkpoint-every", 2]  # The first is the best.


def test_a_damaged_best_model_is_found_as_the_run_resumes(classify, cli, labelled, tmp_path):
    assert "Keeping the model of step 2" in classify(*NEVER_BETTER).err
    shutil.rmtree(tmp_path / "run/model")
    for step in (2, 6):
        zero(tmp_path / f"run/checkpoints/step-0000000{step}/model.safetensors", 20_000)
    outcome = cli("predict", tmp_path / "run", "--input", labelled["classify"].held_out)
    assert (len(outcome.json_lines()), "step-00000006 is damaged" in outcome.err) == (41, True)
    assert "step-00000004." in outcome.err
    outcome = classify(*NEVER_BETTER)
    assert outcome.json_lines()[0]["step"] == 4
    assert outcome.err.index("of step 2, is damaged") < outcome.err.index("Training  ")


def test_what_goes_missing_during_a_run_does_not_cost_its_model(classify, labelled, tmp_path, monkeypatch):
    held_out, evaluate = shutil.copy(labelled["classify"].held_out, tmp_path / "dev.jsonl"), Evaluator.evaluate

    def disturbed(self, step, logs):
        if step == 2:
            held_out.unlink()
            shutil.rmtree(tmp_path / "cache")
        if step == 6:
            zero(tmp_path / "run/checkpoints/step-00000002/model.safetensors", 20_000)
        evaluate(self, step, logs)

    monkeypatch.setattr(Evaluator, "evaluate", disturbed)
    outcome = classify(*NEVER_BETTER, "--eval", held_out, "--cache-dir", tmp_path / "cache")
    assert (outcome.json_lines()[0]["step"], "Keeping the last one" in outcome.err) == (6, True)


def test_only_our_own_leftovers_are_deleted(classify, tmp_path):
    (run := tmp_path / "run").mkdir()
    theirs = [run / name for name in (".thesis.tex.partial", ".notes.0123abcd.partial", ".model.backup.partial")]
    for path in [*theirs, ours := run / ".run.json.0123abcd.partial"]:
        path.write_text("mine")
    assert classify("--steps", 1).code == 0
    assert ([path.read_text() for path in theirs], ours.exists()) == (["mine"] * 3, False)


@pytest.mark.parametrize("content", ['{"format_version": 1, "id": 7}', '{"settings": 1}', "[]", "not JSON"])
def test_another_tool_s_record_is_left_alone(classify, cli, trained, labelled, tmp_path, content):
    (run := tmp_path / "run").mkdir()
    (run / "run.json").write_text(content)
    for outcome in (classify("--steps", 1), cli("report", run), cli("predict", run)):
        outcome.assert_refused("run.json")
    assert {path.name: path.read_text() for path in run.iterdir()} == {"run.json": content}
    shutil.copytree(trained("classify") / "model", run, dirs_exist_ok=True)
    assert len(cli("predict", run, "--input", labelled["classify"].held_out).json_lines()) == 41


def test_every_answer_before_a_bad_line_is_given(cli, trained, tmp_path):
    (path := tmp_path / "a.jsonl").write_text('{"text": "ba"}\n' * 700 + "{\n" + '{"text": "ba"}\n')
    for command in ("predict", "tokenize"):
        outcome = cli(command, trained("classify"), "--input", path)
        outcome.assert_refused("line 701")
        assert len(outcome.out.splitlines()) == 700


def test_escape_codes_in_a_label_are_shown_as_text(cli, labelled, tmp_path, eagerly):
    labels = ["\x1b[2Jgone", "\x9b31mred\nError: none"]
    path = write_lines(tmp_path / "a.jsonl", [{"text": "ba", "label": label} for label in labels])
    start, run = labelled["classify"].held_out.with_name("start"), tmp_path / "run"
    trained = cli("finetune", "classify", "--init-from", start, "--train", path, "--steps", 1, "--output", run)
    predicted = cli("predict", run, "--input", path)
    assert (trained.code, "\\x1b[2Jgone" in trained.err, "\nError" in trained.err) == (0, True, False)
    assert not {"\x1b", "\x9b"} & set(trained.err + predicted.out)
    assert list(predicted.json_lines()[0]["probabilities"]) == labels


@pytest.mark.parametrize(("flag", "value"), [("--epochs", "1e308"), ("--steps", 10**30), ("--output", "hdfs://a/run")])
def test_a_flag_that_cannot_work_is_refused(classify, flag, value):
    classify(flag, value).assert_refused(flag)


def test_a_job_s_output_in_a_pod_s_home_is_refused(cli):
    cli("k8s", "--", "pretrain", "--init-from", "a", "--train", "b", "--output", "~/run").assert_refused(
        "~/run", "lost"
    )
