"""Trades time for memory: a layer's activations are computed a second time, when its gradient is due."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tfbert.modeling.products import barrier, in_xla


def recomputed(layer: Callable[[tf.Tensor], tf.Tensor], x: tf.Tensor) -> tf.Tensor:
    """`layer(x)`, of which the backward pass keeps only `x`. Dropout is a hash, so the second pass drops alike."""

    @tf.custom_gradient
    def forward(x: tf.Tensor) -> tuple[tf.Tensor, Callable[..., Any]]:
        def backward(upstream: tf.Tensor, variables: Sequence[tf.Variable] | None = None) -> Any:
            upstream = tf.convert_to_tensor(upstream)
            again = _once_there_is(upstream, x)
            with tf.GradientTape() as tape:
                tape.watch(again)
                result = layer(again)
            for_x, *for_variables = tape.gradient(result, [again, *(variables or ())], upstream)
            return (for_x, for_variables) if variables else for_x

        return layer(x), backward

    return forward(x)


def _once_there_is(upstream: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    """`x`, such that no optimizer can take the second pass for the first, or run it early."""
    if in_xla():
        return barrier(x, upstream)[0]
    with tf.control_dependencies([upstream]):
        return tf.identity(x)
