"""The back ends for ONNX Runtime, in float32 and in 8 bits, and the translation of their traces into ONNX graphs."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from more_itertools import always_iterable

from tfbert.backends.inference import Inference
from tfbert.backends.onnx_ops import RULES, RUNTIME_DOMAIN, Builder, Untranslatable

# Without VNNI, x86 adds two products of a byte and a weight in 16 bits. Larger weights would overflow them.
_LARGEST_WEIGHT = 64
_STEP = np.float32(1 / 127)  # Of activations, as a share of a token's largest.
_ZERO = np.uint8(128)
_FEW_OUTPUTS = 16  # A head's last layer with fewer stays float32: it costs nothing, and its errors would all show.
_TINY = np.float32(1e-30)


class Substitute(NamedTuple):
    """What takes the place of an op: `write` gets the builder and the name of `input`."""

    input: tf.Tensor
    write: Callable[[Builder, str], str]


class Onnx(Inference):
    """Leaves a placeholder in the trace for each kernel, and notes in `substitutes` what to write for it."""

    def __init__(self, longest: int) -> None:
        super().__init__(longest)
        self.substitutes: dict[tf.Operation, Substitute] = {}

    def _product(self, onnx: Builder, x: str, weight: np.ndarray) -> str:
        return onnx("MatMul", x, weight.T)

    def _linear(self, x: tf.Tensor, weight: tf.Tensor, bias: tf.Tensor | None) -> tf.Tensor:
        def write(onnx: Builder, x: str) -> str:
            product = self._product(onnx, x, weight.numpy())
            return product if bias is None else onnx("Add", product, bias.numpy())

        return self._placeholder(x, weight.shape[0], write)

    def _layer_norm(self, x: tf.Tensor, weight: tf.Tensor, bias: tf.Tensor | None, epsilon: float) -> tf.Tensor:
        def write(onnx: Builder, x: str) -> str:
            shift = np.zeros(weight.shape, np.float32) if bias is None else bias.numpy()
            return onnx("LayerNormalization", x, weight.numpy(), shift, epsilon=float(epsilon))

        return self._placeholder(x, weight.shape[0], write)

    def _gelu(self, x: tf.Tensor) -> tf.Tensor:
        return self._placeholder(x, x.shape[1], lambda onnx, x: onnx("Gelu", x, domain=RUNTIME_DOMAIN))

    def _placeholder(self, x: tf.Tensor, width: int, write: Callable[[Builder, str], str]) -> tf.Tensor:
        result = tf.compat.v1.placeholder(tf.float32, [x.shape[0], width])
        self.substitutes[result.op] = Substitute(x, write)
        return result


class Int8(Onnx):
    """Multiplies in 8 bits.

    A weight has a scale for each output, and activations get one for each token as they come. So nothing needs
    calibrating, and no text changes the answer to another in its batch.
    """

    def _product(self, onnx: Builder, x: str, weight: np.ndarray) -> str:
        multiply = super()._product if len(weight) < _FEW_OUTPUTS else _integer_product
        return multiply(onnx, x, weight)

    def shrink_table(self, function: Any, table: tf.Variable) -> None:
        """Makes the traced function look its tokens up in 8 bits."""
        for op in function.graph.get_operations():
            if op.type in ("GatherV2", "ResourceGather") and _reads(op, table, function):
                self.substitutes[op] = Substitute(op.inputs[1], functools.partial(_look_up, table))


def _reads(gather: tf.Operation, table: tf.Variable, function: Any) -> bool:
    source = gather.inputs[0].op
    if source.type == "ReadVariableOp":
        source = source.inputs[0].op
    return _variables_of(function).get(source) is table


def _quantized(weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The weight as integers, and the scale of each of its rows."""
    scales = np.maximum(np.abs(weight).max(1) / _LARGEST_WEIGHT, _TINY)
    return np.rint(weight / scales[:, None]).astype(np.int8), scales


def _integer_product(onnx: Builder, x: str, weight: np.ndarray) -> str:
    integers, scales = _quantized(weight)
    peaks = onnx("Add", onnx("ReduceMax", onnx("Abs", x), [1]), _TINY)
    activations = onnx("QuantizeLinear", onnx("Div", x, peaks), _STEP, _ZERO)
    operands = activations, onnx("Transpose", integers)  # ONNX Runtime transposes it once, as it loads the file.
    product = onnx("MatMulIntegerToFloat", *operands, _STEP, scales, _ZERO, domain=RUNTIME_DOMAIN)
    return onnx("Mul", product, peaks)


def _look_up(table: tf.Variable, onnx: Builder, ids: str) -> str:
    integers, scales = _quantized(table.numpy())
    rows = onnx.cast(onnx("Gather", integers, ids), np.float32)
    return onnx("Mul", rows, onnx("Unsqueeze", onnx("Gather", scales, ids), [-1]))


def translate(function: Any, substitutes: Mapping[tf.Operation, Substitute]) -> Builder:
    """Writes a concrete function as ONNX. It takes integers [rows, length] by keyword, and gives a dict."""
    onnx = Builder()
    graph = function.graph
    names: dict[str, str] = {}  # For each of TensorFlow's tensors, its name in ONNX.
    variables = _variables_of(function)
    outputs = dict(zip(sorted(function.structured_outputs), function.outputs, strict=True))
    needed = _needed_for(outputs.values(), substitutes)
    for name, tensor in zip(sorted(function.structured_input_signature[1]), function.inputs, strict=False):
        onnx.add_input(name, np.int64, ["rows", "length"])
        names[tensor.name] = onnx.cast(name, tensor.dtype.as_numpy_dtype)
    captured = {placeholder.op: value for value, placeholder in graph.captures}

    for op in graph.get_operations():  # Each comes after its inputs.
        found: str | list[str]
        if op not in needed or op.outputs[0].name in names:
            continue
        if op in substitutes:
            found = substitutes[op].write(onnx, names[substitutes[op].input.name])
        elif op in captured:
            found = onnx.constant(variables.get(op, captured[op]).numpy())
        elif op.type in RULES:
            found = RULES[op.type](onnx, op, *(names[tensor.name] for tensor in op.inputs))
        else:
            raise Untranslatable(op.type)
        names |= zip((tensor.name for tensor in op.outputs), always_iterable(found), strict=True)

    for name, tensor in outputs.items():
        shape = [size or unknown for size, unknown in zip(tensor.shape, ("rows", "length", None), strict=False)]
        onnx.add_output(name, names[tensor.name], tensor.dtype.as_numpy_dtype, shape)
    onnx.drop_unused_constants()
    return onnx


def _variables_of(function: Any) -> dict[tf.Operation, tf.Variable]:
    """A concrete function's variables, by the placeholders that stand for them in its graph."""
    by_handle = {id(variable.handle): variable for variable in function.variables}
    return {inner.op: by_handle[id(outer)] for outer, inner in function.graph.captures if id(outer) in by_handle}


def _needed_for(outputs: Iterable[tf.Tensor], substitutes: Mapping[tf.Operation, Substitute]) -> set[tf.Operation]:
    needed = set()
    waiting = [tensor.op for tensor in outputs]
    while waiting:
        op = waiting.pop()
        if op not in needed:
            needed.add(op)
            inputs = [substitutes[op].input] if op in substitutes else op.inputs
            waiting += [tensor.op for tensor in inputs]
    return needed
