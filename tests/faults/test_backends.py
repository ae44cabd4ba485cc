"""Other back ends and launchers give the same run."""

import json

import pytest

from tests.faults.reference import STEPS
from tests.jobs import EAGERLY, Job, run_job, two_ranks
from tests.runs import assert_follows, steps_logged
from tests.support import assert_alike, assert_same_weights, read_metrics, read_weights


@pytest.mark.parametrize("fault", ["none", pytest.param("is-on-several-hosts", marks=pytest.mark.cluster)])
def test_the_tensorflow_back_end_follows_horovod(command, unbroken, tmp_path, fault):
    outcome = run_job(two_ranks("tensorflow", *command, "--accumulate", 2, fault=fault), tmp_path)
    assert_alike(outcome.json_lines(), [json.loads((unbroken / "eval.json").read_text())])
    assert outcome.err.startswith(("Preparing ", "Training data:"))  # Another process may have run `unbroken`.
    assert (outcome.err.count("2 tensorflow worker"), steps_logged(tmp_path)) == (1, STEPS)
    assert_follows(tmp_path, unbroken)
    assert_same_weights(read_weights(tmp_path), read_weights(unbroken), 1e-4)


@pytest.mark.cluster
def test_a_compressed_allreduce_only_rounds(command, unbroken, tmp_path):
    outcome = run_job(two_ranks("horovod", *command, "--compress-allreduce"), tmp_path)
    assert outcome.code == 0, outcome.err
    ours, exact = read_metrics(tmp_path)[0], read_metrics(unbroken)[0]
    assert ours["loss"] == exact["loss"]
    assert exact["grad_norm"] != ours["grad_norm"] == pytest.approx(exact["grad_norm"], rel=2**-10)
    assert_follows(tmp_path, unbroken, tolerance=1e-2)


@pytest.mark.cluster
@pytest.mark.parametrize("launcher", ["horovod", "tensorflow"])
def test_one_hosts_ranks_keep_to_the_loopback_and_pass_the_self_test(launcher, brake):
    flags = ["--compress-allreduce"] if launcher == "tensorflow" else []
    arguments = two_ranks(launcher, "doctor", "--self-test", *flags, fault="waits-once-connected")
    with Job(arguments, environment=EAGERLY) as job:
        job.wait_for(lambda: job.text().count("A rank is connected.") == 2)
        assert job.addresses() == {"127.0.0.1"}
        brake.unlink()
        outcome = job.outcome()
    assert outcome.code == 0, outcome.out + outcome.err
    assert [outcome.out.count(word) for word in ("ok  ", "GB/s", "are identical")] == [6, 1, 1]


@pytest.mark.cluster
def test_three_workers_on_tensorflows_collectives_evaluate_as_one(toy, unbroken):
    flags = ["--eval", toy.held_out, "--workers", 3, "--comm-backend", "tensorflow"]
    [scores] = run_job(["-m", "tests.unruly", "is-on-several-hosts", "evaluate", unbroken, *flags]).json_lines()
    expected = json.loads((unbroken / "eval.json").read_text())
    assert scores == pytest.approx({name: expected[name] for name in scores}, rel=1e-5)
