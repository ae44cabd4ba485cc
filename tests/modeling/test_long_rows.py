"""Attention in tiles and chunks, against attention that holds every score."""

import numpy as np
import pytest
import tensorflow as tf

from tests.families import config_of
from tests.support import VOCABULARY, dataset_of, relative_error
from tfbert.config import PretrainSettings
from tfbert.modeling import attention, segments
from tfbert.modeling.families import FAMILIES
from tfbert.tasks import Pretraining


def model_of(family, **keys):
    config = FAMILIES[family].config.from_dict(config_of(family, vocab_size=len(VOCABULARY), **keys))
    return Pretraining(PretrainSettings(nsp=False)).model(config)


@pytest.mark.parametrize(
    ("family", "batching", "compiled"),
    [
        *((family, batching, False) for family in ("modernbert", "mpnet") for batching in ("pad", "pack")),
        pytest.param("modernbert", "pack", True, marks=pytest.mark.slow),
    ],
)
def test_the_loss_and_its_gradient_stay_the_same_with_dropout(family, batching, compiled, toy, monkeypatch):
    model = model_of(family, local_attention=6, attention_dropout=0.3)
    [step] = dataset_of(toy.examples(nsp=False), steps=1, total_batch_size=6, batching=batching)
    batch = {name: values[0] for name, values in step.items() if values.shape.rank > 1}
    batch["dropout_key"] = tf.range(len(batch["input_ids"]))

    def loss_and_gradients(batch):
        with tf.GradientTape() as tape:
            loss = model.sum_losses(batch, training=True).sums["mlm"]
        return [loss, *map(tf.convert_to_tensor, tape.gradient(loss, model.trainable_weights))]

    expected = loss_and_gradients(batch)
    monkeypatch.setattr(segments, "LONG", 8)
    monkeypatch.setattr(attention, "CHUNK", 5)
    specs = {name: tf.TensorSpec([None] * values.shape.rank, values.dtype) for name, values in batch.items()}
    traced = tf.function(loss_and_gradients, input_signature=[specs], jit_compile=True, autograph=False)
    found = (traced if compiled else loss_and_gradients)(batch)
    assert float(found[0]) == pytest.approx(float(expected[0]), rel=1e-6)
    assert relative_error(found[1:], expected[1:]) < 1e-5


def test_local_scores_grow_with_the_length_and_none_are_held_whole(monkeypatch):
    encoder, softmax, sizes = model_of("modernbert", max_position_embeddings=4096).encoder, tf.nn.softmax, []
    monkeypatch.setattr(tf.nn, "softmax", lambda scores: sizes.append(np.prod(scores.shape)) or softmax(scores))
    local, largest = {}, {}
    for length in (1024, 4096):
        sizes.clear()
        encoder({"input_ids": tf.ones([1, length], tf.int32)})
        local[length], largest[length] = sizes[-1], max(sizes)  # The first layer is global, and the second local.
    heads = encoder.config.num_attention_heads
    assert local == {length: heads * length * 12 for length in local}
    assert largest == {length: heads * length * attention.CHUNK for length in local}
