"""`inspect` shows what training reads."""

import random

import pandas
import pytest

import tfbert
from tests.labelled import write_lines
from tests.support import python, surveyed
from tfbert.commands import inspect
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
