"""The back end for training on a CPU. It cuts a step into stages, and layers that are alike share each stage.

So a deep model starts as soon as a shallow one.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import keras
import tensorflow as tf

from tfbert.backends.plain import Backend, standardised
from tfbert.backends.sequence_loop import SequenceLoop
from tfbert.backends.stage import Stage
from tfbert.tf_internals import in_xla


class Staged(Backend):
    """Compiles each `stage` by itself. What lies between the stages runs as a plain graph."""

    def stage(
        self,
        name: str,
        function: Callable[..., Any],
        layers: Sequence[keras.Layer],
        *inputs: Any,
        kind: Hashable = None,
    ) -> Any:
        variables = [variable for layer in layers for variable in layer.weights]
        weights = [tf.convert_to_tensor(variable.value) for variable in variables]
        inputs = tf.nest.map_structure(lambda x: None if x is None else tf.convert_to_tensor(x), inputs)
        tensors = weights + [x for x in tf.nest.flatten(inputs) if x is not None]

        def of_tensors(*tensors: tf.Tensor) -> Any:
            """The function with the weights as arguments too, so that one trace serves every layer."""
            rest = iter(tensors[len(variables) :])
            arguments = tf.nest.map_structure(lambda x: None if x is None else next(rest), inputs)
            with keras.StatelessScope(list(zip(variables, tensors, strict=False))):
                return function(*arguments)

        configs = [id(getattr(layer, "config", layer)) for layer in layers]
        specs = [None if x is None else tf.TensorSpec(x.shape, x.dtype) for x in tf.nest.flatten(inputs)]
        key = (name, kind, *configs, *specs)
        if key not in self._memo:
            self._memo[key] = Stage(name, of_tensors, tensors)
        return self._memo[key](*tensors)

    def sequence_loop(self, function: Callable[..., tf.Tensor], kind: Hashable) -> SequenceLoop:
        """The loop of a function, which all layers of one `kind` share."""
        if kind not in self._memo:
            self._memo[kind] = SequenceLoop(function)
        return self._memo[kind]

    def _gather(self, table: tf.Tensor, ids: tf.Tensor) -> tf.Tensor:
        # A variable that is looked up directly is copied at each read from then on, and stages read all of it.
        return tf.gather(tf.convert_to_tensor(table), ids)

    def project(self, x: tf.Tensor, *layers: Any) -> list[tf.Tensor]:
        if x.dtype == tf.float32:
            return super().project(x, *layers)
        return [layer(x) for layer in layers]  # Beside products so fast, joining their gradients costs too much.

    def _normalise(self, x: tf.Tensor, epsilon: float) -> tf.Tensor:
        if not in_xla():
            return super()._normalise(x, epsilon)

        # TensorFlow's own gradient would pass over the vectors twice as often.
        @tf.custom_gradient
        def normalise(x: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
            normal, scale = standardised(x, epsilon)
            return normal, lambda upstream: (upstream - _mean(upstream) - normal * _mean(upstream * normal)) * scale

        return normalise(x)

    def softmax_average(self, scores: tf.Tensor, average: Callable[[tf.Tensor], tf.Tensor]) -> tf.Tensor:
        # The totals get their gradient through a factor of 1 on the averages, which are far fewer than the scores.
        odds = tf.exp(scores - tf.stop_gradient(tf.reduce_max(scores, -1, keepdims=True)))
        total = tf.reduce_sum(odds, -1, keepdims=True)
        averages = average(odds * tf.stop_gradient(1 / total))
        return tf.cast(tf.cast(averages, tf.float32) * (tf.stop_gradient(total) / total), averages.dtype)


def _mean(x: tf.Tensor) -> tf.Tensor:
    return tf.reduce_mean(x, -1, keepdims=True)
