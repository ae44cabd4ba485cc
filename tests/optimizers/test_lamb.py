import importlib.util
import json

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.support import python
from tfbert.config import LAMB_VARIANTS
from tfbert.optimizers import LAMB, AdamW

DRAW = np.random.default_rng(0)
WEIGHTS = {  # Between them they reach every bound: a norm of 0, a tiny one, and one with a ratio far above 10.
    "kernel": DRAW.normal(size=(4, 3)),
    "bias": DRAW.normal(size=3),
    "zero_kernel": np.zeros((2, 2)),
    "small_kernel": DRAW.normal(size=5) * 1e-5,
    "large_kernel": DRAW.normal(size=5) * 50,
    "still_kernel": DRAW.normal(size=2),
}
SCALES = (1, 1, 1, 1e-4, 1, 0)
GRADIENTS = [
    [DRAW.normal(size=weight.shape) * scale for weight, scale in zip(WEIGHTS.values(), SCALES, strict=True)]
    for _ in range(100)
]


def run(optimizer, steps=100):
    variables = [keras.Variable(value.astype("float32"), name=name) for name, value in WEIGHTS.items()]
    optimizer.build(variables)
    apply = tf.function(lambda gradients: optimizer.apply(gradients, variables), autograph=False)
    for gradients in GRADIENTS[:steps]:
        apply([tf.constant(gradient, tf.float32) for gradient in gradients])
    return [variable.numpy() for variable in variables]


def by_formula(variant, rate, decay, bounds=(0, 10)):
    results = []
    for index, (name, w) in enumerate(WEIGHTS.items()):
        m = v = 0
        for t, g in enumerate((gradients[index] for gradients in GRADIENTS), 1):
            m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g**2
            m_hat, v_hat = (m, v) if variant == "gluonnlp" else (m / (1 - 0.9**t), v / (1 - 0.999**t))
            u = m_hat / (np.sqrt(v_hat + 1e-6) if variant == "gluonnlp-bias-corrected" else np.sqrt(v_hat) + 1e-6)
            u = u + (0 if name == "bias" else decay) * w
            top, bottom = np.linalg.norm(w), np.linalg.norm(u)
            top = np.clip(top, 1e-3, 10) if variant == "gluonnlp" else top
            adapted = variant != "adamw" and (name != "bias" or variant.startswith("gluonnlp"))
            ratio = 1
            if adapted and top and bottom:
                ratio = np.clip(top / bottom, *bounds) if variant == "default" else top / bottom
            w = w - rate * ratio * u
        results.append(w)
    return results


def assert_close(found, expected):
    for name, ours, theirs in zip(WEIGHTS, found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-5 * np.abs(theirs).max(), err_msg=name)


@pytest.mark.parametrize("decay", [0, 0.01])
@pytest.mark.parametrize("variant", LAMB_VARIANTS)
def test_each_variant_follows_its_formula(variant, decay):
    optimizer = LAMB(0.01, weight_decay=decay, exclude_from_weight_decay=["bias"], variant=variant)
    assert_close(run(optimizer), by_formula(variant, 0.01, decay))


def test_both_bounds_clip():
    optimizer = LAMB(0.01, exclude_from_weight_decay=["bias"], min_trust_ratio=0.5, max_trust_ratio=2)
    assert_close(run(optimizer), by_formula("default", 0.01, 0, (0.5, 2)))


def test_adamw_follows_its_formula():
    assert_close(run(AdamW(0.01, weight_decay=0.1, exclude_from_weight_decay=["bias"])), by_formula("adamw", 0.01, 0.1))


@pytest.mark.skipif(not importlib.util.find_spec("tensorflow_addons"), reason="Addons has no wheel past Python 3.11")
def test_matches_the_real_addons(tmp_path):
    cases = [
        {},
        {"learning_rate": 0.01, "weight_decay": 0.01, "exclude_from_weight_decay": ["bias"]},
        {"learning_rate": 0.01, "weight_decay": 0.1, "exclude_from_weight_decay": ["bias"]}
        | {"exclude_from_layer_adaptation": ["large"], "beta_1": 0.8, "beta_2": 0.99, "epsilon": 1e-4},
        {"lr": 0.02, "decay": 0.1, "weight_decay_rate": 0.01, "clipnorm": 0.5},
    ]
    problem = {"cases": cases, "weights": WEIGHTS, "gradients": GRADIENTS}
    (tmp_path / "problem.json").write_text(json.dumps(problem, default=np.ndarray.tolist))
    [results] = python("-m", "tests.optimizers.addons_lamb", tmp_path / "problem.json").json_lines()
    for arguments, expected in zip(cases, results, strict=True):
        assert_close(run(LAMB(**arguments, variant="addons")), expected)


def test_reports_ratios_and_how_often_they_were_clipped():
    optimizer = LAMB(1e-4, exclude_from_weight_decay=["bias"])
    run(optimizer, steps=3)
    ratios = optimizer.trust_ratios()
    assert "bias" not in ratios
    assert ratios["large_kernel"].unclipped > 10
    assert ratios["large_kernel"][1:] == (10, 3)
    assert ratios["kernel"][1:] == (ratios["kernel"].unclipped, 0)


@pytest.mark.parametrize("optimizer_type", [LAMB, AdamW])
def test_trains_saves_and_reloads_an_ordinary_model_with_its_exclusions(optimizer_type, tmp_path):
    """Exclusions were lost on reload in Addons (its issue 2619). The embedding's gradient is sparse."""
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Embedding(10, 8), keras.layers.LayerNormalization(), keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input((), dtype="int32"), *layers])
    optimizer = optimizer_type(0.02, weight_decay=0.1, exclude_from_weight_decay=["layer_normalization"])
    optimizer.exclude_from_weight_decay(var_list=[layers[2].bias])
    model.compile(optimizer, "mse")
    data = {"x": np.arange(100) % 10, "y": np.arange(100) % 2, "batch_size": 5, "shuffle": False, "verbose": 0}
    losses = model.fit(**data, epochs=5).history["loss"]
    assert losses[-1] < losses[0] / 5

    model.save(tmp_path / "model.keras")
    again = keras.models.load_model(tmp_path / "model.keras")
    assert [weight.name for weight in again.weights if again.optimizer.decays(weight)] == ["embeddings", "kernel"]
    for copy in (model, again):
        copy.fit(**data)
    for ours, theirs in zip(model.get_weights(), again.get_weights(), strict=True):
        np.testing.assert_array_equal(ours, theirs)


def test_warns_when_no_exclusion_matches():
    with pytest.warns(UserWarning, match="matches no variable"):
        run(LAMB(exclude_from_weight_decay=["LayerNorm"]), steps=0)


@pytest.mark.parametrize("arguments", [{"variant": "nvidia"}, {"min_trust_ratio": 11}, {"beta_2": 1}])
def test_refuses_bad_arguments(arguments):
    with pytest.raises(ValueError, match=next(iter(arguments))):
        LAMB(**arguments)
