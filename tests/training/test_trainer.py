import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.support import CONFIG, dataset_of, flat, relative_error, without_graphs
from tests.training.layouts import fit, make_trainer
from tfbert.config import OptimizerSettings
from tfbert.distributed import LocalCommunicator
from tfbert.errors import TfbertError
from tfbert.modeling import BertEncoder
from tfbert.optimizers import AdamW
from tfbert.run.optimizer import make_optimizer
from tfbert.tasks.pretraining.model import PretrainingModel
from tfbert.training import Losses, Objective, Trainer, accumulation
from tfbert.training.divergence import StopOnDivergence


@pytest.fixture(scope="module")
def dataset(toy):
    return dataset_of(toy.examples(), steps=4, total_batch_size=6, accumulate=3, num_buckets=1)


def test_the_gradient_is_that_of_the_mean_loss_written_out_plainly(dataset):
    model, data = PretrainingModel(CONFIG.with_dropout(0.0)), next(iter(dataset))
    trainer = Trainer(model, xla=False)
    batch = {name: tf.concat(tf.unstack(values), 0) for name, values in data.items()}
    assert len(set(data["masked_lm_weights"].numpy().sum((1, 2)))) > 1, "micro-batches must differ in their counts"
    with tf.GradientTape() as tape:
        logits, loss = model(batch), 0
        for term, labels, weights in (
            ("mlm", "masked_lm_ids", "masked_lm_weights"),
            ("nsp", "next_sentence_labels", "next_sentence_weights"),
        ):
            real = batch[weights] > 0
            loss -= tf.reduce_mean(tf.gather(tf.nn.log_softmax(logits[term][real]), batch[labels][real], batch_dims=1))
    expected = [tf.convert_to_tensor(gradient) for gradient in tape.gradient(loss, model.trainable_weights)]
    gradients, logs = trainer.compute_gradients(data)
    assert float(logs["loss"]) == pytest.approx(float(loss), rel=1e-6)
    assert relative_error(gradients, expected) < 1e-5


@pytest.mark.parametrize("max_grad_norm", [0, 0.1])
def test_pitfall_8_clipping_and_the_schedule_act_once_an_update(dataset, eagerly, max_grad_norm):
    rate = keras.optimizers.schedules.PolynomialDecay(1.0, 4, 0.0)
    trainer = make_trainer(optimizer=keras.optimizers.SGD(rate), max_grad_norm=max_grad_norm)
    for expected_rate in (1.0, 0.75):
        before = flat(trainer.objective.get_weights())
        [logs] = fit(trainer, dataset.take(1))
        assert logs["learning_rate"] == expected_rate
        assert logs["grad_norm"] > 0.2
        moved = np.linalg.norm(flat(trainer.objective.get_weights()) - before)
        assert moved == pytest.approx(expected_rate * (max_grad_norm or logs["grad_norm"]), rel=1e-4)
    assert int(trainer.optimizer.iterations.numpy()) == 2


def test_an_optimizers_own_update_step_is_called(dataset, eagerly):
    class Frozen(AdamW):
        def update_step(self, gradient, variable, learning_rate):
            pass

    trainer = make_trainer(optimizer=Frozen(1.0))
    before = flat(trainer.objective.get_weights())
    fit(trainer, dataset.take(1))
    np.testing.assert_array_equal(flat(trainer.objective.get_weights()), before)


def test_pitfall_2_no_labels_give_loss_0_and_a_finite_gradient(dataset):
    data = {name: values * 0 if name.endswith("weights") else values for name, values in next(iter(dataset)).items()}
    gradients, logs = make_trainer().compute_gradients(data)
    assert float(logs["loss"]) == 0
    assert not flat(gradients).any()


def test_pitfall_7_a_nan_skips_one_update_and_the_next_is_clean(dataset):
    def spoil(index, data):
        return data | {"masked_lm_weights": data["masked_lm_weights"] * tf.where(index == 0, np.nan, 1.0)}

    spoilt, clean = make_trainer(xla=True), make_trainer()
    logs = fit(spoilt, dataset.enumerate().map(spoil))
    assert [found["skipped"] for found in logs] == [1, 0, 0, 0]
    clean.steps_done.assign(1)
    with without_graphs():
        fit(clean, dataset.skip(1))
    np.testing.assert_allclose(flat(spoilt.objective.get_weights()), flat(clean.objective.get_weights()), atol=1e-5)


def test_a_run_that_keeps_skipping_is_stopped():
    callback = StopOnDivergence()
    for step in range(1, 60):
        callback.after_step(step, {"loss": 1.0, "skipped": step != 30})
    with pytest.raises(TfbertError, match="30 steps, up to step 60"):
        callback.after_step(60, {"loss": 1.0, "skipped": True})


def test_pitfall_9_one_dense_float32_average_an_update(dataset):
    class Spy(LocalCommunicator):
        calls = tf.Variable(0)

        def sum(self, tensors):
            assert all(isinstance(tensor, tf.Tensor) and tensor.dtype == tf.float32 for tensor in tensors)
            self.calls.assign_add(1)
            return list(tensors)

    class Untied(Objective):  # Without the tied decoder, the embeddings' gradient starts out sparse.
        def __init__(self):
            super().__init__()
            self.encoder, self.head = BertEncoder(CONFIG, dtype="mixed_bfloat16"), keras.layers.Dense(1)
            self.head.build((None, CONFIG.hidden_size))

        def count_labels(self, batch):
            return {"length": tf.math.count_nonzero(batch["attention_mask"][..., 0])}

        def sum_losses(self, batch, training):
            mask = tf.cast(batch["attention_mask"], tf.float32)
            errors = self.head(self.encoder(batch, training=training)[:, 0])[:, 0] - tf.reduce_mean(mask, 1)
            return Losses({"length": tf.reduce_sum(errors**2 * mask[:, 0])})

    keras.utils.set_random_seed(0)
    trainer = Trainer(Untied(), Spy(), xla=False)
    trainer.compile(AdamW(0.003))
    before = trainer.evaluate(dataset)["length_loss"]
    history = trainer.fit(dataset, validation_data=dataset, epochs=6, verbose=0).history
    assert int(Spy.calls) == 24
    assert history["val_length_loss"][-1] < before / 2


@pytest.mark.parametrize(("dtype", "tolerance"), [("mixed_bfloat16", 0.05), ("mixed_float16", 0.01)])
def test_16_bit_gradients_follow_float32(dataset, dtype, tolerance):
    data = next(iter(dataset))
    expected, _ = make_trainer().compute_gradients(data)
    gradients, _ = make_trainer(dtype=dtype, xla=True).compute_gradients(data)
    assert 0 < relative_error(gradients, expected) < tolerance


@pytest.mark.parametrize("name", ["lamb", "adamw"])
def test_layer_decay_slows_each_layer_below_the_head(name):
    def moves(decay):
        settings = OptimizerSettings(optimizer=name, learning_rate=0.1, layer_decay=decay)
        optimizer = keras.optimizers.deserialize(keras.optimizers.serialize(make_optimizer(settings, 1, layers=2)))
        weights = make_trainer(optimizer=optimizer, layers=2).objective.trainable_weights
        before = [weight.numpy() for weight in weights]
        optimizer.apply([tf.ones(weight.shape) for weight in weights], weights)
        return {weight.name: np.linalg.norm(weight.numpy() - old) for weight, old in zip(weights, before, strict=True)}

    plain, decayed = moves(1.0), moves(0.5)
    for variable, moved in decayed.items():
        factors = {"bert.embeddings.": 0.125, "bert.encoder.layer.0.": 0.25, "bert.encoder.layer.1.": 0.5, "": 1}
        expected = next(factor for start, factor in factors.items() if variable.startswith(start))
        assert moved / plain[variable] == pytest.approx(expected, rel=1e-3)


def test_the_loss_scale_halves_on_overflow_and_doubles_when_calm(monkeypatch):
    monkeypatch.setattr(accumulation, "GROWTH_INTERVAL", 2)
    scale, seen = accumulation.LossScale(), []
    for finite in (True, False, True, True, True, True):
        scale.update(tf.constant(finite))
        seen.append(float(scale.scale.numpy()) / accumulation.INITIAL_SCALE)
    assert seen == [1, 0.5, 0.5, 1, 1, 2]


@pytest.mark.parametrize("name", ["lamb", "adamw"])
def test_pitfall_17_exactly_the_biases_and_layer_norms_are_not_decayed_also_after_a_reload(name):
    made = make_optimizer(OptimizerSettings(optimizer=name), 10)
    for optimizer in (made, keras.optimizers.deserialize(keras.optimizers.serialize(made))):
        weights = make_trainer(optimizer=optimizer, layers=2).objective.trainable_weights
        assert [optimizer.decays(weight) for weight in weights] == [weight.ndim == 2 for weight in weights]


def out_of_range(*_):
    raise tf.errors.OutOfRangeError(None, None, "Read less bytes than requested")


def test_an_error_that_keras_takes_for_the_end_of_the_data_is_raised(dataset, eagerly, monkeypatch):
    trainer, two = make_trainer(), dataset.take(2)
    at_last = keras.callbacks.LambdaCallback(on_train_batch_end=lambda step, logs: step == 1 and out_of_range())
    for data, plan, words in [
        (two, {"callbacks": [at_last]}, "after 1 of 2 steps"),
        (two.filter(lambda _: True), {"callbacks": [at_last]}, "after 1 steps"),
        (two.take(1), {"steps_per_epoch": 2}, "after 1 of 2 steps"),
    ]:
        with pytest.raises(TfbertError, match=words):
            trainer.fit(data, verbose=0, **plan)
    assert len(fit(trainer, two.filter(lambda _: True))) == 2, "a dataset of unknown length may end"
    for error in (out_of_range, lambda *_, **__: next(iter(()))):
        monkeypatch.setattr(trainer.objective, "count_labels", error)
        with pytest.raises(TfbertError, match="A training step failed"):
            trainer.fit(two, verbose=0)
        with pytest.raises(TfbertError, match="An evaluation step failed"):
            trainer.evaluate(two)
