"""Packing and automatic accumulation: every token is computed once, in a bounded set of shapes."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tfbert.config import BatchSettings
from tfbert.data import Buckets, Plan, make_dataset
from tfbert.data.dataset import make_layout
from tfbert.data.layout import fit_into_rows, partition

LENGTHS = st.lists(st.integers(1, 32), min_size=1, max_size=120).map(np.array)


class Numbered:
    """Token i of example e is 1000 e + i + 1, and every third is labelled."""

    slot_weights = "weights"

    def __init__(self, lengths):
        self._lengths, self.histogram = lengths, np.bincount(lengths)

    def lengths(self, ids):
        return self._lengths[ids]

    def load(self, ids, length, epoch):
        real = np.arange(length) < self._lengths[ids, None]
        tokens = (1000 * ids[:, None] + np.arange(length) + 1) * real
        return {"input_ids": tokens, "attention_mask": real.astype(np.int32), "weights": tokens[:, ::3]}


def epoch_of(lengths, ranks, accumulate, budget=4096, max_length=32, **settings):
    examples = Numbered(lengths)
    buckets = Buckets.for_lengths(examples.histogram, BatchSettings(**settings), max_length)
    layout = make_layout(examples, buckets, ranks, accumulate, budget)
    batches = itertools.islice(Plan(examples.lengths, buckets, 0).batches(), buckets.steps_per_epoch)
    return layout, [[layout.share(batch, rank) for rank in range(ranks)] for batch in batches]


@given(LENGTHS, st.integers(1, 9))
def test_parts_differ_by_one_sequence_at_most(lengths, parts):
    assigned = partition(lengths, parts)
    assert np.ptp(np.bincount(assigned, minlength=parts)) <= 1
    assert np.ptp(np.bincount(assigned, lengths, parts)) <= lengths.max()


@given(LENGTHS)
def test_sequences_stay_within_a_row_and_off_each_other(lengths):
    starts, rows = fit_into_rows(lengths, 32)
    assert (starts % 32 + lengths <= 32).all()
    taken = np.concatenate([np.arange(start, start + length) for start, length in zip(starts, lengths, strict=True)])
    assert len(set(taken)) == lengths.sum()
    assert set(taken // 32) == set(range(rows))
    assert np.count_nonzero(np.bincount(taken // 32) <= 16) <= 1, "two such rows should have been one"


@given(LENGTHS, st.integers(1, 40), st.integers(1, 3), st.sampled_from([1, 2, 7, "auto"]), st.integers(1, 4))
def test_a_packed_epoch_holds_each_token_and_label_once(lengths, total, ranks, accumulate, shapes):
    layout, steps = epoch_of(
        lengths, ranks, accumulate, 64, total_batch_size=total, batching="pack", num_buckets=shapes
    )
    largest, tokens, labels, seen = layout.blanks()[0], [], [], set()
    for share in itertools.chain.from_iterable(steps):
        seen.add(tuple(values.shape[1:] for values in share.values()))
        assert all(values[0].size <= largest[name][0].size for name, values in share.items())
        for index, places in enumerate(share["packed_tokens"]):
            run = share["input_ids"][index].ravel()[places[places >= 0]]
            rows, slots = share["packed_rows"][index], share["packed_slots"][index]
            assert sorted(rows[rows >= 0]) == list(range(len(run)))
            in_rows = {(token // 1000, row) for row, found in enumerate(rows) for token in run[found[found >= 0]]}
            assert len(in_rows) == np.count_nonzero(share["example_id"][index] >= 0), "a sequence keeps to one row"
            tokens += run.tolist()
            labels += share["weights"][index].ravel()[slots[slots >= 0]].tolist()
    expected = [1000 * example + index + 1 for example, length in enumerate(lengths) for index in range(length)]
    assert sorted(tokens) == expected
    assert sorted(labels) == [token for token in expected if token % 1000 % 3 == 1]
    assert len(seen) <= shapes


def test_an_update_of_unusually_long_sequences_is_split_rather_than_grown():
    layout, _ = epoch_of(lengths := np.array([32] * 8 + [3] * 2000), 1, 1, total_batch_size=8, batching="pack")
    batch = next(Plan(layout.examples.lengths, layout.buckets, None).batches())
    packed = layout.share(batch, 0)["packed_tokens"]
    assert packed.shape[0] > 1
    assert packed.shape[1] <= layout.blanks()[0]["packed_tokens"].shape[1] < lengths[:8].sum()
    assert np.count_nonzero(packed >= 0) == lengths[:8].sum()


@pytest.mark.parametrize(("ranks", "accumulate"), [(1, 1), (2, 1), (8, 1), (2, "auto")])
@pytest.mark.parametrize("shortest", [5, 90])  # Paragraphs; and long documents, of which no two would share a row.
def test_a_batch_of_256_packs_to_under_3_percent_padding_evenly_over_ranks(ranks, accumulate, shortest):
    lengths = np.random.default_rng(0).integers(shortest, 150, 256 * 160).clip(max=128)
    layout, steps = epoch_of(lengths, ranks, accumulate, max_length=128, total_batch_size=256, batching="pack")
    padding = 1 - lengths.sum() / sum(share["packed_tokens"].size for step in steps for share in step)
    assert padding < 0.03
    assert layout.padding_fraction() == pytest.approx(padding, abs=0.01)
    for step in steps:
        tokens = [share["attention_mask"].sum() for share in step]
        assert max(tokens) < 1.01 * min(tokens)


@given(LENGTHS, st.integers(1, 60), st.integers(1, 3), st.integers(32, 400), st.sampled_from(["bucket", "pad", "pack"]))
def test_automatic_accumulation_keeps_within_its_budget(lengths, total, ranks, budget, batching):
    _, steps = epoch_of(lengths, ranks, "auto", budget, total_batch_size=total, batching=batching)
    shares = [share for step in steps for share in step]
    assert sum(share["attention_mask"].sum() for share in shares) == lengths.sum()
    for share in shares:
        assert share.get("packed_tokens", share["input_ids"])[0].size <= budget
        if batching != "pack":
            count, _, key = share["input_ids"].shape
            assert (count - 1) * (budget // key) * ranks < total, "fewer micro-batches would have done"


def test_the_longest_bucket_is_rehearsed_beside_the_one_with_the_most_positions():
    layout, _ = epoch_of(np.array([8, 32] * 20), 1, "auto", 48, total_batch_size=6, num_buckets=25)
    assert [blank["input_ids"].shape[1:] for blank in layout.largest()] == [(6, 8), (1, 32)]


def test_no_tuner_is_left_for_a_run_to_wait_for_at_its_end():
    examples = Numbered(np.arange(1, 9))
    plan = Plan(examples.lengths, Buckets.for_lengths(examples.histogram, BatchSettings(), 32), 0)
    dataset = make_dataset(examples, plan)
    assert dataset.options().autotune.enabled is False
    assert dataset.take(1).unbatch().options().autotune.enabled is False  # As evaluation reads it.
