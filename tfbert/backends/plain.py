"""The plain back end, which defines what the layers compute. The others give the same results in other ways."""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tfbert.tf_internals import all_layers, barrier, compiled, in_xla


class Packing(NamedTuple):
    """Where the real tokens of a batch are, as `tfbert.data` packs them. In both tensors, -1 is an empty place."""

    tokens: tf.Tensor  # [tokens]: indices into [examples x length].
    rows: tf.Tensor  # [rows, width]: indices into `tokens`. Attention works within each row.


class Backend:
    """Computes with plain TensorFlow ops. Activations are [tokens, features], and weights are float32.

    Args:
        longest: A bound on the length of a batch, if one is known. It spares short texts the graph for long ones.
    """

    def __init__(self, longest: int | None = None) -> None:
        self.longest = longest
        self._memo: dict[Hashable, Any] = {}  # What a subclass reuses within one trace.
        self.on_look_up: Callable[..., tf.Tensor] | None = None  # Gets a table, ids and their vectors, and gives those.

    @contextlib.contextmanager
    def attached_to(self, model: keras.Layer) -> Iterator[None]:
        """Makes the model's layers compute with this back end. It goes around both passes, and does not nest."""
        layers = [layer for layer in all_layers(model) if isinstance(getattr(layer, "backend", None), Backend)]
        for layer in layers:
            layer.backend = self
        try:
            yield
        finally:
            self._memo = {}
            for layer in layers:
                layer.backend = PLAIN

    # How the work is divided.

    def compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """A large part of a step, such as a micro-batch's two passes, as this back end runs it."""
        return function

    def forward(self, model: Callable[..., Any], *inputs: Any, **options: Any) -> Any:
        """The outputs of a whole model."""
        return model(*inputs, **options)

    def stage(
        self,
        name: str,
        function: Callable[..., Any],
        layers: Sequence[keras.Layer],
        *inputs: Any,
        kind: Hashable = None,
    ) -> Any:
        """`function(*inputs)`, marked as a part that a back end may compile once for all layers that are alike.

        Inputs are tensors, variables, nests of them, or None. Functions of one `name` and `kind`, whose `layers` have
        one config, must differ only in the weights of those layers, since the first stands for them all.
        """
        return function(*inputs)

    def keep(self, x: tf.Tensor) -> tf.Tensor:
        """Marks a value as too dear to compute again in a stage's backward pass."""
        return x

    def packing(self, inputs: Mapping[str, tf.Tensor]) -> Packing | None:
        """The tokens that the encoder computes, or None for every place of the batch, padding included."""
        if "packed_tokens" not in inputs:
            return None
        return Packing(inputs["packed_tokens"], inputs["packed_rows"])

    # The arithmetic.

    def look_up(self, table: tf.Tensor, ids: tf.Tensor) -> tf.Tensor:
        vectors = self._gather(table, ids)
        return self.on_look_up(table, ids, vectors) if self.on_look_up else vectors

    def _gather(self, table: tf.Tensor, ids: tf.Tensor) -> tf.Tensor:
        return tf.gather(table, ids)

    def linear(self, x: tf.Tensor, weight: tf.Tensor, bias: tf.Tensor | None) -> tf.Tensor:
        """From [tokens, inputs] to [tokens, outputs], for a weight of shape [outputs, inputs]."""
        widens = weight.shape[0] > weight.shape[1]
        x = self.product(x, tf.cast(weight, x.dtype), transpose_y=True, widens=widens)
        return x if bias is None else x + tf.cast(bias, x.dtype)

    def project(self, x: tf.Tensor, *layers: Any) -> list[tf.Tensor]:
        """What each of several dense layers of one shape gives for `x`, in one product."""
        weight = tf.concat([layer.weight for layer in layers], 0)
        bias = tf.concat([layer.bias for layer in layers], 0)
        return tf.split(self.linear(x, weight, bias), len(layers), axis=1)

    def tied_logits(self, x: tf.Tensor, word_embeddings: tf.Tensor, bias: tf.Tensor) -> tf.Tensor:
        """Float32 logits [tokens, vocabulary], through the table of word embeddings."""
        # With so few tokens and so large a weight, the transpositions of `product` would cost more than they save.
        logits = tf.matmul(x, tf.cast(word_embeddings, x.dtype), transpose_b=True) + tf.cast(bias, x.dtype)
        return tf.cast(logits, tf.float32)

    def layer_norm(
        self, x: tf.Tensor, weight: tf.Tensor, bias: tf.Tensor | None, epsilon: float, dtype: str
    ) -> tf.Tensor:
        """Normalises in float32, since BERT's epsilon of 1e-12 is 0 in float16, and gives the result as `dtype`."""
        x = tf.cast(x, tf.float32)
        centred = x - tf.reduce_mean(x, -1, keepdims=True)
        scale = tf.math.rsqrt(tf.reduce_mean(tf.square(centred), -1, keepdims=True) + epsilon)
        x = centred * scale * weight
        return tf.cast(x if bias is None else x + bias, dtype)

    def activate(self, x: tf.Tensor, name: str) -> tf.Tensor:
        """Applies an activation by its name in a config.json."""
        if name == "relu":
            return tf.nn.relu(x)
        if name == "silu":
            return x * tf.sigmoid(x)
        if name == "gelu":
            return 0.5 * x * (1 + tf.math.erf(x * 0.5**0.5))
        return tf.nn.gelu(x, approximate=True)

    def softmax(self, scores: tf.Tensor) -> tf.Tensor:
        """Attention's weights, where they are few enough for the backward pass to keep."""
        return tf.nn.softmax(scores)

    def product(self, x: tf.Tensor, y: tf.Tensor, transpose_y: bool, widens: bool) -> tf.Tensor:
        """`tf.matmul(x, y, transpose_b=transpose_y)`. It `widens` if the result has more columns than `x`.

        The gradient of y is a product whose left operand is transposed, and XLA's fast kernels for a CPU take none
        such. So there the narrower operand is transposed for real, behind a barrier that keeps XLA from undoing that.
        """
        if not (in_xla() and for_cpu()):
            return tf.matmul(x, y, transpose_b=transpose_y)

        @tf.custom_gradient
        def multiply(x: tf.Tensor, y: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], list[tf.Tensor]]]:
            def backward(upstream: tf.Tensor) -> list[tf.Tensor]:
                narrow, wide = (x, upstream) if widens else (upstream, x)
                for_y = tf.matmul(_transposed(narrow), wide)
                if widens == transpose_y:
                    for_y = tf.linalg.matrix_transpose(barrier(for_y)[0])
                return [tf.matmul(upstream, y, transpose_b=not transpose_y), for_y]

            return tf.matmul(x, y, transpose_b=transpose_y), backward

        result = multiply(x, tf.convert_to_tensor(y))
        return self.keep(result) if y.shape.rank == 2 else result  # Attention's scores are too many to keep.

    def cross_entropy(self, labels: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
        """The loss of each label, for logits over a whole vocabulary."""
        if not in_xla():
            return tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)

        # XLA's own version passes over all logits twice more, only to pick out the label's.
        @tf.custom_gradient
        def lean(logits: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
            peak = self.keep(tf.reduce_max(logits, -1, keepdims=True))
            odds = tf.exp(logits - peak)
            total = self.keep(tf.reduce_sum(odds, -1, keepdims=True))
            losses = (tf.math.log(total) + peak)[..., 0] - tf.gather(logits, labels, batch_dims=labels.shape.rank)
            return losses, lambda upstream: (odds / total - tf.one_hot(labels, logits.shape[-1])) * upstream[..., None]

        return lean(logits)


class Compiled(Backend):
    """Compiles a micro-batch's two passes as one XLA program, which is fastest on a GPU."""

    def compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return compiled(function)


PLAIN = Backend()


def for_cpu() -> bool:
    """Whether this process computes without a GPU."""
    return not tf.config.get_visible_devices("GPU")


def _transposed(x: tf.Tensor) -> tf.Tensor:
    x = tf.linalg.matrix_transpose(x)
    # It passes the barrier flat. As a matrix in bfloat16, it would have its product compiled in float32.
    return tf.reshape(barrier(tf.reshape(x, [-1]))[0], tf.shape(x))
