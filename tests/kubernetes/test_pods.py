"""The commands of rendered manifests run across hosts in network namespaces."""

import contextlib
import json
import shutil
import signal
import sys

import pytest

from tests.faults.reference import STEPS, command_for, train_unbroken
from tests.jobs import wait_until
from tests.kubernetes.manifests import AWKWARD_FLAGS, TRAIN, printed
from tests.kubernetes.pods import ENVIRONMENT, IMAGE, Cluster
from tests.runs import assert_follows, steps_logged, steps_saved, workers_logged
from tests.support import ROOT, Toy, horovodrun, read_metrics

pytestmark = pytest.mark.cluster

RUN = 'runs/it\'s $(HF_HOME) "é" $$'
# Stands in for tfbert: notes how it was started. With LINGER, it leaves an orphan, and is slow to act on SIGTERM.
STAND_IN = f"""#!{sys.executable}
import json, os, pathlib, signal, subprocess, sys, time
rank = os.environ["HOROVOD_RANK"]
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
subprocess.run("sleep 0.1 &", shell=True)
noted = {{"arguments": sys.argv[1:], "folder": os.getcwd(), "user": os.getuid(), "variables": dict(os.environ)}}
pathlib.Path(f"/data/started-{{rank}}").write_text(json.dumps(noted))
if "EXITS" in os.environ and rank == "0":
    with open("/data/attempts", "a") as attempts:
        attempts.write(".")
    sys.exit(int(os.environ["EXITS"].split()[os.path.getsize("/data/attempts") - 1]))
if "LINGER" in os.environ:
    signal.sigwait([signal.SIGTERM])
    time.sleep(3)
    pathlib.Path(f"/data/saved-{{rank}}").touch()
"""
WITH_STAND_IN = ["--env", f"PATH=/data:{ENVIRONMENT['PATH']}"]


@pytest.fixture
def cluster(tmp_path):
    horovodrun()
    with contextlib.ExitStack() as stack:
        made = Cluster(tmp_path, stack)
        (made.volume / "tfbert").write_text(STAND_IN)
        (made.volume / "tfbert").chmod(0o755)
        yield made


def noted(cluster):
    return [json.loads(path.read_text()) for path in sorted(cluster.volume.glob("started-*"))]


def test_pitfall_22_the_launcher_waits_for_workers_that_accept_the_operators_keys(cluster, cli):
    job = printed(cli, *WITH_STAND_IN, "--slots", 2, "--env", "NOTE=it's $(HF_HOME)", "--", *TRAIN, *AWKWARD_FLAGS)
    assert job["spec"]["launcherCreationPolicy"] == "WaitForWorkersReady"
    cluster.submit(job)
    cluster.start("worker-0")
    launcher = cluster.start("launcher")
    launcher.wait_until(lambda: "0 of 2 answer" in launcher.log and "Could not resolve" in launcher.log)
    cluster.publish("worker-0", "worker-1")
    launcher.wait_until(lambda: "1 of 2 answer" in launcher.log and "Connection refused" in launcher.log)
    cluster.start("worker-1")
    assert launcher.wait() == 0, launcher.log

    ranks = noted(cluster)
    assert [rank["variables"]["HOROVOD_HOSTNAME"] for rank in ranks] == sorted([*cluster.hosts.values()] * 2)
    for rank in ranks:
        assert rank["arguments"] == [*TRAIN, *AWKWARD_FLAGS]
        assert (rank["folder"], rank["user"], rank["variables"]["NOTE"]) == ("/data", 1000, "it's $(HF_HOME)")


def test_the_launcher_names_a_worker_that_never_comes(cluster, cli):
    cluster.submit(printed(cli, "--env", "TFBERT_WAIT_SECONDS=1", "--", *TRAIN))
    cluster.start("worker-0")
    cluster.publish("worker-0")
    launcher = cluster.start("launcher")
    assert launcher.wait() == 75
    assert cluster.hosts["worker-1"] in launcher.log
    assert "Evicted" in launcher.log
    assert cluster.hosts["worker-0"] not in launcher.log


@pytest.mark.parametrize(("exits", "retries"), [("75 143 0", 20), ("137 1", 20), ("75 75", 1)])
def test_the_launcher_resumes_after_a_fault_but_not_after_a_mistake(cluster, cli, exits, retries):
    cluster.submit(printed(cli, *WITH_STAND_IN, "--env", f"EXITS={exits}", "--retries", retries, "--", *TRAIN))
    cluster.start_workers()
    launcher = cluster.start("launcher")
    assert launcher.wait() == int(exits.split()[-1]), launcher.log
    assert len((cluster.volume / "attempts").read_text()) == len(exits.split())


def test_a_worker_passes_sigterm_on_waits_for_its_ranks_and_reaps_orphans(cluster, cli):
    cluster.submit(printed(cli, *WITH_STAND_IN, "--env", "LINGER=1", "--slots", 2, "--", *TRAIN))
    workers = cluster.start_workers()
    launcher = cluster.start("launcher")
    launcher.wait_until(lambda: len(list(cluster.volume.glob("started-*"))) == 4)
    # Without a launcher the ssh sessions close, and the ranks become orphans themselves.
    launcher.remove()
    workers[0].wait_until(lambda: not workers[0].runs("sleep"))
    assert workers[0].runs("tfbert")
    second = cluster.start("launcher")
    second.wait_until(lambda: "still running" in second.log)
    second.signal(signal.SIGTERM)
    assert second.wait() == 143
    workers[0].signal(signal.SIGTERM)
    assert workers[0].wait() == 143
    assert sorted(path.name for path in cluster.volume.glob("saved-*")) == ["saved-0", "saved-1"]


@pytest.mark.parametrize("flags", [[], ["--min-workers", 2]])
def test_a_secret_reaches_the_ranks_and_no_command_line(cluster, cli, flags):
    cluster.secrets["bucket"] = {"AWS_SECRET_ACCESS_KEY": (value := "hush 'a' $(b) %s \\n\né"), "no-name": "hush"}
    own = ["--secret", "bucket", "--env", "LINGER=1", "--env", "HOROVOD_ARGS=--verbose", *flags]
    cluster.submit(printed(cli, *WITH_STAND_IN, *own, "--", *TRAIN))
    workers = cluster.start_workers()
    launcher = cluster.start("launcher")
    launcher.wait_until(lambda: sum(path.stat().st_size > 0 for path in cluster.volume.glob("started-*")) == 2)
    assert [rank["variables"]["AWS_SECRET_ACCESS_KEY"] for rank in noted(cluster)] == [value] * 2
    for pod in (launcher, *workers):
        assert "tfbert pretrain" in pod.command_lines()
        assert "hush" not in pod.command_lines() + pod.log


def test_the_multi_host_script_starts_ranks_over_ssh(cluster, cli):
    cluster.submit(printed(cli, *WITH_STAND_IN, "--", *TRAIN))
    cluster.start_workers()
    (cluster.volume / "Bob's (new) folder").mkdir()
    script = [ROOT / "scripts/multi-host", "/etc/mpi/hostfile", *TRAIN, *AWKWARD_FLAGS]
    launcher = cluster.start("launcher", ["env", "--chdir=Bob's (new) folder", "RETRIES=0", *script])
    assert launcher.wait() == 0, launcher.log
    assert [(rank["folder"], rank["arguments"]) for rank in noted(cluster)] == [
        ("/data/Bob's (new) folder", script[2:])
    ] * 2


def training(output, *flags):
    return [*command_for(Toy.at(".")), "--output", output, *flags]


def test_a_run_saves_when_a_worker_is_deleted_resumes_and_ends_when_one_is_killed(cluster, cli, shallow, made_once):
    unbroken = made_once("unbroken", lambda run: train_unbroken(shallow, run))
    Toy.write(cluster.volume, layers=1)
    run = cluster.volume / RUN
    # Only a signal causes a save.
    cluster.submit(printed(cli, "--cpus", 1, "--retries", 0, "--", *training(RUN, "--checkpoint-every", 0)))
    workers = cluster.start_workers()

    launcher = cluster.start("launcher")
    launcher.wait_until(lambda: steps_logged(run) >= 2)
    workers[0].signal(signal.SIGTERM)
    assert (workers[0].wait(), launcher.wait()) == (143, 143), launcher.log
    [saved] = steps_saved(run)
    assert saved == steps_logged(run) < STEPS
    workers[0] = cluster.start("worker-0")

    launcher = cluster.start("launcher")
    launcher.wait_until(lambda: steps_logged(run) >= saved + 3)
    workers[1].signal(signal.SIGKILL)
    assert launcher.wait() != 0
    workers[0].wait_until(lambda: not workers[0].runs("tfbert"))
    assert f"Resuming after step {saved}." in launcher.log
    assert_follows(run, unbroken, tolerance=0)


@pytest.mark.skipif(not IMAGE, reason="needs a built image: run scripts/check-image")
def test_the_image_tests_its_cluster_exports_and_has_its_extras(cluster, cli, shallow_model):
    shutil.copytree(shallow_model, cluster.volume / "model")
    cluster.submit(printed(cli, "--cpus", 1, "--", "doctor", "--self-test"))
    cluster.start_workers()
    export = ["tfbert", "export", "/data/model", "--output", "served"]
    for command in (
        None,
        export,
        ["env", "MLFLOW_DISABLE_TELEMETRY=true", "python", "-c", "import adlfs, gcsfs, mlflow, s3fs"],
    ):
        launcher = cluster.start("launcher", command)
        assert launcher.wait() == 0, launcher.log


def test_an_elastic_job_takes_a_lost_worker_back_and_saves_when_its_launcher_goes(cluster, cli):
    Toy.write(cluster.volume, layers=1)
    run = cluster.volume / "run"
    cluster.submit(printed(cli, "--cpus", 1, "--min-workers", 1, "--", *training("run", "--steps", 10**6)))
    workers = cluster.start_workers()
    launcher = cluster.start("launcher")

    def train_on(count):
        """Waits for a new step on so many workers."""
        since = steps_logged(run)
        launcher.wait_until(lambda: count in workers_logged(run)[since:])

    train_on(2)
    workers[0].signal(signal.SIGTERM)
    assert workers[0].wait() == 143
    train_on(1)
    workers[0] = cluster.start("worker-0")  # Under its old name, as the operator would.
    train_on(2)
    saved = steps_saved(run)[-1]
    launcher.signal(signal.SIGTERM)
    assert launcher.wait() != 0, launcher.log
    wait_until(lambda: steps_saved(run)[-1] > saved)
    wait_until(lambda: not any(worker.runs("tfbert") for worker in workers))
    assert [line["step"] for line in read_metrics(run)] == list(range(1, steps_saved(run)[-1] + 1))
