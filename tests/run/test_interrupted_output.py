"""Whatever stops `predict` gives one message, and leaves no file behind."""

import gc
import os
import signal
import subprocess
import tempfile

import pytest
from openpyxl.worksheet._write_only import WriteOnlyWorksheet

from tests.labelled import write_lines
from tfbert.serving.predictor import Predictor
from tfbert.writers import write_rows

pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")


@pytest.fixture
def folders(tmp_path, monkeypatch):
    """For the output, and for temporary files."""
    (out := tmp_path / "out").mkdir()
    (temporary := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    return out, temporary


def assert_empty(*folders):
    gc.collect()
    assert [path for folder in folders for path in folder.iterdir()] == []


def before_each_call(monkeypatch, owner, name, action):
    method = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given, **named: (action(), method(*given, **named))[1])


@pytest.mark.parametrize(("rows", "new"), [(3, "be"), (9000, "be"), (9000, "be bi")])
def test_an_input_that_is_rewritten_is_refused(cli, trained, tmp_path, folders, monkeypatch, eagerly, rows, new):
    os.utime(path := write_lines(tmp_path / "in.jsonl", [{"text": "ba"}] * rows), (0, 0))
    before_each_call(monkeypatch, Predictor, "__call__", lambda: write_lines(path, [{"text": new}] * rows))
    outcome = cli("predict", trained("classify"), "--input", path, "--output", folders[0] / "a.jsonl")
    outcome.assert_refused("in.jsonl changed while it was being read")
    assert_empty(*folders)


@pytest.mark.parametrize(
    ("name", "owner", "method"), [("a.xlsx", WriteOnlyWorksheet, "close"), ("a.jsonl", Predictor, "__call__")]
)
def test_sigterm_leaves_nothing(cli, trained, labelled, folders, monkeypatch, eagerly, name, owner, method):
    before_each_call(monkeypatch, owner, method, lambda: signal.raise_signal(signal.SIGTERM))
    outcome = cli(
        "predict", trained("classify"), "--input", labelled["classify"].held_out, "--output", folders[0] / name
    )
    assert (outcome.code, outcome.err.splitlines()[-1].startswith("Stopped by SIGTERM")) == (143, True)
    assert_empty(*folders)


@pytest.mark.parametrize("name", ["a.xlsx", "a.csv.gz", "a.parquet", "a.npy", "a.jsonl"])
def test_a_full_disk_is_named_and_left_empty(folders, name):
    """Of the temporary folder's sizes, one is too small for the rows that wait, and one for a sheet beside them."""
    rows = [{"text": os.urandom(20).hex(), "embedding": [number] * 4} for number in range(4000)]
    out, temporary = folders
    for full, size in [(out, "8k"), *[(temporary, "8k")] * (name != "a.jsonl"), *[(temporary, "600k")] * ("x" in name)]:
        if subprocess.run(
            ["mount", "-t", "tmpfs", "-o", f"size={size}", "tmpfs", full], capture_output=True
        ).returncode:
            pytest.skip("needs root, to mount a small file system")
        try:
            with pytest.raises(OSError, match="No space left") as failure:
                write_rows(out / name, rows)
            assert failure.value.filename.startswith(str(full))
            del failure
            assert_empty(*folders)
        finally:
            subprocess.run(["umount", "--lazy", full], check=True)


def test_a_full_disk_is_also_known_in_the_words_of_lxml(folders, monkeypatch):
    def fail():
        raise Exception("IO_ENOSPC")

    before_each_call(monkeypatch, WriteOnlyWorksheet, "close", fail)
    with pytest.raises(OSError, match="No space left"):
        write_rows(folders[0] / "a.xlsx", [{"text": "a"}])
    assert_empty(*folders)


def test_what_a_killed_command_left_goes_when_the_name_is_written_again(tmp_path):
    old, live = (tmp_path / f".a[1].csv.{digit * 8}.partial" for digit in "01")
    old.touch(), live.touch(), os.utime(old, (0, 0))
    write_rows(tmp_path / "a[1].csv", [])
    assert (old.exists(), live.exists()) == (False, True)
