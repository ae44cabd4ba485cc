"""URLs as input, and a store that misbehaves."""

import importlib.util
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.jobs import wait_until
from tests.storage.server import KEY_ID, SECRET
from tests.support import CONFIG, VOCABULARY
from tfbert import urls
from tfbert.errors import StorageError, TfbertError, UserError
from tfbert.modeling import BertEncoder, ModelFolder, save_model
from tfbert.storage import Bucket, check_url
from tfbert.storage.bucket import request
from tfbert.storage.lease import Lease
from tfbert.storage.paths import find_files

TREE = ["a.txt", "a/b.txt", "a b/é#1+%20.txt", "a-b/c.json", "c/d/e.txt", "c/.hidden", "c/Thumbs.db", "x[1].txt"]


@pytest.mark.parametrize("pattern", ["", "/", "/a.txt", "/a*", "/*/*.txt", "/**/*.txt", "/c", "/?.txt", "/x[1].txt"])
def test_a_url_finds_what_the_same_path_does_on_a_disk(s3, tmp_path, pattern):
    for name in TREE:
        (path := tmp_path / "data" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(name)
    url = s3.put("data", tmp_path / "data")
    found, expected = find_files(url + pattern), find_files(f"{tmp_path}/data{pattern}")
    assert [path.read_text() for path in found] == [path.read_text() for path in expected]
    assert [urls.url_of(path) for path in found] == [f"{url}/{path.read_text()}" for path in expected]


def test_only_what_has_changed_is_fetched_again(s3):
    url = s3.put("data/a.txt", b"one")[:-6]
    s3.put("data/b.txt", b"two"), s3.put("data/c.txt", b"three")
    first = find_files(url)
    s3.put("data/b.txt", b"TWO"), s3.delete("data/c.txt"), s3.proxy.passed.clear()
    assert [path.read_text() for path in find_files(url)] == ["one", "TWO"]
    assert {key.rpartition("/")[2] for key in s3.proxy.keys("GET") if key.endswith(".txt")} == {"b.txt"}
    assert not first[2].exists()
    with pytest.raises(UserError, match="No file matches 's3://"):
        find_files(s3 / "nothing")


@pytest.mark.parametrize("fault", [503, 500, "drop", "lose", "cut"])
def test_passing_faults_are_outlasted(s3, monkeypatch, tmp_path, fault):
    monkeypatch.setattr("s3fs.S3FileSystem.retries", 1)
    s3.put("data/a.txt", content := bytes(range(256)) * 99)
    counts = {method: itertools.count() for method in ("GET", "PUT", "HEAD", "DELETE")}
    s3.proxy.fault = lambda method, key: fault if next(counts[method]) in (0, 2) else None
    [path] = find_files(s3 / "data")
    (bucket := Bucket(s3 / "out")).upload(path, "b.txt")
    assert bucket.create("c", b"mine") == bucket.create("c", b"theirs") == b"mine"
    assert s3.read("out/b.txt") == content


@pytest.mark.parametrize(("fault", "kind", "code"), [(500, StorageError, 75), (403, UserError, 2)])
def test_a_lasting_fault_is_one_message_without_credentials(s3, impatient, cli, fault, kind, code):
    s3.proxy.fault = lambda method, key: fault
    with pytest.raises(kind, match=r"for \*\*\*, \*\*\*"):
        Bucket(s3 / "a").write("b", b"")
    outcome = cli("vocab", "--train", s3 / "texts", "--size", 99, "--output", s3 / "vocab.txt")
    assert (outcome.code, outcome.err.count("Error:"), s3 / "texts" in outcome.err) == (code, 1, True)
    assert SECRET not in outcome.err
    assert KEY_ID not in outcome.err


@pytest.mark.parametrize(
    "error", [OSError("Forbidden: b/a"), type("HttpResponseError", (Exception,), {"status_code": 403})()]
)
def test_the_other_stores_words_for_a_refusal_are_not_tried_again(error):
    def action():
        raise error

    with pytest.raises(UserError, match="is refused"):
        request("gs://b/a", action)


def test_a_url_never_becomes_a_local_folder(s3, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_model(s3 / "model", BertEncoder(CONFIG), CONFIG, VOCABULARY)
    assert ModelFolder.find(s3 / "model").vocabulary().tokens == VOCABULARY.tokens
    with pytest.raises(UserError, match="on a disk"):
        VOCABULARY.save_tokens(Path(s3 / "vocab.txt"))
    assert not (tmp_path / "s3:").exists()
    monkeypatch.setenv("TFBERT_CACHE", "s3://me:hush@b/cache")
    (outcome := cli("doctor")).assert_refused("password")
    assert "hush" not in outcome.out + outcome.err


def test_the_real_server_refuses_a_wrong_key_at_once(s3, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "another-secret")
    with pytest.raises(UserError, match="credentials"):
        find_files(s3 / "texts")


@pytest.mark.parametrize(
    ("url", "words"),
    [
        ("s3://me:hush@bucket/a", "password"),
        ("s3://me:hu/sh@bucket/a", "password"),
        ("az://box/a?sv=1&sig=hush", "query"),
        ("https://me:hush@example.com/a", "not https://"),
        ("s3://bucket/../a", "no empty part"),
        ("s3://", "bucket's name"),
        ("s3://bucket/a", "pip install s3fs"),
        ("gs://bucket/a", "pip install gcsfs"),
        ("az://box/a", "pip install adlfs"),
    ],
)
def test_a_url_that_cannot_work_is_refused(monkeypatch, url, words):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(UserError, match=words) as refusal:
        check_url(url)
    assert "hu" not in str(refusal.value)


def lease_at(s3):
    return Lease(Bucket(s3 / "lease", urgent=True), "the run")


@pytest.mark.parametrize("conditions", ["kept", "ignored"])
def test_of_eight_jobs_one_gets_the_lease_and_the_next_need_not_wait(s3, caplog, monkeypatch, conditions):
    if conditions == "ignored":
        monkeypatch.setenv("TFBERT_LEASE_SECONDS", "12")
        all_have_looked, callers = threading.Barrier(8), itertools.count()

        def overwrite(bucket, name, content):
            if next(callers) < 8:
                all_have_looked.wait()
            bucket.write(name, content)
            return content

        monkeypatch.setattr(Bucket, "create", overwrite)
    leases = [lease_at(s3) for _ in range(8)]
    with ThreadPoolExecutor(8) as pool:
        [winner] = itertools.compress(leases, [*pool.map(Lease.acquire, leases)])
    winner.release()
    caplog.clear()
    caplog.set_level("INFO", "tfbert")
    later = lease_at(s3)
    assert later.acquire()
    assert "Waiting" not in caplog.text
    later.release()
    assert len(s3.names("lease")) == 1


def test_a_lease_that_is_not_renewed_passes_on_and_its_holder_writes_no_more(s3, monkeypatch):
    monkeypatch.setenv("TFBERT_LEASE_SECONDS", "2")
    first, second, thaws = lease_at(s3), lease_at(s3), threading.Event()
    assert first.acquire()
    bucket = Bucket(s3 / "run", first.require)
    bucket.write("early", b"")
    with first._writing:  # As if its process were frozen.
        threading.Thread(target=lambda: second.acquire(60) and thaws.set()).start()
        wait_until(thaws.is_set)
        assert not first.is_valid()
        taken_at = second._number
        wait_until(lambda: second._number > taken_at + 1)  # The number that the first will try is free again.
    with pytest.raises(TfbertError, match="taken over"):
        bucket.write("late", b"")
    second.require()
    second.release()
    assert s3.names("run") == ["early"]


def test_a_lease_outlasts_an_outage_in_which_nobody_took_it(s3, impatient, monkeypatch):
    monkeypatch.setenv("TFBERT_LEASE_SECONDS", "2")
    lease = lease_at(s3)
    assert lease.acquire()
    s3.proxy.fault = lambda method, key: "lose" if method == "PUT" else 500
    wait_until(lambda: not lease.is_valid())
    s3.proxy.fault = lambda method, key: None
    wait_until(lease.is_valid)
    lease.release()
