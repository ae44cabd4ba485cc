"""A head that is fitted before anything else moves, unlabelled texts, and the rows worth labelling."""

import json
import shutil

import numpy as np
import pandas
import pytest
import tensorflow as tf

import tfbert
from tests.families import write_with_transformers
from tests.labelled import write_lines
from tests.support import read_lines, read_weights
from tests.tasks.classify.tickets import draw_tickets, write_sentence_model
from tfbert.modeling import ModelFolder, sentence_modules
from tfbert.tasks import Classify
from tfbert.tasks.classify.linear import LinearHead

STILL = ["--steps", 1, "--learning-rate", 1e-9]
pytestmark = pytest.mark.usefixtures("eagerly")


def config_of(run):
    return json.loads((run / "model/config.json").read_text())


def scores_of(run):
    return json.loads((run / "eval.json").read_text())


def test_the_head_starts_as_good_as_a_logistic_regression_on_the_frozen_vectors(tickets, probed):
    from sklearn.linear_model import LogisticRegression

    start = tfbert.load(tickets.folder / "start")
    few, test = (pandas.read_json(path, lines=True) for path in (tickets.few, tickets.test))
    regression = LogisticRegression(C=10).fit(start.embed(few.text.tolist()), few.label)
    expected = 100 * regression.score(start.embed(test.text.tolist()), test.label)
    assert expected > 75
    assert tfbert.load(probed).evaluate(tickets.test)["accuracy"] > expected - 2


def test_a_refitted_head_is_scikit_learns_logistic_regression():
    from sklearn.linear_model import LogisticRegression

    random = np.random.default_rng(0)
    labels = np.arange(60) % 3
    vectors = 7 * (random.normal(size=(60, 5)) + np.eye(5)[labels]) + 3
    ours = LinearHead(np.zeros((3, 5)), np.zeros(3)).refitted(vectors, labels).logits(vectors)
    centred = vectors - vectors.mean(0)
    inputs = np.column_stack([centred / np.sqrt(np.square(centred).sum(1).mean()), np.ones(60)])
    theirs = LogisticRegression(C=25, fit_intercept=False, tol=1e-10, max_iter=1000).fit(inputs, labels)
    np.testing.assert_allclose(ours, theirs.decision_function(inputs), atol=1e-3)


@pytest.mark.peer
@pytest.mark.parametrize("family", ["bert", "distilbert", "modernbert", "mpnet", "roberta"])
def test_transformers_gives_the_same_answers_and_they_follow_the_mean_of_the_tokens(cli, tickets, tmp_path, family):
    import torch
    import transformers

    start, run = tmp_path / "start", tmp_path / "run"
    if family == "bert":
        write_sentence_model(start)
    else:
        write_with_transformers(family, start, "", **{"classifier_pooling": "cls"} if family == "modernbert" else {})
        sentence_modules.write_modules(start, sentence_modules.SentenceModules(poolings=("mean",)), 16)
    flags = ["--init-from", start, "--train", tickets.few, "--num-buckets", 1, *STILL, "--output", run]
    assert cli("finetune", "classify", *flags).code == 0
    texts = [row["text"] for row in draw_tickets(60, 9)]
    ours = np.array([list(answer["probabilities"].values()) for answer in tfbert.load(run).predict(texts)])

    inputs = transformers.AutoTokenizer.from_pretrained(run / "model")(texts, padding=True, return_tensors="pt")
    with torch.no_grad():
        logits = transformers.AutoModelForSequenceClassification.from_pretrained(run / "model")(**inputs).logits
        states = transformers.AutoModel.from_pretrained(start)(**inputs).last_hidden_state
    np.testing.assert_allclose(ours, logits.softmax(1), atol=2e-4)
    mask = inputs["attention_mask"][..., None]
    means = np.column_stack([(states * mask).sum(1) / mask.sum(1), np.ones(len(texts))])
    unexplained = logits.numpy() - means @ np.linalg.lstsq(means, logits.numpy())[0]
    assert unexplained.var() < 0.05 * logits.numpy().var(0).mean()


def test_which_runs_are_probed(cli, tickets, probed, tmp_path):
    def config(name, start, *flags):
        given = ["--init-from", start, "--train", tickets.few, "--num-buckets", 1, *STILL, *flags]
        assert cli("finetune", "classify", *given, "--output", tmp_path / name).code == 0
        found = config_of(tmp_path / name)
        return found.get("tfbert_probed"), found["num_hidden_layers"]

    plain = shutil.copytree(tickets.folder / "start", tmp_path / "plain", ignore=shutil.ignore_patterns("modules.json"))
    write_sentence_model(tmp_path / "first", "cls")
    assert config("off", tickets.folder / "start", "--no-probe") == (None, 1)
    assert config("no-sentence-model", plain) == (None, 1)
    assert config("asked", plain, "--probe") == (True, 2)
    assert config("first-token", tmp_path / "first") == (True, 1)
    assert config("update", probed) == (None, 2)
    flags = ["--init-from", probed, "--train", tickets.few, "--probe", "--output", tmp_path / "no"]
    cli("finetune", "classify", *flags).assert_refused("--probe is for")


def test_training_that_harms_is_undone(cli, tickets, probed, tmp_path):
    flags = ["--eval", tickets.dev, "--steps", 2, "--learning-rate", 0.004, "--no-calibrate", "--output", tmp_path]
    assert cli(*tickets.command, *flags).code == 0
    assert scores_of(tmp_path)["step"] == 0
    for name, weights in read_weights(probed).items():
        np.testing.assert_allclose(read_weights(tmp_path)[name], weights, atol=1e-6, err_msg=name)


def test_unlabelled_texts_help_and_their_labels_are_not_read(tickets, probed, tmp_path):
    texts = [row["text"] for row in read_lines(tickets.pool)]
    (tmp_path / "pool.txt").write_text("\n".join(texts))
    keywords = {"init_from": tickets.folder / "start", "train": tickets.few, "steps": 1, "learning_rate": 1e-9}
    pools = {"lines": tmp_path / "pool.txt", "frame": pandas.DataFrame({"text": texts[::-1], "label": "card"})}
    accuracies = [
        tfbert.finetune("classify", **keywords, unlabelled=pool, output=tmp_path / name).evaluate(tickets.test)
        for name, pool in pools.items()
    ]
    assert accuracies[0]["accuracy"] == accuracies[1]["accuracy"]
    assert accuracies[0]["accuracy"] > tfbert.load(probed).evaluate(tickets.test)["accuracy"] + 1


def test_unlabelled_texts_that_do_not_help_change_nothing(cli, tickets, probed, tmp_path, monkeypatch):
    monkeypatch.setattr("tfbert.tasks.classify.finishing.with_unlabelled", lambda head, *_: head.adjusted(-1))
    flags = ["--eval", tickets.dev, "--unlabelled", tickets.pool, "--no-calibrate", "--output", tmp_path]
    assert "have not helped" in cli(*tickets.command, *STILL, *flags).err
    np.testing.assert_allclose(read_weights(tmp_path)["classifier.weight"], read_weights(probed)["classifier.weight"])


def test_unlabelled_texts_that_cannot_be_used_are_refused(cli, tickets, labelled, tmp_path):
    output = ["--output", tmp_path / "run"]
    cli(*tickets.command, "--unlabelled", tickets.few, *output).assert_refused("no text that is not trained on")
    cli(*tickets.command, "--unlabelled", tmp_path / "none.csv", *output).assert_refused("none.csv")
    cli(*labelled["several"].command, "--unlabelled", tickets.pool, *output).assert_refused("one class each")


def test_a_run_does_not_resume_with_other_unlabelled_texts(cli, tickets, abstaining, tmp_path):
    run = shutil.copytree(abstaining, tmp_path / "run")
    command = [tickets.test if word == tickets.pool else word for word in tickets.abstaining_command]
    cli(*command, "--output", run).assert_refused("unlabelled data")


def test_select_picks_new_rows_that_are_unsure_and_unlike_each_other(cli, tickets, probed, tmp_path):
    pool = read_lines(tickets.pool)
    rows = [*pool, *({"id": -1, "text": row["text"]} for row in [*read_lines(tickets.few), *pool, {"text": " "}])]
    source = write_lines(tmp_path / "pool.jsonl", rows)
    assert cli("select", probed, "--input", source, "--count", 12, "--output", tmp_path / "next.xlsx").code == 0
    chosen = pandas.read_excel(tmp_path / "next.xlsx")
    model = tfbert.load(probed)
    assert chosen.to_dict("records") == model.select(rows, 12) == [pool[number] for number in chosen.id]
    assert chosen.id.is_unique
    cli("select", probed, "--input", source, "--output", tmp_path / "next.xlsx").assert_refused("labelled since")

    ordered = np.sort([list(answer["probabilities"].values()) for answer in model.predict(pool)])
    margins = ordered[:, -1] - ordered[:, -2]
    assert margins[chosen.id].max() <= np.sort(margins)[120]
    assert spread(probed, chosen.text) > spread(probed, [pool[number]["text"] for number in np.argsort(margins)[:12]])


def spread(run, texts):
    """The mean distance from a text's vector to the nearest other."""
    from scipy.spatial import distance

    folder = ModelFolder.find(str(run / "model"))
    model = Classify().for_model(folder).model(folder.config)
    folder.load_whole(model)
    vocabulary = folder.vocabulary()
    ids = ([vocabulary.cls_id, *map(vocabulary.tokens.index, text.split()), vocabulary.sep_id] for text in texts)
    vectors = [model.vectors({"input_ids": tf.constant([own])})[0] for own in ids]
    return np.sort(distance.squareform(distance.pdist(vectors)))[:, 1].mean()


def test_select_says_what_it_cannot_do(cli, tickets, probed, tmp_path):
    cli("select", probed, "--input", tickets.few).assert_refused("no text that is left")
    cli("select", tickets.folder / "start", "--input", tickets.pool).assert_refused("gives no classes")
    cli("select", probed, "--input", tickets.pool, "--output", tickets.pool).assert_refused("--output")
    few = cli("select", probed, "--input", write_lines(tmp_path / "few.jsonl", draw_tickets(3, 8)), "--count", 5)
    assert len(few.json_lines()) == 3
    assert "only 3" in few.err
