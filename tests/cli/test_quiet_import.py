from tests.support import python

ONEDNN = {"TF_ENABLE_ONEDNN_OPTS": "1"}  # As it is by default on many processors.
IMPORT = "from tfbert.commands.process import prepare_for_tensorflow as prepare; prepare(); import tensorflow"


def test_tensorflow_loads_in_silence(monkeypatch):
    monkeypatch.delenv("TF_CPP_MIN_LOG_LEVEL", raising=False)
    assert python("-c", IMPORT, environment=ONEDNN) == (0, "", "")


def test_only_chatter_is_dropped_and_the_user_can_have_it_back(tmp_path):
    said = "I0000 00:00 chatter\nE0000 00:00 trouble\n"
    (tmp_path / "tensorflow.py").write_text(f"import os\nos.write(2, {said.encode()!r})\nraise SystemExit('broken')")
    for level, expected in (("3", "E0000 00:00 trouble\n"), ("0", said)):
        outcome = python("-c", IMPORT, environment={"PYTHONPATH": str(tmp_path), "TF_CPP_MIN_LOG_LEVEL": level})
        assert outcome == (1, "", f"{expected}broken\n")
