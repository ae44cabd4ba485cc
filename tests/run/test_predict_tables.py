"""`predict` from a table to a table."""

import csv
import datetime
import json

import numpy as np
import openpyxl
import pyarrow
import pyarrow.parquet
import pytest

import tfbert
from tests.labelled import write_lines
from tests.readers.forms import workbook
from tests.support import assert_alike

GOOD, BAD = "bi bo ba ba ba", "bi bo be be be"
ROWS = [["ticket_id", "Review", "Label"], ["007", GOOD, "=A1"], ["8", BAD, ""]]


def read_csv(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="module")
def model(trained):
    """From Python, which traces its graph once for all files."""
    return tfbert.load(trained("classify"))


@pytest.fixture
def table(tmp_path):
    def write(text, name="in.csv", encoding="utf-8"):
        (tmp_path / name).write_text(text, encoding)
        return tmp_path / name

    return write


def test_every_kind_of_table_gives_the_same_answers(model, table, tmp_path):
    records = [dict(zip(ROWS[0], row, strict=True)) for row in ROWS[1:]]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "in.parquet")
    paths = [
        table("\n".join(map(",".join, ROWS))),
        table("Tickets\r\n\r\n" + "\r\n".join(map(";".join, ROWS)), "excel.csv", "utf-8-sig"),
        table("\n".join(map("\t".join, ROWS)), "in.txt", "utf-16"),
        tmp_path / "in.parquet",
    ]
    answers = model.predict([GOOD, BAD])
    assert [answer["label"] for answer in answers] == ["good", "bad"]
    expected = [
        record | {"predicted_label": answer.pop("label")} | answer
        for record, answer in zip(records, answers, strict=True)
    ]
    for path in paths:
        assert model.predict(path) == expected


def test_json_keeps_its_ids_and_its_label_is_the_models(model, table):
    records = [{"ticket_id": 7, "sentence": GOOD, "label": "bad", "meta": {"a": 1}, "id": [1]}]
    for source in (records, table(json.dumps(records, indent=1), "in.json")):
        [found] = model.predict(source)
        assert (found.pop("score") > 0.5, len(found.pop("probabilities"))) == (True, 2)
        assert found == {"ticket_id": 7, "id": [1], "label": "good", "truncated": False}


def test_a_csv_file_gains_columns_and_a_bad_row_keeps_its_place(cli, trained, table, tmp_path):
    path = table("\n".join(map(",".join, [*ROWS[:2], ["a", "b", "c", "d"], [], ROWS[2]])))
    command = ["predict", trained("classify"), "--input", path, "--output", tmp_path / "out.csv", "--top-k", 2]
    assert cli(*command, "--skip-bad-records").code == 0
    first, bad, empty, last = read_csv(tmp_path / "out.csv")
    assert list(first) == [*ROWS[0], "predicted_label", "score", "truncated", "label_2", "score_2", "error"]
    assert [first[name] for name in ("ticket_id", "Label", "predicted_label")] == ["007", "'=A1", "good"]
    assert (last["predicted_label"], last["label_2"]) == ("bad", "good")
    assert float(last["score"]) + float(last["score_2"]) == pytest.approx(1)
    assert (empty["Review"], empty["error"]) == ("", "")
    assert ("in.csv, line 3" in bad["error"], bad["predicted_label"]) == (True, "")


SPARSE = ["", GOOD, "", "", BAD]


def test_row_n_of_the_answers_is_row_n_of_any_table(model, table, tmp_path):
    pyarrow.parquet.write_table(pyarrow.table({"text": [text or None for text in SPARSE]}), tmp_path / "in.parquet")
    sources = [
        table("\n".join(["text", *SPARSE, "", "", ""])),
        table("\r\r\n".join(["text", *(f'"{text}"' for text in SPARSE)]), "windows.csv"),
        table("\n".join(["Tickets", "", "id;text", *(f";{text}" for text in SPARSE)]), "titled.csv"),
        table("\n".join(["text\tid", *(text and f"{text}\t1" for text in SPARSE)]), "in.tsv"),
        workbook(tmp_path / "in.xlsx", data=[["text"], *([text] for text in SPARSE), [""], [None]]),
        tmp_path / "in.parquet",
        [{"text": text or None} for text in SPARSE],
    ]
    expected = model.embed(SPARSE)
    for source in sources:
        np.testing.assert_array_equal(model.embed(source), expected, strict=True, err_msg=str(source))
    np.testing.assert_array_equal(model.embed(table("\n".join(SPARSE), "in.txt"), text_column=1), expected, strict=True)
    joined = model.predict(table(f"id,text\n1,{GOOD}\nid,text\n,\n"))
    assert [row["text"] for row in joined] == [GOOD, "text", ""]


@pytest.mark.parametrize("task", ["several", "regress", "tag", "qa"])
def test_every_task_answers_an_empty_row(trained, table, task, eagerly):
    found = tfbert.load(trained(task)).predict(table("sentence,id,question,context\n,,,\nba,be,bi,bo\n\n,,,\n"))
    assert [row["sentence"] for row in found] == ["", "ba", "", ""]
    assert_alike(found[0], found[3])
    assert found[0].keys() == found[1].keys()


def test_a_cell_keeps_its_line_breaks_so_that_offsets_hold(trained, table, eagerly):
    model, text = tfbert.load(trained("tag")), "bo\r\n\r\nbu\rbo\nbax be bo"
    [found], [expected] = model.predict(table(f'text\r\n"{text}"\r\n')), model.predict([text])
    assert (found, bool(found["entities"])) == ({"text": text} | expected, True)


def test_a_workbook_keeps_its_numbers_and_dates(cli, trained, tmp_path):
    row = [7, "007", datetime.datetime(2020, 1, 2), GOOD]
    path = workbook(tmp_path / "in.xlsx", Notes=[["none"]], Tickets=[["n", "code", "day", "body"], row])
    flags = ["--input", path, "--output", tmp_path / "out.xlsx", "--text-column", "body"]
    assert cli("predict", trained("classify"), *flags).code == 0
    header, found = openpyxl.load_workbook(tmp_path / "out.xlsx").active.values
    assert (header, found[:5]) == (("n", "code", "day", "body", "label", "score", "truncated"), (*row, "good"))


def test_embeddings_as_an_array_and_in_parquet(cli, model, tmp_path):
    given = pyarrow.table({"n": pyarrow.array([1, 2], pyarrow.int8()), "text": [GOOD, BAD]})
    pyarrow.parquet.write_table(given, path := tmp_path / "in.parquet")
    for name in ("out.npy", "out.parquet"):
        assert cli("predict", model.name, "--embed", "--input", path, "--output", tmp_path / name).code == 0
    written, vectors = pyarrow.parquet.read_table(tmp_path / "out.parquet"), np.load(tmp_path / "out.npy")
    assert written.drop_columns(["embedding", "truncated"]) == given
    assert (vectors.shape, written["embedding"].to_pylist()) == ((2, 16), vectors.tolist())
    again = tfbert.load(model.name).embed(tmp_path / "out.parquet", pooling="cls")
    assert not np.allclose(again, vectors), "the file's own column is not the answer"
    cli("predict", model.name, "--input", path, "--output", tmp_path / "out.npy").assert_refused("--embed")


def test_columns_are_named_or_asked_for(model, table):
    path = table(f"7,{GOOD}\n8,{BAD}\n")
    with pytest.raises(tfbert.UserError, match=r"no column has a usual name for the text.*--text-column"):
        model.predict(path)
    found = model.predict(path, text_column=2, top_k=1)
    assert [(row["1"], list(row["probabilities"])) for row in found] == [("7", ["good"]), ("8", ["bad"])]


def test_pairs_and_questions_in_tables(trained, table, tmp_path):
    model = tfbert.load(trained("regress"))
    [expected] = model.predict(write_lines(tmp_path / "a.jsonl", [{"text": "bi", "text_pair": "ba ba"}]))
    assert model.predict(table("premise,hypothesis\nbi,ba ba\n")) == [
        {"premise": "bi", "hypothesis": "ba ba"} | expected
    ]
    [found] = tfbert.load(trained("qa")).predict(table("Context,Question,answer\nÉ bo BÁ be bu,bi bo,mine\n"))
    assert (found["answer"], found["predicted_answer"]) == ("mine", found["Context"][found["start"] : found["end"]])
