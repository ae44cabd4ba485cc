"""Kills a two-rank run again and again. TFBERT_SOAK_KILLS=50 is the long form."""

import contextlib
import os
import random
import shutil
import signal
import time

import psutil
import pytest

from tests.faults.reference import KILLS, ONE_THREAD, STEPS
from tests.jobs import Job, run_job, two_ranks, wait_until
from tests.runs import steps_logged, steps_saved
from tests.support import read_metrics

MOMENTS = ["preparing", "starting", "saving", "training", "saving", "training"]


def is_half_written(folder):
    return any(folder.rglob("*.partial"))


def freeze_while_writing(job, folder, delay=0):
    """Suspends the ranks in the middle of a write. If it comes just too late, it tries the next."""
    ranks = job.ranks().values()
    while True:
        job.wait_for(lambda: is_half_written(folder), pause=0.002)
        time.sleep(delay)
        for rank in ranks:
            rank.suspend()
        wait_until(lambda: all(rank.status() == psutil.STATUS_STOPPED for rank in ranks))
        if is_half_written(folder):
            return
        for rank in ranks:
            rank.resume()


def wait_for_a_moment(job, moment, step, cache, draw):
    if moment == "starting":
        time.sleep(draw.uniform(0.5, 3))
    elif moment == "preparing":
        freeze_while_writing(job.wait_for(lambda: len(job.ranks()) == 2), cache / "stores")
    else:
        job.wait_for(lambda: "  step " in job.text())  # Until then, the metrics may be those of the job before.
        job.wait_for_step(step)
        if moment == "saving":
            freeze_while_writing(job, job.run / "checkpoints", delay=draw.uniform(0, 0.004))
        else:
            time.sleep(draw.uniform(0, 0.05))


@pytest.mark.cluster
def test_a_run_that_is_killed_at_random_ends_with_the_same_bits(command, unbroken, tmp_path):
    draw, run, cache = random.Random(0), tmp_path / "run", tmp_path / "cache"
    command = [*command, "--checkpoint-every", 2, "--cache-dir", cache]
    for kill in range(KILLS):
        moment, victim = MOMENTS[kill % len(MOMENTS)], draw.choice([0, 1, "all", "all"])
        if moment == "preparing":
            shutil.rmtree(cache, ignore_errors=True)
        saved = max(steps_saved(run), default=0)
        fault = "writes-slowly" if moment == "preparing" else "none"
        with Job(two_ranks("horovod", *command, fault=fault), run, ONE_THREAD) as job:
            wait_for_a_moment(job, moment, int((kill + draw.random()) / KILLS * (STEPS - 20)), cache, draw)
            if moment == "training" and victim != "all":
                job.ranks()[victim].kill()
            else:
                job.descendants()  # So that the outcome waits for them.
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(job.process.pid, signal.SIGKILL)
            assert job.outcome().code in (137, -9), job.text()
        # Training goes on while one checkpoint is written, and no further than to the next.
        assert max(steps_saved(run), default=0) >= max(saved, steps_logged(run) - 4)
        if interrupted := {"preparing": cache / "stores", "saving": run / "checkpoints"}.get(moment):
            assert is_half_written(interrupted), f"the kill must come while {moment}"
    assert steps_logged(run) > STEPS // 2, "the kills must be spread over the run"
    print(f"{KILLS} kills up to step {steps_logged(run)}")

    outcome = run_job(two_ranks("horovod", *command), run, ONE_THREAD)
    assert outcome.code == 0, outcome.err
    for name in ("model/model.safetensors", "eval.json"):
        assert (run / name).read_bytes() == (unbroken / name).read_bytes()
    assert [line["step"] for line in read_metrics(run)] == [*range(1, STEPS + 1)]
    assert [line["loss"] for line in read_metrics(run)] == [line["loss"] for line in read_metrics(unbroken)]
    assert not list(run.rglob("*.partial"))
