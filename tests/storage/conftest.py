import os
import shutil
import uuid
from pathlib import Path

import pytest
import s3fs

from tests.storage.server import BUCKET, Proxy, client_of, environment_for


class Place:
    """An empty folder of the bucket. tfbert reaches it through the `proxy`, and the test by its own `client`."""

    def __init__(self, scheme, client, proxy, disk):
        self.proxy, self._scheme, self._client, self._disk = proxy, scheme, client, disk
        self._key = f"{BUCKET}/{uuid.uuid4().hex[:8]}"

    def __truediv__(self, name):
        return f"{self._scheme}://{self._key}/{name}"

    def put(self, name, content):
        """Bytes, or a file or a folder. Gives the URL."""
        if isinstance(content, bytes):
            self._client.pipe_file(self / name, content)
        elif content.is_file():
            self.put(name, content.read_bytes())
        else:
            for path in content.iterdir():
                self.put(f"{name}/{path.name}", path)
        return self / name

    def read(self, name):
        return self._client.cat_file(self / name)

    def names(self, folder=""):
        prefix = f"{self._key}/{folder}".rstrip("/")
        return sorted(path.removeprefix(f"{prefix}/") for path in self._client.find(prefix) if path != prefix)

    def delete(self, name):
        self._client.rm(self / name, recursive=True)

    def download(self, name, to):
        for inner in self.names(name):
            (path := Path(to, inner)).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(self.read(f"{name}/{inner}"))
        return to

    def checkpoints(self, run="run"):
        """The steps of those that have their manifests."""
        return [int(name[5:13]) for name in self.names(f"{run}/checkpoints") if name.endswith("/checkpoint.json")]

    def wipe_disk(self):
        shutil.rmtree(self._disk, ignore_errors=True)


@pytest.fixture
def s3(s3_endpoint, tmp_path, monkeypatch):
    with Proxy(s3_endpoint) as proxy:
        for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
            monkeypatch.delenv(name)
        own = {"TFBERT_CACHE": str(tmp_path / "disk"), "TFBERT_LEASE_SECONDS": "4", "AWS_MAX_ATTEMPTS": "1"}
        for name, value in (environment_for(proxy.endpoint) | own).items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr("tfbert.storage.bucket._warned_at", {})
        s3fs.S3FileSystem.clear_instance_cache()
        yield Place("s3", client_of(s3_endpoint), proxy, tmp_path / "disk")


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setenv("TFBERT_STORAGE_SECONDS", "0.5")
    monkeypatch.setattr(s3fs.S3FileSystem, "retries", 1)
