"""An ONNX graph in the making, and a rule that writes each TensorFlow op of the encoders and heads into it."""

import hashlib
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
import tensorflow as tf
from onnx import helper, numpy_helper

Value = str | np.ndarray | np.generic | list[int]  # The name of a node's output, or a constant. A list is int64.
RUNTIME_DOMAIN = "com.microsoft"  # Of ONNX Runtime's own ops.


class Builder:
    """An ONNX graph in the making. A node or a constant that is asked for twice, such as a tied table, is made once."""

    def __init__(self) -> None:
        opsets = [helper.make_opsetid("", 18), helper.make_opsetid(RUNTIME_DOMAIN, 1)]
        self.model = helper.make_model(onnx.GraphProto(name="tfbert"), opset_imports=opsets, ir_version=8)
        self._names: dict[object, str] = {}

    def __call__(self, op: str, *inputs: Value, **attributes: Any) -> str:
        """Adds an op, and returns the name of its one output."""
        names = [value if isinstance(value, str) else self.constant(value) for value in inputs]
        key = (op, *names, repr(attributes))
        if key not in self._names:
            self._names[key] = f"{op}_{len(self._names)}"
            self.model.graph.node.append(helper.make_node(op, names, [self._names[key]], **attributes))
        return self._names[key]

    def several(self, count: int, op: str, *inputs: Value, **attributes: Any) -> list[str]:
        """Adds an op with so many outputs, and returns their names."""
        first = self(op, *inputs, **attributes)
        node = next(node for node in reversed(self.model.graph.node) if node.output[0] == first)
        node.output[1:] = [f"{first}_{index}" for index in range(1, count)]
        return list(node.output)

    def constant(self, value: Value) -> str:
        array = np.asarray(value, np.int64 if isinstance(value, list) else None)
        key = (array.dtype, array.shape, hashlib.sha256(array.tobytes()).digest())
        if key not in self._names:
            self._names[key] = f"constant_{len(self._names)}"
            self.model.graph.initializer.append(numpy_helper.from_array(array, self._names[key]))
        return self._names[key]

    def cast(self, value: Value, dtype: Any) -> str:
        return self("Cast", value, to=_element_type(dtype))

    def add_input(self, name: str, dtype: Any, shape: list[Any]) -> None:
        self.model.graph.input.append(helper.make_tensor_value_info(name, _element_type(dtype), shape))

    def add_output(self, name: str, value: str, dtype: Any, shape: list[Any]) -> None:
        self.model.graph.node.append(helper.make_node("Identity", [value], [name]))
        self.model.graph.output.append(helper.make_tensor_value_info(name, _element_type(dtype), shape))

    def drop_unused_constants(self) -> None:
        """Removes the constants that no node reads, of each of which ONNX Runtime would warn. Call it last."""
        constants = self.model.graph.initializer
        used = {name for node in self.model.graph.node for name in node.input}
        for index in reversed(range(len(constants))):
            if constants[index].name not in used:
                del constants[index]


def _element_type(dtype: Any) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


Rule = Callable[..., str | list[str]]
_END = 2**62
_SAME = ["Abs", "Cos", "Equal", "Erf", "Exp", "Greater", "Identity", "Less", "Log", "Mul", "Neg", "Pow", "Range"]
_SAME += ["Relu", "Sigmoid", "Sin", "Softmax", "Sqrt", "Sub", "Tanh"]
_RENAMED = {name: name for name in _SAME} | {
    "AddV2": "Add",
    "StopGradient": "Identity",
    "BiasAdd": "Add",
    "FloorMod": "Mod",
    "GreaterEqual": "GreaterOrEqual",
    "LessEqual": "LessOrEqual",
    "LogicalAnd": "And",
    "LogicalNot": "Not",
    "LogicalOr": "Or",
    "Maximum": "Max",
    "Minimum": "Min",
    "RealDiv": "Div",
    "SelectV2": "Where",
}


class Untranslatable(Exception):
    """An op that has no rule, or a use of it that its rule does not cover. The message is the type of the op."""


def _static(op: tf.Operation, index: int) -> Any:
    value = tf.get_static_value(op.inputs[index])
    if value is None:
        raise Untranslatable(op.type)
    return value.tolist()


def _axes(op: tf.Operation, index: int) -> list[int]:
    return np.ravel(_static(op, index)).tolist()


def _dtype(op: tf.Operation) -> Any:
    return op.outputs[0].dtype.as_numpy_dtype


def _filled(onnx: Builder, op: tf.Operation, like: str, value: int) -> str:
    return onnx("Expand", np.array(value, _dtype(op)), onnx("Shape", like))


def _product(onnx: Builder, op: tf.Operation, *operands: str) -> str:
    def transposed(x: str, rank: int) -> str:
        return onnx("Transpose", x, perm=[*range(rank - 2), rank - 1, rank - 2])

    flags = map(op.get_attr, ("transpose_a", "transpose_b") if op.type == "MatMul" else ("adj_x", "adj_y"))
    described = zip(operands, op.inputs, flags, strict=True)
    return onnx("MatMul", *(transposed(x, like.shape.rank) if flag else x for x, like, flag in described))


def _gather(onnx: Builder, op: tf.Operation, values: str, indices: str, *_: str) -> str:
    axis = _static(op, 2) if op.type == "GatherV2" else 0
    batch_dims = op.get_attr("batch_dims")
    if not batch_dims:
        return onnx("Gather", values, indices, axis=axis)
    if axis != batch_dims:
        raise Untranslatable(op.type)
    return onnx("GatherND", values, onnx("Unsqueeze", onnx.cast(indices, np.int64), [-1]), batch_dims=batch_dims)


def _one_hot(onnx: Builder, op: tf.Operation, indices: str, _: str, on: str, off: str) -> str:
    if op.get_attr("axis") != -1:
        raise Untranslatable(op.type)
    classes = np.arange(_static(op, 1), dtype=op.inputs[0].dtype.as_numpy_dtype)
    return onnx("Where", onnx("Equal", onnx("Unsqueeze", indices, [-1]), classes), on, off)


def _split(onnx: Builder, op: tf.Operation, _: str, x: str) -> list[str]:
    return onnx.several(len(op.outputs), "Split", x, axis=_static(op, 0), num_outputs=len(op.outputs))


def _top_k(onnx: Builder, op: tf.Operation, x: str, count: str) -> list[str]:
    values, indices = onnx.several(2, "TopK", x, onnx("Reshape", onnx.cast(count, np.int64), [1]))
    return [values, onnx.cast(indices, op.outputs[1].dtype.as_numpy_dtype)]


def _floor_divide(onnx: Builder, op: tf.Operation, x: str, y: str) -> str:
    if not op.outputs[0].dtype.is_integer:
        raise Untranslatable(op.type)
    return onnx("Div", onnx("Sub", x, onnx("Mod", x, y)), y)


def _strided_slice(onnx: Builder, op: tf.Operation, x: str, begin: str, end: str, _: str) -> str:
    """Python's indexing. Bit i of each of the op's masks says what the index at place i is."""
    strides = _static(op, 3)
    if set(strides) != {1}:
        raise Untranslatable(op.type)

    def has(mask: str, place: int) -> bool:
        return bool(op.get_attr(f"{mask}_mask") >> place & 1)

    def bound(bounds: str, place: int) -> Value:
        return onnx("Gather", onnx.cast(bounds, np.int64), [place])

    named = sum(not (has("ellipsis", place) or has("new_axis", place)) for place in range(len(strides)))
    axis = 0  # Of `x` as it is so far.
    for place in range(len(strides)):
        if has("ellipsis", place):
            axis += op.inputs[0].shape.rank - named
        elif has("shrink_axis", place):
            x = onnx("Gather", x, onnx("Gather", begin, np.int64(place)), axis=axis)
        else:
            if has("new_axis", place):
                x = onnx("Unsqueeze", x, [axis])
            elif not (has("begin", place) and has("end", place)):
                first = [0] if has("begin", place) else bound(begin, place)
                x = onnx("Slice", x, first, [_END] if has("end", place) else bound(end, place), [axis])
            axis += 1
    return x


def _segment_max(onnx: Builder, op: tf.Operation, values: str, segments: str, count: str) -> str:
    """For a vector of integers. The segment -1, which TensorFlow drops, is a spare one at the end."""
    if op.inputs[0].shape.rank != 1 or not op.outputs[0].dtype.is_integer:
        raise Untranslatable(op.type)
    size = onnx("Add", onnx.cast(count, np.int64), [1])
    least = onnx("Expand", np.array(op.outputs[0].dtype.min, _dtype(op)), size)
    return onnx("Slice", onnx("ScatterElements", least, segments, values, reduction="max"), [0], [-1])


def _divide_no_nan(onnx: Builder, op: tf.Operation, x: str, y: str) -> str:
    zero = np.zeros((), _dtype(op))
    return onnx("Where", onnx("Equal", y, zero), zero, onnx("Div", x, y))


def _renamed(name: str) -> Rule:
    return lambda onnx, op, *inputs: onnx(name, *inputs)


def _reduction(name: str) -> Rule:
    return lambda onnx, op, x, _: onnx(name, x, _axes(op, 1), keepdims=int(op.get_attr("keep_dims")))


# A rule takes the builder, the op and the ONNX names of its inputs, and gives those of its outputs.
RULES: dict[str, Rule] = {name: _renamed(theirs) for name, theirs in _RENAMED.items()} | {
    "ArgMax": lambda onnx, op, x, _: onnx.cast(onnx("ArgMax", x, axis=_static(op, 1), keepdims=0), _dtype(op)),
    "BatchMatMulV2": _product,
    "Cast": lambda onnx, op, x: onnx.cast(x, _dtype(op)),
    "ConcatV2": lambda onnx, op, *parts: onnx("Concat", *parts[:-1], axis=_static(op, -1)),
    "Const": lambda onnx, op: onnx.constant(tf.get_static_value(op.outputs[0])),
    "Cumsum": lambda onnx, op, x, axis: onnx(
        "CumSum", x, axis, exclusive=int(op.get_attr("exclusive")), reverse=int(op.get_attr("reverse"))
    ),
    "DivNoNan": _divide_no_nan,
    "Erfc": lambda onnx, op, x: onnx("Sub", np.ones((), _dtype(op)), onnx("Erf", x)),
    "ExpandDims": lambda onnx, op, x, _: onnx("Unsqueeze", x, _axes(op, 1)),
    "Fill": lambda onnx, op, shape, value: onnx("Expand", value, onnx.cast(shape, np.int64)),
    "FloorDiv": _floor_divide,
    "GatherV2": _gather,
    "MatMul": _product,
    "Max": _reduction("ReduceMax"),
    "Mean": _reduction("ReduceMean"),
    "NotEqual": lambda onnx, op, x, y: onnx("Not", onnx("Equal", x, y)),
    "OneHot": _one_hot,
    "OnesLike": lambda onnx, op, x: _filled(onnx, op, x, 1),
    "Pack": lambda onnx, op, *parts: onnx(
        "Concat", *(onnx("Unsqueeze", part, [op.get_attr("axis")]) for part in parts), axis=op.get_attr("axis")
    ),
    "ReadVariableOp": lambda onnx, op, variable: variable,
    "Reshape": lambda onnx, op, x, shape: onnx("Reshape", x, onnx.cast(shape, np.int64), allowzero=1),
    "ResourceGather": _gather,
    "Rsqrt": lambda onnx, op, x: onnx("Reciprocal", onnx("Sqrt", x)),
    "Shape": lambda onnx, op, x: onnx.cast(onnx("Shape", x), _dtype(op)),
    "Size": lambda onnx, op, x: onnx.cast(onnx("Size", x), _dtype(op)),
    "Split": _split,
    "Square": lambda onnx, op, x: onnx("Mul", x, x),
    "StridedSlice": _strided_slice,
    "Sum": _reduction("ReduceSum"),
    "TopKV2": _top_k,
    "Transpose": lambda onnx, op, x, _: onnx("Transpose", x, perm=_static(op, 1)),
    "Unpack": lambda onnx, op, x: [
        onnx("Gather", x, np.int64(index), axis=op.get_attr("axis")) for index in range(len(op.outputs))
    ],
    "UnsortedSegmentMax": _segment_max,
    "Where": lambda onnx, op, x: onnx("Transpose", onnx("NonZero", x)),
    "ZerosLike": lambda onnx, op, x: _filled(onnx, op, x, 0),
}
