"""The only module that uses private names of TensorFlow."""

import collections
import contextlib
import itertools
import os
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.eager.polymorphic_function import concrete_function
from tensorflow.python.framework import config  # The public API can only switch determinism on.

_PREFIX = "tfbert_"
_numbers = collections.defaultdict[str, "itertools.count[int]"](itertools.count)
_usual_name = concrete_function._inference_name


def compiled(function: Callable[..., Any], name: str) -> Any:
    """`tf.function(function, jit_compile=True)`. Its traces are numbered among those of the same `name` alone."""

    def named(*arguments: Any) -> Any:
        return function(*arguments)

    named.__name__ = _PREFIX + name.replace(" ", "_").replace("-", "_")
    return tf.function(named, jit_compile=True, autograph=False)


def _trace_name(name: str) -> str:
    """The cache goes by this name. TensorFlow's has a number that counts all tensors so far, and so never recurs."""
    return f"__inference_{name}_{next(_numbers[name])}" if name.startswith(_PREFIX) else _usual_name(name)


concrete_function._inference_name = _trace_name


_XLA_FLAG = "--xla_gpu_deterministic_ops=true"


def fix_arithmetic() -> None:
    """For the rest of the process: no TF32, and XLA neither adds atomically nor chooses kernels by timing them.

    XLA reads its flags once, so call this before any op runs.
    """
    tf.config.experimental.enable_tensor_float_32_execution(False)
    if _XLA_FLAG not in (flags := os.environ.get("XLA_FLAGS", "")):
        os.environ["XLA_FLAGS"] = f"{flags} {_XLA_FLAG}".strip()


@contextlib.contextmanager
def deterministic_ops(enabled: bool = True) -> Iterator[None]:
    """TensorFlow's switch, for its own kernels and for what XLA compiles meanwhile.

    It must be off for work on texts and answers: ragged tensors count with Bincount, which then raises on a GPU.
    """
    before = config.is_op_determinism_enabled()
    _switch(enabled)
    try:
        yield
    finally:
        _switch(before)


def _switch(enabled: bool) -> None:
    (config.enable_op_determinism if enabled else config.disable_op_determinism)()
