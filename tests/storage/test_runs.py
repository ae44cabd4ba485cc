"""Runs in a bucket."""

import json
import os
import random
import signal
import threading

import pytest

from tests.jobs import EAGERLY, Job, wait_until
from tests.storage.server import KEY_ID, SECRET, free_ports
from tests.support import assert_same_weights, read_metrics, read_weights, run_command, without_graphs
from tfbert import files
from tfbert.errors import TfbertError
from tfbert.remote_run import RemoteRun
from tfbert.run import callbacks
from tfbert.run_folder import sound_index
from tfbert.storage import Bucket
from tfbert.storage.lease import Lease

FLAGS = "--max-length 32 --steps 6 --total-batch-size 4 --num-buckets 1 --log-every 1 --checkpoint-every 2 --no-xla"
FLAGS += " --optimizer adamw --schedule wsd"
SMALLEST_PART = 5 * 2**20  # Of an upload to S3.


@pytest.fixture(scope="module")
def on_a_disk(shallow, made_once):
    def train(run):
        with without_graphs():
            run_command("pretrain", *shallow.flags(), "--eval", shallow.held_out, *FLAGS.split(), "--output", run)

    return made_once("beside-the-bucket", train)


@pytest.fixture
def command(s3, shallow):
    named = {"--train": shallow.train, "--eval": shallow.held_out, "--vocab": shallow.vocab, "--model": shallow.config}
    inputs = [word for flag, path in named.items() for word in (flag, s3.put(f"data/{path.name}", path))]
    return ["pretrain", *inputs, *FLAGS.split(), "--output", s3 / "run"]


@pytest.fixture
def after_step(monkeypatch):
    """A dict from steps to what is to happen once before their checkpoints."""
    actions, usual = {}, callbacks.Checkpointer.after_step

    def acting(self, step, logs):
        actions.pop(step, lambda: None)()
        usual(self, step, logs)

    monkeypatch.setattr(callbacks.Checkpointer, "after_step", acting)
    return actions


def terminate():
    os.kill(os.getpid(), signal.SIGTERM)


def assert_same_run(s3, expected, folder):
    found = s3.download("run", folder)
    assert_same_weights(read_weights(found), read_weights(expected), tolerance=0)
    assert [line["loss"] for line in read_metrics(found)] == [line["loss"] for line in read_metrics(expected)]
    return found


def test_sigterm_waits_for_the_upload_and_an_empty_disk_resumes(
    s3, cli, command, on_a_disk, after_step, eagerly, tmp_path
):
    after_step[3] = terminate
    stopped = cli(*command)
    assert (stopped.code, s3.checkpoints()) == (143, [2, 3]), stopped.err
    s3.wipe_disk()
    assert RemoteRun(s3 / "run").saved_steps() == (2, 3)
    resumed = cli(*command)
    assert (resumed.code, "Resuming after step 3" in resumed.err) == (0, True), resumed.err
    assert "Preparing" not in resumed.err
    assert "Waiting" not in resumed.err
    assert f"The model is in {s3 / 'run/model'}" in resumed.err
    found = assert_same_run(s3, on_a_disk, tmp_path / "copy")
    assert s3.checkpoints() == sorted(int(path.name[5:]) for path in on_a_disk.glob("checkpoints/*"))
    assert all(map(sound_index, found.glob("checkpoints/*")))
    written = stopped.err + resumed.err + "".join(p.read_text("latin-1") for p in found.rglob("*") if p.is_file())
    assert not [secret for secret in (KEY_ID, SECRET, str(tmp_path)) if secret in written]

    puts = [key for key in s3.proxy.keys("PUT") if "/run/" in key]
    for folder, manifest in (("step-00000006/", "checkpoint.json"), ("run/model/", "config.json")):
        assert [key for key in puts if folder in key][-1].endswith(manifest)
    assert next(key for key in s3.proxy.keys("DELETE") if "step-00000002" in key).endswith("checkpoint.json")

    s3.wipe_disk()
    assert "has finished" in cli(*command).err
    cli(*command, "--seed", 1).assert_refused(s3 / "run", "--seed was 0")


def test_a_run_from_a_disk_is_made_longer_in_a_bucket(s3, cli, command, shallow, on_a_disk, eagerly, tmp_path):
    s3.put("run", on_a_disk)
    assert cli(*command, "--steps", 8).code == 0
    longer = tmp_path / "longer"
    s3.download("run", found := tmp_path / "copy")
    assert cli(*command, "--steps", 8, "--output", longer).code == 0
    assert_same_run(s3, longer, found)
    assert "model_is_of_shorter_run" not in json.loads(s3.read("run/run.json"))


def test_steps_go_on_while_the_store_hangs_and_no_checkpoint_is_lost(
    s3, cli, command, on_a_disk, after_step, eagerly, tmp_path
):
    answers, seen = threading.Event(), []

    def hang():
        wait_until(lambda: s3.checkpoints() == [1])
        s3.proxy.fault = lambda method, key: None if answers.wait(600) else 500

    after_step.update({2: hang, 6: lambda: (seen.append(s3.checkpoints()), answers.set())})
    outcome = cli(*command, "--checkpoint-every", 1, "--keep-checkpoints", 1)
    assert (outcome.code, seen) == (0, [[1]]), outcome.err
    assert_same_run(s3, on_a_disk, tmp_path / "copy")


def test_a_store_that_fails_at_the_end_fails_the_run_and_loses_nothing(
    s3, cli, command, on_a_disk, impatient, after_step, eagerly, tmp_path
):
    def fail():
        wait_until(lambda: s3.checkpoints() == [2])
        s3.proxy.fault = lambda method, key: 500 if method == "PUT" and "trainer.safetensors" in key else None

    after_step[3] = fail
    failed = cli(*command, "--keep-checkpoints", 1)
    assert (failed.code, "keeps failing" in failed.err, s3.checkpoints()) == (75, True, [2]), failed.err
    s3.proxy.passed.clear()
    s3.proxy.fault = lambda method, key: 500 if s3.proxy.keys("PUT") and "lease" not in key else None
    assert cli(*command, "--keep-checkpoints", 1).code == 75  # It had the lease, and then failed too.
    s3.proxy.fault = lambda method, key: None
    assert "Resuming after step 6" in cli(*command, "--keep-checkpoints", 1).err
    assert_same_run(s3, on_a_disk, tmp_path / "copy")


def test_random_faults_change_nothing(s3, cli, command, on_a_disk, eagerly, tmp_path):
    draw = random.Random(0)
    s3.proxy.fault = lambda method, key: draw.choice([503, 500, "drop", "lose", "cut"]) if draw.random() < 0.1 else None
    outcome = cli(*command)
    assert outcome.code == 0, outcome.err
    assert_same_run(s3, on_a_disk, tmp_path / "copy")


def test_half_a_checkpoint_counts_as_none(s3, cli, command, on_a_disk, eagerly, tmp_path):
    s3.put("run", on_a_disk)
    s3.delete("run/model/config.json"), s3.delete("run/checkpoints/step-00000006/checkpoint.json")
    s3.put("run/checkpoints/step-00000006/model.safetensors", b"half"), s3.put("run/notes.txt", b"mine")
    s3.put("run/checkpoints/step-00000009/config.json", b"{}")
    outcome = cli(*command)
    assert (outcome.code, "Resuming after step" in outcome.err, "damaged" in outcome.err) == (0, True, False), (
        outcome.err
    )
    found = assert_same_run(s3, on_a_disk, tmp_path / "copy")
    assert all(map(sound_index, found.glob("checkpoints/*")))
    assert s3.read("run/notes.txt") == b"mine"


def test_another_tools_folder_is_left_alone(s3, cli, command):
    s3.put("run/model/weights.bin", b"theirs")
    cli(*command).assert_refused("no run.json")
    s3.put("run/run.json", b"{}")
    cli(*command).assert_refused("not the record of a tfbert run")
    assert s3.read("run/model/weights.bin") == b"theirs"
    cli(*command, "--output", s3 / "data/run", "--train", s3 / "data").assert_refused("would be read as data")


def test_a_run_whose_folder_was_deleted_starts_over_on_the_same_disk(s3):
    (run := RemoteRun(s3 / "run")).claim()
    for name in ("run.json", "checkpoints/.step-00000004.0000abcd.partial/a", "model/.b.0000abcd.partial"):
        files.write_text(run.path / name, "{}")
    run.release()
    s3.delete("run")
    run.claim()
    assert (run.has_progress, run.record.exists()) == (False, False)
    run.release()


def test_a_stop_sends_the_newest_checkpoint_before_those_that_have_waited(s3):
    (run := RemoteRun(s3 / "run")).claim()
    is_held, goes_on = threading.Event(), threading.Event()
    s3.proxy.fault = lambda method, key: None if "step-" not in key or is_held.set() or goes_on.wait(600) else 500

    def save(*steps):
        for step in steps:
            files.write_json(run.checkpoints / f"step-{step:08d}/checkpoint.json", {"standing": {"best_step": 3}})

    save(1, 2), run.send(), is_held.wait(600)
    save(3, 4, 5), run.send(), goes_on.set(), run.flush(), run.release()
    assert [int(key.split("step-")[1][:8]) for key in s3.proxy.keys("PUT") if "step-" in key] == [2, 3, 5, 4, 1]


@pytest.fixture
def uploading(s3, monkeypatch):
    """A run whose checkpoint has more parts on their way than a client has connections, until the event is set."""
    monkeypatch.setenv("TFBERT_LEASE_SECONDS", "2")
    monkeypatch.setattr("s3fs.core.calculate_chunksize", lambda *_, **__: SMALLEST_PART)
    (run := RemoteRun(s3 / "run")).claim()
    held, goes_on = [], threading.Event()

    def slow_link(method, key):
        if "partNumber" in key:
            held.append(key)
            goes_on.wait(600)

    s3.proxy.fault = slow_link
    files.write_json(index := run.checkpoints / "step-00000001/checkpoint.json", {})
    for name in ("model.safetensors", "state.safetensors"):
        index.with_name(name).write_bytes(bytes(5 * SMALLEST_PART + 1))
    run.send()
    wait_until(lambda: len(held) >= 10)
    yield run, goes_on
    goes_on.set()
    run.release()


def uploads_begun(s3):
    return len([key for key in s3.proxy.keys("POST") if key.endswith("?uploads")])


def test_the_lease_does_not_wait_behind_data(s3, uploading):
    run, goes_on = uploading
    before = run._lease._number
    wait_until(lambda: run._lease._number > before + 3 or not run._lease.is_valid())
    assert run._lease._number > before + 3
    goes_on.set()
    run.flush()
    assert (s3.checkpoints(), uploads_begun(s3)) == ([1], 2)


def test_an_upload_outlasts_a_lease_that_has_only_run_out(s3, uploading):
    run, goes_on = uploading
    with run._lease._writing:  # As if a renewal got no answer.
        wait_until(lambda: not run._lease.is_valid())
        goes_on.set()
        wait_until(lambda: any("partNumber" in key for key in s3.proxy.keys("PUT")))
        assert not [key for key in s3.proxy.keys("POST") if "uploadId" in key]  # None is completed meanwhile.
    run.flush()
    assert (s3.checkpoints(), uploads_begun(s3)) == ([1], 2)


def test_an_upload_ends_with_a_lease_that_is_lost(s3, uploading):
    run, goes_on = uploading
    other = Lease(Bucket(s3 / "run/.lease", urgent=True), "the run")
    with run._lease._writing:
        assert other.acquire(60)
        goes_on.set()
    with pytest.raises(TfbertError, match="taken over"):
        run.flush()
    other.release()
    assert not s3.names("run/checkpoints")


def test_a_second_job_is_kept_out(s3, cli, command, tmp_path, monkeypatch):
    with monkeypatch.context() as elsewhere:
        elsewhere.setenv("TFBERT_CACHE", str(tmp_path / "other-host"))
        (first := RemoteRun(s3 / "run")).claim()
    cli(*command).assert_refused(f"Another job is running in {s3 / 'run'}")
    first.release()


@pytest.mark.cluster
def test_a_frozen_job_is_taken_over_and_then_writes_nothing(s3, cli, command, on_a_disk, eagerly, tmp_path):
    (brake := tmp_path / "brake").touch()
    own = {"TFBERT_CACHE": str(tmp_path / "other-host"), "BRAKE": str(brake), **EAGERLY}
    with Job(["-m", "tests.unruly", "waits-after-step-3", *command], environment=own) as job:
        job.wait_for(lambda: s3.checkpoints() == [2], pause=0.2)
        job.process.send_signal(signal.SIGSTOP)
        outcome = cli(*command)
        assert (outcome.code, "Resuming after step 2" in outcome.err) == (0, True), outcome.err
        s3.proxy.passed.clear()
        job.process.send_signal(signal.SIGCONT)
        brake.unlink()
        frozen = job.outcome()
    assert (frozen.code, "taken over" in frozen.err) == (1, True), frozen.err
    assert not [key for method, key in s3.proxy.passed if method in ("PUT", "DELETE") and ".lease" not in key]
    assert_same_run(s3, on_a_disk, tmp_path / "copy")


def as_hosts(tmp_path, command_of):
    """Two ranks, each with a cache of its own."""
    cluster = {"worker": [f"127.0.0.1:{port}" for port in free_ports(2)]}

    def start(rank):
        own = {"TF_CONFIG": json.dumps({"cluster": cluster, "task": {"type": "worker", "index": rank}}), **EAGERLY}
        return Job(
            ["-m", "tests.unruly", "none", *command_of(rank)],
            environment=own | {"TFBERT_CACHE": f"{tmp_path}/host-{rank}"},
        )

    with start(0) as first, start(1) as second:
        outcomes = first.outcome(), second.outcome()
    assert [outcome.code for outcome in outcomes] == [0, 0], outcomes


@pytest.mark.cluster
def test_hosts_with_nothing_in_common_but_the_bucket(s3, command, on_a_disk, tmp_path):
    as_hosts(tmp_path, lambda rank: command)
    assert_same_weights(read_weights(s3.download("run", tmp_path / "copy")), read_weights(on_a_disk), tolerance=1e-5)
    assert len([name for name in s3.names("run/cache") if name.endswith("store.json")]) == 2


@pytest.mark.cluster
def test_hosts_with_no_shared_disk_need_only_their_own_copies_of_the_data(shallow, on_a_disk, tmp_path):
    def command_of(rank):
        (folder := tmp_path / f"host-{rank}").mkdir()
        toy = type(shallow).write(folder, layers=1)
        return ["pretrain", *toy.flags(), "--eval", toy.held_out, *FLAGS.split(), "--output", folder / "run"]

    as_hosts(tmp_path, command_of)
    assert_same_weights(read_weights(tmp_path / "host-0/run"), read_weights(on_a_disk), tolerance=1e-5)
    assert not (tmp_path / "host-1/run").exists()
