"""The plain back end, which defines what the layers compute. The others give the same results in other ways."""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tfbert.tf_internals import all_layers, compiled, in_xla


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
        x = tf.matmul(x, tf.cast(weight, x.dtype), transpose_b=True)
        return x if bias is None else x + tf.cast(bias, x.dtype)

    def project(self, x: tf.Tensor, *layers: Any) -> list[tf.Tensor]:
        """What each of several dense layers of one shape gives for `x`, in one product."""
        weight = tf.concat([layer.weight for layer in layers], 0)
        bias = tf.concat([layer.bias for layer in layers], 0)
        return tf.split(self.linear(x, weight, bias), len(layers), axis=1)

    def layer_norm(
        self, x: tf.Tensor, weight: tf.Tensor, bias: tf.Tensor | None, epsilon: float, dtype: str
    ) -> tf.Tensor:
        """Normalises in float32, since BERT's epsilon of 1e-12 is 0 in float16, and gives the result as `dtype`."""
        x = self._normalise(tf.cast(x, tf.float32), epsilon) * weight
        return tf.cast(x if bias is None else x + bias, dtype)

    def _normalise(self, x: tf.Tensor, epsilon: float) -> tf.Tensor:
        return standardised(x, epsilon)[0]

    def activate(self, x: tf.Tensor, name: str) -> tf.Tensor:
        """Applies an activation by its name in a config.json."""
        if name == "relu":
            return tf.nn.relu(x)
        if x.dtype != tf.float32:
            return tf.cast(self.activate(tf.cast(x, tf.float32), name), x.dtype)
        if name == "silu":
            return x * tf.sigmoid(x)
        if name == "gelu":
            return 0.5 * x * (1 + tf.math.erf(x * 0.5**0.5))
        return tf.nn.gelu(x, approximate=True)

    def softmax_average(self, scores: tf.Tensor, average: Callable[[tf.Tensor], tf.Tensor]) -> tf.Tensor:
        """`average(softmax(scores))`, for a linear function from weights [..., keys] to vectors [..., features]."""
        return average(tf.nn.softmax(scores))

    def cross_entropy(self, labels: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
        """The float32 loss of each label, for logits over a whole vocabulary."""
        logits = tf.cast(logits, tf.float32)
        if not in_xla():
            return tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)

        # XLA's own version passes over all logits twice more, only to pick out the label's.
        @tf.custom_gradient
        def lean(logits: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
            peak = tf.reduce_max(logits, -1, keepdims=True)
            odds = tf.exp(logits - peak)
            total = tf.reduce_sum(odds, -1, keepdims=True)
            losses = (tf.math.log(total) + peak)[..., 0] - tf.gather(logits, labels, batch_dims=labels.shape.rank)
            return losses, lambda upstream: (odds / total - tf.one_hot(labels, logits.shape[-1])) * upstream[..., None]

        return lean(logits)


class Compiled(Backend):
    """Compiles a micro-batch's two passes as one XLA program, which is fastest on a GPU."""

    def compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return compiled(function)


PLAIN = Backend()


def standardised(x: tf.Tensor, epsilon: float) -> tuple[tf.Tensor, tf.Tensor]:
    """Each vector with a mean of 0 and a variance of 1, and the factor that has scaled it."""
    centred = x - tf.reduce_mean(x, -1, keepdims=True)
    scale = tf.math.rsqrt(tf.reduce_mean(tf.square(centred), -1, keepdims=True) + epsilon)
    return centred * scale, scale


def for_cpu() -> bool:
    """Whether this process computes without a GPU."""
    return not tf.config.get_visible_devices("GPU")
