import json

import pytest

from tests.readers.forms import read
from tfbert.errors import UserError

GOOD = json.dumps({"question": "q", "context": "c", "answers": []}).encode()


@pytest.mark.parametrize(
    ("kind", "name", "before", "bad", "after"),
    [
        ("corpus", "a.txt", b"a\n", b"some\0thing\n", b"c\n"),
        ("corpus", "a.jsonl", b"", b'{"text": "b\n', b'{"text": "c"}\n'),
        ("corpus", "a.jsonl", b'{"text": "a"}\n', b'{"text": null}\n', b'{"text": "c"}\n'),
        ("classify", "a.jsonl", b"", b'{"text": "a"}\n', b'{"text": "c", "label": 1}\n'),
        ("classify", "a.jsonl", b"", b'{"text": "a", "label": NaN}\n', b'{"text": "c", "label": 1}\n'),
        ("classify", "a.csv", b"text,label\n", b"a,b,x\n", b"c,y\n"),
        ("classify", "a.csv", b"text,label\n", b'"open,x\n', b"c,y\nd,y\n"),
        ("classify", "a.csv", b"text,label\n", b'"open,x\n', b'c,y\n"d, e",y\nf,y\n'),
        ("classify", "a.csv", "text,label\né é,x\n".encode(), b'"a\nb\0\nc",x\n', b"c,y\n"),
        ("classify", "a.tsv", b'text\tlabel\n"a\tx\n', b"b\n", b"c\ty\nd\ty\n"),
        ("classify", "a.csv", b"text,label\na,1\nb,0\nc,1\n", b"Total,2\n", b""),
        ("regress", "a.csv", b"text;score\na;1,250\n", b"b;n/a\n", b"c;0,5\n"),
        ("regress", "a.csv", b"id,text,score\n1,a,1\n2,b,2\n3,c,3\n", b"Total,,6\n", b""),
        ("pairs", "a.csv", b"sentence1,sentence2,score\na,b,1\nc,d,2\n", b"Total,-,3\n", b""),
        ("tag", "a.conll", b"", b"b\nc O\n\n", b"d O\ne O\n"),
        ("tag", "a.jsonl", b"", b'{"tokens": ["a"], "tags": []}\n', b'{"tokens": ["a"], "tags": ["O"]}\n'),
        ("qa", "a.jsonl", GOOD + b"\n", b'{"question": "q"}\n', b""),
        ("qa", "a.json", b'{"data": [' + GOOD, b', {"question": "q"}', b"]}"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_record_is_named_or_counted_and_costs_no_other(tmp_path, kind, name, before, bad, after):
    (path := tmp_path / name).write_bytes(before + after)
    clean, _ = read(kind, path)
    path.write_bytes(before + bad + after)
    assert clean
    assert read(kind, path, skip_bad_records=True) == (clean, 1)
    line = before.count(b"\n") + 1
    with pytest.raises(UserError, match=f"{name}, line {line}: .* --skip-bad-records"):
        read(kind, path)


@pytest.mark.parametrize(
    ("kind", "content", "message"),
    [
        ("classify", b"body,label\na,x\n", "--text-column"),
        ("corpus", b"id,body\n1,a\n", "--text-field"),
        ("regress", b"text;score\na;1,250\n", "--decimal-comma"),
        ("corpus", bytes(99), "the file is binary"),
        ("qa", b'{"data": [\n{]}', "line 2: not valid JSON"),
    ],
)
def test_what_is_wrong_with_a_whole_file_is_not_skipped(tmp_path, kind, content, message):
    (path := tmp_path / ("a.csv" if b"," in content else "a")).write_bytes(content)
    with pytest.raises(UserError, match=message) as raised:
        read(kind, path, skip_bad_records=True)
    assert "--skip-bad-records" not in str(raised.value)


@pytest.mark.parametrize(("kind", "header"), [("regress", "text;id;score"), ("pairs", "sentence1;sentence2;score")])
def test_a_last_row_of_totals_stops_the_reading_under_any_name_and_with_rounded_cells(tmp_path, kind, header):
    scores = [number % 17 / 7 - 0.5 for number in range(300)]
    rows = header + "".join(f"\nso;it is;{score:.1f}".replace(".", ",") for score in scores)
    (path := tmp_path / "a.csv").write_text(f"{rows}\nSumme;-;{sum(scores):.0f}")
    with pytest.raises(UserError, match=r"The last score .* Take out a row of totals"):
        read(kind, path)
    assert len(read(kind, path, check_data=False)[0]) == 301
    for sound in (f"{rows}\nso;it is;1000", f"{header}\nso;it;1\nit;is;2\nis;so;3"):
        path.write_text(sound)
        assert len(read(kind, path)[0]) == sound.count("\n")


@pytest.mark.parametrize("rows", ["a,0\nb,1\nTotal,2\nc,2\n", "a,0\nb,1\nc,2\nTotal,2\n", "a,0\nb,1\nc,1\nTotal,x\n"])
def test_a_text_that_reads_total_is_otherwise_kept(tmp_path, rows):
    (path := tmp_path / "a.csv").write_text(f"text,label\n{rows}")
    found, skipped = read("classify", path)
    assert (len(found), skipped) == (4, 0)


@pytest.mark.parametrize(
    ("kind", "name", "content"),
    [
        ("corpus", "a.jsonl", '{"body": "a"}\n' * 3),
        ("regress", "a.csv", "text,label\na,x\nb,y\n"),
        ("tag", "a.jsonl", '{"tokens": ["a"], "tags": [1]}\n' * 3),
        ("qa", "a.jsonl", '{"question": "q"}\n' * 3),
    ],
)
def test_skipping_is_not_offered_where_it_would_leave_nothing(tmp_path, kind, name, content):
    (path := tmp_path / name).write_text(content)
    with pytest.raises(UserError, match=r"line \d") as raised:
        read(kind, path)
    assert "--skip-bad-records" not in str(raised.value)
