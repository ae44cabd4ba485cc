import os

from tfbert import files
from tfbert.run_folder import RunFolder, sound_index


def test_a_large_checkpoint_is_read_once_and_again_when_it_has_changed(tmp_path, monkeypatch):
    run, reads, sha256 = RunFolder(tmp_path), [], files._sha256
    (checkpoint := run.checkpoints / "step-00000001").mkdir(parents=True)
    (weights := checkpoint / "model.safetensors").write_bytes(b"sound")
    digests = {weights.name: files.file_digest(weights)}
    files.write_json(
        checkpoint / "checkpoint.json", {"step": 1, "sha256": digests, "checksum": files.digest({"step": 1})}
    )
    monkeypatch.setattr(files, "REMEMBERED_BYTES", 1)
    monkeypatch.setattr(files, "_CHUNK_BYTES", 2)
    monkeypatch.setattr(files, "_sha256", lambda path: reads.append(path) or sha256(path))
    run.start_checking()
    assert files.start_digest(weights).result() == digests[weights.name]
    assert (sound_index(checkpoint), sound_index(checkpoint), len(reads)) == ({"step": 1}, {"step": 1}, 1)
    weights.write_bytes(b"spoil")
    os.utime(weights, (0, 0))
    assert sound_index(checkpoint) is None
    weights.unlink()
    assert sound_index(checkpoint) is None
