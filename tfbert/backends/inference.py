"""The back end for predicting: the layers as TensorFlow's own kernels run them fastest on a CPU.

Eigen copies both operands of a product into blocks, and for a short request that copy of the weight takes longer than
the arithmetic. It is cheapest for a left operand of shape [outputs, inputs], which is how checkpoints store a weight.
So activations are kept as columns, [features, tokens], and no weight is transposed, joined or held twice.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tfbert.backends.plain import Backend, Packing

_ELEMENTWISE = {"AddV2": tf.add, "Mul": tf.multiply, "Relu": tf.nn.relu, "Sigmoid": tf.sigmoid, "Tanh": tf.tanh}
_CACHE_LINE = 16  # Floats.
_FEW_TOKENS = 256


class _Columns(NamedTuple):
    values: tf.Tensor  # [features, tokens and then spare columns]
    tokens: tf.Tensor


class Inference(Backend):
    """Has three kernels for float32 graphs. Anything else, such as a model in bfloat16, computes plainly.

    A kernel transposes its result back for the caller, and remembers the columns that it was made from. The next
    kernel goes on from those, so a transposition runs only where other code reads it, as attention does.

    Args:
        longest: As for `Backend`.
        skips_padding: Whether only real tokens are computed, so that the vectors of padding mean nothing.
    """

    def __init__(self, longest: int | None = None, skips_padding: bool = True) -> None:
        super().__init__(longest)
        self._skips_padding = skips_padding

    def attached_to(self, model: keras.Layer) -> Any:
        """A model whose weights are on a GPU computes plainly, as all of this suits only a CPU's kernels."""
        is_on_gpu = any("GPU" in weight.value.device for weight in model.weights)
        return Backend(self.longest).attached_to(model) if is_on_gpu else super().attached_to(model)

    def packing(self, inputs: Mapping[str, tf.Tensor]) -> Packing | None:
        given = super().packing(inputs)
        if given is not None or not self._skips_padding or "attention_mask" not in inputs:
            return given
        mask = tf.reshape(inputs["attention_mask"], [-1])
        is_real = (mask > 0) | (tf.range(tf.size(mask)) == 0)  # A batch of nothing but filler needs a token too.
        places = tf.cumsum(tf.cast(is_real, tf.int32)) - 1
        rows = tf.reshape(tf.where(is_real, places, -1), tf.shape(inputs["attention_mask"]))
        return Packing(tf.cast(tf.where(is_real)[:, 0], tf.int32), rows)

    def linear(self, x: tf.Tensor, weight: tf.Tensor, bias: tf.Tensor | None) -> tf.Tensor:
        if not _suits_kernels(x):
            return super().linear(x, weight, bias)
        return self._linear(x, weight, bias)

    def project(self, x: tf.Tensor, *layers: Any) -> list[tf.Tensor]:
        if not _suits_kernels(x):
            return super().project(x, *layers)
        # Joining the weights would take longer than a short request does.
        return [self._linear(x, layer.weight, layer.bias) for layer in layers]

    def layer_norm(
        self, x: tf.Tensor, weight: tf.Tensor, bias: tf.Tensor | None, epsilon: float, dtype: str
    ) -> tf.Tensor:
        if dtype != "float32" or not _suits_kernels(x):
            return super().layer_norm(x, weight, bias, epsilon, dtype)
        return self._layer_norm(x, weight, bias, epsilon)

    def activate(self, x: tf.Tensor, name: str) -> tf.Tensor:
        if name != "gelu" or not _suits_kernels(x):
            return super().activate(x, name)
        return self._gelu(x)

    def _linear(self, x: tf.Tensor, weight: tf.Tensor, bias: tf.Tensor | None) -> tf.Tensor:
        x, tokens = self._as_columns(x)
        return self._as_rows(_biased(tf.matmul(weight, x), bias), tokens)

    def _layer_norm(self, x: tf.Tensor, weight: tf.Tensor, bias: tf.Tensor | None, epsilon: float) -> tf.Tensor:
        x, tokens = self._as_columns(x)
        centred = x - tf.reduce_mean(x, 0, keepdims=True)
        scale = tf.math.rsqrt(tf.reduce_mean(tf.square(centred), 0, keepdims=True) + epsilon)
        return self._as_rows(_biased(centred * scale * tf.reshape(weight, [-1, 1]), bias), tokens)

    def _gelu(self, x: tf.Tensor) -> tf.Tensor:
        x, tokens = self._as_columns(x)
        return self._as_rows((tf.math.erf(x * 0.5**0.5) + 1) * 0.5 * x, tokens)

    def _as_rows(self, values: tf.Tensor, tokens: tf.Tensor) -> tf.Tensor:
        rows = tf.slice(tf.transpose(values, [1, 0]), [0, 0], [tokens, values.shape[0]])
        self._memo[rows.ref()] = _Columns(values, tokens)
        return rows

    def _as_columns(self, x: tf.Tensor) -> _Columns:
        if self._known_columns(x) is None:
            tokens = tf.unstack(tf.shape(x))[0]
            padded = tf.pad(x, [[0, _spare_columns(tokens)], [0, 0]])
            self._memo[x.ref()] = _Columns(tf.transpose(padded, [1, 0]), tokens)
        return self._memo[x.ref()]

    def _known_columns(self, x: tf.Tensor) -> _Columns | None:
        """The columns of a kernel's result, or of the sums, products and parts that layers make of such results."""
        if x.ref() in self._memo or not tf.is_symbolic_tensor(x):
            return self._memo.get(x.ref())
        op = x.op
        operands = list(op.inputs)
        if op.type in _ELEMENTWISE and all(_has_shape_of(operand, x) for operand in operands):
            if any(self._known_columns(operand) for operand in operands):
                columns = [self._as_columns(operand) for operand in operands]
                values = _ELEMENTWISE[op.type](*(column.values for column in columns))
                self._memo[x.ref()] = _Columns(values, columns[0].tokens)
        elif _splits_features(op) and (whole := self._known_columns(operands[1])):
            for output, part in zip(op.outputs, tf.split(whole.values, len(op.outputs)), strict=True):
                self._memo[output.ref()] = whole._replace(values=part)
        return self._memo.get(x.ref())


def _suits_kernels(x: tf.Tensor) -> bool:
    return tf.is_symbolic_tensor(x) and x.dtype == tf.float32 and x.shape.rank == 2


def _splits_features(op: tf.Operation) -> bool:
    return op.type == "Split" and tf.get_static_value(op.inputs[0]) == 1


def _has_shape_of(operand: tf.Tensor, result: tf.Tensor) -> bool:
    """Whether the operand is not broadcast, as far as a trace can tell."""
    return operand.shape.rank == 2 and operand.shape.as_list() == result.shape.as_list()


def _spare_columns(tokens: tf.Tensor) -> tf.Tensor:
    """As many as make a row an odd number of cache lines. With 1,024 tokens, all rows would evict each other."""
    return tf.where(tokens < _FEW_TOKENS, 0, (_CACHE_LINE - tokens) % (2 * _CACHE_LINE))


def _biased(x: tf.Tensor, bias: tf.Tensor | None) -> tf.Tensor:
    return x if bias is None else x + tf.reshape(bias, [-1, 1])
