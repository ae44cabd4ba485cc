"""Prepared stores in a bucket."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.corpora import documents_in, examples_of, write_documents
from tests.support import assert_same_weights, read_metrics, read_weights, toy_text
from tfbert import urls
from tfbert.data import Store, shelf
from tfbert.data.store import Shard
from tfbert.distributed import launcher
from tfbert.storage import copies

TEXTS = toy_text(1500, sentences=(2, 6)).split("\n\n")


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
            return (Shard(piece, {}) for piece in work.map(make, range(12), str, ahead=6))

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
    monkeypatch.setattr(shelf, "PATIENCE", 0.05)
    examples, made = prepare_on(0)
    assert examples == sorted(made) == [*range(12)]


def shards_in(s3):
    return [key for key in s3.proxy.keys("GET") if "/shards/" in key and "?" not in key]


def local_shards():
    return list((urls.copies_folder() / "shards").iterdir())


def test_hosts_read_their_own_ranges_of_a_corpus_in_a_bucket(s3, small_parts, tmp_path, monkeypatch):
    path = write_documents(tmp_path / "texts/a.jsonl", TEXTS[:400])
    (tmp_path / "texts/b.csv").write_text("".join(f'"{text}"\n' for text in ["text", *TEXTS[400:410]]))
    expected = examples_of(path.parent, tmp_path / "cache")
    url, rank, ranges, read_range = s3.put("texts", path.parent), threading.local(), [], copies.read_range
    monkeypatch.setattr(launcher, "launched_as", lambda: (rank.number, 3))
    monkeypatch.setattr("tfbert.tasks.pretraining.corpus._SLOW_BYTES", 1)  # So that a toy's parts are waited for.
    monkeypatch.setattr(copies, "read_range", lambda *given: ranges.append(given[2] - given[1]) or read_range(*given))

    def on_host(number):
        rank.number = number
        return examples_of(url, s3 / "cache")

    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(on_host, range(3)))
    assert {examples.store.fingerprint for examples in found} == {expected.store.fingerprint}
    assert documents_in(found[0]) == documents_in(expected)
    assert sum(ranges) < 1.2 * path.stat().st_size
    assert not [file for file in urls.fetched_copy(url).rglob("*") if file.is_file()]


def test_a_host_reads_no_corpus_whose_store_is_there_and_mends_a_shard(s3):
    for number in range(3):
        s3.put(f"corpus/{number}.txt", toy_text(300, number).encode())

    def prepare():
        s3.wipe_disk(), s3.proxy.passed.clear()
        store = examples_of(s3 / "corpus", s3 / "cache").store
        return store.fingerprint, len({key for key in s3.proxy.keys("GET") if key.endswith(".txt")})

    fingerprint, fetched = prepare()
    assert (fetched, prepare()) == (3, (fingerprint, 1))  # The start of the first tells text from TFRecords.
    [shard] = [name for name in s3.names() if "/shards/" in name]
    sound = s3.read(shard)
    s3.put(shard, sound[:-1] + b"?")
    assert (prepare(), s3.read(shard)) == ((fingerprint, 1), sound)
    s3.put("corpus/2.txt", toy_text(300, 9).encode())
    assert prepare()[0] != fingerprint


def test_shards_are_fetched_ahead_once_and_dropped_again(s3, small_parts, tmp_path):
    path = write_documents(tmp_path / "a.jsonl", TEXTS)
    on_disk = examples_of(path, tmp_path / "cache")
    sizes = [file.stat().st_size for file in (tmp_path / "cache").rglob("shards/*")]
    limit = 11 * max(sizes)  # Three windows and two shards, as one rank fetches while the other is behind.
    assert sum(sizes) > 2 * limit
    ranks = [examples_of(path, s3 / "cache", local_cache_gb=limit / 1e9) for _ in range(2)]
    assert not shards_in(s3)

    for number, positions in enumerate(np.array_split(np.arange(len(on_disk.store)), 80)):
        ids = on_disk.shuffled(positions, 0, 0)
        for examples in ranks:
            np.testing.assert_equal(examples.shuffled(positions, 0, 0), ids)
            for thread in threading.enumerate():
                if thread.name == "shards ahead":
                    thread.join()
            fetched = len(shards_in(s3))
            np.testing.assert_equal(examples.load(ids, 32, 0), on_disk.load(ids, 32, 0))
            assert len(shards_in(s3)) == fetched or number < 2
        assert sum(file.stat().st_size for file in local_shards()) <= limit
    assert len(sizes) <= len(shards_in(s3)) <= len(sizes) + 3  # With the first window of the next epoch.

    expected = documents_in(on_disk)
    del examples, ranks
    for file in local_shards():
        content = file.read_bytes()
        file.unlink()
        file.write_bytes(content[:-1] + b"?")
    assert documents_in(examples_of(path, s3 / "cache")) == expected


def test_a_run_outlasts_a_lost_shard_and_an_outage_to_the_same_bits(
    s3, cli, shallow, small_parts, eagerly, impatient, tmp_path, monkeypatch
):
    monkeypatch.setattr("tfbert.data.plan.WINDOW", 1)
    path = write_documents(tmp_path / "a.jsonl", TEXTS[:400])
    command = ["pretrain", *shallow.flags()[2:], "--train", path, "--total-batch-size", 100, "--batching", "pack"]
    command += ["--steps", 6, "--checkpoint-every", 1, "--log-every", 1, "--local-cache-gb", 0]
    assert cli(*command, "--cache-dir", tmp_path / "cache", "--output", tmp_path / "expected").code == 0
    command += ["--cache-dir", s3 / "cache", "--output", tmp_path / "run"]
    assert cli("prepare", *command[1:]).code == 0
    [sampled] = shards_in(s3)
    names = [name for name in s3.names() if "/shards/" in name and not sampled.endswith(name)]

    s3.proxy.fault = lambda method, key: 503 if "/shards/" in key and key != sampled else None
    outcome = cli(*command)
    assert (outcome.code, "keeps failing" in outcome.err, "Traceback" in outcome.err) == (75, True, False), outcome.err
    s3.proxy.fault = lambda method, key: None
    for name in names:
        s3.delete(name)
    cli(*command).assert_refused("is damaged at s3://", "The same command")
    shutil.rmtree(urls.copies_folder() / "shards")
    outcome = cli(*command)
    assert outcome.code == 0, outcome.err
    assert_same_weights(read_weights(tmp_path / "run"), read_weights(tmp_path / "expected"), tolerance=0)
    assert len(read_metrics(tmp_path / "run")) == 6
