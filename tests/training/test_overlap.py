"""A job on CPUs sends its gradient in buckets during the last backward pass."""

import random
import threading
import time

import numpy as np
import pytest
import tensorflow as tf

from tests.distributed.test_collectives import Mirrored
from tests.jobs import PATIENCE, run_job
from tests.support import CONFIG, dataset_of, horovodrun, relative_error
from tests.training.layouts import make_trainer
from tfbert.distributed import buckets, connect
from tfbert.errors import PeerLost
from tfbert.modeling import BertEncoder
from tfbert.resources import visible_cores
from tfbert.training import Losses, Objective, Trainer


@pytest.fixture
def ranks(monkeypatch):
    monkeypatch.setattr(buckets, "_SMALLEST", 0)
    mirrored = Mirrored(compress=False)
    mirrored.overlaps = True
    return mirrored


@pytest.fixture(scope="module")
def data(toy):
    return next(iter(dataset_of(toy.examples(), steps=1, total_batch_size=6, accumulate=3, num_buckets=1)))


def held_back(tensor, until):
    """The tensor, once a Python function has returned. Stateless, so that it is ordered by its input alone."""
    passed = tf.numpy_function(lambda _: until(), [tensor], tf.bool, stateful=False)
    return tf.where(tf.ensure_shape(passed, []), tensor, np.nan)


@pytest.mark.skipif(visible_cores() < 2, reason="TensorFlow needs a second thread for it.")
def test_the_table_and_the_layers_leave_before_the_backward_pass_ends_and_the_model_is_traced_once(ranks, data):
    trainer, table_has_left, layers_have_left = make_trainer(ranks, xla=True), threading.Event(), threading.Event()
    shapes, send, traces, passes = [], ranks._sum, [], []

    def end_of_a_pass():
        passes.append(None)
        return len(passes) < 3 or (table_has_left.wait(PATIENCE / 10) and layers_have_left.wait(PATIENCE / 10))

    @tf.custom_gradient
    def slow_to_return(vectors):
        traces.append(None)
        return tf.identity(vectors), lambda upstream: held_back(upstream, end_of_a_pass)

    def noting_sum(tensor, name):
        shapes.append(tensor.shape)
        event = {"bucket_1": table_has_left, "bucket_6": layers_have_left}.get(name)
        return send(held_back(tensor, lambda: event.set() or True) if event else tensor, name)

    embeddings = trainer.objective.encoder.embeddings
    look_up = trainer.backend.look_up
    trainer.backend.look_up = lambda table, ids: slow_to_return(look_up(table, ids))
    ranks._sum = noting_sum
    gradients, _ = tf.function(trainer.compute_gradients, autograph=False)(data)
    assert (len(traces), len(passes)) == (1, 3)
    assert shapes[3].num_elements() == np.prod(embeddings.words.shape), "after the counts, the ids and the losses"
    assert relative_error(gradients, make_trainer().compute_gradients(data)[0]) < 1e-5


class Unusual(Objective):
    """It looks up three times in a table without a decoder: in a branch, and under a tape of its own."""

    def __init__(self):
        super().__init__()
        self.encoder = BertEncoder(CONFIG.with_dropout(0.0))

    def count_labels(self, batch):
        return {"odd": tf.math.count_nonzero(batch["example_id"] >= 0)}

    def sum_losses(self, batch, training):
        def embedded(ids):
            return tf.reduce_sum(tf.sin(self.encoder.backend.look_up(words, ids)))

        words, ids = self.encoder.embeddings.words, batch["input_ids"]
        with tf.GradientTape() as tape:
            first = embedded(ids)
        steepness = tf.reduce_sum(tf.convert_to_tensor(tape.gradient(first, words.value)) ** 2)
        in_a_branch = tf.cond(ids[0, 0] >= 0, lambda: embedded(ids // 2), lambda: 0.0)
        return Losses({"odd": first * tf.stop_gradient(steepness) + embedded(ids // 3) + in_a_branch})


def test_a_model_may_look_up_in_any_way(ranks, data):
    model = Unusual()
    found, expected = (
        tf.function(Trainer(model, own, xla=False).compute_gradients, autograph=False)(data)[0] for own in (ranks, None)
    )
    assert relative_error(found, expected) < 1e-6


@pytest.mark.parametrize(
    ("compress", "dtype", "tolerance"), [(True, "float32", 2**-10), (False, "mixed_float16", 0.01)]
)
def test_buckets_and_rows_are_compressed_and_unscaled(ranks, data, eagerly, compress, dtype, tolerance):
    ranks.compress = compress
    trainer = make_trainer(ranks, dtype=dtype)
    if trainer.loss_scale:
        trainer.loss_scale.scale.assign(1024.0)
    gradients, _ = trainer.compute_gradients(data)
    assert 0 < relative_error(gradients, make_trainer().compute_gradients(data)[0]) < tolerance


def test_a_bucket_that_fails_before_the_wait_begins_is_a_lost_rank_and_a_fault_of_ones_own_is_not(ranks):
    ranks._sum = lambda tensor, name: tf.debugging.check_numerics(tensor, "the link is down")
    ranks.watchdog.begin = lambda: None
    step = tf.function(lambda own, sent: ranks.sum([sent, tf.debugging.check_numerics(own, "own")]), autograph=False)
    with pytest.raises(PeerLost, match="the link is down"), ranks.watching():
        step(tf.ones([1]), tf.constant([np.nan]))
    with pytest.raises(tf.errors.InvalidArgumentError), ranks.watching():
        step(tf.constant([np.nan]), tf.ones([1]))


@pytest.mark.cluster
def test_three_ranks_bits_do_not_depend_on_timing_and_need_no_second_thread():
    outcome = run_job([*horovodrun(ranks=3), "-m", __name__], environment={"TF_NUM_INTEROP_THREADS": "1"})
    assert outcome.code == 0, outcome.err


def sum_at_random_paces():
    """With more than two ranks, a value's place in an allreduce decides its rounding."""
    ranks = connect()
    buckets._SMALLEST = 0
    values = np.random.default_rng(0).normal(size=(ranks.size, 12, 1000)).astype(np.float32)

    @tf.function(autograph=False)
    def step(own):
        late = [held_back(part, lambda: time.sleep(random.choice([0, 0, 0.01])) or True) for part in tf.unstack(own)]
        unused = [tf.zeros([1000])] * 2 if ranks.rank else late[:2]  # Constants on some ranks, as Muon has.
        return ranks.sum([*late, *unused])

    first, *others = (np.array(step(values[ranks.rank])) for _ in range(10))
    np.testing.assert_allclose(first, [*values.sum(0), *values[0, :2]], atol=1e-6)
    np.testing.assert_array_equal(others, [first] * len(others))


if __name__ == "__main__":
    sum_at_random_paces()
