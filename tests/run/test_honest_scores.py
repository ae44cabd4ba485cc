"""A run's score is what new data will get, and it says what that score is worth."""

import json
import random
import shutil

import numpy as np
import pytest
from sklearn import metrics

from tests.labelled import classify, embed, filler, write_lines
from tests.support import read_lines
from tfbert.run.verdict import Evidence
from tfbert.tasks import Evaluation
from tfbert.training.checkpoints import BestScore

pytestmark = pytest.mark.usefixtures("eagerly")


@pytest.fixture
def finetune(cli, shallow_model, tmp_path):
    def run(name, *flags, task="classify", start=shallow_model):
        usual = ["--steps", 2, "--num-buckets", 1, "--output", tmp_path / name]
        return cli("finetune", task, "--init-from", start, *usual, *flags)

    return run


def rows_of(make, count, seed):
    draw = random.Random(seed)
    return [make(draw) for _ in range(count)]


def accuracy_of(cli, model, path):
    answers = cli("predict", model, "--input", path).json_lines()
    return 100 * metrics.accuracy_score(*([row["label"] for row in rows] for rows in (read_lines(path), answers)))


def test_rows_that_a_model_or_its_ancestors_trained_on_are_left_out(cli, finetune, tmp_path):
    old, new, fresh = (rows_of(classify, count, seed) for seed, count in enumerate((20, 20, 9)))
    retyped = [row | {"text": f" {row['text'].upper()}"} for row in old[:5]]
    files = {"old": old, "new": new, "fresh": fresh, "mixed": [*retyped, *fresh, *new[:3]]}
    old, new, fresh, mixed = (write_lines(tmp_path / f"{name}.jsonl", rows) for name, rows in files.items())

    [first] = finetune("first", "--train", old, "--eval", mixed).json_lines()
    assert (first["seen_rows"], first["sequences"], first["is_training_score"]) == (5, 12, False)
    assert not list((tmp_path / "first/model").glob("*rows*"))
    for name, flags in {
        "child": ["--init-from", tmp_path / "first/model"],
        "student": ["--teacher", tmp_path / "first"],
    }.items():
        [scores] = finetune(name, "--train", new, "--eval", mixed, *flags).json_lines()
        assert (scores["seen_rows"], scores["sequences"]) == (8, 9)
        assert scores["accuracy"] == pytest.approx(accuracy_of(cli, tmp_path / name, fresh))
    assert "8 rows were trained on" in (tmp_path / "child/model/README.md").read_text()

    [whole] = cli("evaluate", tmp_path / "student", "--eval", mixed).json_lines()
    assert whole["accuracy"] == pytest.approx(accuracy_of(cli, tmp_path / "student", mixed))
    assert (whole["sequences"], whole["seen_rows"], whole["unseen_accuracy"]) == (17, 8, scores["accuracy"])

    command = ["again", "--train", old, "--hold-out", 0.3, "--checkpoint-every", 1]
    [again] = finetune(*command, start=tmp_path / "child").json_lines()
    assert (again["is_training_score"], "This is a training score" in again["verdict"]) == (True, True)
    assert "Held out" not in (tmp_path / "again/model/README.md").read_text()
    for lost in ("child", "again/model", "again/checkpoints/step-00000002"):
        shutil.rmtree(tmp_path / lost)
    assert finetune(*command, start=tmp_path / "child").json_lines() == [again]


def test_a_score_after_a_run_without_that_list_is_not_called_clean(finetune, labelled, trained, tmp_path):
    old = shutil.copytree(trained("classify"), tmp_path / "old")
    (old / "trained_rows.safetensors").unlink()
    record = json.loads((old / "run.json").read_text())
    (old / "run.json").write_text(json.dumps({key: record[key] for key in record.keys() - {"lists_all_rows"}}))
    flags = ["--train", labelled["classify"].held_out, "--hold-out", 0.3]
    [scores] = finetune("run", *flags, start=old).json_lines()
    assert (scores["seen_rows"], "may flatter" in scores["verdict"]) == (None, True)


@pytest.mark.parametrize("scored", [False, True])
def test_so_are_queries_and_pairs(finetune, tmp_path, scored):
    rows = list({row["anchor"]: row for row in rows_of(embed, 30, 0)}.values())[:24]
    rows = [row | ({"score": number % 5} if scored else {}) for number, row in enumerate(rows)]
    train, held_out = write_lines(tmp_path / "a.jsonl", rows[:16]), write_lines(tmp_path / "b.jsonl", rows[12:])
    [scores] = finetune("run", "--train", train, "--eval", held_out, task="embed").json_lines()
    assert scores["seen_rows"] == 4


def test_skewed_data_is_judged_by_its_rare_class(cli, finetune, tmp_path):
    def skewed(name, seed):
        draw = random.Random(seed)
        rows = [{"text": " ".join(filler(draw, 8)), "label": "other" if n % 8 else "angry"} for n in range(32)]
        return write_lines(tmp_path / name, rows)

    train, held_out = skewed("a.jsonl", 0), skewed("b.jsonl", 1)
    flags = ["--train", train, "--eval", held_out, "--learning-rate", 0.05]
    [scores] = finetune("run", *flags).json_lines()
    assert (scores["accuracy"], scores["f1"], scores["positive_label"]) == (87.5, 0, "angry")
    assert "f1 of 'angry' is 0.0" in scores["verdict"]
    assert "always guessing gets 22.2" in scores["verdict"]
    [other] = cli("evaluate", tmp_path / "run", "--eval", held_out, "--positive-label", "other").json_lines()
    assert other["f1"] == pytest.approx(100 * metrics.f1_score([n % 8 > 0 for n in range(32)], [True] * 32))
    assert "f1 of 'other'" in finetune("named", *flags, "--positive-label", "other").json_lines()[0]["verdict"]
    assert cli("evaluate", tmp_path / "named/model", "--eval", held_out).json_lines()[0]["f1"] == other["f1"]
    by_loss = finetune("by-loss", *flags, "--best-metric", "loss").json_lines()[0]
    config = json.loads((path := tmp_path / "by-loss/model/config.json").read_text())
    path.write_text(json.dumps({key: config[key] for key in config if "tfbert" not in key}))  # As from elsewhere.
    taught = finetune("student", *flags, "--teacher", tmp_path / "by-loss/model").json_lines()[0]
    assert all("f1 of 'angry'" in found["verdict"] for found in (by_loss, taught))
    finetune("wrong", *flags, "--positive-label", "agnry").assert_refused("Did you mean 'angry'")


@pytest.mark.parametrize("task", ["classify", "several"])
@pytest.mark.parametrize("flags", [[], ["--skip-bad-records"]])
def test_a_label_that_the_model_lacks_counts_as_wrong(cli, labelled, trained, tmp_path, task, flags):
    rows, key = read_lines(labelled[task].held_out), "label" if task == "classify" else "labels"
    rows[:6] = [row | {key: "new" if key == "label" else [*row[key], "new"]} for row in rows[:6]]
    path = write_lines(tmp_path / "a.jsonl", rows)
    [scores] = cli("evaluate", trained(task), "--eval", path, *flags).json_lines()
    answers = cli("predict", trained(task), "--input", path).json_lines()
    gold, found = (
        {(n, label) for n, row in enumerate(side) for label in np.ravel(row[key])} for side in (rows, answers)
    )
    expected = 200 * len(gold & found) / (len(gold) + len(found))
    assert scores["accuracy" if key == "label" else "micro_f1"] == pytest.approx(expected)
    assert scores["per_class"]["new"] == {"precision": 0, "recall": 0, "f1": 0, "support": 6}


def test_labels_that_are_misspelt_or_all_foreign_are_refused(cli, trained, tmp_path):
    for labels, words in {("good", "Bad"): "differs only in case", ("0", "1"): "was not seen in training"}.items():
        path = write_lines(tmp_path / "a.jsonl", [{"text": "ba", "label": label} for label in labels])
        cli("evaluate", trained("classify"), "--eval", path).assert_refused(words)


def test_each_of_several_labels_keeps_a_text(finetune, tmp_path):
    rows = [{"text": f"ba {'be ' * n}", "labels": ["usual", *[f"rare{n}"] * (n < 12)]} for n in range(24)]
    outcome = finetune("run", "--train", write_lines(tmp_path / "a.jsonl", rows), "--hold-out", 0.5)
    assert outcome.json_lines()[0]["sequences"] >= 3
    assert set(json.loads((tmp_path / "run/eval.json").read_text())["per_class"]) >= {"usual"}
    assert not any("rare" in row["label"] for row in json.loads((tmp_path / "run/eval.json").read_text())["mistakes"])


def test_a_run_its_card_and_its_report_end_with_one_verdict(cli, finetune, tmp_path):
    def noise(draw):
        return {"text": " ".join(filler(draw, 12)), "label": draw.choice("ab")}

    train, held_out = (write_lines(tmp_path / f"{seed}.jsonl", rows_of(noise, 60, seed)) for seed in (0, 1))
    outcome = finetune("run", "--train", train, "--eval", held_out)
    [scores] = outcome.json_lines()
    verdict, (low, high) = scores["verdict"], scores["interval"]
    assert low < scores["majority_accuracy"] < high
    assert f"(95% interval: {low:.1f} to {high:.1f}), where always guessing gets" in verdict
    assert "no better than guessing" in verdict or "gives every held-out text the label" in verdict
    assert outcome.err.endswith(f"{verdict}\n")
    assert not any(noise in outcome.err for noise in ("Key", "Unused weights"))
    assert verdict in (tmp_path / "run/model/README.md").read_text()
    assert cli("report", tmp_path / "run", "--output", tmp_path / "report.html").code == 0
    page = (tmp_path / "report.html").read_text()
    assert (verdict.split("'")[0] in page, tmp_path.parent.name in page, "0.jsonl" in page) == (True, False, True)
    unscored = finetune("unscored", "--train", train, "--verbose").err
    assert ("was not scored" in unscored, "Key" in unscored, "Unused weights" in unscored) == (True, True, True)


@pytest.mark.parametrize(
    ("known", "advice"),
    [
        ({}, "add labelled rows"),
        ({"gains": [70, 80]}, "still improving, by 10.0"),
        ({"gains": [78, 80]}, "add labelled rows"),
        ({"start": 78}, "may be chance"),
        ({"start": 82}, "starting model scored better"),
        ({"recalls": [90, 0, 0]}, "never finds 2 of the 3 labels"),
        ({"clipped_to": 128}, "raise --max-length"),
        ({"guess": 77}, "Give more --epochs"),
        ({"guess": 77, "last_loss": 0.01}, "by heart"),
    ],
)
def test_the_one_thing_to_change(known, advice):
    best = BestScore()
    for step, score in enumerate(known.get("gains", [80]), 1):
        best = best.after(step, "accuracy", score)
    classes = {label: {"recall": recall, "support": 9} for label, recall in enumerate(known.get("recalls", ()))}
    found = Evaluation({"accuracy": 80}, details={"per_class": classes}, intervals={"accuracy": (76, 84)})
    found = found._replace(guessing={"accuracy": known.get("guess", 50)})
    starting = {"starting_accuracy": known["start"]} if "start" in known else {}
    losses = (0.7, known.get("last_loss", 0.6))
    evidence = Evidence(found, "accuracy", "accuracy", starting, best, losses, clipped_to=known.get("clipped_to"))
    assert advice in evidence.verdict().text


def test_a_run_that_ends_below_its_starting_model_fails(finetune, labelled, trained, tmp_path):
    flipped = [row | {"label": "good" if row["label"] == "bad" else "bad"} for row in rows_of(classify, 32, 7)]
    flags = ["--train", write_lines(tmp_path / "a.jsonl", flipped), "--eval", labelled["classify"].held_out]
    outcome = finetune(
        "run", *flags, "--learning-rate", 0.03, "--steps", 10, "--no-keep-best", start=trained("classify")
    )
    assert (outcome.code, "made the model worse" in outcome.err, "good checkpoint" in outcome.err) == (1, True, False)
    assert not (tmp_path / "run/model").exists()
    learnt = ["--eval", labelled["classify"].held_out.with_name("classify-200.jsonl"), "--learning-rate", 0.03]
    outcome = finetune("unfair", *flags[:2], *learnt, "--steps", 10, "--no-keep-best", start=trained("classify"))
    assert outcome.json_lines()[0]["accuracy"] < 50, "the starting model knows those rows by heart"
