"""Reading gs:// with the real gcsfs. The server is a stand-in, which follows Google's page on transcoding."""

import gzip
import http.server
import json
import logging
import threading
import types
import urllib.parse
import zlib

import fsspec
import pytest

from tests.corpora import documents_in, examples_of
from tests.support import toy_text
from tfbert.errors import UserError
from tfbert.storage import find_files

TEXT = toy_text(200).encode()


class Handler(http.server.BaseHTTPRequestHandler):
    """Serves the server's `objects`, each a pair of the stored bytes and their Content-Encoding."""

    def log_message(self, *_):
        pass

    def do_GET(self):
        url = urllib.parse.urlsplit(self.path)
        name, query = urllib.parse.unquote(url.path.partition("/o/")[2]), dict(urllib.parse.parse_qsl(url.query))
        if not name:
            names = [name for name in sorted(self.server.objects) if name.startswith(query.get("prefix", ""))]
            self.answer(200, json.dumps({"kind": "storage#objects", "items": [*map(self.describe, names)]}).encode())
        elif name == "failing":
            self.answer(503, b"")
        elif name not in self.server.objects:
            self.answer(404, b"")
        elif query.get("alt") == "media":
            self.download(*self.server.objects[name])
        else:
            self.answer(200, json.dumps(self.describe(name)).encode())

    def describe(self, name):
        stored, encoding = self.server.objects[name]
        found = {"name": name, "bucket": "tests", "size": str(len(stored)), "etag": str(zlib.crc32(stored))}
        return found | ({"contentEncoding": encoding} if encoding else {})

    def download(self, stored, encoding):
        headers = {"Content-Encoding": encoding} if encoding else {}
        if encoding and "gzip" not in self.headers.get("Accept-Encoding", ""):
            self.answer(200, gzip.decompress(stored))
        elif wanted := self.headers.get("Range"):
            first, last = map(int, wanted.removeprefix("bytes=").split("-"))
            self.answer(206, stored[first : last + 1], headers)
        else:
            self.answer(200, stored[: self.server.cuts.pop() if self.server.cuts else None], headers)

    def answer(self, status, content, headers={}):  # noqa: B006
        """Without a length, so that a client cannot tell an answer that was cut short."""
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)


@pytest.fixture
def gcs(tmp_path, monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.objects, server.cuts = {}, []
        server.handle_error = lambda *_: None  # gcsfs hangs up on requests that it no longer needs.
        # With these the SDK looks nowhere else, for a server, for keys or for the kind of machine.
        own = {"STORAGE_EMULATOR_HOST": f"http://127.0.0.1:{server.server_port}", "TFBERT_CACHE": str(tmp_path)}
        for name, value in (own | {"NO_GCE_CHECK": "true", "GCSFS_NO_TELEMETRY": "true"}).items():
            monkeypatch.setenv(name, value)
        for scheme in ("gs", "gcs"):
            monkeypatch.setitem(fsspec.config.conf, scheme, {"token": "anon"})
        fsspec.get_filesystem_class("gs").clear_instance_cache()
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        yield server
        server.shutdown()


def test_encoded_objects_are_fetched_unpacked_and_only_once(gcs, cli):
    in_two_members = gzip.compress(TEXT[:999]) + gzip.compress(TEXT[999:])  # As composing objects gives.
    gcs.objects |= {"data/a.txt": (TEXT, None), "data/b.txt": (in_two_members, "gzip")}
    gcs.objects |= {"data/c.txt.gz": (gzip.compress(TEXT), "gzip"), "data/d.txt": (gzip.compress(b""), "gzip")}
    paths = find_files("gs://tests/data")
    assert [path.read_bytes() for path in paths] == [TEXT, TEXT, TEXT, b""]
    gcs.cuts.append(0)
    outcome = cli("vocab", "--train", "gs://tests/data/[bc]*", "--size", 99, "--output", paths[0].with_name("vocab"))
    assert (outcome.code, gcs.cuts) == (0, [0]), outcome.err


def test_a_corpus_is_read_in_ranges_unless_it_is_encoded(gcs, small_parts, tmp_path):
    (path := tmp_path / "a.txt").write_bytes(text := toy_text(400).encode())
    gcs.objects |= {"plain.txt": (text, None), "encoded.txt": (gzip.compress(text), "gzip")}
    for name in gcs.objects:
        assert documents_in(examples_of(f"gs://tests/{name}", tmp_path)) == documents_in(examples_of(path, tmp_path))


def test_a_large_one_is_not_fetched_in_ranges(gcs, monkeypatch):
    async def any_size(*_):
        return 0

    store = fsspec.get_filesystem_class("gs")
    monkeypatch.setattr(store, "_get_threshold_for_disk_reads", any_size)
    monkeypatch.setattr(store, "MIN_CHUNK_SIZE_FOR_CONCURRENCY", 100)
    gcs.objects["a.txt"] = gzip.compress(TEXT), "gzip"
    assert find_files("gs://tests/a.txt")[0].read_bytes() == TEXT


def test_one_that_is_cut_short_is_fetched_again_and_a_damaged_one_refused(gcs):
    packed = gzip.compress(TEXT)
    gcs.objects |= {"a.txt": (packed, "gzip"), "b.txt": (packed[:-8] + bytes(8), "gzip"), "c.txt": (TEXT, "gzip")}
    gcs.cuts.append(500)
    assert (find_files("gs://tests/a.txt")[0].read_bytes(), gcs.cuts) == (TEXT, [])
    for url in ("gs://tests/b.txt", "gs://tests/c.txt"):
        with pytest.raises(UserError, match=f"{url} has Content-Encoding: gzip, but is not sound"):
            find_files(url)


def test_a_lasting_fault_shows_no_traceback(gcs, cli, monkeypatch, tmp_path):
    monkeypatch.setenv("TFBERT_STORAGE_SECONDS", "0.5")
    monkeypatch.setattr("gcsfs.retry.random", types.SimpleNamespace(random=lambda: -99))  # So it never pauses.
    monkeypatch.setattr(logging.root, "handlers", [])  # As outside pytest.
    outcome = cli("vocab", "--train", "gs://tests/failing", "--size", 99, "--output", tmp_path / "vocab.txt")
    assert (outcome.code, "Traceback" in outcome.err) == (75, False), outcome.err
