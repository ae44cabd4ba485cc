"""Whatever happens to one rank, the whole job ends."""

import json
import shutil

import pytest

from tests.jobs import EAGERLY, Job, run_job, two_ranks
from tests.labelled import LEARN
from tests.runs import assert_follows, steps_logged, steps_saved
from tests.support import assert_alike, toy_text

pytestmark = pytest.mark.cluster


@pytest.mark.usefixtures("brake")
def test_a_live_run_keeps_a_second_job_out_and_a_dead_rank_ends_it(cli, command, unbroken, tmp_path):
    with Job(two_ranks("horovod", *command, "--peer-timeout", 10**5, fault="steps-slowly"), tmp_path) as job:
        victim = job.wait_for_step(3).ranks()[1]
        victim.suspend()
        cli(*command, "--output", tmp_path).assert_refused("Another job")
        victim.kill()
        outcome = job.outcome()
    assert outcome.code == 137, outcome.err
    assert_follows(tmp_path, unbroken)
    assert "has lost another rank" in outcome.err
    assert steps_saved(tmp_path) == [steps_logged(tmp_path)]


@pytest.mark.parametrize("launcher", ["horovod", "mpi"])
def test_a_frozen_rank_ends_the_job(command, tmp_path, launcher):
    outcome = run_job(two_ranks(launcher, *command, "--peer-timeout", 1000, fault="freezes"), tmp_path, EAGERLY)
    assert outcome.code == 75, outcome.err
    assert "Rank 0 has waited 1 s" in outcome.err


def test_a_rank_that_lives_but_never_reaches_the_allreduce_ends_the_job(command, tmp_path):
    arguments = two_ranks("gloo", *command, "--peer-timeout", 1000, fault="hangs")
    outcome = run_job(arguments, tmp_path, {"TFBERT_GRACE_SECONDS": "1"})
    assert (outcome.code, "Rank 0 has waited 1 s" in outcome.err, steps_logged(tmp_path)) == (75, True, 5), outcome.err


def test_an_exception_on_one_rank_ends_the_job(command, tmp_path):
    outcome = run_job(two_ranks("gloo", *command, "--peer-timeout", 10**5, fault="raises"), tmp_path, EAGERLY)
    assert outcome.code != 0
    assert ("ZeroDivisionError" in outcome.err, steps_logged(tmp_path)) == (True, 5)


def test_ranks_go_on_if_their_weights_differ_by_rounding_and_end_if_by_more(command, tmp_path):
    outcome = run_job(two_ranks("horovod", *command, "--checkpoint-every", 3, fault="drifts"), tmp_path, EAGERLY)
    assert (outcome.code, steps_saved(tmp_path)) == (1, [3]), outcome.err
    assert outcome.err.count("At step 3, the ranks' weights differed by rounding in 1 of") == 1, outcome.err
    assert outcome.err.count("At step 6, rank 1 has other weights than rank 0, in 1 of") == 1, outcome.err


def test_preparing_data_may_take_longer_than_the_timeout(command, unbroken, tmp_path):
    finished = shutil.copytree(unbroken, tmp_path / "run")  # So that the job ends once it has its data.
    outcome = run_job(two_ranks("horovod", *command, "--peer-timeout", 6, fault="prepares-slowly"), finished)
    assert (outcome.code, "prepares slowly" in outcome.err) == (0, True), outcome.err


def test_ranks_that_differ_in_accumulation_score_each_held_out_example_once(cli, command, toy, tmp_path):
    outcome = run_job(two_ranks("horovod", *command, "--steps", 1, fault="--accumulate 3"), tmp_path, EAGERLY)
    assert outcome.code == 0, outcome.err
    [alone] = cli("evaluate", tmp_path, "--eval", toy.held_out).json_lines()
    together = json.loads((tmp_path / "eval.json").read_text())
    assert_alike({name: together[name] for name in alone}, alone)


@pytest.mark.parametrize(
    ("launcher", "flags", "named"),
    [
        ("horovod", "--seed 1", "--seed was 0 and is now 1"),
        ("horovod", "--checkpoint-every 3", "--checkpoint-every was 500 and is now 3"),
        ("horovod", "--train {more}", "the training data changed"),
        ("tensorflow", "--eval {more}", "the held-out data changed"),
    ],
)
def test_ranks_that_were_given_different_runs_are_caught_at_the_start(command, tmp_path, launcher, flags, named):
    (more := tmp_path / "more.txt").write_text(toy_text(9, seed=5))
    outcome = run_job(two_ranks(launcher, *command, fault=flags.format(more=more)), tmp_path / "run")
    outcome.assert_refused("Rank 1 was given another run", named)
    assert not steps_logged(tmp_path / "run")


def test_sigterm_ends_a_job_that_is_still_preparing(command, tmp_path):
    with Job(two_ranks("tensorflow", *command, fault="prepares-slowly"), tmp_path) as job:
        job.wait_for(lambda: "prepares slowly" in job.text()).ranks()[0].terminate()
        assert job.outcome().code == 143, job.text()
    assert not steps_logged(tmp_path)


def test_fine_tuning_that_loses_a_rank_in_an_evaluation_ends_with_the_same_best_model(
    cli, labelled, shallow_model, tmp_path
):
    command = [*labelled["classify"].command, *LEARN, "--init-from", shallow_model, "--steps", 30, "--eval-every", 10]
    run = tmp_path / "run"
    outcome = run_job(two_ranks("horovod", *command, fault="dies-in-its-second-evaluation"), run)
    assert outcome.code == 137, outcome.err
    assert (steps_logged(run), steps_saved(run)) == (19, [10])
    resumed, whole = (cli(*command, "--output", tmp_path / name).json_lines() for name in ("run", "whole"))
    assert_alike(resumed, whole)
    assert_follows(run, tmp_path / "whole")


def test_two_ranks_resume_without_the_model_that_their_run_began_from(cli, labelled, shallow_model, tmp_path, eagerly):
    start, run = shutil.copytree(shallow_model, tmp_path / "start"), tmp_path / "run"
    command = [*labelled["classify"].command, "--init-from", start, "--steps", 2]
    expected = cli(*command, "--output", run).json_lines()
    shutil.rmtree(start)
    shutil.rmtree(run / "model")
    outcome = run_job(two_ranks("tensorflow", *command), run, EAGERLY)
    assert "Resuming after step 2" in outcome.err
    assert_alike(outcome.json_lines(), expected)


def test_a_gradient_that_stays_infinite_stops_all_ranks_with_one_message(command, tmp_path):
    outcome = run_job(two_ranks("horovod", *command, "--learning-rate", 1e30), tmp_path)
    assert (outcome.code, outcome.err.count("has not been finite for 30 steps")) == (1, 1), outcome.err
