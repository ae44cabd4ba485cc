"""Each case runs in a process with a cap on its memory and on its CPU time, and dies if it ignores a limit."""

import bz2
import gzip
import lzma
import re
import zipfile

import pyarrow
import pyarrow.parquet
import pytest

from tests.readers.forms import workbook
from tests.support import USUAL_MALLOC, python
from tfbert import limits

CAPPED = """
import resource, sys
from pathlib import Path
from tests.readers.forms import read
from tfbert.errors import UserError
from tfbert.readers.corpus import read_corpus
import pyarrow.parquet
import chardet
chardet.detect(b"word")  # Its tables take 30 MB, whatever the file.
used = int(next(line for line in open("/proc/self/status") if line.startswith("VmData")).split()[1]) * 1024
resource.setrlimit(resource.RLIMIT_DATA, (used + int(sys.argv[3]) * 2**20,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (120, 120))
try:
    if sys.argv[1] == "stream":
        print(sum(len(passage.text) for passage in read_corpus([Path(sys.argv[2])])))
    else:
        read(sys.argv[1], Path(sys.argv[2]), skip_bad_records=True)
except UserError as error:
    print(error)
"""
HUGE = 2**26 + 2**20


def capped(kind, path, megabytes=400):
    outcome = python("-c", CAPPED, kind, path, megabytes, environment=USUAL_MALLOC)
    path.unlink()
    assert outcome.code == 0, outcome.err
    return outcome.out + outcome.err


@pytest.mark.parametrize(
    "pack", [gzip.compress, bz2.compress, lzma.compress, lambda data: pyarrow.compress(data, "zstd", asbytes=True)]
)
def test_a_bomb_of_ten_gigabytes(tmp_path, pack):
    (path := tmp_path / "a").write_bytes(pack(b"\n" * 10**7) * 1000)
    assert "unpacks to more than 200 times its size" in capped("corpus", path)


def test_a_bomb_in_a_workbook(tmp_path):
    path = workbook(tmp_path / "a.xlsx", data=[["text", "label"]])
    with zipfile.ZipFile(path, "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/more.xml", b" " * HUGE)
    assert "unpacks to more than" in capped("classify", path)


@pytest.mark.parametrize("rows", [1, 1000])
def test_a_bomb_in_parquet(tmp_path, rows):
    pyarrow.parquet.write_table(
        pyarrow.table({"text": ["a" * (HUGE // rows)] * rows}), path := tmp_path / "a", compression="zstd"
    )
    assert "unpacks to more than" in capped("corpus", path)


@pytest.mark.parametrize(
    ("kind", "name", "start", "repeated", "times", "message"),
    [
        ("corpus", "a.jsonl", b'{"text": "', b"a", HUGE, "line 1: longer than the limit of 67,108,864 characters"),
        ("classify", "a.csv", b'text,label\n"', b"a" * 1023 + b"\n", HUGE // 1024, "line 2: .*Is a quote left open"),
        ("classify", "a.csv", b'text,label\n"', b"\n", 2**21, "line 2: .*Is a quote left open"),
        ("classify", "a.csv", b"text,label\n", b'x","y\n', 50_000, "Skipped"),
        ("classify", "a.csv", b"text,label\n", b",", 2**25, "line 2: .*columns"),
        ("tag", "a.conll", b"", b"a O\n", limits.SENTENCE_WORDS + 1, "line 1: .*Put a blank line between sentences"),
        ("qa", "a.json", b'{"data": [', b"[", 10**6, "nested too deeply"),
        ("corpus", "a.jsonl", b'{"text": "a", "b": ' + b"[" * 100 + b"]" * 100, b"}", 1, "line 1: .*100 levels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_too_large_a_record(tmp_path, kind, name, start, repeated, times, message):
    (path := tmp_path / name).write_bytes(start + repeated * times)
    assert re.search(message, capped(kind, path, 800))


def test_a_document_of_one_line_is_streamed(tmp_path):
    (path := tmp_path / "a.txt").write_bytes(b"word " * 30_000_000)
    assert capped("stream", path, megabytes=30) == "150000000\n"
