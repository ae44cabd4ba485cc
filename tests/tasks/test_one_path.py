"""Files are read once, and what is scored is what is served."""

import collections
import json
import random

import pytest

import tfbert
from tests.labelled import LEARN, filler, write_lines
from tests.support import CONFIG, VOCABULARY, read_lines
from tfbert.config import TrainSettings
from tfbert.modeling.starting_point import StartingPoint
from tfbert.readers import lines
from tfbert.readers.lines import Line
from tfbert.readers.records import Record
from tfbert.tasks import Classify, Tag


@pytest.fixture
def reads(monkeypatch):
    """How often each file has been opened to be parsed."""
    counts, read_pieces = collections.Counter(), lines.read_pieces

    def counted(path, source):
        counts[path.name] += 1
        return read_pieces(path, source)

    monkeypatch.setattr(lines, "read_pieces", counted)
    return counts


@pytest.mark.parametrize("task", ["classify", "regress", "tag", "qa"])
def test_training_data_is_read_once_ever_and_held_out_data_once_a_start(cli, labelled, tmp_path, reads, eagerly, task):
    command = [
        *labelled[task].command,
        "--steps",
        2,
        "--num-buckets",
        1,
        "--eval-every",
        1,
        "--output",
        tmp_path / "run",
    ]
    first = cli(*command, "--cache-dir", tmp_path / "cache")
    assert (first.code, reads[f"{task}-200.jsonl"], reads[f"{task}-41.jsonl"]) == (0, 1, 1)
    again = cli(*command, "--cache-dir", tmp_path / "cache")
    assert (again.code, reads[f"{task}-200.jsonl"], reads[f"{task}-41.jsonl"]) == (0, 1, 2)
    assert ("labels: " in again.err) == (task in ("classify", "tag"))  # What the reading told is told again.


def sentences_with_split_names(count):
    """Each name is one word of the data, which the tokenizer splits in three."""
    draw = random.Random(count)
    for _ in range(count):
        before, name, after = filler(draw, 6), draw.choice(["ba,be", "be,bi"]), filler(draw, 4)
        words, tags = [*before, name, *after], ["O"] * len(before) + ["B-PER"] + ["O"] * len(after)
        yield {"tokens": words, "tags": tags, "text": " ".join(words), "name": name}


@pytest.mark.parametrize("word_parts", [True, False])
def test_a_name_that_the_tokenizer_splits_is_scored_as_it_is_served(cli, labelled, tmp_path, word_parts):
    train, held_out = (write_lines(tmp_path / f"{n}.jsonl", sentences_with_split_names(n)) for n in (100, 20))
    flags = ["--init-from", labelled["tag"].held_out.with_name("start"), "--max-length", 32, *LEARN]
    flags += [] if word_parts else ["--no-label-word-parts"]
    [scores] = cli(
        "finetune", "tag", "--train", train, "--eval", held_out, *flags, "--output", tmp_path / "run"
    ).json_lines()
    served = cli("predict", tmp_path / "run", "--input", held_out).json_lines()
    found = [[entity["text"] for entity in answer["entities"]] for answer in served]
    right = sum(row["name"] in names for row, names in zip(read_lines(held_out), found, strict=True))
    assert (scores["recall"], scores["precision"]) == pytest.approx((5 * right, 100 * right / sum(map(len, found))))
    assert (right, scores["accuracy"]) == (20 * word_parts, 100)
    labels = json.loads((tmp_path / "run/model/config.json").read_text())["label2id"]
    assert ("I-PER" in labels) == word_parts


def test_a_subclass_of_a_task_that_ships_keeps_its_own_steps(labelled, tmp_path):
    class Shouting(Classify):
        def condense(self, row, logits):
            return -super().condense(row, logits)

        def decode(self, item, condensed):
            return {"label": super().decode(item, condensed)["label"].upper()}

    path = labelled["classify"].held_out
    flags = {"train": path, "eval": path, "max_length": 32, "steps": 40, "learning_rate": 1e-2, "num_buckets": 1}
    settings = TrainSettings.of(init_from=path.with_name("start"), output=tmp_path, keep_best=False, **flags)
    task = Shouting()
    assert tfbert.train(task, settings)["accuracy"] == 0
    predictor = task.predictor(tfbert.modeling.ModelFolder(tmp_path / "model"), None, 1)
    assert predictor([Record(Line("", 1, ""), {"text": "bo ba ba ba"})], 1) == [{"label": "BAD"}]


def test_a_subclass_of_the_tagger_gets_the_labels_of_word_parts(tmp_path):
    class Mine(Tag):
        pass

    start = StartingPoint(CONFIG, VOCABULARY, None)
    path = write_lines(tmp_path / "a.jsonl", sentences_with_split_names(5))
    task = Mine()
    assert list(task.surveyed([path], start, 32, None).head["label2id"]) == ["B-PER", "I-PER", "O"]
    assert task.head == {}
