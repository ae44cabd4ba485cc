"""The files that tables in memory become."""

import signal
import stat

import pytest

from tests.support import python
from tfbert.api.tables import as_files
from tfbert.errors import UserError
from tfbert.files import cache_folder


def test_a_tables_file_is_private_and_goes_however_the_call_ends(tmp_path):
    keywords = {"train": [{"text": "mine"}], "cache_dir": str(tmp_path)}
    with as_files(keywords) as first:
        [path] = first["train"]
        assert [stat.S_IMODE(found.stat().st_mode) for found in (path, path.parent)] == [0o600, 0o700]
        with pytest.raises(UserError, match="eval, row 2"), as_files(keywords | {"eval": ["a", 3]}):
            pass
        assert [*tmp_path.rglob("*.jsonl")] == [path]  # Another call leaves a live one's file alone.
    assert not [*(tmp_path / "tables").iterdir()]

    killed = f"from tfbert.api.tables import *\nwith as_files({keywords}): os.kill(os.getpid(), 9)"
    assert python("-c", killed).code == -signal.SIGKILL
    [left] = tmp_path.rglob("*.jsonl")
    with as_files(keywords):
        assert not left.parent.exists()


def test_the_usual_cache_is_its_owners_alone(tmp_path, monkeypatch):
    monkeypatch.delenv("TFBERT_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache_folder().stat().st_mode & 0o777 == 0o700
