"""A model in Python against the commands."""

import shutil

import numpy as np
import pandas
import pytest

import tfbert
from tests.labelled import write_lines
from tests.support import assert_alike, read_lines


@pytest.mark.parametrize("task", ["classify", "qa"])
def test_predict_and_evaluate_give_what_the_commands_print(cli, labelled, trained, task):
    model, path = tfbert.load(trained(task)), labelled[task].held_out
    rows, printed = read_lines(path), cli("predict", trained(task), "--input", path).json_lines()
    assert model.predict(rows) == model.predict(pandas.DataFrame(rows)) == model.predict(path) == printed
    assert_alike(model.predict(rows[0]), printed[:1])
    assert model.predict([]) == []
    scores = model.evaluate(rows)
    assert_alike(scores, {name: model.scores[name] for name in scores})


def test_strings_and_embeddings(cli, trained, tmp_path):
    model, texts = tfbert.load(trained("classify")), ["bo ba ba ba", "bo be be be"]
    assert [found["label"] for found in model.predict(pandas.Series(texts))] == ["good", "bad"]
    vectors, path = model.embed(texts), write_lines(tmp_path / "a.jsonl", [{"text": text} for text in texts])
    assert (vectors.dtype, model.embed([]).shape) == (np.float32, (0, 16))
    printed = cli("predict", trained("classify"), "--embed", "--input", path).json_lines()
    assert vectors.tolist() == [found["embedding"] for found in printed]
    assert not np.allclose(model.embed(texts, pooling="cls"), vectors, atol=1e-2)


def test_mistakes_raise_user_errors(trained, tmp_path):
    model = tfbert.load(trained("classify"))
    mistakes = {
        "inputs, row 2: no field 'text'": lambda: model.predict(["ba", {"sentence": "be"}]),
        "inputs, row 1: a row must be a dict or a string": lambda: model.predict([None]),
        "does not apply": lambda: model.predict(["ba"], n_best=2),
        "no keyword 'workers'": lambda: model.evaluate("a.csv", workers=2),
        "No file matches": lambda: model.evaluate("absent.csv"),
        "is a file": lambda: model.export(__file__),
        "has no config.json": lambda: tfbert.load(tmp_path),
        "a name or a path": lambda: tfbert.load(None),
    }
    for message, mistake in mistakes.items():
        with pytest.raises(tfbert.UserError, match=message):
            mistake()
    assert "error" in model.predict(["ba", {}], skip_bad_records=True)[1]


def test_a_model_follows_its_run_when_that_is_made_again(trained, tmp_path):
    model = tfbert.load(shutil.copytree(trained("classify"), tmp_path / "run"))
    assert "label" in model.predict(["ba"])[0]
    shutil.rmtree(tmp_path / "run")
    shutil.copytree(trained("tag"), tmp_path / "run")
    assert list(model.predict(["ba"])[0]) == ["entities", "truncated"]
