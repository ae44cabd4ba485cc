import json

import numpy as np
import pytest

from tests.support import BERT_TINY, CONFIG, VOCABULARY, published, python
from tfbert.modeling import BertEncoder, save_model
from tfbert.tasks.pretraining.model import PretrainingModel


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    save_model(folder, PretrainingModel(CONFIG), CONFIG, VOCABULARY)
    return folder


@pytest.fixture
def lines(tmp_path):
    def write(*texts):
        (tmp_path / "input.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
        return tmp_path / "input.jsonl"

    return write


def test_each_line_gets_its_own_answer_whatever_is_in_its_batch(cli, model, lines):
    texts = ["ba [MASK] bi [MASK]", "no mask", "", "be " * 100 + "[MASK] " + "bo " * 100, "[MASK]"]
    together = cli("predict", model, "--input", lines(*texts)).json_lines()
    assert together[1] == together[2] == {"tokens": [], "scores": [], "truncated": False}
    assert [found["truncated"] for found in together] == [False, False, False, True, False]
    texts[3] = "be " * 23 + "[MASK] " + "bo " * 22  # The window that the model's 48 positions leave.
    alone = cli("predict", model, "--input", lines(*texts), "--batch-size", 1).json_lines()
    for found, expected in zip(together, alone, strict=True):
        assert found["tokens"] == expected["tokens"]
        np.testing.assert_allclose(found["scores"], expected["scores"], rtol=1e-5)
    assert len(together[0]["scores"]) == 5
    assert together[0]["scores"] == sorted(together[0]["scores"], reverse=True)


def test_a_published_model_knows_english(cli, lines):
    published(BERT_TINY)
    [found] = cli("predict", BERT_TINY, "--input", lines("He was born in the United [MASK] of America.")).json_lines()
    assert found["tokens"][0] == "states"


@pytest.mark.peer
def test_filled_masks_are_those_of_transformers(cli, lines):
    from transformers import pipeline

    texts = ["The [MASK] barked at the postman.", "Water boils at a high [MASK]."]
    ours = cli("predict", BERT_TINY, "--input", lines(*texts)).json_lines()
    for found, expected in zip(ours, pipeline("fill-mask", BERT_TINY)(texts), strict=True):
        assert found["tokens"] == [guess["token_str"] for guess in expected]
        np.testing.assert_allclose(found["scores"], [guess["score"] for guess in expected], rtol=1e-4)


def test_tokenize(cli, model, lines):
    expected = {"ids": [7, 67, 1], "tokens": ["ba", "##x", "[UNK]"], "offsets": [[1, 3], [3, 4], [5, 6]]}
    for name in (model, model / "vocab.txt"):
        found = cli("tokenize", name, "--input", lines(" BÁx 😀", "")).json_lines()
        assert found == [expected, {"ids": [], "tokens": [], "offsets": []}]


def test_reads_standard_input_and_never_imports_pytorch(model):
    code = (
        'import os, sys; read, write = os.pipe(); os.write(write, b\'{"text": "[MASK]"}\'); os.close(write); '
        "os.dup2(read, 0); import atexit; "
        "atexit.register(lambda: print(*{'torch', 'transformers'} & sys.modules.keys(), end='', file=sys.stderr)); "
        "from tfbert.cli.main import main; main()"
    )
    outcome = python("-c", code, "predict", model, "--top-k", 2)
    assert (len(outcome.json_lines()[0]["tokens"]), outcome.err) == (2, "")


def test_a_bad_line_and_a_model_without_a_head_are_named(cli, model, tmp_path):
    (tmp_path / "bad.jsonl").write_text('{"text": "a"}\n{"sentence": "b"}\n')
    cli("predict", model, "--input", tmp_path / "bad.jsonl").assert_refused("bad.jsonl, line 2", "no field 'text'")
    save_model(tmp_path, BertEncoder(CONFIG), CONFIG, VOCABULARY)
    cli("predict", tmp_path, "--input", tmp_path / "bad.jsonl").assert_refused("no head")
