"""Workers leave and join. The hosts are two names of this machine."""

import itertools
import sys
from pathlib import Path

import pytest

from tests.faults.reference import STEPS
from tests.jobs import EAGERLY, Job, is_alive, wait_until
from tests.runs import assert_follows, steps_logged, workers_logged
from tests.storage.conftest import s3  # noqa: F401
from tests.support import horovodrun
from tfbert import urls

pytestmark = pytest.mark.cluster
FIRST, SECOND = "localhost", "127.0.0.1"


@pytest.fixture
def elastic(command, brake, tmp_path):
    """Gives a way to start the job, and one to say which hosts there are."""
    horovodrun()
    (script := tmp_path / "discover").write_text(f"#!/bin/sh\ncat '{tmp_path}/hosts'\n")
    script.chmod(0o755)

    def offer(*hosts):
        (tmp_path / "next").write_text("".join(f"{host}:1\n" for host in hosts))
        (tmp_path / "next").replace(tmp_path / "hosts")

    def start(options="", *flags, run=tmp_path / "run", **variables):
        offer(FIRST, SECOND)
        launcher = [Path(sys.executable).with_name("horovodrun"), "--host-discovery-script", script]
        launcher += f"-np 2 --min-np 1 --max-np 2 --network-interface lo {options}".split()
        arguments = [*launcher, sys.executable, "-m", "tests.unruly", "steps-slowly", *command, *flags]
        return Job(arguments, run, {"TFBERT_GRACE_SECONDS": "5", **variables})

    return start, offer


def go_on_with(job, workers):
    """Waits until the job has made some steps with so many workers."""
    job.wait_for(lambda: workers_logged(job.run)[-3:] == [workers] * 3)


def host_of(job, rank):
    """Horovod orders the first hosts at random."""
    return next(host for host, process in job.ranks().items() if process.environ()["HOROVOD_RANK"] == str(rank))


def rank_0_of(job):
    """The harder one to lose, as the run folder then changes hands."""
    return job.ranks()[host_of(job, 0)]


def test_a_worker_leaves_one_joins_and_one_dies_and_the_job_follows_the_fixed_run(elastic, brake, unbroken):
    start, offer = elastic
    with start("", "--checkpoint-every", 2) as job:
        go_on_with(job, 2)
        assert job.addresses() == {"127.0.0.1"}
        leaving, staying = rank_0_of(job), host_of(job, 1)
        offer(staying)
        go_on_with(job, 1)
        wait_until(lambda: not is_alive(leaving))
        offer(FIRST, SECOND)
        go_on_with(job, 2)
        assert ("Traceback" in job.text(), "Aborted" in job.text()) == (False, False), job.text()
        job.wait_for_step(steps_logged(job.run) + 2)  # Until two workers' steps are in a checkpoint.
        job.ranks()[staying].kill()  # It is rank 0 by now.
        brake.unlink()
        outcome = job.outcome()
    assert outcome.code == 0, outcome.err
    assert outcome.err.count("had 2 worker(s), and now has 1") == 2
    assert [count for count, _ in itertools.groupby(workers_logged(job.run))] == [2, 1, 2, 1]
    assert (steps_logged(job.run), (job.run / "model").exists()) == (STEPS, True)
    assert_follows(job.run, unbroken)


def test_the_others_go_on_without_a_worker_that_is_told_to_stop(elastic, unbroken):
    with elastic[0](**EAGERLY) as job:
        rank_0_of(job.wait_for_step(2)).terminate()
        go_on_with(job, 1)
        assert "had 2 worker(s), and now has 1" in job.text()
    assert_follows(job.run, unbroken)


def test_a_silent_worker_is_left_behind_once_it_is_known_dead_and_else_ends_the_job(elastic):
    start, offer = elastic
    options = "--elastic-timeout 20 --blacklist-cooldown-range 1 2"
    with start(options, "--peer-timeout", 15, HOROVOD_GLOO_TIMEOUT_SECONDS="25", **EAGERLY) as job:
        kept, lost = host_of(job.wait_for_step(3), 0), host_of(job, 1)
        (silent := job.ranks()[lost]).suspend()
        job.wait_for(lambda: "has lost another rank" in job.text())
        offer(kept)
        silent.kill()  # As when ssh gives up on its host.
        go_on_with(job, 1)
        offer(FIRST, SECOND)
        go_on_with(job, 2)
        job.ranks()[lost].suspend()
        outcome = job.outcome()
    assert (outcome.code, "RuntimeError" in outcome.err) == (75, False), outcome.err
    assert "did not answer within --elastic-timeout" in outcome.err


def test_a_run_in_a_bucket_changes_hands(s3, elastic, unbroken, tmp_path):  # noqa: F811
    start, _ = elastic
    with start("", "--checkpoint-every", 2, run=s3 / "run", **EAGERLY) as job:
        job.run = urls.working_copy(job.run)
        job.wait_for(s3.checkpoints, pause=0.2)
        rank_0_of(job).kill()
        go_on_with(job, 1)
        alone = steps_logged(job.run)
        job.wait_for(lambda: max(s3.checkpoints()) >= alone, pause=0.2)
    found = s3.download("run", tmp_path / "copy")
    assert [count for count, _ in itertools.groupby(workers_logged(found))] == [2, 1]
    assert_follows(found, unbroken)
