import hashlib
import os

import pytest

from tfbert import files
from tfbert.run_folder import RunFolder, sound_index

LARGE = 2**24 + 1  # More than one chunk, and enough to be remembered at once.


@pytest.fixture
def reads(monkeypatch):
    """The files that have been read for their digests."""
    paths = []
    file_digest = files.file_digest
    monkeypatch.setattr(files, "file_digest", lambda path: paths.append(path) or file_digest(path))
    return paths


def test_a_large_checkpoint_is_read_once_and_again_when_it_has_changed(tmp_path, reads):
    run = RunFolder(tmp_path)
    checkpoint = run.checkpoints / "step-00000001"
    checkpoint.mkdir(parents=True)
    weights = checkpoint / "model.safetensors"
    weights.write_bytes(b"a" * LARGE)
    digests = {weights.name: hashlib.sha256(b"a" * LARGE).hexdigest()}
    index = {"step": 1, "sha256": digests, "checksum": files.digest({"step": 1})}
    files.write_json(checkpoint / "checkpoint.json", index)
    run.start_checking()
    assert (sound_index(checkpoint), sound_index(checkpoint), len(reads)) == ({"step": 1}, {"step": 1}, 1)
    weights.write_bytes(b"b" * LARGE)
    os.utime(weights, (0, 0))
    assert sound_index(checkpoint) is None
    weights.unlink()
    assert sound_index(checkpoint) is None


def test_a_cache_spares_the_next_process_the_reading(tmp_path, reads):
    path = tmp_path / "corpus"
    path.write_bytes(b"a" * LARGE)
    first = files.remembered_digest(path, tmp_path)
    files._digest_of_version.cache_clear()
    assert (files.remembered_digest(path, tmp_path), reads) == (first, [path])
