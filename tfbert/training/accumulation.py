"""The first part of a step: one rank's gradient, summed over its micro-batches one at a time."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, Self

import keras
import tensorflow as tf

from tfbert.backends import Backend
from tfbert.data.groups import OF_BATCH
from tfbert.distributed import Communicator
from tfbert.distributed.buckets import TableGradient
from tfbert.training.look_ups import LookUps
from tfbert.training.objective import Batch, CoupledObjective, Objective

Tensors = list[tf.Tensor]
Parts = list[tf.Tensor | TableGradient]

INITIAL_SCALE = 2.0**15
GROWTH_INTERVAL = 2000


class BatchTotals(NamedTuple):
    """The size of a whole batch, over all ranks and micro-batches."""

    tokens: tf.Tensor
    positions: tf.Tensor  # The places that the encoder computes: tokens and padding.
    sequences: tf.Tensor
    terms: list[str]  # The names of the loss terms.
    labels: tf.Tensor  # [terms]

    @classmethod
    def of(cls, data: Batch, objective: Objective, communicator: Communicator) -> Self:
        """Totals the ranks' shares by a small allreduce, which only the loss waits for, and not the forward pass."""
        labels = objective.count_labels(data)
        terms = sorted(labels)
        mask = tf.cast(data["attention_mask"], tf.int64)
        own = [
            tf.reduce_sum(mask),
            tf.size(data.get("packed_tokens", mask)),
            tf.math.count_nonzero(data["example_id"] >= 0),
            *(labels[term] for term in terms),
        ]
        totals = communicator.total(tf.stack([tf.cast(count, tf.int64) for count in own]))
        tokens, positions, sequences = tf.unstack(totals[:3])
        return cls(tokens, positions, sequences, terms, totals[3:])

    def logs(self) -> dict[str, tf.Tensor]:
        padding = 1 - self.tokens / self.positions
        return {"tokens": self.tokens, "sequences": self.sequences, "padding_fraction": padding}


class Gradient(NamedTuple):
    """The loss terms of a batch, and the gradient of their sum."""

    terms: list[str]
    losses: tf.Tensor  # [terms]
    tensors: Parts  # Float32, one for each trainable weight. Once the ranks have added theirs up, all are dense.

    @property
    def loss(self) -> tf.Tensor:
        return tf.reduce_sum(self.losses)

    def logs(self) -> dict[str, tf.Tensor]:
        return {"loss": self.loss} | {f"{term}_loss": self.losses[index] for index, term in enumerate(self.terms)}


class LossScale(keras.layers.Layer):
    """A factor on the loss that keeps small float16 gradients from vanishing.

    It halves after an overflow, and doubles after `GROWTH_INTERVAL` updates without one.
    """

    def __init__(self) -> None:
        super().__init__(name="loss_scale", dtype="float32")
        initial = keras.initializers.Constant(INITIAL_SCALE)
        self.scale = self.add_weight(shape=(), initializer=initial, trainable=False, name="scale")
        self.calm_steps = self.add_weight(shape=(), initializer="zeros", trainable=False, name="calm_steps")
        self.built = True

    def update(self, finite: tf.Tensor, counts: tf.Tensor | bool = True) -> None:
        """Follows a step whose gradient was `finite` or not. Only a step that `counts` brings growth nearer."""
        calm_steps = tf.where(finite, self.calm_steps + tf.cast(counts, tf.float32), 0.0)
        grows = calm_steps >= GROWTH_INTERVAL
        factor = tf.where(finite, tf.where(grows, 2.0, 1.0), 0.5)
        self.scale.assign(tf.maximum(self.scale * factor, 1.0))
        self.calm_steps.assign(tf.where(grows, 0.0, calm_steps))


@dataclasses.dataclass(frozen=True, eq=False)
class Accumulator:
    """Accumulates the gradient of a loss that is a sum over labels, and so over micro-batches."""

    objective: Objective
    communicator: Communicator
    backend: Backend
    loss_scale: LossScale | None

    def sum(self, data: Batch, counts: BatchTotals) -> Gradient:
        """This rank's part, such that the sum of all ranks' parts is the whole batch's loss and gradient."""

        def micro_step(batch: Batch, term_weights: tf.Tensor) -> Parts:
            scale = self._scale()
            look_ups = LookUps(self.objective.trainable_weights)
            self.backend.on_look_up = look_ups.note if self.communicator.overlaps else None
            with tf.GradientTape() as tape:
                sums = self.objective.sum_losses(batch, training=True).sums
                losses = tf.stack([sums[term] for term in counts.terms]) * term_weights
                scaled_loss = tf.reduce_sum(losses) * scale
            self.backend.on_look_up = None
            gradients = look_ups.gradients(lambda: _dense_gradients(tape, scaled_loss, self._variables()))
            return [losses, *self._unscaled(gradients, scale)]

        term_weights = tf.math.divide_no_nan(1.0, tf.cast(counts.labels, tf.float32))  # With no labels, a term is 0.
        step = self.backend.compile(micro_step)
        shapes = [tf.TensorShape([len(counts.terms)]), *(variable.shape for variable in self._variables())]
        losses, *tensors = _sum_over_micro_batches(
            lambda batch: step(batch, term_weights), data, shapes, last_apart=self.communicator.overlaps
        )
        return Gradient(counts.terms, losses, tensors)

    def _variables(self) -> list[tf.Variable]:
        return [variable.value for variable in self.objective.trainable_weights]

    def _scale(self) -> tf.Tensor | float:
        return 1.0 if self.loss_scale is None else tf.identity(self.loss_scale.scale)

    def _unscaled(self, gradients: Parts, scale: tf.Tensor | float) -> Parts:
        if self.loss_scale is None:
            return gradients
        return tf.nest.map_structure(lambda x: x * (1 / scale) if x.dtype.is_floating else x, gradients)


def _sum_over_micro_batches(
    step: Callable[[Batch], Parts], data: Batch, shapes: list[tf.TensorShape], last_apart: bool
) -> Parts:
    """The sums of what `step` gives, which has these `shapes`.

    A loop gives all its results at once. With the `last_apart` from it, each sum comes as soon as its last term does.
    """
    example_ids = data["example_id"]  # [micro-batches, rows], and -1 for filler.
    if example_ids.shape[0] == 1:
        return step(_micro_batch(data, 0))
    # Micro-batches of filler at the end are left out. Two always run, so that a rehearsal needs the sums' memory.
    numbers = tf.range(1, tf.shape(example_ids)[0] + 1)
    is_needed = tf.reduce_any(example_ids >= 0, 1) | (numbers <= 2)
    count = tf.reduce_max(tf.where(is_needed, numbers, 0))
    if not last_apart:
        sums = _sum_of_the_first(count, step, data, len(shapes))
        return [tf.ensure_shape(total, shape) for total, shape in zip(sums, shapes, strict=True)]
    if not tf.executing_eagerly():
        step = tf.function(step, autograph=False)  # One trace serves in the loop and after it.
    sums = _sum_of_the_first(count - 1, step, data, len(shapes))
    with tf.control_dependencies(sums):  # One micro-batch's activations at a time.
        last = step(_micro_batch(data, count - 1))
    return [_plus(part, total) for part, total in zip(last, sums, strict=True)]


def _sum_of_the_first(count: tf.Tensor, step: Callable[[Batch], Parts], data: Batch, results: int) -> Tensors:
    """The dense sums over so many micro-batches. For none, they are scalar zeros."""

    def add_next(index: tf.Tensor, sums: Tensors) -> tuple[tf.Tensor, Tensors]:
        new = [part.whole() if isinstance(part, TableGradient) else part for part in step(_micro_batch(data, index))]
        return index + 1, tf.cond(index > 0, lambda: _added(new, sums), lambda: new)

    # The sums start anew in every step and live in no variable, so a NaN cannot outlast its step.
    # They start as scalars, which take no memory beside the first gradient.
    return tf.while_loop(
        lambda index, _: index < count,
        add_next,
        (0, [tf.zeros([])] * results),
        shape_invariants=(tf.TensorShape([]), [tf.TensorShape(None)] * results),
        parallel_iterations=1,  # One micro-batch's activations at a time.
    )[1]


def _plus(part: tf.Tensor | TableGradient, total: tf.Tensor) -> tf.Tensor | TableGradient:
    if isinstance(part, TableGradient):
        return part._replace(dense=_plus(part.dense, total))
    return tf.ensure_shape(part + total, part.shape)


class CachedGradient(Accumulator):
    """Accumulates the exact gradient of a loss that compares the vectors of a whole batch (Gao et al., 2021).

    All ranks embed their micro-batches and share the vectors. Each takes the loss's gradient by the vectors, and runs
    its micro-batches again to carry that back to the weights. Dropout is a hash, so both passes drop alike. The first
    micro-batch is embedded last and keeps its activations, so it runs only once.
    """

    objective: CoupledObjective

    def sum(self, data: Batch, counts: BatchTotals) -> Gradient:
        """`data` is a share of `tfbert.data.groups.GroupedLayout`: a row's `slot` is its place in the whole batch."""
        whole = {name.removeprefix(OF_BATCH): values[0] for name, values in data.items() if name.startswith(OF_BATCH)}
        rows = {name: values for name, values in data.items() if not name.startswith(OF_BATCH)}
        groups, width = whole["has_text"].shape
        count = tf.shape(rows["slot"])[0]
        slots = rows["slot"] + 1  # Filler has slot -1, and so goes to a spare row 0.
        variables = self._variables()
        scale = self._scale()

        @self.backend.compile
        def embed(batch: Batch) -> tf.Tensor:
            return self.objective(batch, training=True)

        def embed_next(index: tf.Tensor, tables: Tensors) -> Tensors:
            return [tf.tensor_scatter_nd_update(tables[0], slots[index][:, None], embed(_micro_batch(rows, index)))]

        # 1. Every rank gets the vectors of all.
        [table] = _after_the_first(embed_next, [tf.zeros([groups * width + 1, self.objective.dimensions])], count)
        with tf.control_dependencies([table]):  # One micro-batch's activations at a time.
            first = tf.nest.map_structure(tf.identity, _micro_batch(rows, 0))
        with tf.GradientTape() as first_tape:
            first_vectors = embed(first)
        table = tf.tensor_scatter_nd_update(table, slots[0][:, None], first_vectors)
        with tf.control_dependencies([counts.tokens]):  # One wait at a time.
            vectors = self.communicator.assemble(table[1:])

        # 2. The loss, and its gradient by the vectors.
        losses, by_vectors = self.objective.losses_and_gradient(tf.reshape(vectors, [groups, width, -1]), whole)
        by_slot = tf.pad(tf.reshape(by_vectors, vectors.shape) * scale, [[1, 0], [0, 0]])

        # 3. That gradient goes back through each micro-batch to the weights.
        def add_next(index: tf.Tensor, sums: Tensors) -> Tensors:
            with tf.GradientTape() as tape:
                again = embed(_micro_batch(rows, index))
            return _added(_dense_gradients(tape, again, variables, tf.gather(by_slot, slots[index])), sums)

        of_first = _dense_gradients(first_tape, first_vectors, variables, tf.gather(by_slot, slots[0]))
        sums = _after_the_first(add_next, of_first, count)
        own_losses = tf.stack(list(losses.values())) / self.communicator.size  # Every rank has found the whole loss.
        return Gradient(list(losses), own_losses, self._unscaled(sums, scale))


def _after_the_first(step: Callable[[tf.Tensor, Tensors], Tensors], start: Tensors, count: tf.Tensor) -> Tensors:
    """Folds `step` over micro-batches 1 to `count`, once `start` has been computed."""

    def body(index: tf.Tensor, so_far: Tensors) -> tuple[tf.Tensor, Tensors]:
        return index + 1, [tf.ensure_shape(new, old.shape) for new, old in zip(step(index, so_far), start, strict=True)]

    with tf.control_dependencies(start):
        first = tf.identity(1)
    return tf.while_loop(lambda index, _: index < count, body, (first, start), parallel_iterations=1)[1]


def _micro_batch(data: Batch, index: tf.Tensor | int) -> Batch:
    return {name: values[index] for name, values in data.items()}


def _added(new: Tensors, sums: Tensors) -> Tensors:
    return [term + total for term, total in zip(new, sums, strict=True)]


def _dense_gradients(
    tape: tf.GradientTape, target: tf.Tensor, variables: list[tf.Variable], upstream: tf.Tensor | None = None
) -> Tensors:
    """Gradients that are dense for embeddings too. Sparse ones would be gathered over ranks rather than summed."""
    gradients = tape.gradient(target, variables, upstream, unconnected_gradients="zero")
    return [
        tf.ensure_shape(tf.convert_to_tensor(gradient), variable.shape)
        for gradient, variable in zip(gradients, variables, strict=True)
    ]
