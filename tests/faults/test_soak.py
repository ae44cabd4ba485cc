"""Kills a two-rank run again and again. TFBERT_SOAK_KILLS=50 is the long form."""

import collections
import contextlib
import os
import random
import shutil
import signal
import time

import pytest

from tests.faults.jobs import STEPS, Job, steps_logged, steps_saved, two_ranks
from tests.support import read_metrics
from tfbert import files

KILLS = int(os.environ.get("TFBERT_SOAK_KILLS", 6))
MOMENTS = ["preparing", "saving", "training", "starting", "saving", "training"]


def wait_for_a_moment(job, moment, step, cache, draw):
    if moment == "starting":
        time.sleep(draw.uniform(0.5, 8))
    elif moment == "preparing":
        job.wait_for(lambda: any(files.partials(cache / "stores")))
    else:
        job.wait_for(lambda: "  step " in job.text())  # Until then, the metrics may be those of the job before.
        job.wait_for_step(step)
        if moment == "saving":
            job.wait_for(lambda: any(files.partials(job.run / "checkpoints")))
        time.sleep(draw.uniform(0, 0.004 if moment == "saving" else 0.05))


@pytest.mark.cluster
def test_a_run_that_is_killed_at_random_ends_with_the_same_bits(command, unbroken, tmp_path):
    draw, run, cache, seen = random.Random(0), tmp_path / "run", tmp_path / "cache", collections.Counter()
    arguments = two_ranks("horovod", *command, "--checkpoint-every", 2, "--cache-dir", cache)
    for kill in range(KILLS):
        moment, victim = MOMENTS[kill % len(MOMENTS)], draw.choice([0, 1, "all", "all"])
        if moment == "preparing":
            shutil.rmtree(cache, ignore_errors=True)
        saved = max(steps_saved(run), default=0)
        with Job(arguments, run) as job:
            wait_for_a_moment(job, moment, int((kill + draw.random()) / KILLS * (STEPS - 20)), cache, draw)
            if moment == "training" and victim != "all":
                job.ranks()[victim].kill()
            else:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(job.process.pid, signal.SIGKILL)
            assert job.outcome().code in (137, -9), job.text()
        # Training goes on while one checkpoint is written, and no further than to the next.
        assert max(steps_saved(run), default=0) >= max(saved, steps_logged(run) - 4)
        seen[moment] += 1
        seen["left half a checkpoint"] += moment == "saving" and any(files.partials(run / "checkpoints"))
        seen["left half a store"] += moment == "preparing" and any(files.partials(cache / "stores"))
    assert steps_logged(run) > STEPS // 2, "the kills must be spread over the run"
    assert seen["left half a checkpoint"] or KILLS < 20  # A single kill may come just too late.
    print(f"{KILLS} kills up to step {steps_logged(run)}: {dict(seen)}")

    with Job(arguments, run) as job:
        assert job.outcome().code == 0, job.text()
    for name in ("model/model.safetensors", "eval.json"):
        assert (run / name).read_bytes() == (unbroken / name).read_bytes()
    assert [line["step"] for line in read_metrics(run)] == [*range(1, STEPS + 1)]
    assert [line["loss"] for line in read_metrics(run)] == [line["loss"] for line in read_metrics(unbroken)]
    assert not list(run.rglob("*.partial"))
