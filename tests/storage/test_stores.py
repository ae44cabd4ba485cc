"""Prepared stores in a bucket."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.support import VOCABULARY, toy_text
from tfbert import urls
from tfbert.data import Store, shared_work
from tfbert.data.store import Shard
from tfbert.distributed import launcher
from tfbert.tasks import Pretraining


@pytest.fixture
def prepare_on(s3, tmp_path, monkeypatch):
    """Each thread is a host. Gives the store's examples, and the pieces that this host has made."""
    host = threading.local()
    monkeypatch.setattr(launcher, "launched_as", lambda: (host.rank, 3))
    monkeypatch.setattr(urls, "local_cache", lambda: tmp_path / f"host-{getattr(host, 'rank', 0)}")

    def prepare(rank):
        host.rank, made = rank, []

        def make(number):
            made.append(number)
            return {"lengths": np.array([number], np.int32)}

        def build(work):
            return (Shard(piece, {}) for piece in work.map(make, range(12), str, ahead=4))

        store = Store.prepare([], "recipe", build, s3 / "cache", shared=True)
        return store.lengths(np.arange(len(store))).tolist(), made

    return prepare


def test_hosts_split_the_work_and_a_late_one_fetches_the_store(s3, prepare_on, tmp_path):
    with ThreadPoolExecutor(3) as pool:
        found = [*pool.map(prepare_on, range(3))]
    assert found == [([*range(12)], [*range(rank, 12, 3)]) for rank in range(3)]
    assert not [name for name in s3.names() if "pieces" in name]
    assert prepare_on(7) == ([*range(12)], [])


def test_the_share_of_a_host_that_never_comes_is_made_by_another(prepare_on, monkeypatch):
    monkeypatch.setattr(shared_work, "_PATIENCE", 0.2)
    examples, made = prepare_on(0)
    assert examples == sorted(made) == [*range(12)]


def test_a_host_fetches_no_corpus_whose_store_is_there(s3, caplog):
    for number in range(3):
        s3.put(f"corpus/{number}.txt", toy_text(300, number).encode())

    def prepare():
        s3.wipe_disk(), s3.proxy.passed.clear()
        store = Pretraining().examples(s3 / "corpus", VOCABULARY, 32, cache=s3 / "cache").store
        return store.fingerprint, len({key for key in s3.proxy.keys("GET") if key.endswith(".txt")})

    fingerprint, fetched = prepare()
    assert (fetched, prepare()) == (3, (fingerprint, 1))  # The first gives the columns and a sample.
    [shard] = [name for name in s3.names() if "shard" in name]
    sound = s3.read(shard)
    s3.put(shard, sound[:-1] + b"?")
    assert (prepare(), s3.read(shard)) == ((fingerprint, 3), sound)
    s3.put("corpus/2.txt", toy_text(300, 9).encode())
    assert prepare()[0] != fingerprint
