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
from hypothesis import given
from hypothesis import strategies as st
from openpyxl.utils.escape import unescape

from tfbert.config import TableSettings
from tfbert.errors import UserError
from tfbert.readers.reading import Reading
from tfbert.readers.tables import Header, read_table
from tfbert.writers import write_rows

FORMULAS = ["=1+1", "+cmd|' /C calc'!A0", "-2+3", "@SUM(A1)", " =A1", "'=marked"]
PLAIN = ["-5", "+3.5e3", "-", "007", "#N/A", 'say "a,b"\nc', "é 😀", "'tis", "'-5"]


def read_back(path):
    header = Header(lambda cells: "anchor" in cells)
    return [record.fields for record in read_table(path, TableSettings(), Reading(), header)]


def read_csv(path, **options):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file, **options))


@pytest.mark.parametrize(("name", "delimiter"), [("a.csv", ","), ("a.TSV", "\t")])
def test_no_cell_of_a_csv_file_is_a_formula(tmp_path, name, delimiter):
    write_rows(tmp_path / name, [{"=name": text} for text in [*FORMULAS, *PLAIN, "a;=1+1;-)"]])
    expected = ["'=name", *(f"'{text}" for text in FORMULAS), *PLAIN, "a;'=1+1;-)"]
    assert read_csv(tmp_path / name, delimiter=delimiter) == [[cell] for cell in expected]


PIECES = st.lists(st.sampled_from([*"'=-+@;,\"\t\r\n a5é", "a(", "_x000D_", "_x005F_"]), max_size=6).map("".join)


@pytest.mark.parametrize("name", ["a.csv", "a.tsv", "a.csv.gz", "a.xlsx", "a.parquet", "a.jsonl"])
@given(st.lists(st.tuples(PIECES, PIECES), min_size=1, max_size=5))
def test_our_own_files_read_back_unchanged(tmp_path_factory, name, texts):
    rows = [{"anchor": anchor, "positive": positive, "negative": "n"} for anchor, positive in texts]
    write_rows(path := tmp_path_factory.getbasetemp() / name, rows)
    assert read_back(path) == rows


@pytest.mark.parametrize("header", ["anchor,negative", '"anchor","negative"', '1.5,"negative"'])
def test_the_apostrophes_of_other_files_stay(tmp_path, header):
    (path := tmp_path / "a.csv").write_text(f"{header}\n'=a,'@b'\n")
    assert [[*row.values()] for row in read_back(path)] == [["'=a", "'@b'"]]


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
