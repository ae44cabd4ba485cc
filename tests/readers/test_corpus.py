import bz2
import gzip
import json
import lzma

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tfbert.config import CorpusSettings
from tfbert.errors import UserError
from tfbert.readers import corpus
from tfbert.readers.corpus import read_corpus, split_sentences
from tfbert.storage.paths import find_files

DOCUMENTS = ["Café one.\nTwo\u2028lines.", "Three."]
TEXT = "\n\n".join(DOCUMENTS) + "\n"
JSON_LINES = "".join(json.dumps({"id": 1, "text": text}, ensure_ascii=False) + "\n" for text in DOCUMENTS)


def documents(*paths, **settings):
    found = []
    for passage in read_corpus(paths, CorpusSettings(**settings)):
        found += [[]] if passage.opens_document else []
        found[-1].append(passage.text)
    return ["\n".join(passages) for passages in found]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", TEXT.encode()),
        ("a.txt", ("\n \n" + TEXT.replace("\n\n", "\n\t\n\n").rstrip()).encode()),
        ("a.txt", TEXT.replace("\n", "\r\n").encode("utf-8-sig")),
        ("a.txt", TEXT.encode("utf-16")),
        ("a.txt.gz", gzip.compress(TEXT.encode())),
        ("a.bz2", bz2.compress(TEXT.encode(), 1)),
        ("a.jsonl", JSON_LINES.replace("\n", "\n\n").encode()),
        ("A.JSONL.GZ", gzip.compress(JSON_LINES.encode())),
        ("wiki_00", lzma.compress(JSON_LINES.encode())),
        ("wiki_01", "".join(f'<doc id="1" title="T">\n{text}\n\n</doc>\n' for text in DOCUMENTS).encode()),
        ("a.json", json.dumps([{"Text": text} for text in DOCUMENTS], indent=2).encode()),
        ("A.CSV", ("id;text\n" + "".join(f'1;"{text}"\n' for text in DOCUMENTS)).encode()),
        ("a.tsv", f'text\n"{DOCUMENTS[0]}"\n{DOCUMENTS[1]}\n'.encode()),
        ("a.csv", ("text\n" + "".join(f'"{text}"\n' for text in DOCUMENTS)).encode()),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_every_form_gives_the_same_documents(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert documents(tmp_path / name, tmp_path / name) == DOCUMENTS * 2


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "fine\nthen cut".encode("utf-16")[:-1], "a.txt, line 2: not UTF-16.*--encoding"),
        ("a.txt", b"te\0xt", "line 1: holds a NUL"),
        ("a.txt.gz", gzip.compress(TEXT.encode())[:-12], r"Cannot read .*a\.txt\.gz"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b"\n', "line 3: not a JSON object"),
        ("a.jsonl", b'["a"]', "line 1, record 1: not a JSON object"),
        ("a.jsonl", b"[" * 100_000, "line 1: the JSON is nested too deeply"),
        ("a.jsonl", b'{"texts": "a"}', "no field 'text'.*Did you mean 'texts'.*--text-field"),
        ("a.jsonl", b'{"text": null}', "must be a string, not null"),
        ("a.zip", b"PK\x03\x04\xff", "is a zip"),
        ("a.csv", b"id,body\n1,a\n", "no field 'text'; it has 'id', 'body'.*--text-field"),
        ("a.csv", b"type,body\ntext,a\nimage,b\n", "no field 'text'; it has 'type', 'body'"),
        ("a.html", b"<p>a</p>", "plain text or JSON Lines"),
        ("dump.bz2", bz2.compress(b'<mediawiki xmlns="x">'), "with its markup"),
        ("a.json", b'[\n{"text": "a"},\n{"text": 1}\n]', "line 3: 'text' must be a string"),
        ("a.json", b'[\n{"text": "a"}\n{"text": "b"}\n]', "line 3: not valid JSON"),
        ("a.json", b'[\n{"text": "a"},\n', "not valid JSON"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_named(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        documents(tmp_path / name)


def test_a_long_line_is_cut_between_words_and_stays_one_document(tmp_path, monkeypatch):
    monkeypatch.setattr(corpus, "PASSAGE_CHARACTERS", 20)
    text = "Some words. " * 5 + "many more words without any stop at all"
    (tmp_path / "a.txt").write_text(text)
    assert max(len(passage.text) for passage in read_corpus([tmp_path / "a.txt"])) <= 20
    assert [found.split() for found in documents(tmp_path / "a.txt")] == [text.split()]


def test_finds_paths_folders_and_globs_once_each(tmp_path):
    for name in ("b.txt", "a[1].txt", "in/c.txt", "in/.hidden", "in/Thumbs.db", "~$b.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    found = find_files([tmp_path / "a[1].txt", tmp_path / "in", tmp_path / "*.txt"])
    assert [path.name for path in found] == ["a[1].txt", "c.txt", "b.txt"]
    with pytest.raises(UserError, match="No file matches"):
        find_files(tmp_path / "*.jsonl")


def test_sentences():
    text = 'J. Doe came, e.g. by bus. He said "Go!" It cost 3.5 euros?\nTitle\n好。再见'
    expected = ["J. Doe came, e.g. by bus.", 'He said "Go!"', "It cost 3.5 euros?", "Title", "好。", "再见"]
    assert split_sentences(text) == expected


@given(st.text('aB .!"。\n', max_size=40))
def test_splitting_sentences_loses_only_white_space(text):
    assert "".join("".join(split_sentences(text)).split()) == "".join(text.split())
