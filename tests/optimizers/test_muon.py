import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.families import FAMILIES, config_of
from tests.support import relative_error
from tfbert.config import OptimizerSettings
from tfbert.modeling.families import family_named_in
from tfbert.optimizers import LAMB, AdamW, Muon
from tfbert.optimizers.muon import Matrices
from tfbert.run.optimizer import make_optimizer
from tfbert.tasks.pretraining.model import PretrainingModel

DRAW = np.random.default_rng(0)
SHAPES = {"square": (8, 8), "tall": (24, 6), "wide": (5, 20), "qkv": (18, 6), "embeddings": (9, 4), "bias": (7,)}
WEIGHTS = {name: DRAW.normal(size=shape) for name, shape in SHAPES.items()}
GRADIENTS = [{name: DRAW.normal(size=shape) for name, shape in SHAPES.items()} for _ in range(20)]
HIDDEN, OTHERS = ["square", "tall", "wide", "qkv"], ["embeddings", "bias"]
RATE, DECAY = 0.02, 0.1


def run(optimizer, names):
    variables = [keras.Variable(WEIGHTS[name].astype("float32"), name=name) for name in names]
    optimizer.build(variables)
    apply = tf.function(lambda gradients: optimizer.apply(gradients, variables), autograph=False)
    for gradients in GRADIENTS:
        apply([tf.constant(gradients[name], tf.float32) for name in names])
    return {name: variable.numpy() for name, variable in zip(names, variables, strict=True)}


def by_formula(name, nesterov, parts=1):
    """The rounds are a polynomial in the singular values, and the momentum is a sum, as Muon was first written."""
    w, momentum = WEIGHTS[name], 0
    for g in (gradients[name] for gradients in GRADIENTS):
        momentum = 0.95 * momentum + g
        turned = []
        for part in np.split(g + 0.95 * momentum if nesterov else momentum, parts):
            u, s, vt = np.linalg.svd(part, full_matrices=False)
            s /= np.linalg.norm(s)
            for _ in range(5):
                s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
            turned.append(0.2 * max(part.shape) ** 0.5 * (u * s) @ vt)
        w = w - RATE * (np.concatenate(turned) + DECAY * w)
    return w


@pytest.mark.parametrize("nesterov", [True, False])
def test_matrices_move_by_the_formula_with_q_k_and_v_apart(nesterov):
    found = run(Muon(RATE, nesterov=nesterov, weight_decay=DECAY, fused={"^qkv$": 3}), HIDDEN)
    for name in HIDDEN:
        expected = by_formula(name, nesterov, parts=3 if name == "qkv" else 1)
        np.testing.assert_allclose(found[name], expected, rtol=0, atol=2e-6, err_msg=name)
    assert np.abs(found["qkv"] - by_formula("qkv", nesterov)).max() > 1e-2


def test_rounds_in_bfloat16_stay_near_the_formula():
    found = run(Muon(RATE, weight_decay=DECAY, ns_dtype="bfloat16"), HIDDEN)
    for name in HIDDEN:
        error = relative_error([found[name] - WEIGHTS[name]], [by_formula(name, True) - WEIGHTS[name]])
        assert 1e-4 < error < 3e-2, name


@pytest.mark.peer
@pytest.mark.parametrize(("in_float32", "tolerance"), [(True, 1e-5), (False, 3e-2)])
def test_against_pytorch_whose_rounds_are_in_bfloat16(monkeypatch, in_float32, tolerance):
    torch = pytest.importorskip("torch")
    if in_float32:
        monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)
    theirs = {name: torch.tensor(WEIGHTS[name], dtype=torch.float32) for name in HIDDEN}
    optimizer = torch.optim.Muon(list(theirs.values()), RATE, DECAY, adjust_lr_fn="match_rms_adamw")
    for gradients in GRADIENTS:
        for name, weight in theirs.items():
            weight.grad = torch.tensor(gradients[name], dtype=torch.float32)
        optimizer.step()
    for name, ours in run(Muon(RATE, weight_decay=DECAY), HIDDEN).items():
        assert relative_error([ours - WEIGHTS[name]], [theirs[name].numpy() - WEIGHTS[name]]) < tolerance, name


@pytest.mark.parametrize(("fallback", "alone"), [("adamw", AdamW), ("lamb", LAMB)])
def test_the_other_variables_move_as_under_the_fallback_alone(fallback, alone):
    arguments = {"learning_rate": RATE, "weight_decay": DECAY, "exclude_from_weight_decay": ["bias"]}
    found, expected = run(muon := Muon(fallback=fallback, **arguments), SHAPES), run(alone(**arguments), OTHERS)
    for name in OTHERS:
        np.testing.assert_array_equal(found[name], expected[name])
    np.testing.assert_allclose(found["tall"], by_formula("tall", True), rtol=0, atol=2e-6)
    assert list(muon.trust_ratios()) == ["embeddings"] * (fallback == "lamb")


def test_an_exclusion_is_looked_for_in_the_whole_path():
    with keras.name_scope("head"):
        found, expected = run(Muon(RATE, exclude_from_muon="^head/tall$"), ["tall"]), run(AdamW(RATE), ["tall"])
    np.testing.assert_array_equal(found["tall"], expected["tall"])


def test_a_gradient_of_zero_moves_nothing():
    variable = keras.Variable(np.ones((3, 4), "float32"))
    Muon(RATE).apply([tf.zeros((3, 4))], [variable])
    np.testing.assert_array_equal(variable.numpy(), 1)


def test_any_keras_model_learns_and_goes_on_after_a_reload(tmp_path):
    keras.utils.set_random_seed(0)
    ids = keras.Input((6,), dtype="int32")
    x = keras.layers.Conv1D(8, 3, padding="same")(keras.layers.Embedding(10, 8)(ids))
    x = keras.layers.GlobalAveragePooling1D()(keras.layers.MultiHeadAttention(2, 4)(x, x))
    model = keras.Model(ids, keras.layers.Dense(1)(x))
    model.compile(Muon(2e-2, momentum=0.9, ns_steps=4, fallback="lamb", max_trust_ratio=0.5), "mse")
    inputs = DRAW.integers(10, size=(64, 6))
    losses = model.fit(inputs, labels := inputs.mean(1) / 5, epochs=30, verbose=0).history["loss"]
    assert losses[-1] < losses[0] / 10
    kernels = [model.optimizer.matrices(variable) for variable in model.weights if "kernel" in variable.path]
    assert kernels == [Matrices(24, 8), *[Matrices(8, 8)] * 4, None]

    model.save(tmp_path / "model.keras")
    again = keras.saving.load_model(tmp_path / "model.keras")
    for one in (model, again):
        one.train_on_batch(inputs, labels)
    for ours, theirs in zip(again.get_weights(), model.get_weights(), strict=True):
        np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize("name", ["bert", *FAMILIES])
def test_the_commands_give_muon_the_hidden_matrices_and_no_others(name):
    family = family_named_in(content := config_of(name, vocab_size=20), name)
    config = family.config.from_dict(content)
    optimizer = make_optimizer(OptimizerSettings(optimizer="muon"), 1, config.num_hidden_layers, family)
    found = [*filter(None, map(optimizer.matrices, PretrainingModel(config, nsp=False).weights))]
    assert sum(matrices.parts for matrices in found) == 6 * config.num_hidden_layers + 1  # One is in the head.
    assert {matrices.sides[0] for matrices in found} == {config.hidden_size}


def test_the_commands_move_modernberts_q_k_and_v_each_by_its_own_gradient():
    family = family_named_in(content := config_of("modernbert", vocab_size=20), "modernbert")
    config = family.config.from_dict(content)
    optimizer = make_optimizer(OptimizerSettings(optimizer="muon", learning_rate=RATE), 2, 1, family)
    fused = next(weight for weight in PretrainingModel(config, nsp=False).weights if "Wqkv" in weight.path)
    axis, part = np.argmax(fused.shape), DRAW.normal(size=[config.hidden_size] * 2).astype("float32")
    fused.assign(tf.zeros_like(fused))
    optimizer.apply([tf.concat([part, part * 64, part / 64], axis)], [fused])
    query, key, value = np.split(fused.numpy(), 3, axis)
    assert np.abs(query).max() > 0
    np.testing.assert_allclose([key, value], [query, query], rtol=0, atol=1e-7)


@pytest.mark.parametrize(
    "arguments", [{"fallback": "sgd"}, {"momentum": 1}, {"ns_steps": 0}, {"variant": "addons"}, {"fused": {"tall": 5}}]
)
def test_wrong_arguments_are_refused(arguments):
    with pytest.raises(ValueError, match=r"fallback|momentum|not 5 matrices"):
        run(Muon(**arguments), HIDDEN)
