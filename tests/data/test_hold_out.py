import collections
import random

import hypothesis
import pytest
from hypothesis import strategies

from tfbert.data.hold_out import HoldOut


def held(items, share=0.2, seed=0):
    chosen = HoldOut(share, seed).choose(([text], label) for text, label in items)
    return [item for item, is_held in zip(items, chosen, strict=True) if is_held]


@hypothesis.given(strategies.lists(strategies.integers(1, 60), min_size=1, max_size=30), strategies.floats(0.05, 0.5))
def test_each_class_gives_its_share_and_keeps_a_text(sizes, share):
    items = [(f"{label} {number}", label) for label, size in enumerate(sizes) for number in range(size)]
    counts = collections.Counter(label for _, label in held(items, share))
    for label, size in enumerate(sizes):
        assert counts[label] < size
        assert abs(counts[label] - share * size) <= 1.5


def test_small_classes_add_up_to_the_share():
    assert len(held([(str(number), number // 3) for number in range(300)], 0.1)) == pytest.approx(30, abs=1)


def test_the_seed_decides_and_the_order_does_not():
    items = [(f"text {number % 150}", str(number % 7)) for number in range(200)]
    assert sorted(held(items)) == sorted(held(random.Random(0).sample(items, 200))) != sorted(held(items, seed=1))


def test_equal_texts_are_on_one_side_whatever_their_labels_case_and_spacing():
    items = [(spelling.format(n), (n + len(spelling)) % 2) for n in range(100) for spelling in ("é {}", " É  {}")]
    counts = collections.Counter(text.split()[1] for text, _ in held(items))
    assert (set(counts.values()), len(counts)) == ({2}, pytest.approx(20, abs=1))


def test_a_stream_gives_about_its_share():
    assert sum(HoldOut(0.1, 3).draws(str(number)) for number in range(5000)) == pytest.approx(500, abs=70)
