import itertools
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import dataset_of
from tfbert import hashing
from tfbert.config import BatchSettings
from tfbert.data import Buckets, Plan
from tfbert.data import plan as plan_module
from tfbert.data.buckets import bucket_keys

LENGTHS = np.random.default_rng(0).integers(3, 65, 1000)


def plan_of(lengths, seed=0, **batch):
    lengths = np.asarray(lengths, np.int32)
    return Plan(lengths.take, Buckets.for_lengths(np.bincount(lengths), BatchSettings(**batch), 64), seed)


def take(batches, count):
    return [(batch.epoch, batch.bucket, batch.ids.tolist()) for batch in itertools.islice(batches, count)]


def test_keys_and_batch_sizes_are_gluonnlps():
    assert bucket_keys(40, 384, 10) == [78, 112, 146, 180, 214, 248, 282, 316, 350, 384]
    assert bucket_keys(5, 7, 10) == [5, 6, 7]
    buckets = plan_of(range(1, 65), num_buckets=4, bucket_ratio=0.6, total_batch_size=10).buckets
    assert (buckets.keys, buckets.batch_sizes) == ((16, 32, 48, 64), (24, 12, 10, 10))
    assert plan_of([3, 9], batching="pad").buckets.keys == (64,)


@given(st.integers(1, 3000), st.integers(0, 2**32 - 1))
def test_the_shuffle_is_a_permutation(size, seed):
    assert sorted(hashing.permute(np.arange(size), size, seed)) == list(range(size))


def test_the_shuffle_mixes():
    order = hashing.permute(np.arange(10_000), 10_000, 1)
    assert abs(np.corrcoef(order, np.arange(10_000))[0, 1]) < 0.04
    assert abs(np.corrcoef(order[1:], order[:-1])[0, 1]) < 0.04


@settings(max_examples=25)
@given(
    st.lists(st.integers(3, 64), min_size=1, max_size=150),
    st.integers(1, 20),
    st.integers(1, 9),
    st.sampled_from([0.0, 0.5, 1.0]),
    st.sampled_from([None, 3]),
)
def test_each_epoch_has_every_example_once_in_full_batches(lengths, total, count, ratio, seed):
    plan = plan_of(lengths, seed, total_batch_size=total, num_buckets=count, bucket_ratio=ratio)
    buckets, batches = plan.buckets, plan.batches()
    for epoch in range(2):
        found = take(batches, buckets.steps_per_epoch)
        assert {number for number, _, _ in found} == {epoch}
        assert sorted(index for _, _, ids in found for index in ids) == list(range(len(lengths)))
        assert all(len(ids) == buckets.batch_sizes[bucket] for _, bucket, ids in found[:-1])
        assert all(np.searchsorted(buckets.keys, max(lengths[i] for i in ids)) == bucket for _, bucket, ids in found)
        padded = sum(buckets.keys[bucket] * buckets.batch_sizes[bucket] for _, bucket, _ in found)
        assert buckets.padding_fraction() == pytest.approx(1 - sum(lengths) / padded)


def test_random_batches_mix_lengths_and_are_padded_to_the_bucket_of_their_longest(monkeypatch):
    monkeypatch.setattr(plan_module, "WINDOW", 1)
    plan = plan_of(LENGTHS, total_batch_size=3, batching="random")
    found = take(plan.batches(), plan.buckets.steps_per_epoch)
    order = hashing.permute(np.arange(1000), 1000, hashing.Purpose.SHUFFLE, 0, 0)
    assert [index for *_, ids in found for index in ids] == order.tolist()
    assert all(np.searchsorted(plan.buckets.keys, LENGTHS[ids].max()) == bucket for _, bucket, ids in found)
    padded = sum(3 * plan.buckets.keys[bucket] for _, bucket, _ in found)
    assert plan.buckets.padding_fraction() == pytest.approx(1 - LENGTHS.sum() / padded, abs=0.02)


def test_the_order_follows_the_seed_and_the_epoch_but_not_the_window(monkeypatch):
    expected = take(plan_of(LENGTHS, total_batch_size=8).batches(), 250)
    assert expected[:100] != take(plan_of(LENGTHS, seed=1, total_batch_size=8).batches(), 100)
    assert [ids for *_, ids in expected[:125]] != [ids for *_, ids in expected[125:]]
    monkeypatch.setattr(plan_module, "WINDOW", 1)
    assert take(plan_of(LENGTHS, total_batch_size=8).batches(), 250) == expected


@pytest.mark.parametrize(("total", "ratio"), [(3, 0.0), (32, 0.0), (13, 0.7)])
def test_runs_give_the_batches_of_single_sequences_through_bucket_by_sequence_length(monkeypatch, total, ratio):
    monkeypatch.setattr(plan_module, "WINDOW", 1)
    plan = plan_of(LENGTHS, total_batch_size=total, batching="bucket", num_buckets=4, bucket_ratio=ratio)
    keys, sizes = plan.buckets.keys, plan.buckets.batch_sizes
    order = hashing.permute(np.arange(1000), 1000, hashing.Purpose.SHUFFLE, 0, 0)
    one_by_one = tf.data.Dataset.from_tensor_slices((order, LENGTHS[order].astype(np.int32))).bucket_by_sequence_length(
        lambda _, length: length, [key + 1 for key in keys[:-1]], sizes, no_padding=True, drop_remainder=True
    )
    expected = [ids.tolist() for ids, _ in one_by_one.as_numpy_iterator()]
    assert [ids for *_, ids in take(plan.batches(), len(expected))] == expected


def test_the_next_window_is_planned_before_it_is_asked_for(monkeypatch):
    monkeypatch.setattr(plan_module, "WINDOW", 1)
    planned_ahead, here = threading.Event(), threading.current_thread()

    def lengths(ids):
        if threading.current_thread() is not here:
            planned_ahead.set()
        return LENGTHS[ids]

    batches = Plan(lengths, plan_of(LENGTHS, total_batch_size=8, batching="bucket").buckets, 0).batches()
    next(batches)
    assert planned_ahead.wait(600)


@pytest.mark.parametrize("step", [0, 57, 124, 125, 240])
def test_a_cursor_resumes_without_replaying(monkeypatch, step):
    monkeypatch.setattr(plan_module, "WINDOW", 1)
    first = plan_of(LENGTHS, total_batch_size=8)
    expected = take(first.batches(), step + 20)[step:]  # Reads ahead, as prefetching does.
    cursor = first.cursor(step)
    assert 0 <= step - cursor.step < 25
    assert take(plan_of(LENGTHS, total_batch_size=8).batches(step, cursor), 20) == expected
    assert take(plan_of(LENGTHS, total_batch_size=8).batches(step), 20) == expected


def shares(examples, size, **batch):
    ranks = [SimpleNamespace(rank=rank, size=size) for rank in range(size)]
    return [list(dataset_of(examples, rank, **batch).as_numpy_iterator()) for rank in ranks]


@pytest.fixture(scope="module")
def undivided(toy):
    return shares(toy.examples(), 1, total_batch_size=7)[0]


@pytest.mark.parametrize(("size", "accumulate"), [(1, 1), (2, 3), (5, 1), (3, 4)])
def test_pitfalls_4_5_16_ranks_split_one_file_by_example_in_equal_steps_and_shapes(toy, undivided, size, accumulate):
    examples = toy.examples()
    by_step = list(zip(*shares(examples, size, total_batch_size=7, accumulate=accumulate), strict=True))
    seen = []
    for step, whole in zip(by_step, undivided, strict=True):
        assert len({share["input_ids"].shape for share in step}) == 1
        joined = {name: np.concatenate([np.concatenate(share[name]) for share in step]) for name in whole}
        real = joined["example_id"] >= 0
        assert not any(values[~real].any() for name, values in joined.items() if name != "example_id")
        seen.append(joined["example_id"][real])
        for name, values in whole.items():  # The same examples, paired and masked the same way.
            expected = values[0][np.argsort(whole["example_id"][0])][-real.sum() :]
            np.testing.assert_array_equal(joined[name][real][np.argsort(seen[-1])], expected)
    assert {len(ids) for ids in seen[:-1]} == {7}  # Sequences an update: not tokens, and not for each rank.
    assert sorted(np.concatenate(seen)) == list(range(len(examples.store)))


def test_pitfall_3_shapes_are_few_and_under_the_maximum_length(toy):
    dataset = dataset_of(toy.examples(), steps=100, total_batch_size=4, num_buckets=3)
    assert len(dataset) == 100
    assert len({tuple(values.shape for values in batch.values()) for batch in dataset.as_numpy_iterator()}) == 3
    assert max(batch["input_ids"].shape[-1] for batch in dataset) == 32
