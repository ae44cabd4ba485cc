import json

import pyarrow
import pyarrow.parquet
import pytest

from tfbert.config import ClassifySettings, TagSettings
from tfbert.errors import UserError
from tfbert.items.labelled import read_labelled
from tfbert.items.questions import read_questions
from tfbert.items.tagged import read_tagged


@pytest.fixture
def write(tmp_path):
    def write(name, text):
        (tmp_path / name).write_text(text)
        return [tmp_path / name]

    return write


def table(paths, **settings):
    return [tuple(item[1:4]) for item in read_labelled(paths, ClassifySettings(**settings))]


@pytest.mark.parametrize(
    ("name", "text", "settings", "expected"),
    [
        ("a.csv", 'Label, Text \n1,"a, ""b""\nc"\n,\n0,NA\n', {}, [('a, "b"\nc', None, "1"), ("NA", None, "0")]),
        ("a.csv", "text;label\na, b; x \n", {}, [("a, b", None, "x")]),
        ("a.csv", "x,a\ny,b\n", {"text_column": "2", "label_column": "1"}, [("a", None, "x"), ("b", None, "y")]),
        ("a.csv", "label,text\nx,a\n", {"text_column": "2", "label_column": "1"}, [("a", None, "x")]),
        (
            "a.csv",
            "p,q,r\na,b,c\n",
            {"text_column": "q", "text_pair_column": "P", "label_column": "r"},
            [("b", "a", "c")],
        ),
        ("a.csv", "sep=|\ntext|label\na,b;c|x\n", {}, [("a,b;c", None, "x")]),
        ("a.csv", '"Survey" of May;;\nBy:;us;\n;;\nid;TEXT;Gold Label\n1;null;NA\n', {}, [("null", None, "NA")]),
        ("a.csv", "Survey, May\n\np\tq\na, b\tx\n", {"text_column": "p", "label_column": "q"}, [("a, b", None, "x")]),
        ("a.csv", 'text, label\na, x\n"b, c", "y"\n', {}, [("a", None, "x"), ("b, c", None, "y")]),
        ("a.csv", "text,label\na,1.0,\nb,0,\n", {}, [("a", None, "1"), ("b", None, "0")]),
        ("a.csv", "text,label,\na,x\n", {}, [("a", None, "x")]),
        ("joined.csv", "text,label\na,x\n\ufefftext,label\nb,y\n", {}, [("a", None, "x"), ("b", None, "y")]),
        ("a.csv", "text,label\na,e\u0301\nb,\xe9\xa0\n", {}, [("a", None, "\xe9"), ("b", None, "\xe9")]),
        ("a.csv", "text;score\na;1,250\nb;-0,5\n", {"regression": True}, [("a", None, "1.25"), ("b", None, "-0.5")]),
        ("a.csv", "text;score\na;1,250\n", {"regression": True, "decimal_comma": True}, [("a", None, "1.25")]),
        ("a.csv", "a;2,5\n", {"regression": True, "text_column": "1", "label_column": "2"}, [("a", None, "2.5")]),
        ("plain.tsv", 'text\tlabel\n"a\tx\nb"\ty\n', {}, [('"a', None, "x"), ('b"', None, "y")]),
        ("plain.tsv", 'text\tlabel\n"a"\tx\n', {}, [('"a"', None, "x")]),
        ("pandas.tsv", 'text\tlabel\n"a ""b"""\tx\n', {}, [('a "b"', None, "x")]),
        ("pandas.tsv", 'label\ttext\nx\t"a\nb"\n', {}, [("a\nb", None, "x")]),
        ("excel.txt", 'text\tlabel\n"a, b"\tx\nc\ty\n', {}, [("a, b", None, "x"), ("c", None, "y")]),
        ("r.tsv", '"text"\t"label"\n"a"\t"x"\n', {}, [("a", None, "x")]),
        ("a.tsv", 'text\tlabel\n"a ""b"""\tx\n', {"quoted_tsv": False}, [('"a ""b"""', None, "x")]),
        ("a.csv", "Survey,2024,draft\nid,text,label\n1,a,x\n", {}, [("a", None, "x")]),
        ("a.csv", 'text,label\n "Hi" he said,y\n', {}, [(' "Hi" he said', None, "y")]),
        ("joined.csv", '"text","label"\na,x\n\ufeff"text","label"\nb,y\n', {}, [("a", None, "x"), ("b", None, "y")]),
        ("r.tsv", '"text"\t"label"\n"1"\t"a"\t0\n"2"\t"b"\t1\n', {}, [("a", None, "0"), ("b", None, "1")]),
        (
            "edited.tsv",
            'text\tlabel\n"""a"""\tx\n"""b"""\tx\n5" c\tx\n',
            {},
            [(text, None, "x") for text in ('"a"', '"b"', '5" c')],
        ),
        (
            "a.csv",
            "a,speed\ncomment,quality\n",
            {"text_column": "1", "label_column": "2"},
            [("a", None, "speed"), ("comment", None, "quality")],
        ),
        ("a.json", '[{"text": "a", "label": 1}, {"text": "b", "label": 0}]', {}, [("a", None, "1"), ("b", None, "0")]),
        ("a.jsonl", '{"premise": "a", "hypothesis": "b", "label": 2}', {}, [("a", "b", "2")]),
        ("sts.tsv", 'index\tsentence1\tsentence2\tscore\n0\t"a\tb"\t3\n', {}, [('"a', 'b"', "3")]),
        ("cola.tsv", "gj04\t1\t\ta\ngj04\t0\t*\tb\n", {}, [("a", None, "1"), ("b", None, "0")]),
        ("mrpc.tsv", "\ufeffQuality\t#1 ID\t#2 ID\t#1 String\t#2 String\n1\t7\t8\ta\tb\n", {}, [("a", "b", "1")]),
        ("qqp.tsv", "id\tqid1\tqid2\tquestion1\tquestion2\tis_duplicate\n1\t2\t3\ta\tb\t0\n", {}, [("a", "b", "0")]),
        ("qnli.tsv", "index\tquestion\tsentence\tlabel\n0\ta\tb\tentailment\n", {}, [("a", "b", "entailment")]),
        ("mnli.tsv", "sentence1\tsentence2\tlabel1\tgold_label\na\tb\tx\tneutral\n", {}, [("a", "b", "neutral")]),
    ],
)
def test_tables(write, name, text, settings, expected):
    assert table(write(name, text), **settings) == expected


def test_parquet(tmp_path):
    pyarrow.parquet.write_table(pyarrow.table({"text": ["a", None], "label": [1.0, 0.0]}), tmp_path / "a.parquet")
    items = read_labelled([tmp_path / "a.parquet"], ClassifySettings())
    assert next(items)[1:4] == ("a", None, "1")
    with pytest.raises(UserError, match=r"a\.parquet, row 2: 'text' must be a string"):
        next(items)


@pytest.mark.parametrize(
    ("text", "settings", "message"),
    [
        ('text,label\n"a\nb",1\nc,d,1\n', {}, "line 4: 3 columns"),
        ('text,label\na,1\n"b,1\nc,0\n', {}, "line 3: not valid CSV"),
        ("text,label\na,\n", {}, "line 2: 'label' must hold one label"),
        ("body,label\na,1\n", {}, "'body', 'label'.*--text-column"),
        ("text,stars\na,1\n", {"label_column": "star"}, "no column 'star'.*Did you mean 'stars'"),
        ("text,stars\n" + "a,1\nb,2\n" * 4, {"text_column": "1", "label_column": "2"}, "line 1: .*'stars'.*--header"),
        ("text,label,note\na,x,\nb, c,y,\n", {}, "line 3: 4 columns.*Put quotes"),
        ('text\tlabel\n"a\tx\nb\ty\nbroken\n5"\ty\n', {}, "line 2: .*--no-quoted-tsv"),
        ('"text"\t"label"\n"a \\"b\\""\t1\n', {}, 'line 2: .*write a quote as ""'),
        ('{"text": "a", "class": 1}\n{"text": "a", "class": 1, "label": 2}', {}, "line 2: .*--label-column"),
        ("text,label\na,#N/A\n", {}, "line 2: 'label' must hold one label"),
        ("text;score\na;2\nb;1,250\n", {"regression": True}, "line 3: .*decimals or thousands.*--decimal-comma"),
        ("text;score\na;2,5\nb;1.250\n", {"regression": True}, "line 3: .*decimal commas"),
        ("text;score\na;1e39\n", {"regression": True}, "line 2: expected a number"),
        ("text,text,label\na,b,1\n", {}, "two columns are named 'text'"),
    ],
)
def test_bad_tables(write, text, settings, message):
    with pytest.raises(UserError, match=message):
        table(write("a.csv", text), **settings)


@pytest.mark.parametrize(
    ("name", "text", "settings"),
    [
        ("a.conll", "#\tO\nRome\tB-LOC\n\t\nno\tO", {}),
        ("a.txt", "-DOCSTART- -X- O\n\n# NN O\nRome  NNP B-LOC\n\n\n# sent_id = 2\nno DT O\n", {}),
        ("a.conll", "# O 0.9\nRome B-LOC 0.8\n\nno O 0.7\n", {}),
        ("a.conll", "# B-NP 0\nRome B-NP 1\n\nno O 0\n", {"tag_names": "O,B-LOC"}),
        ("r.tsv", '"text"\t"label"\n"#"\t"O"\n"Rome"\t"B-LOC"\n\n"no"\t"O"\n', {}),
        (
            "a.conllu",
            "# a remark\n1-2\t#Rome\t_\t_{0}1\t#\t_\tO{0}2\tRome\t_\tB-LOC{0}\n1\tno\t_\tO{0}".format("\t_" * 6 + "\n"),
            {"word_column": "2", "tag_column": "4"},
        ),
        ("a.tsv", "Word\tTag\n#\tO\nRome\tB-LOC\n-DOCSTART-\tO\nno\tO\n", {}),
        ("a.tsv", "1\t#\tO\t_\n2\tRome\tB-LOC\t_\n\n1\tno\tO\t_\n", {"word_column": "2", "tag_column": "3"}),
        (
            "a.jsonl",
            '{"tokens": ["#", "Rome"], "ner_tags": [0, 1]}\n{"tokens": ["no"], "ner_tags": [0]}',
            {"tag_names": "O,B-LOC"},
        ),
    ],
)
def test_tagged_sentences(write, name, text, settings):
    found = [(item.words, item.tags) for item in read_tagged(write(name, text), TagSettings(**settings))]
    assert found == [(["#", "Rome"], ["O", "B-LOC"]), (["no"], ["O"])]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.conll", "1 a O\n2 b O\n3 c O\n", "--word-column"),
        ("a.conll", "7 a O\n\n8 b O\n", "holds numbers.*--word-column"),
        ("a.conll", "O who\nB-ACTOR tom\n", "holds tags.*--word-column"),
        ("a.conll", "a B-LOC B-PER _\n", "columns 2 and 3.*--tag-column"),
        ("a.conll", "a NN O\nb O\n", "line 2: 2 columns"),
        ("a.jsonl", '{"tokens": ["a"], "tags": []}', "1 words, but 0 tags"),
        ("a.jsonl", '{"tokens": ["a"], "tags": [3]}', "--tag-names"),
    ],
)
def test_bad_tagged_sentences(write, name, text, message):
    with pytest.raises(UserError, match=message):
        list(read_tagged(write(name, text), TagSettings()))


def test_nested_and_flat_questions_are_the_same_and_errors_know_their_line(write):
    qas = [
        {"id": "a", "question": "q", "answers": [{"text": "x", "answer_start": 1}]},
        {"id": "b", "question": "r", "answers": [], "is_impossible": True},
    ]
    nested = {"version": "2", "data": [{"paragraphs": [{"context": " x", "qas": qas}]}]}
    answers = ({"text": ["x"], "answer_start": [1]}, {"text": [], "answer_start": []})
    flat = "\n".join(
        json.dumps(qa | {"context": " x", "answers": given}) for qa, given in zip(qas, answers, strict=True)
    )
    for text in (json.dumps(nested), flat, json.dumps(nested, indent=1)):
        found = list(read_questions(write("a.json", text), unique_ids=True))
        assert [question[:4] for question in found] == [("a", "q", " x", [("x", 1)]), ("b", "r", " x", [])]
    twice = read_questions(write("twice.json", f"{flat}\n{flat}"), unique_ids=True)
    assert [question.id for question in twice] == ["a", "b", "a#2", "b#2"]
    assert "a.json, line 20: question b" in str(found[1].error("problem"))
    for text, message in (
        ('{"data": [{"paragraphs": 1}]}', "SQuAD's layout"),
        (json.dumps(nested).replace("true", '"false"'), "question b: is_impossible must be true or false"),
    ):
        with pytest.raises(UserError, match=message):
            list(read_questions(write("a.json", text), unique_ids=True))
