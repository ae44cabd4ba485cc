"""The parts from which the encoders and the heads are made.

Every variable has the name and the shape that it has in a Hugging Face checkpoint, so weights move in and out by
name, with no table of translations. Variables are float32 under every precision, and are cast where they are used.
"""

import zlib
from typing import Any

import keras
import tensorflow as tf

from tfbert import hashing
from tfbert.modeling.kernels import kernels_for
from tfbert.modeling.products import product


class NamedLayer(keras.layers.Layer):
    """A layer that makes its variables at once. Their first values depend on `seed` and their names alone."""

    def __init__(self, config: Any, name: str, seed: int = 0, dtype: Any = None, **kwargs: Any) -> None:
        super().__init__(name=name, dtype=dtype, autocast=False, **kwargs)
        self.config, self.seed = config, seed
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
        name = f"{self.name}.{suffix}"
        initializer = initializer or keras.initializers.TruncatedNormal(
            stddev=deviation or self.config.initializer_range, seed=seed_for(name, self.seed)
        )
        return self.add_weight(name=name, shape=shape, initializer=initializer, dtype="float32", autocast=False)


def seed_for(name: str, seed: int) -> int:
    return int(hashing.below(2**31 - 1, hashing.Purpose.INITIALIZE, seed, zlib.crc32(name.encode())))


def linear(x: tf.Tensor, weight: tf.Tensor, bias: tf.Tensor | None) -> tf.Tensor:
    """[tokens, inputs] to [tokens, outputs], for a weight of shape [outputs, inputs]."""
    if kernels := kernels_for(x):
        return kernels.linear(x, weight, bias)
    widens = weight.shape[0] > weight.shape[1]
    x = product(x, tf.cast(weight, x.dtype), transpose_y=True, widens=widens)
    return x if bias is None else x + tf.cast(bias, x.dtype)


def tied_logits(x: tf.Tensor, word_embeddings: tf.Tensor, bias: tf.Tensor) -> tf.Tensor:
    """Not `linear`: with so few tokens and so large a weight, its transpositions would cost more than they save."""
    if kernels := kernels_for(x):
        return kernels.linear(x, word_embeddings, bias)
    logits = tf.matmul(x, tf.cast(word_embeddings, x.dtype), transpose_b=True) + tf.cast(bias, x.dtype)
    return tf.cast(logits, tf.float32)


def activate(x: tf.Tensor, name: str) -> tf.Tensor:
    if name == "relu":
        return tf.nn.relu(x)
    if name == "silu":
        return x * tf.sigmoid(x)
    if name == "gelu" and (kernels := kernels_for(x)):
        return kernels.gelu(x)
    if name == "gelu":
        return 0.5 * x * (1 + tf.math.erf(x * 0.5**0.5))
    return tf.nn.gelu(x, approximate=True)


class Dense(NamedLayer):
    def __init__(
        self, inputs: int, outputs: int, bias: bool = True, deviation: float | None = None, **part: Any
    ) -> None:
        super().__init__(**part)
        self.weight = self.parameter("weight", (outputs, inputs), deviation=deviation)
        self.bias = self.parameter("bias", (outputs,), "zeros") if bias else None

    def call(self, x: tf.Tensor) -> tf.Tensor:
        return linear(x, self.weight, self.bias)


def project(x: tf.Tensor, *layers: Dense) -> list[tf.Tensor]:
    """What each of the layers gives, in one product."""
    if kernels_for(x):  # Joining the weights would take longer than a short request does.
        return [linear(x, layer.weight, layer.bias) for layer in layers]
    weight, bias = tf.concat([layer.weight for layer in layers], 0), tf.concat([layer.bias for layer in layers], 0)
    return tf.split(linear(x, weight, bias), len(layers), axis=1)


class LayerNorm(NamedLayer):
    def __init__(self, bias: bool = True, **part: Any) -> None:
        super().__init__(**part)
        self.weight = self.parameter("weight", (self.config.hidden_size,), "ones")
        self.bias = self.parameter("bias", (self.config.hidden_size,), "zeros") if bias else None

    def call(self, x: tf.Tensor) -> tf.Tensor:
        if self.compute_dtype == "float32" and (kernels := kernels_for(x)):
            return kernels.layer_norm(x, self.weight, self.bias, self.config.layer_norm_eps)
        x = tf.cast(x, tf.float32)  # BERT's epsilon, 1e-12, is 0 in float16.
        centred = x - tf.reduce_mean(x, -1, keepdims=True)
        scale = tf.math.rsqrt(tf.reduce_mean(tf.square(centred), -1, keepdims=True) + self.config.layer_norm_eps)
        x = centred * scale * self.weight
        return tf.cast(x if self.bias is None else x + self.bias, self.compute_dtype)


def keras_policy(precision: str) -> str:
    return precision if precision == "float32" else f"mixed_{precision}"


def pool(vectors: tf.Tensor, mask: tf.Tensor, mode: str) -> tf.Tensor:
    """Float32 [rows, hidden], of the tokens in the mask [rows, length]. The modes are sentence-transformers'."""
    vectors, weights = tf.cast(vectors, tf.float32), tf.cast(mask, tf.float32)
    if mode == "max":
        return tf.reduce_max(tf.where(weights[..., None] > 0, vectors, tf.float32.min), 1)
    if mode in ("weightedmean", "lasttoken"):
        weights *= tf.range(1, tf.shape(mask)[1] + 1, dtype=tf.float32)
    if mode in ("cls", "lasttoken"):
        return tf.gather(vectors, tf.argmax(weights, 1), batch_dims=1)
    total = tf.reduce_sum(weights, 1, keepdims=True)
    divisor = tf.sqrt(total) if mode == "mean_sqrt_len_tokens" else total
    return tf.math.divide_no_nan(tf.reduce_sum(vectors * weights[..., None], 1), divisor)
