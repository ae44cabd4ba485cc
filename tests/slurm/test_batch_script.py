"""What `tfbert slurm` prints, and what a real Slurm does with it."""

import json
import sys

import pytest

from tests.faults.reference import ONE_THREAD, command_for
from tests.jobs import EAGERLY, run_job, two_ranks, wait_until
from tests.kubernetes.manifests import AWKWARD_FLAGS, TRAIN
from tests.runs import assert_follows, steps_saved
from tests.support import assert_same_weights, horovodrun, read_weights

# Stands in for tfbert: takes a second to save at a signal, and exits as tfbert would, or else with EXITS.
STAND_IN = """
import json, os, pathlib, signal, sys, time
signals = [signal.SIGTERM, signal.SIGUSR1]
signal.pthread_sigmask(signal.SIG_BLOCK, signals)
pathlib.Path("started-" + os.environ["SLURM_PROCID"]).write_text(json.dumps([sys.argv[1:], dict(os.environ)]))
os.write(1, b"Started.\\n")
if "EXITS" in os.environ:
    sys.exit(int(os.environ["EXITS"]))
number = signal.sigwait(signals)
os.write(1, b"Saving.\\n")
while os.path.exists("slow"):
    time.sleep(0.1)
time.sleep(1)
os.write(1, b"Saved.\\n")
sys.exit(128 + number)
"""
TWO_TASKS = ["--ntasks-per-node", 2, "--cpus-per-task", 1]


def script(cli, program, *arguments):
    outcome = cli("slurm", *arguments)
    assert outcome.code == 0, outcome.err
    return outcome.out.replace(" -m tfbert ", f" {program} ")


@pytest.fixture
def start(slurm, cli, tmp_path):
    """Submits the stand-in as two tasks, and waits until they run."""
    (tmp_path / "stand_in.py").write_text(STAND_IN)

    def submit(*flags, command=TRAIN, **variables):
        text = script(cli, "stand_in.py", *TWO_TASKS, *flags, "--", *command)
        return slurm.submit(text, tmp_path, **variables).wait_for("Started.", 2)

    return submit


@pytest.mark.cluster
def test_a_run_saves_before_its_time_limit_is_requeued_and_ends_with_the_same_bits(
    slurm, cli, shallow, start, tmp_path
):
    horovodrun()
    command = [*command_for(shallow), "--steps", 4, "--checkpoint-every", 0]
    run = tmp_path / "it's a $run"
    flags = [*TWO_TASKS, "--time", "1:00:00", "--grace-seconds", 900]
    text = script(cli, "-m tests.unruly waits-for-a-signal-at-step-2", *flags, "--", *command, "--output", run)
    job = slurm.submit(text, tmp_path, **EAGERLY).wait_for("Waiting for a signal.", 2)
    sockets = [line.split()[3] for line in slurm.run("ss", "-Htanp").out.splitlines() if '"python' in line]
    assert {address.rpartition(":")[0] for address in sockets} == {"127.0.0.1"}
    # Slurm looks at limits only every 30 s, so a job that is too slow to save shares the wait.
    (tmp_path / "slow").touch()
    too_slow = start()
    too_slow.update("EndTime=now+2")
    job.update("TimeLimit=15")
    assert run_job(two_ranks("horovod", *command), tmp_path / "unbroken", EAGERLY | ONE_THREAD).code == 0
    assert job.settled() == "PENDING", job.log
    assert "Stopped by SIGUSR1" in job.log
    [saved] = steps_saved(run)
    job.update("TimeLimit=60")
    job.start_again()
    assert job.wait_for(f"Resuming after step {saved}.").settled() == "COMPLETED", job.log
    assert job.log.count("2 horovod worker") == 2
    assert_follows(run, tmp_path / "unbroken", tolerance=0)
    assert_same_weights(read_weights(run), read_weights(tmp_path / "unbroken"), tolerance=0)
    wait_until(lambda: too_slow.field("RestartCnt") == "1", lambda: too_slow.log, pause=0.2)
    assert "DUE TO TIME LIMIT" in too_slow.log
    (tmp_path / "slow").unlink()


@pytest.mark.cluster
@pytest.mark.parametrize("partition", ["patient", "sudden"])
def test_a_preempted_job_saves_and_is_requeued_until_it_is_cancelled(slurm, start, tmp_path, partition):
    job = start("--partition", partition)
    slurm.submit("#!/bin/sh\n", tmp_path, "--partition=urgent", "--nodes=2", "--exclusive")
    assert job.wait_for("Saved.", 2).settled() == "PENDING", job.log
    assert job.field("RestartCnt") == "1"
    job.start_again()
    job.wait_for("Started.", 4)
    slurm.run("scancel", job.number)
    assert job.wait_for("Saved.", 4).settled() == "CANCELLED"


@pytest.mark.cluster
def test_a_job_that_is_cancelled_while_it_saves_for_its_limit_is_not_requeued(slurm, start, tmp_path):
    job = start()
    (tmp_path / "slow").touch()
    slurm.run("scancel", "--signal=USR1", job.number)
    job.wait_for("Saving.", 2)
    slurm.run("scancel", job.number)
    (tmp_path / "slow").unlink()
    assert job.wait_for("Saved.", 2).settled() == "CANCELLED"


@pytest.mark.cluster
@pytest.mark.parametrize(("code", "requeues"), [(2, 9), (75, 9), (143, 9), (138, 0)])
def test_a_failure_ends_the_job_with_its_code_as_does_the_last_requeue(start, code, requeues):
    job = start("--requeues", requeues, EXITS=str(code))
    assert (job.settled(), job.field("exit_code")) == ("FAILED", str(code * 256))


@pytest.mark.cluster
def test_flags_reach_slurm_and_arguments_the_tasks(start, tmp_path):
    command = [*TRAIN, *AWKWARD_FLAGS, "--text-field", "\n#SBATCH --nodes=9\n"]
    job = start(
        "--gpus-per-node", 2, "--cpus-per-task", 2, "--time", "1-2", "--account", "lab", command=command, EXITS="0"
    )
    assert job.settled() == "COMPLETED"
    assert [*map(job.field, ("Name", "TimeLimit", "Account", "NumNodes"))] == ["tfbert-mine", "1-02:00:00", "lab", "1"]
    for rank in range(2):
        arguments, variables = json.loads((tmp_path / f"started-{rank}").read_text())
        assert arguments == command
        names = ("CUDA_VISIBLE_DEVICES", "TFBERT_REQUIRE_GPU", "SLURM_CPUS_PER_TASK")
        assert [variables[name] for name in names] == ["0,1", "1", "2"]


def test_a_command_that_cannot_resume_gets_all_its_time_and_no_requeue(cli):
    text = cli("slurm", "--time", 1, "--", "tfbert", "evaluate", "runs/a", "--eval", "a b.txt").out
    assert text.endswith(f"{sys.executable} -m tfbert evaluate runs/a --eval 'a b.txt'\n")
    assert "requeue" not in text
    assert "--signal" not in text


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--", "pretrian"], ["Did you mean 'pretrain'"]),
        (["--", *TRAIN, "--steps", "0"], ["--steps", "at least 1"]),
        (["--", *TRAIN, "--workers", "2"], ["--ntasks-per-node"]),
        (["--", *TRAIN, "--comm-backend", "tensorflow"], ["--comm-backend"]),
        (["--", *TRAIN, "--text-field", ":"], ["':'", "--config"]),
        (["--", *TRAIN, "--train", "s3://me:hush@b/texts"], ["password"]),
        (["--job-name", "a\nid", *TRAIN], ["--job-name"]),
        (["--partition", "a --nodes=9", *TRAIN], ["--partition"]),
        (["--account", "a#b", *TRAIN], ["--account"]),
        (["--mem", "64Gi", *TRAIN], ["64G"]),
        (["--time", "4h", *TRAIN], ["HOURS:MM:SS"]),
        (["--time", "4:00", *TRAIN], ["--grace-seconds"]),
        (["--gpus-per-node", "2", "--ntasks-per-node", "4", *TRAIN], ["--ntasks-per-node"]),
    ],
)
def test_mistakes_are_refused_before_anything_is_printed(cli, arguments, words):
    outcome = cli("slurm", *arguments)
    outcome.assert_refused(*words)
    assert not outcome.out
    assert "hush" not in outcome.err
