"""A run that cannot be saved fails before it trains, and one that ends short of its plan has not finished."""

import errno

import pytest
import tensorflow as tf

from tests.runs import steps_logged, steps_saved
from tfbert import files
from tfbert.modeling import weights, writer
from tfbert.training.callbacks import Reporter


@pytest.fixture
def pretrain(cli, shallow, tmp_path, eagerly):
    flags = ["--num-buckets", 1, "--steps", 2, "--log-every", 1, "--output", tmp_path]
    return lambda *more: cli("pretrain", *shallow.flags(), *flags, *more)


def test_a_save_that_cannot_work_costs_no_step_and_leaves_the_command_open(pretrain, tmp_path):
    def failing(original, name):
        def fail(path, *more, **named):
            if name in str(path.relative_to(tmp_path) if path.is_relative_to(tmp_path) else ""):
                raise OSError(errno.EIO, "It cannot work")
            return original(path, *more, **named)

        return fail

    for owner, function, name in [
        (writer, "save_tokenizer", "partial"),
        (weights, "write_tensors", "trainer.safetensors"),
        (files, "publish", "model"),
    ]:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(owner, function, failing(getattr(owner, function), name))
            outcome = pretrain()
        assert (outcome.code, "It cannot work" in outcome.err) == (1, True), outcome.err
        assert (steps_logged(tmp_path), steps_saved(tmp_path), [*tmp_path.rglob("*.partial")]) == (0, [], [])
    assert pretrain("--learning-rate", 0.002).code == 0
    assert (steps_saved(tmp_path), [*tmp_path.rglob("*.partial")]) == ([2], [])


def test_a_run_that_keras_ends_early_fails_and_can_be_resumed(pretrain, tmp_path):
    def after_step(_, step, __):
        if step == 2:
            raise tf.errors.OutOfRangeError(None, None, "Read less bytes than requested")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Reporter, "after_step", after_step)
        outcome = pretrain("--checkpoint-every", 1)
    assert (outcome.code, "after 1 of 2 steps" in outcome.err, (tmp_path / "model").exists()) == (1, True, False)
    assert "Resuming after step 1" in pretrain().err
    assert (tmp_path / "model").exists()
