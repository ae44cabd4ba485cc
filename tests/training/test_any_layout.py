"""The first promise: data, seed and total batch size decide the result."""

import functools
import pickle

import numpy as np
import pytest

from tests.jobs import EAGERLY, run_job
from tests.runs import assert_follows
from tests.support import assert_same_weights, flat, horovodrun, read_weights, relative_error, without_graphs
from tests.training.layouts import make_trainer, muon, train_in_layout
from tfbert.distributed import LocalCommunicator
from tfbert.modeling import BertConfig
from tfbert.tasks.pretraining.model import PretrainingModel
from tfbert.training.update import assign_matrices


@pytest.fixture(scope="module")
def one_batch(toy):
    @functools.cache
    def train(total):
        with without_graphs():
            return train_in_layout(toy, total, 1)

    return train


@pytest.fixture(scope="module")
def two_ranks(toy, tmp_path_factory):
    output = tmp_path_factory.mktemp("ranks")
    outcome = run_job([*horovodrun(), "-m", "tests.training.layouts", toy.train.parent, output])
    assert outcome.code == 0, outcome.err
    return [pickle.loads((output / f"{rank}.pickle").read_bytes()) for rank in range(2)]


def assert_same_run(found, expected):
    print(
        f"gradients {relative_error(found['gradients'], expected['gradients']):.1e},",
        f"weights {np.abs(flat(found['weights'].values()) - flat(expected['weights'].values())).max():.1e}",
    )
    assert len({logs["sequences"] for logs in expected["logs"]}) == 2, "the run must include a short batch"
    assert relative_error(found["gradients"], expected["gradients"]) < 1e-5
    for ours, theirs in zip(found["logs"], expected["logs"], strict=True):
        for name in ("loss", "mlm_loss", "nsp_loss", "grad_norm", "learning_rate", "tokens", "sequences"):
            assert ours[name] == pytest.approx(theirs[name], rel=1e-5), name
    assert_same_weights(found["weights"], expected["weights"], 1e-5)
    assert found["scores"] == pytest.approx(expected["scores"], rel=1e-5)


@pytest.mark.parametrize(("total", "accumulate", "xla"), [(12, 12, False), (11, 4, True)])
def test_pitfalls_1_8_accumulation_and_xla_change_nothing(toy, one_batch, total, accumulate, xla):
    assert_same_run(train_in_layout(toy, total, accumulate, xla=xla), one_batch(total))


def test_pitfall_10_two_ranks_of_three_micro_batches_equal_one_batch(two_ranks, one_batch):
    assert_same_run(two_ranks[0]["lamb"], one_batch(11))
    assert_same_weights(two_ranks[1]["lamb"]["weights"], two_ranks[0]["lamb"]["weights"], 0)


def test_in_bfloat16_layouts_differ_by_less_than_its_rounding(two_ranks, toy, one_batch):
    """A micro-batch's gradient is rounded to 8 bits before it is summed, so the bound is 2**-8."""
    with without_graphs():
        whole, split = (train_in_layout(toy, 11, accumulate, dtype="mixed_bfloat16") for accumulate in (1, 4))
    others = {"4 micro-batches": split, "2 ranks of 3": two_ranks[0]["bfloat16"], "float32": one_batch(11)}
    errors = {name: relative_error(found["gradients"], whole["gradients"]) for name, found in others.items()}
    for name, found in others.items():
        losses = [[logs["loss"] for logs in run["logs"]] for run in (found, whole)]
        print(f"{name}: gradients {errors[name]:.1e}, losses {np.abs(np.divide(*losses) - 1).max():.1e}")
        np.testing.assert_allclose(*losses, rtol=0.01)
    assert max(errors["4 micro-batches"], errors["2 ranks of 3"]) < 2**-8
    assert_same_weights(two_ranks[1]["bfloat16"]["weights"], two_ranks[0]["bfloat16"]["weights"], 0)


@pytest.mark.cluster
def test_three_ranks_train_as_one(shallow, cli, eagerly, tmp_path):
    """With more than two, the order of a sum matters, and dividing by their number rounds."""
    flags = "--steps 4 --total-batch-size 20 --num-buckets 2 --log-every 1 --no-xla --learning-rate 2e-3"
    command = ["pretrain", *shallow.flags(), "--eval", shallow.held_out, *flags.split()]
    [alone] = cli(*command, "--output", tmp_path / "1").json_lines()
    horovodrun()
    outcome = run_job(["-m", "tests.unruly", "none", *command, "--workers", 3], tmp_path / "3", EAGERLY)
    assert "3 horovod worker" in outcome.err
    assert outcome.json_lines()[0]["loss"] == pytest.approx(alone["loss"], rel=1e-5)
    found, expected = read_weights(tmp_path / "3"), read_weights(tmp_path / "1")
    print(f"weights {np.abs(flat(found.values()) - flat(expected.values())).max():.1e}")
    assert_follows(tmp_path / "3", tmp_path / "1", tolerance=1e-5)
    assert_same_weights(found, expected, 1e-5)


def test_muon_divided_among_two_ranks_equals_one_batch(two_ranks, toy):
    with without_graphs():
        assert_same_run(two_ranks[0]["muon"], train_in_layout(toy, 12, 1, optimizer=muon()))
    assert set(two_ranks[0]["muon"]["owners"].values()) == {0, 1}
    assert_same_weights(two_ranks[1]["muon"]["weights"], two_ranks[0]["muon"]["weights"], 0)


def test_muon_is_divided_evenly_and_only_where_that_pays():
    ranks, optimizer = LocalCommunicator(), muon()
    ranks.size = ranks.local_size = 4
    assert assign_matrices(optimizer, make_trainer().objective.weights, ranks) == {}
    variables = PretrainingModel(BertConfig.preset("mini", 20), nsp=False).weights
    owners = assign_matrices(optimizer, variables, ranks)
    loads = np.bincount([*owners.values()], [optimizer.matrices(variables[index]).flops(5) for index in owners])
    assert (len(owners), len(loads), np.ptp(loads)) == (24, 4, 0)


def test_pitfall_5_evaluation_counts_each_example_once_on_unequal_shares(two_ranks, toy):
    assert [results["lamb"]["scores"]["sequences"] for results in two_ranks] == [len(toy.examples().store)] * 2


def test_pitfall_6_one_rank_overflows_and_all_skip_and_rescale(two_ranks):
    for results in two_ranks:
        assert [(logs["skipped"], logs["loss_scale"]) for logs in results["overflow"]["logs"]] == [(1, 1024), (0, 512)]
    np.testing.assert_array_equal(*(flat(results["overflow"]["weights"]) for results in two_ranks))
