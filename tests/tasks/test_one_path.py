"""Files are read once, and what is scored is what is served."""

import collections
import json
import random

import pytest

import tfbert
from tests.labelled import LEARN, filler, write_lines
from tests.support import assert_same_weights, read_lines, read_weights, surveyed
from tfbert.config import TrainSettings
from tfbert.readers import lines
from tfbert.tasks import Classify


@pytest.fixture
def reads(monkeypatch):
    """How often each file has been opened to be parsed."""
    counts, read_pieces = collections.Counter(), lines.read_pieces

    def counted(path, *others, **named):
        counts[path.name] += 1
        return read_pieces(path, *others, **named)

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


def test_a_subclass_trains_exactly_as_the_task_that_ships(labelled, tmp_path, eagerly):
    class Mine(Classify):
        pass

    path = labelled["classify"].held_out
    for task in (Classify, Mine):
        flags = {"train": path, "hold_out": 0.2, "steps": 2, "output": tmp_path / task.__name__}
        tfbert.train(task(), TrainSettings.of(init_from=path.with_name("start"), **flags))
    assert_same_weights(read_weights(tmp_path / "Mine"), read_weights(tmp_path / "Classify"), 0)


def test_an_edit_to_a_task_of_ones_own_prepares_its_data_anew(labelled):
    class Shouting(Classify):
        def read(self, paths):
            return (item._replace(label=item.label.upper()) for item in super().read(paths))

    before = surveyed(Shouting(), labelled["classify"].held_out)[0].head.labels

    class Shouting(Classify):
        def read(self, paths):
            return (item._replace(label=item.label.title()) for item in super().read(paths))

    assert (before, surveyed(Shouting(), labelled["classify"].held_out)[0].head.labels) == (
        ("BAD", "GOOD"),
        ("Bad", "Good"),
    )
