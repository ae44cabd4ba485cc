"""All that tfbert needs of TensorFlow, Keras and TensorBoard beyond their public interfaces.

A new release may move any of these names, and `tests/training/test_tf_internals.py` then says which. Importing this
module changes nothing in TensorFlow.
"""

import collections
import contextlib
import functools
import math
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any, BinaryIO

import keras
import tensorflow as tf
from tensorboard.summary.writer.record_writer import RecordWriter
from tensorflow.compiler.tf2xla.ops import gen_xla_ops
from tensorflow.core.protobuf import saved_model_pb2
from tensorflow.python.eager import context
from tensorflow.python.eager.polymorphic_function import concrete_function
from tensorflow.python.framework import config

_PREFIX = "tfbert_"
_DETERMINISTIC_XLA = "--xla_gpu_deterministic_ops=true"


def compiled(function: Callable[..., Any], name: str | None = None) -> Any:
    """`tf.function(function, jit_compile=True)`, which XLA's cache on disk finds again in another process."""
    _number_traces_by_name()

    def named(*arguments: Any) -> Any:
        return function(*arguments)

    named.__name__ = _PREFIX + (name or function.__name__).replace(" ", "_").replace("-", "_")
    return tf.function(named, jit_compile=True, autograph=False)


@functools.cache
def _number_traces_by_name() -> None:
    """Patches TensorFlow, once, to number each of our traces among those of the same name alone.

    XLA's cache goes by a trace's name, whose usual number counts all tensors so far and so never recurs.
    """
    usual_name = concrete_function._inference_name
    traces = collections.Counter[str]()

    def trace_name(name: str) -> str:
        if not name.startswith(_PREFIX):
            return usual_name(name)
        traces[name] += 1
        return f"__inference_{name}_{traces[name] - 1}"

    concrete_function._inference_name = trace_name


def in_xla() -> bool:
    """Whether the graph that is being traced will be compiled by XLA."""
    return not tf.executing_eagerly() and tf.__internal__.get_enclosing_xla_context() is not None


def barrier(*tensors: tf.Tensor) -> list[tf.Tensor]:
    """The same tensors, but XLA cannot look through them to where they came from. It works only `in_xla`."""
    return gen_xla_ops.xla_optimization_barrier(list(tensors))


def transposed(x: tf.Tensor) -> tf.Tensor:
    """The transposed matrices, which XLA cannot fold into a product. On a CPU that would take a slow kernel."""
    if not in_xla():
        return tf.linalg.matrix_transpose(x)

    def opaque(x: tf.Tensor) -> tf.Tensor:
        # It passes the barrier flat. As a matrix in bfloat16, it would have its product compiled in float32.
        return tf.reshape(barrier(tf.reshape(x, [-1]))[0], tf.shape(x))

    return opaque(tf.linalg.matrix_transpose(opaque(x)))


def transposed_product(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    """`tf.matmul(x, y, transpose_a=True)`, which XLA has no fast kernel for on a CPU. It turns the narrower one."""
    if (x.shape[-1] or math.inf) <= (y.shape[-1] or math.inf):
        return tf.matmul(transposed(x), y)
    return transposed(tf.matmul(transposed(y), x))


def copy_op(op: tf.Operation, inputs: list[tf.Tensor], types: Mapping[str, tf.DType] = {}) -> list[tf.Tensor]:
    """The results of an op of another graph on new inputs, in the current trace. `types` replace its attributes."""
    graph = tf.compat.v1.get_default_graph()
    attributes = dict(op.node_def.attr)
    attributes |= {name: tf.compat.v1.AttrValue(type=dtype.as_datatype_enum) for name, dtype in types.items()}
    for attribute in attributes.values():
        if attribute.func.name:  # Such as a loop's body.
            graph._add_function_recursive(op.graph._get_function(attribute.func.name))
    copy = graph._create_op_internal(op.type, inputs, attrs=attributes)
    for new, old in zip(copy.outputs, op.outputs, strict=True):
        new.set_shape(old.shape)
    return list(copy.outputs)


def fix_arithmetic() -> None:
    """Turns off TF32, XLA's atomic additions and its choice of kernels by timing, for the rest of the process.

    It is half of --deterministic, which only a GPU needs. XLA reads its flags once, so call this before any op runs.
    """
    tf.config.experimental.enable_tensor_float_32_execution(False)
    flags = os.environ.get("XLA_FLAGS", "")
    if _DETERMINISTIC_XLA not in flags:
        os.environ["XLA_FLAGS"] = f"{flags} {_DETERMINISTIC_XLA}".strip()


def has_started() -> bool:
    """Whether any op or call of `tf.config` has made TensorFlow's context. XLA reads TF_XLA_FLAGS only then."""
    return context.context_safe() is not None


@contextlib.contextmanager
def deterministic_ops(enabled: bool = True) -> Iterator[None]:
    """Switches TensorFlow's deterministic kernels on or off for a while. Its public switch cannot turn them off.

    They must be off for work on texts and answers: ragged tensors count with Bincount, which then raises on a GPU.
    """
    switches = {True: config.enable_op_determinism, False: config.disable_op_determinism}
    before = config.is_op_determinism_enabled()
    switches[enabled]()
    try:
        yield
    finally:
        switches[before]()


def all_layers(model: keras.Layer) -> list[keras.Layer]:
    """A layer and all the layers within it, at any depth."""
    return model._flatten_layers()


def saved_graph(saved_model: bytes) -> tf.compat.v1.GraphDef:
    """The graph in the content of a saved_model.pb."""
    [meta_graph] = saved_model_pb2.SavedModel.FromString(saved_model).meta_graphs
    return meta_graph.graph_def


def record_writer(file: BinaryIO) -> RecordWriter:
    """A writer of TFRecords into a Python file, so that a full disk is an ordinary OSError."""
    return RecordWriter(file)
