"""Compiles a part of a traced graph for a CPU: as XLA programs, with some products between them.

TensorFlow's own kernels take all products in bfloat16. In float32 they take the weights' gradients, for which XLA would
first transpose an operand. XLA is better at the other products, and at all the rest, which it fuses into few passes
over memory.
"""

import collections
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfbert.tf_internals import compiled, copy_op, transposed_product

Tensors = list[tf.Tensor]
Values = dict[str, tf.Tensor]  # What stands for each tensor of a traced graph, by its name there.

# With the attributes that transpose their operands.
_PRODUCTS = {"MatMul": ("transpose_a", "transpose_b"), "BatchMatMulV2": ("adj_x", "adj_y")}
_TYPES = ("T", "Tparams", "SrcT", "DstT")  # The attributes in which ops name the types of their numbers.
_BFLOAT16 = tf.bfloat16.as_datatype_enum


def is_product(tensor: tf.Tensor) -> bool:
    return tensor.op.type in _PRODUCTS


def is_worth_keeping(tensor: tf.Tensor) -> bool:
    """Whether a value is dear to compute again, or next to free to keep, as are shapes and a norm's statistics."""
    is_statistic = tensor.dtype.is_floating and tensor.shape.rank is not None and tensor.shape[1:][-1:] == [1]
    return is_product(tensor) or is_statistic or tensor.op.type == "Shape"


def _runs_apart(tensor: tf.Tensor) -> bool:
    is_weights_gradient = tensor.op.type == "MatMul" and tensor.op.get_attr("transpose_a")
    return is_weights_gradient or (is_product(tensor) and tensor.dtype == tf.bfloat16)


def source(tensor: tf.Tensor) -> tf.Tensor:
    """The tensor from which this one has its value unchanged. A custom gradient wraps many in one IdentityN."""
    while tensor.op.type in ("Identity", "IdentityN", "StopGradient"):
        tensor = tensor.op.inputs[tensor.value_index]
    return tensor


def operands(tensor: tf.Tensor) -> Tensors:
    return [source(operand) for operand in tensor.op.inputs]


def walk(targets: Iterable[tf.Tensor], given_names: Collection[str]) -> tuple[Tensors, Tensors]:
    """The given tensors that the targets come from, and those to be computed on the way, each after its operands."""
    given: Values = {}
    computed: Values = {}
    stack = [source(target) for target in targets]
    while stack:
        tensor = stack.pop()
        if tensor.name in given_names:
            given[tensor.name] = tensor
        elif missing := [x for x in operands(tensor) if x.name not in given and x.name not in computed]:
            stack += [tensor, *missing]
        else:
            computed[tensor.name] = tensor
    return list(given.values()), list(computed.values())


def between_products(name: str, given: Tensors, targets: Tensors) -> Callable[[Tensors], Tensors]:
    """The function from `given` to `targets`, which are tensors of one traced graph, as products and programs.

    It goes in rounds: the products whose operands are there, and then a program for all that their results allow.
    A program computes again what it needs of earlier rounds, unless that is worth keeping or is a product's operand.
    """
    targets = [source(target) for target in targets]
    given_names = {tensor.name for tensor in given}
    _, computed = walk(targets, given_names)
    rounds = _rounds(computed)
    varying = _varying(given, computed)
    stored = {operand.name for product in filter(_runs_apart, computed) for operand in operands(product)}
    stored |= {tensor.name for tensor in computed if is_worth_keeping(tensor)}

    wanted = {target.name for target in targets}
    steps: list[tuple[Tensors, list[_Program]]] = []
    for number in reversed(range(max(rounds.values(), default=0) + 1)):
        of_round = [tensor for tensor in computed if rounds[tensor.name] == number]
        products = [tensor for tensor in of_round if _runs_apart(tensor)]
        there = given_names | {x.name for x in products} | {x for x in stored if rounds[x] < number}
        results = [x for x in of_round if x.name in wanted and x.name not in there]
        # What depends on no batch's shape, such as a weight in bfloat16, has a program that is compiled only once.
        parts = {
            f"{name} {number}": [x for x in results if x.name in varying],
            f"{name} {number} of weights": [x for x in results if x.name not in varying],
        }
        programs = [_Program(title, part, there) for title, part in parts.items() if part]
        wanted |= {tensor.name for program in programs for tensor in program.arguments}
        wanted |= {operand.name for product in products for operand in operands(product)}
        steps.insert(0, (products, programs))

    def function(arguments: Tensors) -> Tensors:
        values = _named(given, arguments)
        for products, programs in steps:
            for product in products:
                [values[product.name]] = copy_op(product.op, [values[x.name] for x in operands(product)])
            # Or else a product that nothing waits for, such as a weight's gradient, could hold its operands for long.
            with tf.control_dependencies([values[product.name] for product in products]):
                for program in programs:
                    values |= program(values)
        return [values[target.name] for target in targets]

    return function


def _rounds(computed: Tensors) -> dict[str, int]:
    """For each tensor, the most products that run apart on any way to it."""
    rounds: dict[str, int] = collections.defaultdict(int)
    for tensor in computed:
        rounds[tensor.name] = max((rounds[x.name] for x in operands(tensor)), default=0) + _runs_apart(tensor)
    return rounds


def _varying(given: Tensors, computed: Tensors) -> set[str]:
    """The tensors whose program must be compiled again for each shape of a batch."""
    varying = {x.name for x in given if not (x.shape.is_fully_defined() and x.dtype.is_floating)}
    for tensor in computed:
        inherits = not _runs_apart(tensor) and any(operand.name in varying for operand in operands(tensor))
        if inherits or not tensor.shape.is_fully_defined():
            varying.add(tensor.name)
    return varying


class _Program:
    """The XLA program that gives `results` from those of the tensors that are `there` which it needs."""

    def __init__(self, name: str, results: Tensors, there: Collection[str]) -> None:
        self.arguments, computed = walk(results, there)
        self._results = results
        names = {result.name for result in results}

        def program(*arguments: tf.Tensor) -> Tensors:
            values = _named(self.arguments, arguments)
            for tensor in computed:
                if tensor.name not in values:
                    values |= _named(tensor.op.outputs, _in_program(tensor, values))
                if tensor.name in names:
                    values[tensor.name] = _rounded(values[tensor.name], tensor.dtype)
            return [values[result.name] for result in results]

        self._compiled = compiled(program, name).get_concrete_function(*specs_of(self.arguments))

    def __call__(self, values: Values) -> Values:
        return _named(self._results, self._compiled(*(values[argument.name] for argument in self.arguments)))


def specs_of(tensors: Any) -> Any:
    return tf.nest.map_structure(lambda x: tf.TensorSpec(x.shape, x.dtype), tensors)


def _named(tensors: Sequence[tf.Tensor], values: Sequence[tf.Tensor]) -> Values:
    return {tensor.name: value for tensor, value in zip(tensors, values, strict=True)}


def _in_program(tensor: tf.Tensor, values: Values) -> Tensors:
    """The results of a tensor's op, in the form that XLA runs fastest.

    Float32 stands in for bfloat16 where the op allows that. A CPU has no other arithmetic, and XLA would round after
    every op, which takes longer than the op does.
    """
    attributes = tensor.op.node_def.attr
    widened = [name for name in _TYPES if name in attributes and attributes[name].type == _BFLOAT16]
    inputs = [
        tf.cast(values[x.name], tf.float32 if widened and x.dtype == tf.bfloat16 else x.dtype) for x in operands(tensor)
    ]
    if is_product(tensor) and [attributes[name].b for name in _PRODUCTS[tensor.op.type]] == [True, False]:
        return [transposed_product(*inputs)]
    return copy_op(tensor.op, inputs, dict.fromkeys(widened, tf.float32))


def _rounded(x: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """`tf.cast(x, dtype)` from float32 to bfloat16, in integers. XLA's own cast halves the width of its vectors."""
    if x.dtype == dtype:
        return x
    bits = tf.bitcast(x, tf.uint32)
    is_odd = tf.bitwise.right_shift(bits, np.uint32(16)) & np.uint32(1)
    nearest = tf.where(tf.math.is_nan(x), np.uint32(0x7FC00000), bits + np.uint32(0x7FFF) + is_odd)
    return tf.bitcast(tf.cast(tf.bitwise.right_shift(nearest, np.uint32(16)), tf.uint16), tf.bfloat16)
