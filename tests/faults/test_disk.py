"""A disk that fills up."""

import contextlib
import os
import subprocess

import pytest

from tests.runs import assert_follows, steps_saved
from tfbert.training.checkpoints import Checkpoints


@pytest.fixture
def small_disk(tmp_path):
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", tmp_path], capture_output=True).returncode:
        pytest.skip("needs root, to mount a small file system")
    yield tmp_path
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


@contextlib.contextmanager
def filling(disk, moment, step, left):
    """Leaves so many bytes free from just "before" or "after" that step's checkpoint."""
    ballast, save = disk / "ballast", Checkpoints.save

    def fill():
        with contextlib.suppress(OSError):
            ballast.write_bytes(bytes(2**22))
        os.truncate(ballast, ballast.stat().st_size - left)

    def saving(self, position):
        if (position.step, moment) == (step, "before"):
            fill()
        save(self, position)
        if (position.step, moment) == (step, "after"):
            self.writer.wait()
            fill()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Checkpoints, "save", saving)
        yield
    ballast.unlink()


@pytest.mark.usefixtures("eagerly")
def test_a_disk_without_room_for_the_weights_costs_no_step(cli, shallow, small_disk):
    flags = ["--train", shallow.train, "--vocab", shallow.vocab, "--model", "tiny", "--max-length", 32, "--steps", 1]
    outcome = cli("pretrain", *flags, "--output", small_disk / "run")
    assert (outcome.code, "No space left on device" in outcome.err) == (1, True), outcome.err
    assert ((small_disk / "run/metrics.jsonl").exists(), list(small_disk.rglob("*.partial"))) == (False, [])


@pytest.mark.slow
def test_a_full_disk_is_named_and_leaves_the_last_good_checkpoint(cli, command, unbroken, small_disk):
    run = small_disk / "run"
    arguments = [*command, "--checkpoint-every", 20, "--keep-checkpoints", 1, "--output", run]
    # First the metrics meet the full disk, then a checkpoint's small files, then its large ones.
    for moment, step, left in [("after", 20, 0), ("before", 40, 2**12), ("before", 40, 2**16)]:
        with filling(small_disk, moment, step, left):
            outcome = cli(*arguments)
        message = outcome.err.splitlines()[-1]
        assert (outcome.code, outcome.err.count("Error:"), "Traceback" in outcome.err) == (1, 1, False), outcome.err
        assert ("Resuming after step 20" in outcome.err) == (step > 20)
        assert str(run) in message
        assert "No space left on device. Make room" in message
        assert (steps_saved(run), list(run.rglob("*.partial"))) == ([20], [])
    assert "Resuming after step 20" in cli(*arguments).err
    assert_follows(run, unbroken)
    assert (run / "model").exists()
