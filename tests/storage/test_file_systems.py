"""File systems that lack what a local disk has. The system calls fail here as their manuals say."""

import errno
import fcntl
import os
import shutil
import stat
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import s3fs

from tfbert import files, locks
from tfbert.data import Store
from tfbert.data.store import Shard
from tfbert.distributed import LocalCommunicator
from tfbert.errors import UserError
from tfbert.run import file_systems
from tfbert.run_folder import RunFolder

SHARD = Shard({"lengths": np.array([3], np.int32)}, {})


def failing(number):
    def call(*_, **__):
        raise OSError(number, os.strerror(number))

    return call


@pytest.fixture
def pretrain(cli, shallow, tmp_path, eagerly):
    flags = ["--steps", 1, "--num-buckets", 1, "--cache-dir", tmp_path / "cache", "--output", tmp_path / "run"]
    return lambda: cli("pretrain", *shallow.flags(), *flags)


@pytest.fixture
def no_flock(monkeypatch):
    monkeypatch.setattr(fcntl, "flock", failing(errno.ENOSYS))
    monkeypatch.setenv("TFBERT_LEASE_SECONDS", "2")
    yield
    locks.has_flock.cache_clear()


def test_a_host_that_does_not_see_a_published_store_leaves_it_in_place(tmp_path, monkeypatch):
    first = Store.prepare([], "recipe", lambda _: [SHARD], tmp_path)
    inode, exists, builds = (first.folder / "store.json").stat().st_ino, Path.exists, []
    monkeypatch.setattr(Path, "exists", lambda path: path != first.folder and exists(path))
    monkeypatch.setattr(files, "is_listed", lambda path: False)
    second = Store.prepare([], "recipe", lambda _: builds.append(1) or [SHARD], tmp_path)
    assert (builds, len(second), (second.folder / "store.json").stat().st_ino) == ([1], 1, inode)


def test_without_working_locks_two_writers_both_get_the_store(tmp_path, no_flock):
    both, first_is_done = threading.Barrier(2), threading.Event()

    def prepare(is_slow):
        def build(_):
            yield SHARD
            both.wait(600)
            assert not is_slow or first_is_done.wait(600)
            yield SHARD

        store = Store.prepare([], "recipe", build, tmp_path)
        first_is_done.set()
        return len(store)

    with ThreadPoolExecutor(2) as pool:
        assert [*pool.map(prepare, [False, True])] == [2, 2]
    assert len([*(tmp_path / "stores").iterdir()]) == 1


def test_a_run_needs_no_chmod_no_sync_of_folders_and_no_flock(pretrain, monkeypatch, no_flock):
    fsync = os.fsync
    monkeypatch.setattr(os, "chmod", failing(errno.EPERM))
    monkeypatch.setattr(
        os, "fsync", lambda n: (failing(errno.EINVAL) if stat.S_ISDIR(os.fstat(n).st_mode) else fsync)(n)
    )
    outcome = pretrain()
    assert (outcome.code, outcome.err.count("has no file locks"), "-o flock" in outcome.err) == (0, 2, True), (
        outcome.err
    )


def test_without_flock_a_live_job_keeps_its_run_and_a_killed_one_does_not(tmp_path, no_flock):
    (first := RunFolder(tmp_path / "run")).claim()
    with pytest.raises(UserError, match="Another job"):
        RunFolder(tmp_path / "run").claim()
    with first._lease._writing:
        shutil.copytree(tmp_path / "run", tmp_path / "killed")
    first.release()
    (second := RunFolder(tmp_path / "killed")).claim()
    assert second._lease.is_valid()
    second.release()


def test_a_mounted_bucket_is_refused_before_any_work(pretrain, monkeypatch):
    monkeypatch.setattr(os, "rename", failing(errno.ENOSYS))
    (outcome := pretrain()).assert_refused("cannot rename a folder", "s3://")
    assert "Preparing" not in outcome.err


class Threads(LocalCommunicator):
    size = 2

    def __init__(self, rank, values, barrier):
        self.rank, self._values, self._barrier = rank, values, barrier

    def gather(self, value):
        self._values[self.rank] = value
        self._barrier.wait(600)
        values = list(self._values)
        self._barrier.wait(600)
        return values


@pytest.mark.parametrize(("are_local", "status"), [(False, "ok"), (True, "missing")])
def test_locks_that_hold_on_one_host_alone_are_found(tmp_path, monkeypatch, are_local, status):
    if are_local:
        monkeypatch.setattr(fcntl, "flock", lambda *_: None)
    shared = [None, None], threading.Barrier(2)
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(
            lambda rank: file_systems.probe(Threads(rank, *shared), file_systems.RUN, tmp_path), range(2)
        )
    assert (first, first.status, "only on their own host" in first.detail) == (second, status, are_local)
    assert not [*tmp_path.iterdir()]


def test_a_bucket_is_probed(s3, impatient, monkeypatch):
    def probe():
        return file_systems.probe_bucket(LocalCommunicator(), file_systems.RUN, s3 / "runs").status

    assert (probe(), s3.names()) == ("ok", [])
    s3.proxy.fault = lambda method, key: 403 if method == "DELETE" else None
    assert probe() == "broken"
    s3.proxy.fault = lambda method, key: None
    call = s3fs.S3FileSystem._call_s3
    monkeypatch.setattr(s3fs.S3FileSystem, "_call_s3", lambda *given, IfNoneMatch=None, **more: call(*given, **more))
    assert probe() == "ok"  # The lease does without conditional writes.
