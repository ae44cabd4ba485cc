"""Untidy files, through the commands."""

import json

import pytest

from tests.labelled import write_lines
from tests.readers.forms import workbook
from tests.support import assert_same_weights, read_lines, read_weights, surveyed, toy_text
from tfbert.config import TagSettings
from tfbert.tasks import Tag

BRIEFLY = ["--steps", 2, "--max-length", 32, "--num-buckets", 1]


@pytest.fixture
def finetune(cli, labelled, tmp_path, eagerly):
    start = labelled["classify"].held_out.with_name("start")

    def run(task, path, *flags):
        output = tmp_path / f"run-{path.name}"
        return cli(
            "finetune", task, "--init-from", start, "--train", path, "--output", output, *BRIEFLY, *flags
        ), output

    return run


def test_a_spreadsheet_and_its_export_train_the_model_that_a_clean_file_does(finetune, labelled, tmp_path):
    records = [
        (f"{found['text']} le café était très bon", found["label"])
        for found in read_lines(labelled["classify"].held_out)
    ]
    clean = write_lines(tmp_path / "a.jsonl", [{"text": text, "label": label} for text, label in records])
    rows = [("Reviews", ""), ("", ""), ("Text", "Label "), *records[:9], ("", ""), *records[9:]]
    (export := tmp_path / "Mon été.CSV").write_bytes("".join(f"{a};{b}\r\n" for a, b in rows).encode("cp1252"))
    _, expected = finetune("classify", clean)
    for path in (workbook(tmp_path / "a.xlsx", data=rows), export):
        outcome, run = finetune("classify", path)
        assert "3 is the header" in outcome.err
        assert_same_weights(read_weights(run), read_weights(expected), 0)
    assert outcome.err.count(": 'café', 'était', 'très'. If that is wrong, give --encoding.") == 1
    finetune("classify", export, "--skip-bad-records")[0].assert_refused("--skip-bad-records was False")


@pytest.mark.parametrize("other", ["Not good", "not  good", "not\xa0good", "notgood"])
def test_labels_that_differ_in_case_or_spaces_are_refused_even_when_skipping(finetune, tmp_path, other):
    (path := tmp_path / "a.csv").write_text(f"text,label\nba,not good\nbe,good\nbi,{other}\n")
    finetune("classify", path, "--skip-bad-records")[0].assert_refused("line 4", "line 2", "only in case or spaces")


@pytest.mark.parametrize(
    ("task", "bad"),
    [
        ("classify", {"text": "ba"}),
        ("tag", {"tokens": ["ba"], "tags": ["O", "O"]}),
        ("qa", {"question": "ba", "context": "be", "answers": [{"text": "bi"}]}),
    ],
)
def test_skipped_held_out_records_leave_the_others_scores(cli, trained, labelled, tmp_path, task, bad):
    records = read_lines(labelled[task].held_out)
    path = write_lines(tmp_path / "a.jsonl", [*records[:5], bad, *records[5:], {}])
    [expected] = cli("evaluate", trained(task), "--eval", labelled[task].held_out).json_lines()
    for _ in ("built", "from the cache"):
        outcome = cli("evaluate", trained(task), "--eval", path, "--skip-bad-records")
        assert outcome.json_lines() == [expected]
        assert "2 bad records skipped" in outcome.err
        assert outcome.err.count("a.jsonl, line 6") == 1
    cli("evaluate", trained(task), "--eval", path).assert_refused("a.jsonl, line 6", "--skip-bad-records")


def test_a_corpus_is_prepared_without_its_bad_records(cli, toy, tmp_path):
    lines = [json.dumps({"text": text}) for text in toy_text(30).split("\n\n")]
    (path := tmp_path / "a.jsonl").write_text("".join(f"{line}\n{{\n" for line in lines))
    command = ["prepare", "--train", path, "--vocab", toy.vocab]
    outcome = cli(*command, "--skip-bad-records")
    assert "30 bad records skipped, 30 documents" in outcome.err
    assert outcome.err.count("Skipped") == 10
    cli(*command).assert_refused("a.jsonl, line 2")
    outcome = cli("vocab", "--train", path, "--size", 60, "--output", tmp_path / "vocab.txt", "--skip-bad-records")
    assert (outcome.code, "30 bad records skipped" in outcome.err) == (0, True)


@pytest.mark.parametrize("command", ["predict", "tokenize"])
def test_a_skipped_line_keeps_its_place_among_the_answers(cli, trained, tmp_path, command):
    (path := tmp_path / "a.jsonl").write_text('{"text": "ba"}\n{"text": "be"}\n')
    expected = cli(command, trained("classify"), "--input", path).json_lines()
    path.write_text('{"text": "ba"}\n{\n{"id": 7}\n{"text": "be"}\n')
    first, broken, empty, last = cli(command, trained("classify"), "--input", path, "--skip-bad-records").json_lines()
    assert [first, last] == expected
    assert "line 2: not a JSON object" in broken["error"]
    assert "line 3: no field 'text'" in empty["error"]


SCHEMES = {
    "IOB2": "B-X I-X I-X B-X O B-Y B-X O NOUN",
    "IOB1": "I-X I-X I-X B-X O I-Y I-X O NOUN",
    "BIOES": "B-X I-X E-X S-X O S-Y S-X O NOUN",
    "BILOU": "B-X I-X L-X U-X O U-Y U-X O NOUN",
    "BMES": "B-X M-X E-X S-X O S-Y S-X O NOUN",
}


@pytest.mark.parametrize("scheme", SCHEMES)
def test_every_scheme_of_tags_is_read_as_iob2_unless_the_model_has_another(tmp_path, scheme):
    (path := tmp_path / "a.conll").write_text("".join(f"ba {tag}\n" for tag in SCHEMES[scheme].split()))
    for keep, expected in ((False, "IOB2"), (True, scheme)):
        task, _ = surveyed(Tag(TagSettings(keep_tags=keep, label_word_parts=False)), path)
        assert set(task.head.labels) == set(SCHEMES[expected].split())
        elsewhere = Tag().with_head(Tag.head_type(labels=task.head.labels))
        for reader in (task, elsewhere):
            assert [" ".join(sentence.tags) for sentence in reader.read([path])] == [SCHEMES[expected]]
