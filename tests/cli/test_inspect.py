"""`inspect` shows what training reads."""

import random

import pandas
import pytest

import tfbert
from tests.formats.exports import class_label, parquet, save
from tests.labelled import write_lines
from tests.support import python, surveyed
from tfbert.commands import inspect
from tfbert.console import recording
from tfbert.formats import base
from tfbert.items import checks, labelled, pairs
from tfbert.readers import delimited, skimming, tables
from tfbert.tasks import Classify


def test_its_figures_are_those_of_pandas_and_of_training(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(inspect, "_HASHES_HELD", 300)
    draw = random.Random(0)
    rows = [{"text": "ba " * draw.randint(1, 400), "label": draw.choice("aaaaab")} for _ in range(1001)]
    frame = pandas.DataFrame(rows)
    frame.to_csv(path := tmp_path / "a.csv", index=False)
    [found] = cli("inspect", "classify", "--train", path, "--json").json_lines()
    lengths = frame.text.str.len()
    assert found == tfbert.inspect("classify", train=frame)
    assert found["labels"] == frame.label.value_counts().to_dict() == surveyed(Classify(), path)[0].head.label_counts
    assert found["repeated"] == frame.duplicated().sum() > 0
    assert found["contradictory"] == (frame.groupby("text").label.nunique() > 1).sum() > 0
    assert [found["characters"][name] for name in ("least", "median", "most")] == list(lengths.quantile([0, 0.5, 1]))


ODD_ROWS = [
    *("", ",", " ,0", "so,", "so, 0 ", "so,A", "so,1.0", "so,1.5", "so,0;1", 'so,"[1, 2]"', "so", "so,0,1", "so,#N/A"),
    *('"so"me,0', '"so,0', 's"o,0', 's""o,0', '"s\r\n""o",0', "s\0o,0", "\ufeffso 1,1", "Total,40", "'=so,0", '"",0'),
    *("\"['a', 'b']\",1", " so,1", "so,1\r", '"a\rb",1', 'so,"1"', '"a\n\ufeffb",1', '"so,0\n"a\nso,1\nso,1\n",1'),
    *("so\udce9,1", 'so,"1,250"', "so,01", "Total,15", "[so],1", "so;'=a,1", ' "a, b",1', '"so" ,1', "so,2"),
]
WAYS = [  # A header, with the task and its settings.
    *(("text,label", "classify", {name: True}) for name in ("header", "regression", "multi_label")),
    *((header, "classify", {}) for header in ("text\tlabel", "text, label", 'text,"label"', "Title\ntext,label")),
    ("text\tlabel", "classify", {"quoted_tsv": False}),
    *(("text,label", "classify", {"label_names": "a,b", "multi_label": several}) for several in (None, True)),
    ("text,label,rejected", "classify", {}),
    ("text,a,b", "classify", {"multi_label": True, "label_column": "a,b"}),
    *((header, "classify", {"text_column": "1", "label_column": "2"}) for header in ("so,first", "it,1")),
    *((f"query,passage,{last}", "embed", {}) for last in ("score", "label", "approved")),
    *((header, "embed", {"check_data": False}) for header in ("query,text", ",query,text", "query,text,negative")),
]


@pytest.fixture
def skimmed(monkeypatch):
    """How many rows each run has had. Samples and blocks are so short that most rows of a small file lie beyond."""
    for module, name in [*((module, "SAMPLE") for module in (base, checks, labelled)), (delimited, "SAMPLE_ROWS")]:
        monkeypatch.setattr(module, name, 5)
    for module, name in [(tables, "SAMPLE_ROWS"), (labelled, "SAMPLE_RECORDS"), (pairs, "SAMPLE_RECORDS")]:
        monkeypatch.setattr(module, name, 5)
    monkeypatch.setattr(skimming, "_CHARACTERS", 100)
    monkeypatch.setattr(inspect, "_PARTS", 1)
    sizes = []
    take = skimming.Skimmer.take
    monkeypatch.setattr(skimming.Skimmer, "take", lambda self, run: take(self, run) and not sizes.append(len(run[2])))
    return sizes


def assert_as_by_records(monkeypatch, task, **settings):
    def outcome():
        with recording() as messages:
            try:
                return tfbert.inspect(task, **settings), [text for _, text in messages]
            except tfbert.UserError as error:
                return str(error)

    with monkeypatch.context() as patch:
        patch.setattr(base, "Skimmer", lambda _: None)
        expected = outcome()
    assert outcome() == expected, settings["train"].read_bytes()


@pytest.mark.parametrize(("header", "task", "settings"), WAYS)
def test_skimming_changes_no_figure_and_no_message(tmp_path, monkeypatch, skimmed, header, task, settings):
    draw = random.Random(header)
    plain = [f"so {number % 7},{number % 2}" for number in range(30)]
    again = header.rpartition("\n")[2].title()
    for odd in [again, *ODD_ROWS]:
        rows = [*plain, odd, *draw.choice([[], plain]), draw.choice(["", again, *ODD_ROWS])]
        if header.count(",") == 2:
            wider = "who,{}" if task == "embed" else "{},0"
            rows = [row if row == again else wider.format(row) for row in rows]
        rows += ["so,1,1", *rows[:9]] * (header.count(",") == 2 and draw.random() < 0.2)
        text = draw.choice(["\n", "\r\n", "\r", "\r\r\n"]).join([header, *rows])
        text = text.replace(",", "\t") if "\t" in header else text
        (path := tmp_path / "a.csv").write_bytes(text.encode(errors="surrogateescape"))
        more = {"skip_bad_records": draw.random() < 0.7, "encoding": "utf-8"}
        assert_as_by_records(monkeypatch, task, train=path, **settings, **more)
    assert bool(skimmed) == (header not in ("so,first", "query,passage,approved"))


def test_an_irregular_table_is_skimmed_all_the_same(tmp_path, monkeypatch, skimmed):
    rows = '1;"a;\r\n""b""";x\n2;c;y\n' * 50
    (path := tmp_path / "a.csv").write_text("Title\n" + f'id;text;label\n{rows}3;5" disk;x\n\n;;\nbad\n' * 5)
    assert_as_by_records(monkeypatch, "classify", train=path, skip_bad_records=True)
    assert sum(skimmed) > 400


@pytest.mark.parametrize("odd", [None, "", "[so]", "Total"])
@pytest.mark.parametrize("task", ["classify", "embed"])
def test_parquet_is_skimmed(tmp_path, monkeypatch, skimmed, task, odd):
    columns = {"question": ["so", "it", "is"] * 200, "sentence": ["so"] * 400 + [odd, "b"] * 100, "label": [0, 1] * 300}
    path = save(tmp_path / "a.parquet", parquet(columns, label=class_label("ab")))
    assert_as_by_records(monkeypatch, task, train=path, skip_bad_records=True)
    assert sum(skimmed) > 200


@pytest.mark.parametrize(
    ("text", "label", "reason"), [(None, 0, "bad"), ("so", None, "bad"), ("so", -1, "without a label")]
)
def test_a_late_gap_in_parquet_is_counted(tmp_path, text, label, reason):
    content = parquet({"text": ["so"] * 3000 + [text], "label": [0, 1] * 1500 + [label]}, label=class_label("ab"))
    found = tfbert.inspect("classify", train=save(tmp_path / "a.parquet", content), skip_bad_records=True)
    assert (found["labels"], found["left_out_as"]) == ({"a": 1500, "b": 1500}, {reason: 1})


@pytest.mark.parametrize(("task", "settings"), [("classify", {"regression": True}), ("embed", {})])
def test_skimmed_scores_have_their_range_their_contradictions_and_their_total(tmp_path, skimmed, task, settings):
    rows = "".join(f"so {number},it is,{score}\n" for number in range(50) for score in ("-1", "-2", "-1.0"))
    (path := tmp_path / "a.csv").write_text(f"sentence1,sentence2,score\n{rows}")
    found = tfbert.inspect(task, train=path, **settings)
    assert (found["repeated"], found["contradictory"], bool(skimmed)) == (50, 50, True)
    assert found["scores"] == {"least": -2, "most": -1}
    path.write_text(f"sentence1,sentence2,score\n{rows}Summe,-,-200\n")
    with pytest.raises(tfbert.UserError, match="row of totals"):
        tfbert.inspect(task, train=path, **settings)


def test_a_late_verdict_among_scores_stops_it(tmp_path, skimmed):
    rows = "so it is,1.5,done\n" * 50
    (path := tmp_path / "a.csv").write_text(f"text,score,status\n{rows}so,2.5,rejected\n{rows}")
    with pytest.raises(tfbert.UserError, match="line 52: 'status' holds"):
        tfbert.inspect("classify", train=path, regression=True)
    assert skimmed


def test_what_many_files_leave_out_is_told_once(cli, tmp_path):
    for number in range(15):
        (tmp_path / f"{number}.md").write_text("# A title\n" * (number < 3) + "One sentence.")
    outcome = cli("inspect", "embed", "--train", tmp_path)
    assert (outcome.err.count("are left out"), "12 record(s) are left out" in outcome.err) == (1, True)


def test_it_marks_spans_and_keeps_a_text_from_steering_the_terminal(cli, tmp_path):
    rows = [{"text": "none here"}, {"text": "\x1b[2J to Oslo", "spans": [[8, 12, "LOC"]]}, {"text": 7}]
    out = cli("inspect", "tag", "--train", write_lines(tmp_path / "a.jsonl", rows), "--skip-bad-records").out
    assert {"Records 2", "Left out 1", "Labels LOC 1", "\\x1b[2J to [Oslo](LOC)"} <= {
        " ".join(line.split()) for line in out.splitlines()
    }


@pytest.mark.parametrize("task", ["classify", "tag", "qa", "embed"])
def test_an_empty_file_is_refused(cli, tmp_path, task):
    (tmp_path / "a.jsonl").touch()
    cli("inspect", task, "--train", tmp_path / "a.jsonl").assert_refused("no examples")


GROWTH = """
import sys, tracemalloc, tfbert
from tfbert.commands import inspect
inspect._HASHES_HELD = 1000
for path in sys.argv[1:]:
    tracemalloc.start()
    tfbert.inspect("classify", train=path)
    print(tracemalloc.get_traced_memory()[1])
    tracemalloc.stop()
assert not {"tensorflow", "keras"} & sys.modules.keys()
"""


def test_it_loads_no_tensorflow_and_keeps_nothing_for_each_row(tmp_path):
    paths = [tmp_path / f"{count}.csv" for count in (2, 30_000, 90_000)]
    for path in paths:
        rows = (f"this is the text with the number {number},{number % 2}\n" for number in range(int(path.stem)))
        path.write_text("text,label\n" + "".join(rows))
    outcome = python("-c", GROWTH, *paths)
    assert outcome.code == 0, outcome.err
    _, few, many = map(int, outcome.out.split())
    assert many - few < 4 * 60_000
