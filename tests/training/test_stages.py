"""A step that is compiled in stages, against the eager step on a padded batch. Dropout is on throughout."""

import contextlib

import numpy as np
import pytest
import tensorflow as tf

from tests.families import config_of
from tests.support import VOCABULARY, dataset_of, relative_error, without_graphs
from tfbert.backends import PLAIN, sequence_loop, staged
from tfbert.config import PretrainSettings
from tfbert.modeling import attention, segments
from tfbert.modeling.families import FAMILIES
from tfbert.optimizers import AdamW
from tfbert.tasks import Pretraining
from tfbert.training import Trainer


def trainer_of(family, xla, layers=2, dtype="float32", **keys):
    keys |= {"vocab_size": len(VOCABULARY), "num_hidden_layers": layers}
    config = FAMILIES[family].config.from_dict(config_of(family, **keys))
    trainer = Trainer(Pretraining(PretrainSettings(nsp=family == "bert")).model(config, dtype=dtype), xla=xla)
    trainer.compile(AdamW())
    return trainer


def first_batch(toy, family, batching):
    dataset = dataset_of(toy.examples(nsp=family == "bert"), total_batch_size=7, batching=batching)
    return next(iter(dataset)), dataset.element_spec


@pytest.mark.parametrize(
    ("family", "batching", "wide", "long"),
    [
        ("bert", "pack", True, False),
        pytest.param("modernbert", "pack", True, True, marks=pytest.mark.slow),
        pytest.param("mpnet", "pack", True, True, marks=pytest.mark.slow),
    ],
)
def test_the_loss_and_its_gradient_are_the_eager_ones(toy, monkeypatch, family, batching, wide, long):
    keys = {"local_attention": 6, "attention_dropout": 0.3, "mlp_dropout": 0.2} if family == "modernbert" else {}
    layers = 3 if family == "modernbert" else 2  # Its first is global, and its last computes only some tokens.
    with without_graphs():
        expected, logs = trainer_of(family, False, layers, **keys).compute_gradients(first_batch(toy, family, "pad")[0])
    monkeypatch.setattr(segments, "WIDE", 8 if wide else 160)
    monkeypatch.setattr(sequence_loop, "_WIDTHS", (20, 40))
    monkeypatch.setattr(segments, "LONG", 8 if long else 512)
    monkeypatch.setattr(attention, "CHUNK", 5)
    batch, signature = first_batch(toy, family, batching)
    assert len(set(batch["attention_mask"].numpy().sum(-1).ravel() > 20)) == 2  # Both widths.
    trainer = trainer_of(family, True, layers, **keys)
    step = tf.function(trainer.compute_gradients, input_signature=[signature], autograph=False)
    gradients, found = step(batch)
    assert float(found["loss"]) == pytest.approx(float(logs["loss"]), rel=1e-6)
    assert relative_error(gradients, expected) < 1e-5
    # Each on its own too, as the smallest, such as MPNet's bias, would hide in the whole.
    assert max(relative_error([a], [b]) for a, b in zip(gradients, expected, strict=True) if np.ptp(b) > 1e-6) < 1e-3
    np.testing.assert_array_equal(step(batch)[0][0], gradients[0])

    filler = {
        name: tf.fill(x.shape, tf.cast(-(name == "example_id" or "packed" in name), x.dtype))
        for name, x in batch.items()
    }
    assert not any(np.any(gradient) for gradient in step(filler)[0])


@pytest.mark.slow
@pytest.mark.parametrize(("family", "long"), [("bert", 512), ("modernbert", 8)])
def test_in_bfloat16_stages_are_as_close_to_float32_as_plain_ops(toy, monkeypatch, family, long):
    monkeypatch.setattr(segments, "LONG", long)
    batch, signature = first_batch(toy, family, "pack")
    with without_graphs():
        exact = trainer_of(family, False).compute_gradients(batch)[0]
        plain = trainer_of(family, False, dtype="mixed_bfloat16").compute_gradients(batch)[0]
    trainer = trainer_of(family, True, dtype="mixed_bfloat16")
    found = tf.function(trainer.compute_gradients, input_signature=[signature], autograph=False)(batch)[0]
    assert 1e-4 < relative_error(found, exact) < 1.1 * relative_error(plain, exact)  # Processors round differently.


def test_a_deeper_model_has_no_more_stages(toy, monkeypatch):
    batch, counts, made = first_batch(toy, "bert", "pack")[0], [], staged.Stage.__init__
    monkeypatch.setattr(staged.Stage, "__init__", lambda *given: (counts.append(counts.pop() + 1), made(*given))[1])
    for layers in (2, 5):
        counts.append(0)
        tf.function(trainer_of("bert", True, layers).compute_gradients, autograph=False).get_concrete_function(batch)
    assert 0 < counts[0] == counts[1]


def test_a_back_end_holds_for_one_model_and_is_gone_after_an_error():
    model, other = (trainer_of("bert", False, 1).objective for _ in range(2))
    backend = staged.Staged()
    with contextlib.suppress(ZeroDivisionError), backend.attached_to(model):
        during = model.encoder.blocks[0].query.backend, model.masked_lm.norm.backend, other.encoder.backend
        raise ZeroDivisionError
    assert during == (backend, backend, PLAIN)
    assert model.encoder.blocks[0].query.backend is model.backend is PLAIN
