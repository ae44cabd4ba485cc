"""Pre-training from TFRecords."""

import random

import numpy as np
import pytest
import tensorflow as tf

from tests.support import CONFIG, VOCABULARY, assert_same_weights, read_metrics, read_weights
from tfbert.config import PretrainSettings
from tfbert.errors import UserError
from tfbert.modeling.starting_point import StartingPoint
from tfbert.run.prepare import prepare_data
from tfbert.run.request import Request
from tfbert.run.resolve import with_defaults
from tfbert.tasks import Pretraining
from tfbert.tasks.pretraining import records as sharding

CLS, SEP, MASK = VOCABULARY.cls_id, VOCABULARY.sep_id, VOCABULARY.mask_id
GARDEN = {"input_ids": "input_word_ids", "segment_ids": "input_type_ids"}


def make_record(draw, first=None, second=None):
    """Padded to 32 tokens and 5 masks."""
    start = draw.randrange(7, 30)
    segments = [[*range(start, start + (length or draw.randint(1, 14)))] for length in (first, second)]
    tokens = [CLS, *segments[0], SEP, *segments[1], SEP]
    candidates = [place for place, token in enumerate(tokens) if token not in (CLS, SEP)]
    positions = sorted(draw.sample(candidates, min(5, max(1, round(len(tokens) * 0.15)))))
    shown = [
        draw.choice([MASK] * 8 + [token, draw.randrange(len(VOCABULARY))]) if place in positions else token
        for place, token in enumerate(tokens)
    ]

    def padded(values, length):
        return values + [0 * values[0]] * (length - len(values))

    return {
        "input_ids": padded(shown, 32),
        "input_mask": padded([1] * len(tokens), 32),
        "segment_ids": padded([0] * (len(segments[0]) + 2) + [1] * (len(segments[1]) + 1), 32),
        "masked_lm_positions": padded(positions, 5),
        "masked_lm_ids": padded([tokens[place] for place in positions], 5),
        "masked_lm_weights": padded([1.0] * len(positions), 5),
        "next_sentence_labels": [draw.randint(0, 1)],
    }


def write_records(path, records, names=None, compression=""):
    with tf.io.TFRecordWriter(str(path), compression) as writer:
        for record in records:
            example = tf.train.Example()
            for name, values in record.items():
                feature = example.features.feature[(names or {}).get(name, name)]
                (feature.float_list if isinstance(values[0], float) else feature.int64_list).value.extend(values)
            writer.write(example.SerializeToString())
    return path


def some_records(count, seed=0):
    draw = random.Random(seed)
    return [make_record(draw) for _ in range(count)]


def examples_of(files, max_length=32, **settings):
    return Pretraining(PretrainSettings(**settings)).examples(files, VOCABULARY, max_length)


def unmasked(features):
    tokens = np.array(features["input_ids"])
    for row, slot in zip(*np.nonzero(features["masked_lm_weights"]), strict=True):
        tokens[row, features["masked_lm_positions"][row][slot]] = features["masked_lm_ids"][row][slot]
    return tokens


def columns(records):
    return {name: np.array([record[name] for record in records]) for name in records[0]}


def test_records_load_as_they_were_written_at_any_length_that_holds_them(tmp_path, monkeypatch):
    monkeypatch.setattr(sharding, "SHARD_TOKENS", 5000)
    expected = columns(records := some_records(1500))
    write_records(tmp_path / "a", records[:1200])
    write_records(tmp_path / "b", [])
    write_records(tmp_path / "b.gz", [], compression="GZIP")
    write_records(tmp_path / "c", records[1200:], GARDEN, "GZIP")
    examples, lengths = examples_of(tmp_path), expected["input_mask"].sum(1)
    np.testing.assert_array_equal(examples.lengths(np.arange(1500)), lengths)
    for length in (8, 20, 32):
        found = examples.load(ids := np.flatnonzero(lengths <= length)[::-1], length, epoch=length)
        slots = found["masked_lm_ids"].shape[1]
        assert slots <= length // 4
        assert not expected["masked_lm_weights"][ids, slots:].any()
        for name in expected:
            ours = found[{"input_mask": "attention_mask", "segment_ids": "token_type_ids"}.get(name, name)]
            ours = ours.reshape(len(ids), -1)
            np.testing.assert_array_equal(ours, expected[name][ids, : ours.shape[1]], name)


def test_redrawn_masks_lie_on_the_original_tokens_and_change_with_the_epoch(tmp_path):
    expected = columns(records := some_records(50))
    examples = examples_of(write_records(tmp_path / "a", records), redraw_masks=True)
    epochs = [examples.load(np.arange(50), 32, epoch) for epoch in (0, 1)]
    for found in epochs:
        np.testing.assert_array_equal(unmasked(found), unmasked(expected))
        assert MASK not in unmasked(found)
    assert (epochs[0]["masked_lm_positions"] != epochs[1]["masked_lm_positions"]).any(1).mean() > 0.5


@pytest.mark.parametrize(
    ("first", "second", "kept"), [(14, 2, (7, 2)), (2, 14, (2, 7)), (14, 14, (4, 5)), (4, 5, (4, 5))]
)
def test_a_long_record_loses_the_end_of_its_longer_segment(tmp_path, first, second, kept):
    expected = columns(records := [make_record(random.Random(seed), first, second) for seed in range(20)])
    found = examples_of(write_records(tmp_path / "a", records), 12).load(np.arange(20), 12, 0)
    places = [*range(kept[0] + 1), *range(first + 1, first + 2 + kept[1]), first + second + 2]
    np.testing.assert_array_equal(found["input_ids"], expected["input_ids"][:, places])
    np.testing.assert_array_equal(found["token_type_ids"], expected["segment_ids"][:, places])
    np.testing.assert_array_equal(unmasked(found), unmasked(expected)[:, places])
    staying = np.isin(expected["masked_lm_positions"], places) * expected["masked_lm_weights"]
    np.testing.assert_array_equal(found["masked_lm_weights"].sum(1), staying.sum(1))


def test_both_namings_train_to_the_same_weights_in_buckets(cli, toy, tmp_path):
    held_out = write_records(tmp_path / "held-out", some_records(40, seed=1))
    flags = [*toy.flags()[2:], "--eval", held_out, "--steps", 60, "--learning-rate", 2e-2, "--log-every", 1]
    for name, names, layout in (("google", None, []), ("garden", GARDEN, ["--accumulate", 2])):
        path = write_records(tmp_path / f"{name}.tfrecord", some_records(400), names)
        [scores] = cli("pretrain", "--train", path, *flags, *layout, "--output", tmp_path / name).json_lines()
        assert scores["mlm_loss"] < read_metrics(tmp_path / name)[0]["mlm_loss"] - 0.4
    assert np.mean([line["padding_fraction"] for line in read_metrics(tmp_path / name)]) < 0.2
    assert_same_weights(read_weights(tmp_path / "google"), read_weights(tmp_path / "garden"), 1e-3)
    cli("pretrain", "--train", path, *flags, "--redraw-masks", "--output", tmp_path / name).assert_refused(
        "--redraw-masks"
    )


def test_a_presets_mask_rate_is_said_not_to_apply(cli, toy, tmp_path, eagerly):
    path = write_records(tmp_path / "a.tfrecord", some_records(40))
    flags = ["--model", "tiny", "--vocab", toy.vocab, "--max-length", 32, "--steps", 1, "--output", tmp_path / "run"]
    outcome = cli("pretrain", "--train", path, *flags)
    assert (outcome.code, "own masks are kept" in outcome.err) == (0, True)
    cli("pretrain", "--train", path, *flags[:-1], tmp_path / "b", "--whole-word-mask").assert_refused("--redraw-masks")


def test_records_are_clipped_only_to_a_length_that_was_given(tmp_path):
    path = write_records(tmp_path / "a.tfrecord", some_records(40))

    def prepare(given, defaults):
        task, settings = with_defaults(
            Pretraining(), Request({"train": [str(path)], "output": "run", **given}), defaults
        )
        return prepare_data(task, StartingPoint(CONFIG, VOCABULARY, None), settings)

    with pytest.raises(UserError, match="longer than 8 tokens"):
        prepare({}, {"max_length": 8})
    assert prepare({"max_length": 8}, {}).longest == 8


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("input_ids", None, "no input_ids or input_word_ids"),
        ("input_ids", lambda ids: [101, *ids[1:]], "not among the vocabulary's"),
        ("input_ids", lambda ids: [9, *ids[1:]], r"start with \[CLS\]"),
        ("input_ids", lambda ids: [*map(float, ids)], "not a tf.train.Example"),
        ("input_mask", lambda mask: mask[1:], "differ in length"),
        ("input_mask", lambda mask: mask[::-1], "input_mask must"),
        ("segment_ids", lambda ids: [2 * id for id in ids], "segment_ids must"),
        ("masked_lm_positions", lambda places: [31, *places[1:]], "outside the sequence"),
        ("masked_lm_ids", lambda ids: [-1, *ids[1:]], "not among the vocabulary's"),
        ("masked_lm_weights", lambda weights: [0.5, *weights[1:]], "0 or 1"),
        ("next_sentence_labels", lambda _: [2], "one 0 or one 1"),
    ],
)
def test_a_bad_record_is_named_by_its_number(tmp_path, name, change, message):
    bad = make_record(random.Random(0), 4, 4)
    values = bad.pop(name)
    path = write_records(tmp_path / "data", [*some_records(6), bad | ({name: change(values)} if change else {})])
    with pytest.raises(UserError, match=f"data, record 7: .*{message}"):
        examples_of(path)


def test_damage_mixed_kinds_and_missing_labels_are_refused(cli, toy, tmp_path):
    path = write_records(tmp_path / "data", records := some_records(9))
    with pytest.raises(UserError, match="one kind of file"):
        examples_of([path, toy.train])
    cli("vocab", "--train", path, "--size", 50, "--output", tmp_path / "vocab.txt").assert_refused("TFRecords")
    for cut in (path.read_bytes()[:-9], path.read_bytes()[:-9] + bytes(9)):
        path.write_bytes(cut)
        with pytest.raises(UserError, match="record 9: damaged"):
            examples_of(path)
    packed = write_records(path, some_records(300), compression="GZIP").read_bytes()
    for end in (len(packed) // 2, -3):
        path.write_bytes(packed[:end])
        with pytest.raises(UserError, match="damaged"):
            examples_of(path)
    write_records(path, [{name: record[name] for name in list(record)[:-1]} for record in records])
    with pytest.raises(UserError, match="--no-nsp"):
        examples_of(path)
    assert "next_sentence_labels" not in examples_of(path, nsp=False).load(np.arange(9), 32, 0)
