"""A stage: a function with a forward and a backward pass, each of which runs as products and small XLA programs.

Between the passes it holds its inputs, its products and a few small values. The backward pass computes the rest again,
which costs less than storing it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import tensorflow as tf

from tfbert.backends import programs
from tfbert.backends.programs import Tensors
from tfbert.tf_internals import compiled


class Stage:
    """A function of tensors `like` the given ones, whose two passes are traced as one graph and then parted.

    Attributes:
        forward: From the inputs to the outputs, and the values that are kept for the backward pass.
        backward: From the inputs, the kept values and the outputs' gradients to the inputs' gradients.
    """

    def __init__(self, name: str, function: Callable[..., Any], like: Tensors) -> None:
        traced = _Passes.of(function, like)
        outputs = tf.nest.flatten(traced.outputs)
        kept = traced.kept()
        forward = programs.between_products(name, traced.inputs, outputs + kept)
        given = traced.inputs + kept + traced.upstream
        backward = programs.between_products(f"{name} gradient", given, traced.gradients)

        def forward_pass(inputs: Tensors) -> tuple[Any, Tensors]:
            results = forward(inputs + traced.captured)
            return tf.nest.pack_sequence_as(traced.outputs, results[: len(outputs)]), results[len(outputs) :]

        def backward_pass(inputs: Tensors, kept: Tensors, upstream: Tensors) -> list[tf.Tensor | None]:
            gradients = iter(backward(inputs + traced.captured + kept + upstream))
            return [next(gradients) if x.dtype.is_floating else None for x in inputs]

        self.forward = _traced_for(forward_pass, like)
        self.backward = _traced_for(backward_pass, like, kept, outputs)

    def __call__(self, *inputs: tf.Tensor) -> Any:
        @tf.custom_gradient
        def run(*inputs: tf.Tensor) -> tuple[Any, Callable[..., Any]]:
            # The tape would otherwise have the forward pass give all its values, for a gradient of its own.
            outputs, kept = self.forward([tf.stop_gradient(x) for x in inputs])

            def backward(*upstream: tf.Tensor) -> Any:
                return self.backward(list(inputs), kept, [tf.convert_to_tensor(x) for x in upstream])

            return outputs, backward

        return run(*inputs)


class _Passes(NamedTuple):
    """The ends of a graph that holds a function's forward and backward pass."""

    inputs: Tensors  # The arguments, and then stand-ins for the captured.
    outputs: Any
    upstream: Tensors  # Stand-ins for the outputs' gradients.
    gradients: Tensors  # Of the inputs that are floats.
    captured: Tensors  # Tensors from outside that the function has used, such as a large constant.

    @classmethod
    def of(cls, function: Callable[..., Any], like: Tensors) -> Self:
        found: list[Any] = []

        def both_passes(*inputs: tf.Tensor) -> None:
            floats = [x for x in inputs if x.dtype.is_floating]
            with tf.GradientTape() as tape:
                tape.watch(floats)
                outputs = function(*inputs)
            upstream = [tf.raw_ops.ZerosLike(x=x) for x in tf.nest.flatten(outputs)]
            gradients = tape.gradient(tf.nest.flatten(outputs), floats, upstream, unconnected_gradients="zero")
            found.extend([outputs, upstream, [tf.convert_to_tensor(x) for x in gradients]])

        traced = compiled(both_passes).get_concrete_function(*programs.specs_of(like))
        outputs, upstream, gradients = found
        return cls([programs.source(x) for x in traced.inputs], outputs, upstream, gradients, traced.captured_inputs)

    def kept(self) -> Tensors:
        """The values of the forward pass that the backward pass takes as they are. It computes the others again."""
        ends = {x.name for x in self.inputs + self.upstream}
        _, forward = programs.walk(tf.nest.flatten(self.outputs), ends)
        keepable = {x.name for x in forward if programs.is_worth_keeping(x)}
        readers = (op for x in forward for op in x.consumers())  # A gradient often needs only a value's shape.
        keepable |= {op.outputs[0].name for op in readers if op.type == "Shape"}
        # In 16 bits a product's operands take half the memory, and computing them again twice the share of the time.
        products = filter(programs.is_product, forward)
        keepable |= {x.name for product in products for x in programs.operands(product) if x.dtype.size == 2}
        needed, _ = programs.walk(self.gradients, ends | keepable)
        return [x for x in needed if x.name not in ends]


def _traced_for(function: Callable[..., Any], *like: Tensors) -> Any:
    return tf.function(function, autograph=False).get_concrete_function(*programs.specs_of(like))
