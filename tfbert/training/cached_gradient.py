"""The exact gradient of a loss that compares the vectors of a whole batch, in the memory of one micro-batch.

All ranks embed their micro-batches and share the vectors. Each takes the loss's gradient by the vectors, and runs its
micro-batches again to carry that back to the weights (Gao et al., 2021). Dropout is a hash of the step and the text, so
both passes drop alike. The first micro-batch is embedded last and keeps its activations, so it runs only once.
"""

from collections.abc import Callable, Sequence

import tensorflow as tf

from tfbert.data.groups import OF_BATCH
from tfbert.distributed import Communicator
from tfbert.training.objective import Batch, CoupledObjective

Tensors = list[tf.Tensor]


def cached_gradient(
    objective: CoupledObjective,
    embed: Callable[[Batch], tf.Tensor],
    data: Batch,
    communicator: Communicator,
    loss_scale: tf.Tensor | float,
) -> tuple[dict[str, tf.Tensor], Tensors]:
    """The whole batch's loss terms, and this rank's part of their scaled gradient.

    `embed` is the objective's, as a graph. `data` is a share of `tfbert.data.groups.GroupedLayout`.
    """
    variables = [variable.value for variable in objective.trainable_weights]
    whole = {name.removeprefix(OF_BATCH): values[0] for name, values in data.items() if name.startswith(OF_BATCH)}
    rows = {name: values for name, values in data.items() if not name.startswith(OF_BATCH)}
    groups, width = whole["has_text"].shape
    count = tf.shape(rows["slot"])[0]

    def micro_batch(index: tf.Tensor | int) -> Batch:
        return {name: values[index] for name, values in rows.items()}

    def with_vectors(so_far: tf.Tensor, index: tf.Tensor | int, vectors: tf.Tensor) -> tf.Tensor:
        """Row 0 takes the filler's."""
        return tf.tensor_scatter_nd_update(so_far, rows["slot"][index][:, None] + 1, vectors)

    def embed_next(index: tf.Tensor, so_far: Tensors) -> Tensors:
        return [with_vectors(so_far[0], index, embed(micro_batch(index)))]

    [mine] = _after_the_first(embed_next, [tf.zeros([groups * width + 1, objective.dimensions])], count)
    with tf.control_dependencies([mine]):  # One micro-batch's activations at a time.
        first = tf.nest.map_structure(tf.identity, micro_batch(0))
    with tf.GradientTape() as first_tape:
        first_vectors = embed(first)
    vectors = communicator.assemble(with_vectors(mine, 0, first_vectors)[1:])

    losses, by_vectors = objective.losses_and_gradient(tf.reshape(vectors, [groups, width, -1]), whole)
    by_slot = tf.pad(tf.reshape(by_vectors, vectors.shape) * loss_scale, [[1, 0], [0, 0]])

    def by_weights(tape: tf.GradientTape, own: tf.Tensor, index: tf.Tensor | int) -> Tensors:
        upstream = tf.gather(by_slot, rows["slot"][index] + 1)
        return [*map(tf.convert_to_tensor, tape.gradient(own, variables, upstream, unconnected_gradients="zero"))]

    def add_next(index: tf.Tensor, so_far: Tensors) -> Tensors:
        with tf.GradientTape() as tape:
            again = embed(micro_batch(index))
        return [*map(tf.add, by_weights(tape, again, index), so_far)]

    return losses, _after_the_first(add_next, by_weights(first_tape, first_vectors, 0), count)


def _after_the_first(
    step: Callable[[tf.Tensor, Tensors], Tensors], start: Sequence[tf.Tensor], count: tf.Tensor
) -> Tensors:
    def body(index: tf.Tensor, so_far: Tensors) -> tuple[tf.Tensor, Tensors]:
        return index + 1, [tf.ensure_shape(new, old.shape) for new, old in zip(step(index, so_far), start, strict=True)]

    with tf.control_dependencies(start):
        first = tf.identity(1)
    return tf.while_loop(lambda index, _: index < count, body, (first, list(start)), parallel_iterations=1)[1]
