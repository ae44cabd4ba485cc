"""`--hold-out`, and what a run and `evaluate` tell of held-out data."""

import csv
import json
import shutil

import pytest
from sklearn import metrics

from tests.labelled import write_lines
from tests.support import assert_same_weights, read_lines, read_weights
from tfbert.data.hold_out import HoldOut
from tfbert.training.checkpoints import BestScore

SHORT = ["--steps", 2, "--num-buckets", 1, "--max-length", 32]


def test_a_split_run_is_the_run_of_its_two_halves_and_resumes(cli, labelled, shallow_model, tmp_path, eagerly):
    path = write_lines(tmp_path / "all.jsonl", records := read_lines(labelled["classify"].held_out))
    chosen = HoldOut(0.25, 5).choose(([record["text"]], record["label"]) for record in records)
    train, held_out = (
        write_lines(
            tmp_path / f"{side}.jsonl", [row for row, is_held in zip(records, chosen, strict=True) if is_held == side]
        )
        for side in (False, True)
    )
    common = ["finetune", "classify", "--init-from", shallow_model, *SHORT, "--seed", 5, "--checkpoint-every", 1]
    [expected] = cli(*common, "--train", train, "--eval", held_out, "--output", tmp_path / "two").json_lines()
    command = [*common, "--train", path, "--output", (run := tmp_path / "one")]
    [scores] = cli(*command, "--hold-out", 0.25).json_lines()
    assert (scores["sequences"], scores["loss"]) == (10, expected["loss"])
    for lost in ("model", "checkpoints/step-00000002"):
        shutil.rmtree(run / lost)
    assert cli(*command, "--hold-out", 0.25).json_lines() == [scores]
    assert_same_weights(read_weights(run), read_weights(tmp_path / "two"), 0)
    cli(*command, "--hold-out", 0.3).assert_refused("--hold-out was 0.25")
    cli(*command, "--hold-out", 0.3, "--eval", held_out).assert_refused("--hold-out or --eval")
    cli(*command, "--hold-out", 0.001, "--output", tmp_path / "none").assert_refused("leaves none of the 41")


@pytest.mark.parametrize("task", ["tag", "qa"])
def test_the_other_tasks_split_too(cli, labelled, shallow_model, tmp_path, eagerly, task):
    flags = ["--train", labelled[task].held_out, "--hold-out", 0.2, "--max-length", 48, "--output", tmp_path]
    outcome = cli("finetune", task, "--init-from", shallow_model, *SHORT, *flags)
    assert "f1" in outcome.json_lines()[0]
    assert ("Training data: 33 " in outcome.err, "Held-out data: 8 " in outcome.err) == (True, True)


def test_pre_training_holds_out_documents_and_shows_where_it_began(cli, shallow, shallow_model, tmp_path, eagerly):
    documents = shallow.train.read_text().strip().split("\n\n")
    held = [text for text in documents if HoldOut(0.3, 0).draws(text)]
    (held_out := tmp_path / "held.txt").write_text("\n\n".join(held) + "\n")
    command = [
        "pretrain",
        "--init-from",
        shallow_model,
        "--train",
        shallow.train,
        "--hold-out",
        0.3,
        "--no-nsp",
        *SHORT,
    ]
    outcome = cli(*command, "--output", tmp_path / "run")
    assert f"Training data: {len(documents) - len(held)} documents" in outcome.err
    [scores] = outcome.json_lines()
    [start] = cli("evaluate", shallow_model, "--eval", held_out, "--no-nsp", "--max-length", 32).json_lines()
    assert scores["starting_mlm_loss"] == pytest.approx(start["mlm_loss"], rel=1e-5) != scores["mlm_loss"]
    shutil.rmtree(tmp_path / "run/model")
    assert cli(*command, "--output", tmp_path / "run").json_lines() == [scores]


def test_evaluate_gives_classes_confusions_and_mistakes(cli, labelled, trained, tmp_path):
    records = read_lines(labelled["classify"].held_out)
    for record in records[:7]:
        record |= {"label": "bad" if record["label"] == "good" else "good", "text": f"={record['text']}"}
    path, run = write_lines(tmp_path / "a.jsonl", records), trained("classify")
    outcome = cli("evaluate", run, "--eval", path, "--mistakes", tmp_path / "mistakes.csv")
    [found], answers = outcome.json_lines(), cli("predict", run, "--input", path).json_lines()
    gold, predicted = ([row["label"] for row in rows] for rows in (records, answers))

    for label, expected in metrics.classification_report(gold, predicted, output_dict=True).items():
        if label in gold:
            shares = [100 * expected[name] for name in ("precision", "recall", "f1-score")]
            assert list(found["per_class"][label].values()) == pytest.approx([*shares, expected["support"]])
    matrix = metrics.confusion_matrix(gold, predicted)
    assert {pair["label"]: pair["count"] for pair in found["confusions"]} == {"bad": matrix[0, 1], "good": matrix[1, 0]}
    assert found["majority_accuracy"] == pytest.approx(100 * matrix.sum(1).max() / len(gold))
    wrong = sorted((-answer["score"], line) for line, answer in enumerate(answers) if answer["label"] != gold[line])
    assert [mistake["score"] for mistake in found["mistakes"]] == pytest.approx([-score for score, _ in wrong], 1e-4)
    with (tmp_path / "mistakes.csv").open(newline="") as file:
        rows = {row["where"]: row["text"] for row in csv.DictReader(file)}
    assert rows == {f"{path}, line {line + 1}": records[line]["text"].replace("=", "'=") for _, line in wrong}
    assert "The most confused:" in outcome.err
    cli("evaluate", trained("regress"), "--eval", path, "--mistakes", tmp_path / "b.csv").assert_refused("classifiers")


def test_a_model_that_gives_one_label_is_told_of_and_its_mistakes_are_in_the_report(
    cli, shallow_model, tmp_path, eagerly
):
    hostile = "<img src=x> ba"
    train = write_lines(tmp_path / "a.jsonl", [{"text": "ba", "label": label} for label in ["<b>"] * 15 + ["rare"]])
    held_out = write_lines(tmp_path / "b.jsonl", [{"text": hostile, "label": label} for label in ("<b>", "rare")])
    flags = ["--train", train, "--eval", held_out, "--learning-rate", 0.1, "--output", (run := tmp_path / "run")]
    outcome = cli("finetune", "classify", "--init-from", shallow_model, *SHORT, *flags)
    assert "gives every held-out text the label '<b>'. Leave out --learning-rate" in outcome.err
    assert "mistakes" in json.loads((run / "eval.json").read_text()).keys() - outcome.json_lines()[0].keys()
    assert hostile in (run / "mistakes.csv").read_text()
    assert cli("report", run, "--output", tmp_path / "report.html").code == 0
    page = (tmp_path / "report.html").read_text()
    assert ("&lt;img src=x&gt; ba" in page, "The most confused pairs" in page, "<b>" in page) == (True, True, False)
    assert hostile not in (run / "model/README.md").read_text()


def standing(*evaluations):
    best = BestScore()
    for step, (score, loss) in enumerate(evaluations, 1):
        best = best.after(step, "f1", score, loss)
    return best


def test_the_loss_breaks_ties_and_nothing_else():
    tied = standing((0, 2.0), (0, 1.0), (0, 1.5))
    assert (tied.best_step, tied.evaluations_since) == (2, 2)
    assert standing((5, 2.0), (4, 1.0)).best_step == standing((5, 2.0), (5, 1.999999)).best_step == 1
    assert BestScore(1, 0.0).after(2, "f1", 0.0, 1.0).best_step == 1, "an earlier run has not kept its loss"
