"""Compiles a step in parts, for a CPU. Layers that are alike are traced once and compiled once.

Between the passes a stage holds only its inputs and what it has `kept`, which are its products. The backward pass
computes the rest again, which costs less than storing it.
"""

import contextlib
import contextvars
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from tfbert.tf_internals import compiled

Tensors = list[tf.Tensor]

_traced = contextvars.ContextVar[dict[Hashable, Any] | None]("traced", default=None)
_keeping = contextvars.ContextVar[Callable[[tf.Tensor], tf.Tensor] | None]("keeping", default=None)


@contextlib.contextmanager
def in_stages() -> Iterator[None]:
    """Goes around the tracing of both passes. Outside it, `staged` is a plain call."""
    with _setting(_traced, {}):
        yield


def is_staged() -> bool:
    return _traced.get() is not None


def shared(kind: Hashable, make: Callable[[], Any]) -> Any:
    """What `make` gives, made once in a step for each kind."""
    traced = _traced.get()
    assert traced is not None
    if kind not in traced:
        traced[kind] = make()
    return traced[kind]


def kept(x: tf.Tensor) -> tf.Tensor:
    """Marks a value as too dear to compute again in a stage's backward pass."""
    keep = _keeping.get()
    return keep(x) if keep else x


def staged(
    name: str, function: Callable[..., Any], layers: Sequence[keras.Layer], *inputs: Any, kind: Hashable = None
) -> Any:
    """`function(*inputs)`, compiled if `in_stages`. Inputs are tensors, variables or dicts of them, or None.

    Functions of one `name` and `kind`, whose `layers` have one config, must differ only in the weights of those
    layers, since the first stands for them all.
    """
    if not is_staged():
        return function(*inputs)
    variables = [variable for layer in layers for variable in layer.weights]
    weights = [tf.convert_to_tensor(variable.value) for variable in variables]
    inputs = tf.nest.map_structure(lambda x: None if x is None else tf.convert_to_tensor(x), inputs)
    given = [x for x in tf.nest.flatten(inputs) if x is not None]
    specs = [None if x is None else tf.TensorSpec(x.shape, x.dtype) for x in tf.nest.flatten(inputs)]

    def flat(*tensors: tf.Tensor) -> Any:
        rest = iter(tensors[len(variables) :])
        arguments = tf.nest.map_structure(lambda x: None if x is None else next(rest), inputs)
        with keras.StatelessScope(list(zip(variables, tensors, strict=False))), _setting(_traced, None):
            return function(*arguments)

    parts = (id(getattr(layer, "config", layer)) for layer in layers)
    return shared((name, kind, *parts, *specs), lambda: Stage(name, flat, [*weights, *given]))(*weights, *given)


class Stage:
    """A function of tensors, with its two passes compiled."""

    def __init__(self, name: str, function: Callable[..., Any], like: Tensors) -> None:
        def forward(inputs: Tensors) -> tuple[Any, Tensors]:
            values: Tensors = []

            def note(x: tf.Tensor) -> tf.Tensor:
                values.append(x)
                return x

            with _setting(_keeping, note):
                return function(*inputs), values

        def backward(inputs: Tensors, values: Tensors, upstream: Tensors) -> list[tf.Tensor | None]:
            remaining = iter(values)
            with tf.GradientTape() as tape, _setting(_keeping, lambda x: _replaced(x, next(remaining))):
                tape.watch(floats := [x for x in inputs if x.dtype.is_floating])
                outputs = tf.nest.flatten(function(*inputs))
            found = iter(tape.gradient(outputs, floats, upstream, unconnected_gradients="zero"))
            return [tf.convert_to_tensor(next(found)) if x.dtype.is_floating else None for x in inputs]

        self.forward = _traced_for(compiled(forward, name), like)
        outputs, values = self.forward.structured_outputs
        self.backward = _traced_for(compiled(backward, f"{name} gradient"), like, values, tf.nest.flatten(outputs))

    def __call__(self, *inputs: tf.Tensor) -> Any:
        @tf.custom_gradient
        def run(*inputs: tf.Tensor) -> tuple[Any, Callable[..., Any]]:
            # Else the tape would have the forward pass give all its values, for a gradient of its own.
            outputs, values = self.forward([*map(tf.stop_gradient, inputs)])
            return outputs, lambda *upstream: self.backward(
                list(inputs), values, [*map(tf.convert_to_tensor, upstream)]
            )

        return run(*inputs)


def _traced_for(function: Any, *like: Tensors) -> Any:
    specs = tf.nest.map_structure(lambda x: tf.TensorSpec(x.shape, x.dtype), like)
    return function.get_concrete_function(*specs)


def _replaced(x: tf.Tensor, value: tf.Tensor) -> tf.Tensor:
    """The value, with the gradient of `x`. As nothing reads `x` itself, it is never computed."""
    return tf.custom_gradient(lambda _: (value, lambda upstream: upstream))(x)


@contextlib.contextmanager
def _setting(variable: contextvars.ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
