import platform

import pytest

from tests.support import python

IMPORT = "from tfbert.commands.process import prepare_for_tensorflow as prepare; prepare(); import tensorflow"


def test_tensorflow_loads_in_silence(monkeypatch):
    monkeypatch.delenv("TF_CPP_MIN_LOG_LEVEL", raising=False)
    assert python("-c", IMPORT) == (0, "", "")


@pytest.mark.skipif(platform.machine() != "x86_64", reason="Elsewhere, TensorFlow decides.")
@pytest.mark.parametrize(("given", "expected"), [({}, "True"), ({"TF_ENABLE_ONEDNN_OPTS": "0"}, "False")])
def test_onednn_is_on_unless_the_user_says_no(monkeypatch, given, expected):
    monkeypatch.delenv("TF_ENABLE_ONEDNN_OPTS", raising=False)
    program = f"{IMPORT}; from tensorflow.python.util._pywrap_util_port import IsMklEnabled; print(IsMklEnabled())"
    assert python("-c", program, environment=given).out.strip() == expected


def test_only_chatter_is_dropped_and_the_user_can_have_it_back(tmp_path):
    said = "I0000 00:00 chatter\nE0000 00:00 trouble\n"
    (tmp_path / "tensorflow.py").write_text(f"import os\nos.write(2, {said.encode()!r})\nraise SystemExit('broken')")
    for level, expected in (("3", "E0000 00:00 trouble\n"), ("0", said)):
        outcome = python("-c", IMPORT, environment={"PYTHONPATH": str(tmp_path), "TF_CPP_MIN_LOG_LEVEL": level})
        assert outcome == (1, "", f"{expected}broken\n")
