"""Matrix products, with a backward pass that suits XLA on a CPU."""

from collections.abc import Callable

import tensorflow as tf
from tensorflow.compiler.tf2xla.ops import gen_xla_ops

from tfbert.modeling.stages import is_staged, kept


def for_cpu() -> bool:
    return not tf.config.get_visible_devices("GPU")


def in_xla() -> bool:
    """Whether the graph that is being traced will be compiled."""
    return not tf.executing_eagerly() and tf.__internal__.get_enclosing_xla_context() is not None


def barrier(*tensors: tf.Tensor) -> list[tf.Tensor]:
    """The same tensors, but XLA cannot look through to where they came from. It exists only `in_xla`."""
    return gen_xla_ops.xla_optimization_barrier(list(tensors))


def look_up(table: tf.Tensor, ids: tf.Tensor) -> tf.Tensor:
    """A variable that is looked up directly is copied at each read from then on, and stages read all of it."""
    return tf.gather(tf.convert_to_tensor(table) if is_staged() else table, ids)


def product(x: tf.Tensor, y: tf.Tensor, transpose_y: bool, widens: bool) -> tf.Tensor:
    """`tf.matmul(x, y, transpose_b=transpose_y)`. It `widens` if the result has more columns than `x`.

    The gradient of y is a product whose left operand is transposed, and XLA's fast kernels for a CPU take none such.
    So the narrower operand is transposed for real, behind a barrier that keeps XLA from folding that back in.
    """
    if not in_xla() or not for_cpu():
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
    return kept(result) if y.shape.rank == 2 else result  # Attention's scores are too many to keep.


def _transposed(x: tf.Tensor) -> tf.Tensor:
    """It passes the barrier flat. As a matrix in bfloat16, it would have its product compiled in float32."""
    x = tf.linalg.matrix_transpose(x)
    return tf.reshape(barrier(tf.reshape(x, [-1]))[0], tf.shape(x))
