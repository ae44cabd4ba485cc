"""Packing, recomputing and rehearsing change speed and memory, and not the result. Dropout is on throughout."""

import numpy as np
import pytest
import tensorflow as tf

from tests.jobs import run_job, two_ranks
from tests.support import (
    assert_same_weights,
    dataset_of,
    read_metrics,
    read_weights,
    relative_error,
    with_graphs,
    without_graphs,
)
from tests.training.layouts import fit, make_trainer
from tfbert.config import BatchSettings
from tfbert.data import Buckets
from tfbert.data.dataset import make_layout


def first_gradient(toy, xla=False, recompute=False, **settings):
    trainer = make_trainer(xla=xla, layers=2)
    trainer.objective.encoder.recompute = recompute
    batch = next(iter(dataset_of(toy.examples(), total_batch_size=11, **settings)))
    step = tf.function(trainer.compute_gradients, autograph=False) if recompute else trainer.compute_gradients
    gradients, logs = step(batch)
    return [gradient.numpy() for gradient in gradients], logs


@pytest.fixture(scope="module")
def padded(toy):
    return first_gradient(toy, batching="pad")


@pytest.mark.parametrize(
    "how",
    [
        {"batching": "pack"},
        {"batching": "pack", "accumulate": 3, "xla": True, "recompute": True},
        {"batching": "pad", "recompute": True},
    ],
    ids=str,
)
def test_the_raw_gradient_is_that_of_padding(toy, padded, how):
    gradients, logs = first_gradient(toy, **how)
    assert relative_error(gradients, padded[0]) < 1e-5
    for name in ("mlm_loss", "nsp_loss", "tokens", "sequences"):
        assert float(logs[name]) == pytest.approx(float(padded[1][name]), rel=1e-5)
    assert (logs["padding_fraction"] < padded[1]["padding_fraction"]) == (how["batching"] == "pack")


def assert_same_run(run, expected):
    assert_same_weights(read_weights(run), read_weights(expected), 1e-5)
    for ours, theirs in zip(read_metrics(run), read_metrics(expected), strict=True):
        for name in ("loss", "grad_norm", "tokens"):
            assert ours[name] == pytest.approx(theirs[name], rel=1e-4)


@pytest.mark.parametrize("task", ["classify", "tag", "qa"])
def test_fine_tuning_packed_is_fine_tuning_padded(cli, labelled, shallow_model, eagerly, tmp_path, task):
    command = [*labelled[task].command, "--init-from", shallow_model]
    command += ["--steps", 4, "--total-batch-size", 12, "--log-every", 1]
    [padded] = cli(*command, "--batching", "pad", "--output", tmp_path / "pad").json_lines()
    auto = ["--accumulate", "auto", "--micro-batch-tokens", 128]
    with with_graphs() if task == "tag" else without_graphs():  # Packing is the encoder's, so one graph covers it.
        [packed] = cli(*command, "--batching", "pack", *auto, "--output", tmp_path / "pack").json_lines()
    assert_same_run(tmp_path / "pack", tmp_path / "pad")
    assert packed["loss"] == pytest.approx(padded["loss"], rel=1e-5)


@pytest.mark.cluster
def test_two_ranks_packed_pre_train_as_one_does_padded(cli, shallow, tmp_path):
    command = ["pretrain", *shallow.flags(), "--epochs", 2, "--total-batch-size", 11, "--log-every", 1]
    assert cli(*command, "--batching", "pad", "--output", tmp_path / "pad").code == 0
    outcome = run_job(two_ranks("mpi", *command, "--batching", "pack"), tmp_path / "pack")
    assert outcome.code == 0, outcome.err
    assert_same_run(tmp_path / "pack", tmp_path / "pad")
    assert all(0 < line["communication_seconds"] < line["step_seconds"] for line in read_metrics(tmp_path / "pack"))


def test_a_rehearsal_changes_nothing_and_spares_its_shape_a_second_start(toy):
    trainer, examples = make_trainer(dtype="mixed_float16"), toy.examples()
    dataset = dataset_of(examples, steps=1, total_batch_size=6, accumulate=3, batching="pad")
    buckets = Buckets.for_lengths(examples.histogram, BatchSettings(total_batch_size=6, batching="pad"), 32)
    before = [variable.numpy() for variable in [*trainer.weights, *trainer.optimizer.variables]]
    trainer.rehearse(make_layout(examples, buckets, 1, 3, 0).blanks()[0], dataset.element_spec)
    np.testing.assert_equal([variable.numpy() for variable in [*trainer.weights, *trainer.optimizer.variables]], before)
    fit(trainer, dataset)
    assert trainer.last_cost.new_shapes == 0
