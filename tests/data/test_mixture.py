import collections

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st

from tests.support import VOCABULARY, toy_text
from tfbert.config import BatchSettings, PretrainSettings
from tfbert.data import Buckets
from tfbert.data.mixture import Mixture, Source
from tfbert.data.plan import StreamPlan
from tfbert.tasks.pretraining.task import Pretraining


@pytest.fixture(scope="module")
def corpora(tmp_path_factory):
    """A large one, a small one with longer documents, and one between."""
    folder = tmp_path_factory.mktemp("sources")
    texts = [toy_text(400, 1, sentences=(1, 2)), toy_text(12, 2, sentences=(4, 8)), toy_text(60, 3)]
    for number, text in enumerate(texts):
        (folder / f"{number}.txt").write_text(text)
    task = Pretraining(PretrainSettings(nsp=False))
    return [task.examples(path, VOCABULARY, 32) for path in sorted(folder.iterdir())]


def mixed(corpora, weights, passes=(0, 0, 0), seed=0):
    return Mixture([Source(str(n), corpora[n] if w else None, w, passes[n]) for n, w in enumerate(weights)], seed)


def texts_of(examples, ids):
    """Each example's tokens from before they were masked."""
    batch = examples.load(np.asarray(ids), 32, 0)
    rows, slots = np.nonzero(batch["masked_lm_weights"])
    batch["input_ids"][rows, batch["masked_lm_positions"][rows, slots]] = batch["masked_lm_ids"][rows, slots]
    return [row.tobytes() for row in batch["input_ids"]]


@hypothesis.given(st.lists(st.sampled_from([0, 0.5, 1, 3, 20]), min_size=3, max_size=3).filter(any))
def test_weights_are_shares_of_the_tokens_also_far_into_a_run(corpora, weights):
    tokens = mixed(corpora, weights).source_tokens(10**11 + np.arange(4000))
    assert np.divide(tokens, sum(tokens)) == pytest.approx(np.divide(weights, sum(weights)), abs=0.01)


def test_a_small_source_repeats_evenly_with_new_masks_and_a_large_one_is_not_finished(corpora):
    mixture = mixed(corpora, [1, 1, 0])
    seen = collections.Counter(texts_of(mixture, np.arange(300)))
    texts = [texts_of(own, np.arange(own.histogram.sum())) for own in corpora[:2]]
    copies = collections.Counter(texts[0] + texts[1])  # A few short sequences are alike by chance.
    assert seen.keys() <= copies.keys()
    large, small = ([seen[text] for text in own if copies[text] == 1] for own in texts)
    assert set(large) == {0, 1}
    assert 2 <= min(small) >= max(small) - 1
    assert mixture.passes_after(300) == pytest.approx({"0": np.mean(large), "1": np.mean(small), "2": 0}, rel=0.03)
    assert len({row.tobytes() for row in mixture.load(np.arange(300), 32, 0)["input_ids"]}) > 280


def test_an_example_is_decided_by_the_seed_and_its_id_alone(corpora):
    ids = np.arange(200)
    whole = mixed(corpora, [3, 1, 1]).load(ids, 32, 0)
    some = mixed(corpora, [3, 1, 1]).load(ids[::-7], 32, 0)
    for name, values in whole.items():
        np.testing.assert_array_equal(some[name], values[::-7])
    assert texts_of(mixed(corpora, [3, 1, 1], seed=1), ids) != texts_of(mixed(corpora, [3, 1, 1]), ids)


def test_a_later_phase_goes_on_where_a_source_was_left(corpora):
    first = mixed(corpora, [1, 0, 0])
    later = mixed(corpora, [1, 0, 0], list(first.passes_after(150).values()))
    assert texts_of(later, np.arange(400)) == texts_of(first, np.arange(150, 550))


def test_the_turns_stay_as_they_are_for_runs_that_have_begun(corpora):
    mixture = mixed([corpora[0]] * 3, [4, 3, 1])
    turns = "".join(str(np.argmax(mixture.source_tokens(np.array([place])))) for place in range(16))
    assert turns == "0101020101010201"


@pytest.mark.parametrize("batching", ["bucket", "pack", "random"])
def test_the_stream_has_whole_batches_past_an_epoch_and_resumes_anywhere(corpora, batching):
    mixture = mixed(corpora, [3, 1, 1])
    buckets = Buckets.for_lengths(mixture.histogram, BatchSettings(total_batch_size=64, batching=batching), 32)
    plan = StreamPlan(mixture.lengths, buckets, start=10)
    batches = [batch.ids.tolist() for _, batch in zip(range(200), plan.batches(10), strict=False)]
    assert len(np.unique(batches)) == 200 * 64 > 10 * mixture.histogram.sum()
    cursor = plan.cursor(150)
    assert cursor.step > 10
    for known in (cursor, None):
        assert next(StreamPlan(mixture.lengths, buckets, 10).batches(150, known)).ids.tolist() == batches[140]
