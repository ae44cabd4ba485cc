"""Versions that come and go under a running server."""

import contextlib
import json
import os
import shutil
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

import tfbert
from tests.jobs import wait_until
from tests.server.clients import ask, metrics
from tfbert.server import watcher
from tfbert.server.versions import Versions

KEYS = {"classify": "probabilities", "tag": "count"}


def place(export, target):
    shutil.copytree(export, target.with_name(".new")).rename(target)


def states(url):
    return {one["version"]: one["state"] for one in ask(url, "/v1/models/toy").content["model_version_status"]}


@contextlib.contextmanager
def asking_all_the_while(url):
    """Gives a list of each reply's version and content."""
    replies, has_ended = [], threading.Event()

    def keep_asking():
        while not has_ended.wait(0.02):
            reply = ask(url, "/v1/models/toy:predict", {"instances": ["ba bax be"]})
            assert reply.status == 200
            replies.append((int(reply.headers["X-Model-Version"]), reply.content["predictions"][0]))

    with ThreadPoolExecutor(2) as pool:
        futures = [pool.submit(keep_asking) for _ in range(2)]
        try:
            yield replies
        finally:
            has_ended.set()
    for future in futures:
        future.result()


def test_a_new_version_goes_live_without_a_lost_request_and_a_broken_one_does_not(exported, tmp_path, monkeypatch):
    loaded, load = weakref.WeakSet(), watcher.Export
    monkeypatch.setattr(watcher, "Export", lambda *given: loaded.add(version := load(*given)) or version)
    place(exported("classify"), tmp_path / "9")
    with tfbert.serve(tmp_path, port=0, name="toy", poll_seconds=0.05) as url, asking_all_the_while(url) as replies:
        shutil.copytree(exported("tag"), tmp_path / ".new")
        os.truncate(tmp_path / ".new/assets.extra/model.onnx", 99)  # As during a slow copy.
        (tmp_path / ".new").rename(tmp_path / "10")
        wait_until(lambda: states(url) == {"10": "END", "9": "AVAILABLE"})
        [broken] = ask(url, "/v1/models/toy/versions/10").content["model_version_status"]
        assert "model.onnx is not the file" in broken["status"]["error_message"]
        assert metrics(url)["tfbert_broken_versions"] == 1

        shutil.copy(exported("tag") / "assets.extra/model.onnx", tmp_path / "10/assets.extra")
        wait_until(lambda: replies and replies[-1][0] == 10)
        assert (states(url), metrics(url)["tfbert_model_version"]) == ({"10": "AVAILABLE"}, 10)
        wait_until(lambda: len(loaded) == 1)  # The old one has left the memory.

        shutil.rmtree(tmp_path / "10")
        wait_until(lambda: replies[-1][0] == 9)
    assert all(KEYS["classify" if version == 9 else "tag"] in answer for version, answer in replies)


@pytest.mark.parametrize(
    ("name", "damage", "words"),
    [
        ("saved_model.pb", lambda content: content[:999], "Cannot read"),
        ("variables/variables.data-00000-of-00001", lambda content: content[:99] + content[:-99], "Cannot read"),
        ("assets.extra/tfbert.json", lambda _: json.dumps({"format_version": 2}).encode(), "format version 2"),
    ],
)
def test_a_server_does_not_start_on_a_broken_version(cli, exported, tmp_path, name, damage, words):
    place(exported("classify"), tmp_path / "1")
    (tmp_path / "1" / name).write_bytes(damage((tmp_path / "1" / name).read_bytes()))
    cli("serve", tmp_path, "--port", 0).assert_refused("Version 1", words)


def test_every_signature_answers_once_the_files_are_gone(exported, tmp_path):
    place(exported("classify"), tmp_path / "1")
    with tfbert.serve(tmp_path, port=0, poll_seconds=0.05) as url:
        shutil.rmtree(tmp_path / "1")
        assert ask(url, "/v1/embeddings", {"input": "ba"}).status == 200


def test_a_version_counts_once_it_has_its_graph_and_changes_with_any_file(tmp_path):
    for name in ("002/saved_model.pb", "10/saved_model.pb", "11/variables", "x/saved_model.pb", ".12/saved_model.pb"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).touch()
    newest, older = Versions(str(tmp_path)).newest_first()
    assert (newest.number, older.number, older.name) == (10, 2, "002")
    (tmp_path / "10/more").touch()
    assert next(Versions(str(tmp_path)).newest_first()).stamp != newest.stamp
    assert [one.number for one in Versions(str(tmp_path / "002")).newest_first()] == [2]
