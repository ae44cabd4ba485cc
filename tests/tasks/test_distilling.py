"""`--teacher`."""

import shutil

import numpy as np
import pytest
import scipy.special

import tfbert
from tests.families import write_start
from tests.labelled import write_lines
from tests.support import assert_same_weights, read_lines, read_metrics, read_weights
from tests.tasks.test_every_family import back_to_step
from tfbert.config import ClassifySettings, DataSettings, ModelSettings
from tfbert.errors import TfbertError
from tfbert.modeling.starting_point import StartingPoint
from tfbert.storage.paths import find_files
from tfbert.tasks import Classify
from tfbert.tasks.stores import Preparation
from tfbert.tasks.teacher import Teacher

PLAIN = {"max_length": 32, "dropout": 0, "log_every": 1, "num_buckets": 1}


@pytest.fixture
def answered(monkeypatch):
    """The sizes of the groups that a teacher has been run on. After `answered.limit` of them it dies."""

    class Sizes(list):
        limit = None

    sizes, usual = Sizes(), Teacher.outputs

    def answering(self, groups, load, *more):
        def counting():
            teacher = load()

            def answer(group):
                if len(sizes) == sizes.limit:
                    raise TfbertError("Killed.")
                sizes.append(len(group))
                return teacher(group)

            return answer

        return usual(self, groups, counting, *more)

    monkeypatch.setattr(Teacher, "outputs", answering)
    return sizes


def outputs(model, rows):
    found = model.predict(rows)
    return np.array([[*row["probabilities"].values()] if "probabilities" in row else [row["value"]] for row in found])


@pytest.mark.parametrize("task", ["classify", "several", "regress"])
def test_the_loss_is_that_of_the_formula(labelled, trained, task, tmp_path, eagerly):
    """Half of the texts have no label, and the student stays as it starts."""
    rows, column = read_lines(labelled[task].held_out)[:12], "labels" if task == "several" else "label"
    data = rows[:6] + [{name: row[name] for name in row if name != column} for row in rows[6:]]
    flags = {"teacher": trained(task), "teacher_weight": 0.7, "temperature": 3, "learning_rate": 0, "steps": 1}
    start = labelled[task].held_out.with_name("start")
    student = tfbert.finetune("classify", init_from=start, train=data, **flags, **PLAIN, output=tmp_path / "run")

    ours, theirs = (outputs(model, rows) for model in (student, tfbert.load(trained(task))))
    names = [] if task == "regress" else [*student.predict(rows[:1])[0]["probabilities"]]
    if task == "regress":
        label, teacher = (ours[:, 0] - [row["label"] for row in rows]) ** 2, (ours - theirs)[:, 0] ** 2
    else:
        marks = np.array([np.isin(names, row[column]) for row in rows])
        if task == "several":
            ours, theirs, marks = (np.stack([x, 1 - x], -1) for x in (ours, theirs, marks))
        wanted, found = (scipy.special.softmax(np.log(x) / 3, -1) for x in (theirs, ours))
        label, teacher = -(marks * np.log(ours)).sum(-1), 9 * scipy.special.rel_entr(wanted, found).sum(-1)
    [line] = read_metrics(tmp_path / "run")
    expected = 0.3 * label[:6].mean() / 2, 0.7 * teacher.mean()
    assert (line["label_loss"], line["teacher_loss"]) == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
def test_another_family_learns_from_plain_text_alone(labelled, trained, tmp_path):
    texts = [row["text"] for row in read_lines(labelled["classify"].held_out.with_name("classify-200.jsonl"))]
    (tmp_path / "texts.txt").write_text("\n".join(texts))
    new = write_start("modernbert", tmp_path / "new")
    flags = {"model": new / "config.json", "vocab": new, "steps": 80, "learning_rate": 1e-2, "total_batch_size": 12}
    flags |= {"train": tmp_path / "texts.txt", "eval": labelled["classify"].held_out, "eval_every": 80}
    student = tfbert.finetune("classify", teacher=trained("classify"), **flags, **PLAIN, output=tmp_path / "run")
    assert student.scores["accuracy"] > 85


def test_the_teacher_reads_each_text_once_and_stays_the_runs(
    labelled, trained, answered, tmp_path, monkeypatch, eagerly
):
    shutil.copytree(trained("classify") / "model", teacher := tmp_path / "teacher")
    flags = {"init_from": labelled["classify"].held_out.with_name("start"), "train": labelled["classify"].held_out}
    flags |= {"steps": 2, "checkpoint_every": 1, "cache_dir": tmp_path / "cache", "output": tmp_path / "run", **PLAIN}
    monkeypatch.setattr("tfbert.tasks.stores.ITEMS_AT_ONCE", 16)
    answered.limit = 2
    with pytest.raises(TfbertError, match="Killed"):
        tfbert.finetune("classify", teacher=teacher, **flags)
    answered.limit = None
    tfbert.finetune("classify", teacher=teacher, **flags)
    finished = read_weights(tmp_path / "run")
    back_to_step(tmp_path / "run", 1)
    for changed, message in (
        ({}, "the teacher changed"),
        ({"teacher": teacher, "temperature": 3}, "--temperature was"),
    ):
        with pytest.raises(tfbert.UserError, match=message):
            tfbert.finetune("classify", **changed, **flags)
    tfbert.finetune("classify", teacher=teacher.rename(tmp_path / "moved"), **flags)
    assert_same_weights(read_weights(tmp_path / "run"), finished, 0)
    tfbert.finetune("classify", teacher=tmp_path / "moved", temperature=4, **flags | {"output": tmp_path / "other"})
    assert answered == [16, 16, 9]


def test_held_out_texts_are_those_of_the_teachers_run_and_never_trained_on(labelled, trained, tmp_path, eagerly):
    rows = read_lines(labelled["classify"].held_out)
    copies = write_lines(tmp_path / "copies.jsonl", [{"text": row["text"].upper()} for row in rows] + [{"text": "bu"}])
    flags = {"init_from": trained("classify"), "hold_out": 0.25, "steps": 1, "learning_rate": 0, **PLAIN}
    flags["total_batch_size"] = 128
    alone = tfbert.finetune("classify", train=labelled["classify"].held_out, **flags, output=tmp_path / "alone")
    flags |= {"teacher": trained("classify"), "train": [copies, labelled["classify"].held_out]}
    student = tfbert.finetune("classify", **flags, output=tmp_path / "run")
    assert student.scores["loss"] == pytest.approx(alone.scores["loss"], rel=1e-6)
    assert read_metrics(tmp_path / "run")[0]["sequences"] == 2 * (41 - alone.scores["sequences"]) + 1


def test_files_with_and_without_labels_mix(trained, tmp_path):
    for name, content in {
        "a.csv": "text,intent\nba,good\nbe,\n",
        "b.csv": "id,text\n1,bi\n",
        "c.jsonl": '{"text": "bo"}\n{"text": "bu", "intent": "bad"}\n{"text": "da"}\n',
        "raw/d.txt": "de, di\ndo\n",
        "folders/good/1.txt": "du",
        "folders/bad/2.txt": "fa",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)

    def read(*names, **flags):
        start = StartingPoint.resolve(ModelSettings(init_from=str(trained("classify"))), DataSettings(max_length=32))
        paths = find_files([tmp_path / name for name in names])
        student = Classify(ClassifySettings(teacher=str(trained("classify")), **flags)).for_run(start, None)
        _, items = student.survey(paths, start, Preparation(start.vocabulary, 32))
        return {item.text: item.label for item in items}

    labels = dict.fromkeys(["be", "bi", "bo", "da", "de, di", "do"]) | {"ba": "good", "bu": "bad"}
    assert read("a.csv", "b.csv", "c.jsonl", "raw", label_column="intent") == labels
    assert read("folders", "raw") == {"du": "good", "fa": "bad", "de, di": None, "do": None}
    with pytest.raises(tfbert.UserError, match="labels in the column 'intnet'"):
        read("a.csv", label_column="intnet")


def test_held_out_texts_need_labels_and_a_teacher_needs_a_head(labelled, trained, tmp_path):
    start, data = labelled["classify"].held_out.with_name("start"), labelled["classify"].held_out
    flags = {"init_from": start, "train": data, "max_length": 32, "output": tmp_path / "run"}
    for more, message in [
        ({"teacher": start}, "is no classifier"),
        ({"teacher": trained("classify"), "eval": [{"text": "ba"}]}, "usual name for the label"),
        (
            {"teacher": trained("classify"), "train": [{"text": "ba", "label": "ugly"}]},
            "'ugly' is not among the teacher's",
        ),
        ({"teacher": trained("classify"), "regression": True}, "another kind of label"),
    ]:
        with pytest.raises(tfbert.UserError, match=message):
            tfbert.finetune("classify", **flags | more)


@pytest.mark.slow
def test_an_embedding_student_learns_to_search_from_texts_alone(labelled, trained, answered, tmp_path):
    held_out = labelled["embed"].held_out
    texts = [text for row in read_lines(held_out.with_name("embed-200.jsonl")) for text in row.values()]
    flags = {"init_from": held_out.with_name("start"), "train": [{"text": text} for text in texts], "eval": held_out}
    flags |= {"steps": 100, "learning_rate": 1e-2, "eval_every": 100, "cache_dir": tmp_path / "cache", **PLAIN}
    scores = tfbert.finetune("embed", teacher=trained("embed"), **flags, output=tmp_path / "run").scores
    assert scores["ndcg_at_10"] > scores["starting_ndcg_at_10"] + 15
    assert sum(answered) == len(texts)
