"""A stage's two passes, cut at their products, against the same function run eagerly."""

import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf

from tests.support import relative_error
from tfbert.backends.stage import Stage

DRAW = np.random.default_rng(0)
SHIFT = tf.constant(DRAW.normal(size=200), tf.float32)  # So large that a trace captures it.


def block(x, expand, contract):
    """It has products in a row and side by side, a statistic that both passes need, and a sum that skips them all."""
    normal = x * tf.math.rsqrt(tf.reduce_mean(tf.square(x), -1, keepdims=True))
    inner = tf.tanh(tf.matmul(normal, tf.cast(expand, x.dtype)) + tf.cast(SHIFT, x.dtype))
    gate = tf.sigmoid(tf.matmul(x, tf.cast(expand, x.dtype)))
    return normal + tf.matmul(inner * gate, tf.cast(contract, x.dtype), transpose_b=True)


def both_passes(function, inputs, upstream):
    with tf.GradientTape() as tape:
        tape.watch(inputs)
        result = function(*inputs)
    found = [result, *tape.gradient(result, inputs, tf.cast(upstream, result.dtype))]
    return [tf.cast(x, tf.float32).numpy() for x in found]


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-6), ("bfloat16", 2**-7)])
def test_a_stage_gives_the_eager_results_for_any_number_of_tokens(dtype, tolerance):
    weights = [tf.constant(DRAW.normal(0, 0.2, (16, 200)), tf.float32) for _ in range(2)]
    stage = Stage("block", block, [tf.TensorSpec([None, 16], dtype), *weights])
    for tokens in (1, 37):
        x, upstream = (tf.cast(DRAW.normal(size=(tokens, 16)), dtype) for _ in range(2))
        expected = both_passes(block, [tf.cast(x, tf.float32), *weights], upstream)
        found, plain = (
            max(map(relative_error, both_passes(function, [x, *weights], upstream), expected))
            for function in (stage, block)
        )
        assert found < max(tolerance, plain)  # Without AVX-512, TensorFlow's own ops lose more in bfloat16.


def test_products_in_bfloat16_run_outside_xla_once_each():
    weight = tf.TensorSpec([16, 200])
    stage = Stage("block", block, [tf.TensorSpec([None, 16], tf.bfloat16), weight, weight])
    for graph, count in ((stage.forward.graph, 3), (stage.backward.graph, 6)):
        assert [op.get_attr("T") for op in graph.get_operations() if op.type == "MatMul"] == [tf.bfloat16] * count
        programs = graph.as_graph_def().library.function
        assert programs
        assert not any(node.op == "MatMul" for program in programs for node in program.node_def)


def test_a_program_rounds_to_bfloat16_as_numpy_does():
    upper = np.arange(2**16, dtype=np.uint32)[:, None] << 16  # Every bfloat16, with infinities and NaNs.
    x = (upper | np.array([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF], np.uint32)).view(np.float32)
    stage = Stage("rounding", lambda x: tf.cast(x, tf.bfloat16), [tf.TensorSpec([None, 6])])
    with np.errstate(all="ignore"):
        expected = x.astype(ml_dtypes.bfloat16).astype(np.float32)
    np.testing.assert_array_equal(stage(tf.constant(x)).numpy().astype(np.float32), expected)
