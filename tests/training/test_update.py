"""Each way to apply an update, against Keras's own `apply` on a gradient that has been clipped by hand."""

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf

from tfbert.optimizers import LAMB, AdamW, Muon, WarmupDecay
from tfbert.training.update import DirectUpdate, Update, UpdateByShape, choose_update

DRAW = np.random.default_rng(0)
SHAPES = {"first": (4, 6), "second": (4, 6), "bias": (6,)}
WEIGHTS = {name: DRAW.normal(size=shape).astype("float32") for name, shape in SHAPES.items()}
GRADIENTS = [tf.constant(DRAW.normal(size=shape), tf.float32) for shape in SHAPES.values()]


class Subclass(LAMB):
    pass


@pytest.mark.parametrize(
    ("kind", "constraint", "is_staged", "expected_way"),
    [
        (Subclass, None, True, UpdateByShape),
        (Muon, None, True, UpdateByShape),
        (AdamW, None, False, DirectUpdate),
        (functools.partial(LAMB, clipvalue=0.05), None, True, Update),
        (functools.partial(AdamW, use_ema=True), None, True, Update),
        (AdamW, keras.constraints.NonNeg(), True, Update),
    ],
)
def test_the_weights_and_the_state_are_those_of_keras(kind, constraint, is_staged, expected_way):
    def start():
        variables = [keras.Variable(value, name=name) for name, value in WEIGHTS.items()]
        variables[0].constraint = constraint
        rate = WarmupDecay(0.1, 4, 2)
        optimizer = kind(rate, weight_decay=0.1, exclude_from_weight_decay="bias", rate_factors={"second": 0.5})
        optimizer.build(variables)
        return optimizer, variables

    optimizer, variables = start()
    update = choose_update(optimizer, variables, xla=True, is_staged=is_staged)
    assert type(update) is expected_way
    step = tf.function(lambda factor, only_if: update.apply(GRADIENTS, factor, only_if), autograph=False)
    for factor, only_if in [(0.5, True), (np.nan, False), (0.1, True)]:
        assert step(tf.constant(factor), tf.constant(only_if)) == only_if

    reference, expected = start()
    for factor in (0.5, 0.1):
        reference.apply([gradient * factor for gradient in GRADIENTS], expected)
    for ours, theirs in zip([*variables, *optimizer.variables], [*expected, *reference.variables], strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-6, err_msg=ours.path)
