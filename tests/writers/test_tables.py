"""What is written is read back with the formats' own libraries."""

import csv
import datetime
import gzip
import json

import numpy as np
import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
from openpyxl.utils.escape import unescape

from tfbert.errors import UserError
from tfbert.writers import write_rows

FORMULAS = ["=1+1", "+cmd|' /C calc'!A0", "-2+3", "@SUM(A1)", " =A1"]
PLAIN = ["-5", "+3.5e3", "-", "007", "#N/A", 'say "a,b"\nc', "é 😀", "'=kept"]


def read_csv(path, **options):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file, **options))


@pytest.mark.parametrize(("name", "delimiter"), [("a.csv", ","), ("a.TSV", "\t")])
def test_no_cell_of_a_csv_file_is_a_formula(tmp_path, name, delimiter):
    write_rows(tmp_path / name, [{"=name": text} for text in [*FORMULAS, *PLAIN, "a;=1+1;-)"]])
    expected = ["'=name", *(f"'{text}" for text in FORMULAS), *PLAIN, "a;'=1+1;-)"]
    assert read_csv(tmp_path / name, delimiter=delimiter) == [[cell] for cell in expected]


def test_a_sheet_keeps_texts_and_numbers_as_they_are(tmp_path):
    texts, others = [*FORMULAS, *PLAIN, "bell\a"], [3, 0.5, True, datetime.datetime(2020, 1, 2, 3, 4)]
    write_rows(tmp_path / "a.xlsx", [{"=name": value} for value in [*texts, *others, 10**17 + 1, [1, "a"]]])
    cells = [cell for [cell] in openpyxl.load_workbook(tmp_path / "a.xlsx").active.iter_rows()]
    found = [unescape(cell.value) if cell.data_type == "s" else cell.value for cell in cells]
    assert found == ["=name", *texts, *others, str(10**17 + 1), '[1, "a"]']
    assert not {"f", "e"} & {cell.data_type for cell in cells}


def test_a_cell_that_a_sheet_would_cut_is_refused_and_the_old_file_stays(tmp_path):
    (path := tmp_path / "a.xlsx").write_text("old")
    with pytest.raises(UserError, match=r"Row 3 does not fit"):
        write_rows(path, [{"text": "a"}, {"text": "a" * 2**15}])
    assert (path.read_text(), [*tmp_path.iterdir()]) == ("old", [path])


def test_rows_may_differ_in_their_columns_and_types(tmp_path):
    rows = [{"id": 1, "n": 1, "meta": {}}] * 8192 + [{"id": "b", "n": 0.5, "late": [{"a": 1}], "half": "\ud83d"}]
    write_rows(tmp_path / "a.parquet", rows, {"n": pyarrow.float32()})
    table = pyarrow.parquet.read_table(tmp_path / "a.parquet")
    assert table.schema.field("n").type == pyarrow.float32()
    assert table.to_pylist()[-2:] == [
        {"id": "1", "n": 1, "meta": "{}", "late": None, "half": None},
        {"id": "b", "n": 0.5, "meta": None, "late": [{"a": 1}], "half": "\\ud83d"},
    ]
    write_rows(tmp_path / "a.csv", rows[-2:])
    assert read_csv(tmp_path / "a.csv")[1:] == [["1", "1", "{}", "", ""], ["b", "0.5", "", '[{"a": 1}]', "\\ud83d"]]


def test_embeddings_compressed_files_and_no_rows(tmp_path):
    rows = [{"embedding": [0.5, 1, 2]}, {"embedding": [3, 4, 5]}]
    write_rows(tmp_path / "a.npy", rows)
    np.testing.assert_array_equal(np.load(tmp_path / "a.npy"), np.float32([[0.5, 1, 2], [3, 4, 5]]), strict=True)
    write_rows(tmp_path / "a.jsonl.gz", rows)
    assert [*map(json.loads, gzip.decompress((tmp_path / "a.jsonl.gz").read_bytes()).splitlines())] == rows
    for name in ("b.npy", "b.parquet", "b.xlsx", "b.csv"):
        write_rows(tmp_path / name, [])
    assert len(np.load(tmp_path / "b.npy")) == len(pyarrow.parquet.read_table(tmp_path / "b.parquet")) == 0
