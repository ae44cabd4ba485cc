"""What ranks send each other comes back as it was, and cannot run code."""

import collections
import dataclasses
import datetime
import decimal
import json
import pickle
import signal
import sys
import uuid
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from tests.distributed.test_collectives import Mirrored
from tfbert.distributed.messages import decode, encode
from tfbert.errors import BadRecord, TfbertError, UserError
from tfbert.readers.tables import CellText
from tfbert.tasks.base import Evaluation


@dataclasses.dataclass(frozen=True)
class Condensed:
    best: np.ndarray

    def __post_init__(self):
        made.append(self)


made = []
VALUES = [
    [None, True, 2**70, -0.0, 0.1, float("nan"), float("-inf"), "é\n😀\ud800", b"\n\xff", "", ["list", []]],
    {1: ("a",), ("b", 2): {"c"}, None: frozenset([2]), "d": collections.Counter("aab")},
    [np.float32(0.1), np.float64(2), np.bool_(True), np.str_("é"), np.array(3, np.int8), np.zeros((0, 2))],
    [np.arange(6).reshape(2, 3).T, np.array(["a", "bc"]), np.array([b"a", None]), np.ones(2, ml_dtypes.bfloat16)],
    [
        datetime.datetime(2020, 1, 2, 3, tzinfo=datetime.UTC),
        datetime.date.min,
        datetime.time(1),
        datetime.timedelta(-1),
    ],
    [decimal.Decimal("1.10"), uuid.UUID(int=7), Path("a/b"), signal.SIGTERM],
    [Evaluation({"f1": 0.5}, mistakes=[{"text": "a"}]), Condensed(np.ones(2)), BadRecord("line 3")],
]


@pytest.mark.parametrize("value", VALUES)
def test_a_value_comes_back_with_its_types(value):
    assert repr(decode(encode(value))) == repr(value)


def test_an_array_may_be_changed_and_a_cell_keeps_its_value():
    cell = CellText("2020-01-02")
    cell.value = datetime.date(2020, 1, 2)
    array, found = decode(encode([np.ones(2), cell]))
    array[0] = 0
    assert (type(found), found, found.value) == (CellText, cell, cell.value)


@pytest.mark.parametrize("value", [print, Path, object(), ValueError("a"), np.zeros(1, [("a", int)])])
def test_what_is_not_data_is_refused(value):
    with pytest.raises(UserError, match="Workers cannot exchange"):
        Mirrored(compress=False).gather([value])


def test_reading_calls_and_imports_nothing(tmp_path, monkeypatch):
    class MakesAFolder:
        def __reduce__(self):
            return Path.mkdir, (tmp_path / "made",)

    (tmp_path / "not_imported.py").write_text("class A: pass")
    monkeypatch.syspath_prepend(tmp_path)
    named = [("os", "mkdir"), ("io", "FileIO"), ("not_imported", "A")]
    forged = [json.dumps(["object", *name, [str(tmp_path / "made"), "w"]]).encode() for name in named]
    ranks = Mirrored(compress=False)
    for message in [*forged, pickle.dumps(MakesAFolder())]:
        monkeypatch.setattr(ranks, "_gather", lambda own, message=message: [own, message + b"\n"])
        with pytest.raises((TfbertError, ValueError)):
            ranks.gather(None)
    before = len(made)
    decode(encode(made[0]))
    assert (len(made), (tmp_path / "made").exists(), "not_imported" in sys.modules) == (before, False, False)


def test_a_failure_keeps_its_kind_on_all_ranks():
    with pytest.raises(BadRecord, match=r"^line 3$") as failure, Mirrored(compress=False).together():
        raise BadRecord("line 3")
    assert failure.value.on_all_ranks
