"""The parts from which the encoders and the heads are made.

Every variable has the name and the shape that it has in a Hugging Face checkpoint, so weights move in and out by
name, with no table of translations. Variables are float32 under every precision, and are cast where they are used.
"""

import contextlib
import zlib
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from tfbert import hashing
from tfbert.backends import PLAIN, Backend
from tfbert.tf_internals import all_layers


class NamedLayer(keras.layers.Layer):
    """A layer that makes its variables at once. Their first values depend on `seed` and their names alone.

    Attributes:
        backend: Does the layer's arithmetic. `Backend.attached_to` sets it for a whole model.
    """

    backend: Backend = PLAIN

    def __init__(self, config: Any, name: str, seed: int = 0, dtype: Any = None, **kwargs: Any) -> None:
        super().__init__(name=name, dtype=dtype, autocast=False, **kwargs)
        self.config = config
        self.seed = seed
        self.built = True

    def part(self, suffix: str) -> dict[str, Any]:
        """The arguments that make a layer a part of this one."""
        return self.named(f"{self.name}.{suffix}")

    def named(self, name: str) -> dict[str, Any]:
        """As `part`, for a layer whose name does not begin with this one's."""
        return {"config": self.config, "name": name, "seed": self.seed, "dtype": self.dtype_policy}

    def parameter(
        self, suffix: str, shape: tuple[int, ...], initializer: Any = None, deviation: float | None = None
    ) -> keras.Variable:
        """Adds a float32 variable, which starts as a truncated normal unless it has an `initializer`."""
        name = f"{self.name}.{suffix}"
        initializer = initializer or keras.initializers.TruncatedNormal(
            stddev=deviation or self.config.initializer_range, seed=seed_for(name, self.seed)
        )
        return self.add_weight(name=name, shape=shape, initializer=initializer, dtype="float32", autocast=False)


def seed_for(name: str, seed: int) -> int:
    """The seed of one variable's first values."""
    return int(hashing.below(2**31 - 1, hashing.Purpose.INITIALIZE, seed, zlib.crc32(name.encode())))


class Dense(NamedLayer):
    """A linear layer from [tokens, inputs] to [tokens, outputs]. Its weight is [outputs, inputs], as in PyTorch."""

    def __init__(
        self, inputs: int, outputs: int, bias: bool = True, deviation: float | None = None, **part: Any
    ) -> None:
        super().__init__(**part)
        self.weight = self.parameter("weight", (outputs, inputs), deviation=deviation)
        self.bias = self.parameter("bias", (outputs,), "zeros") if bias else None

    def call(self, x: tf.Tensor) -> tf.Tensor:
        return self.backend.linear(x, self.weight, self.bias)


class LayerNorm(NamedLayer):
    """Layer normalisation over the hidden size, with or without a bias."""

    def __init__(self, bias: bool = True, **part: Any) -> None:
        super().__init__(**part)
        self.weight = self.parameter("weight", (self.config.hidden_size,), "ones")
        self.bias = self.parameter("bias", (self.config.hidden_size,), "zeros") if bias else None

    def call(self, x: tf.Tensor) -> tf.Tensor:
        return self.backend.layer_norm(x, self.weight, self.bias, self.config.layer_norm_eps, self.compute_dtype)


def keras_policy(precision: str) -> str:
    """The name of Keras's policy for a value of --precision."""
    return precision if precision == "float32" else f"mixed_{precision}"


@contextlib.contextmanager
def computing_in(model: keras.Layer, precision: str) -> Iterator[None]:
    """Gives all layers of a model another precision for a while. A graph that is traced meanwhile keeps it."""
    before = [(layer, layer.dtype_policy) for layer in all_layers(model)]
    for layer, _ in before:
        layer.dtype_policy = keras_policy(precision)
    try:
        yield
    finally:
        for layer, policy in before:
            layer.dtype_policy = policy


def pool(vectors: tf.Tensor, mask: tf.Tensor, mode: str) -> tf.Tensor:
    """Makes one float32 vector of each row's tokens within the mask, by a pooling mode of sentence-transformers."""
    vectors = tf.cast(vectors, tf.float32)  # [rows, length, hidden]
    weights = tf.cast(mask, tf.float32)  # [rows, length]
    if mode == "max":
        return tf.reduce_max(tf.where(weights[..., None] > 0, vectors, tf.float32.min), 1)
    if mode in ("weightedmean", "lasttoken"):
        weights *= tf.range(1, tf.shape(mask)[1] + 1, dtype=tf.float32)
    if mode in ("cls", "lasttoken"):
        return tf.gather(vectors, tf.argmax(weights, 1), batch_dims=1)
    total = tf.reduce_sum(weights, 1, keepdims=True)
    divisor = tf.sqrt(total) if mode == "mean_sqrt_len_tokens" else total
    return tf.math.divide_no_nan(tf.reduce_sum(vectors * weights[..., None], 1), divisor)
