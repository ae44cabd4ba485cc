"""One Keras step is one optimizer update: accumulate, allreduce, clip, apply."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tfbert.distributed import Communicator, LocalCommunicator
from tfbert.modeling.dropout import fold
from tfbert.modeling.encoder import Encoder
from tfbert.modeling.products import for_cpu
from tfbert.modeling.stages import in_stages
from tfbert.optimizers import AdamW, Muon
from tfbert.tf_internals import compiled
from tfbert.training.cached_gradient import cached_gradient
from tfbert.training.keras_loop import KerasLoop, Logs
from tfbert.training.loss_scale import LossScale
from tfbert.training.objective import Batch, CoupledObjective, Objective
from tfbert.training.shared_muon import assign_matrices, shared_directions

Tensors = list[tf.Tensor]
Directions = dict[int, tf.Tensor]  # Those of Muon's matrices, by their place among the trainable weights.


class Trainer(KerasLoop):
    """Trains an Objective with `compile()` and `fit()`, on batches from `tfbert.data.make_dataset`.

    The gradient is that of the mean loss over the whole batch, however the batch is split over ranks and
    micro-batches.

    Args:
        objective: The model, with its variables made.
        communicator: Reaches the other ranks. By default there are none.
        max_grad_norm: The global norm to which the gradient is clipped; 0 does not clip.
        seed: Decides dropout.
        xla: Whether to compile the micro-batch and the update. On a CPU, an objective with an `encoder` of ours is
            compiled in stages, and what it computes outside that encoder and our heads runs as a plain graph.
    """

    _matrix_owners: tuple[tuple[int, int], ...] = ()  # The rank that works out each of Muon's directions, if shared.

    def __init__(
        self,
        objective: Objective,
        communicator: Communicator | None = None,
        max_grad_norm: float = 1.0,
        seed: int = 0,
        xla: bool = True,
    ) -> None:
        super().__init__(objective, communicator or LocalCommunicator())
        self.max_grad_norm, self.seed, self.xla = max_grad_norm, seed, xla
        self.loss_scale = LossScale() if objective.compute_dtype == "float16" else None
        # Unlike the optimizer's `iterations`, this also counts updates that were skipped. int64 can live on a GPU.
        self.steps_done = self.add_weight(shape=(), initializer="zeros", dtype="int64", trainable=False, name="steps")
        self.built = True

    def train_step(self, data: Batch) -> Logs:
        """Takes this rank's share of one update, with features of shape [micro-batches, rows, ...]."""
        gradients, logs = self.compute_gradients(data)
        logs["learning_rate"] = tf.cast(self.optimizer.learning_rate, tf.float32)
        # From here on every rank holds the same numbers, so all take the same branch.
        norm = (tf.linalg.global_norm if self.is_staged else self._compiled(tf.linalg.global_norm))(gradients)
        finite = tf.math.is_finite(norm) & tf.math.is_finite(logs["loss"])
        real = logs["sequences"] > 0  # A rehearsal has none, and changes nothing.
        by_shape = self.is_staged and isinstance(self.optimizer, AdamW) and self.optimizer.takes_gradients_as_given
        apply = self._apply_by_shape if by_shape else self._compiled(self._clip_and_apply)
        directions = self._shared_directions(gradients, norm)
        applied = tf.cond(finite & real, lambda: apply(gradients, norm, directions), lambda: tf.constant(False))
        if self.loss_scale is not None:
            logs["loss_scale"] = tf.identity(self.loss_scale.scale)
            self.loss_scale.update(finite | ~real, counts=real)
        with tf.control_dependencies([applied]):  # A step that loses a rank must leave everything as it was.
            self.steps_done.assign_add(tf.cast(real, tf.int64))
        return logs | {"grad_norm": norm, "skipped": tf.cast(~applied, tf.float32)}

    def compute_gradients(self, data: Batch) -> tuple[Tensors, Logs]:
        """The raw gradient of the whole batch's loss, for each of `objective.trainable_weights`, and the losses."""
        # Terms have different numbers of labels and share one backward pass, so their counts are needed first.
        labels = self.objective.count_labels(data)
        terms = sorted(labels)
        mask = tf.cast(data["attention_mask"], tf.int64)
        computed = tf.size(data.get("packed_tokens", mask))
        local = [tf.reduce_sum(mask), computed, tf.math.count_nonzero(data["example_id"] >= 0)]
        totals = self.communicator.total(
            tf.stack([tf.cast(count, tf.int64) for count in [*local, *(labels[term] for term in terms)]])
        )
        tokens, positions, sequences = tf.unstack(totals[:3])
        weights = tf.math.divide_no_nan(1.0, tf.cast(totals[3:], tf.float32))  # A term with no labels weighs 0.

        keys = fold(fold(self.seed, self.steps_done), data["example_id"])
        data = {**data, "dropout_key": keys}
        if isinstance(self.objective, CoupledObjective):
            with tf.control_dependencies([totals]):  # One collective at a time.
                data["dropout_key"] = tf.identity(keys)
            terms, sums = self._through_vectors(self.objective, data)
        else:
            sums = self._accumulate(data, terms, weights)
        losses, *gradients = self.communicator.average(sums)
        logs = {f"{term}_loss": losses[index] for index, term in enumerate(terms)}
        logs |= {"tokens": tokens, "sequences": sequences, "padding_fraction": 1 - tokens / positions}
        return gradients, {"loss": tf.reduce_sum(losses), **logs}

    def _through_vectors(self, objective: CoupledObjective, data: Batch) -> tuple[list[str], Tensors]:
        """The terms' names, and what `_accumulate` gives."""

        def embed(batch: Batch) -> tf.Tensor:
            return objective(batch, training=True)

        scale = 1.0 if self.loss_scale is None else tf.identity(self.loss_scale.scale)
        with in_stages() if self.is_staged else contextlib.nullcontext():
            graph = embed if self.is_staged or not self.xla else self._compiled(embed)
            losses, gradients = cached_gradient(objective, graph, data, self.communicator, scale)
        factor = self.communicator.size / scale  # Every rank has the whole loss, but only a part of its gradient.
        return [*losses], [tf.stack([*losses.values()]), *(gradient * factor for gradient in gradients)]

    def _accumulate(self, data: Batch, terms: Sequence[str], weights: tf.Tensor) -> Tensors:
        """The weighted loss terms, and then their gradients, summed over this rank's micro-batches."""
        variables = [variable.value for variable in self.objective.trainable_weights]

        def micro_step(batch: Batch, weights: tf.Tensor) -> Tensors:
            scale = 1.0 if self.loss_scale is None else tf.identity(self.loss_scale.scale)
            with tf.GradientTape() as tape:
                sums = self.objective.sum_losses(batch, training=True).sums
                losses = tf.stack([sums[term] for term in terms]) * weights
                scaled = tf.reduce_sum(losses) * scale
            gradients = tape.gradient(scaled, variables, unconnected_gradients="zero")
            # Dense, also for embeddings: sparse gradients would be gathered over ranks rather than summed.
            # Times the number of ranks, which their average takes out again. That comes after the backward pass, so
            # that float16 overflows alike on any number of them.
            ranks = float(self.communicator.size)
            gradients = [*map(tf.convert_to_tensor, gradients)]
            if self.loss_scale is not None or ranks > 1:
                gradients = [gradient * (ranks / scale) for gradient in gradients]
            return [losses * ranks, *gradients]

        step = in_stages()(micro_step) if self.is_staged else self._compiled(micro_step)

        def sums_of(index: tf.Tensor | int) -> Tensors:
            return step({name: values[index] for name, values in data.items()}, weights)

        if data["example_id"].shape[0] == 1:
            return sums_of(0)
        # Micro-batches of filler at the end are left out. Two always run, so that a rehearsal needs the sums' memory.
        numbers = tf.range(1, tf.shape(data["example_id"])[0] + 1)
        count = tf.reduce_max(tf.where(tf.reduce_any(data["example_id"] >= 0, 1) | (numbers <= 2), numbers, 0))
        # The sums start from zero in every step and live in no variable, so a NaN cannot outlast its step.
        # They start as scalars, which take no memory beside the first gradient.

        def add_next(index: tf.Tensor, so_far: Tensors) -> tuple[tf.Tensor, Tensors]:
            new = sums_of(index)
            return index + 1, tf.cond(index > 0, lambda: [*map(tf.add, new, so_far)], lambda: new)

        shapes = [tf.TensorShape([len(terms)]), *(variable.shape for variable in variables)]
        _, sums = tf.while_loop(
            lambda index, _: index < count,
            add_next,
            (0, [tf.zeros([])] * len(shapes)),
            shape_invariants=(tf.TensorShape([]), [tf.TensorShape(None)] * len(shapes)),
            parallel_iterations=1,  # One micro-batch's activations at a time.
        )
        return [tf.ensure_shape(total, shape) for total, shape in zip(sums, shapes, strict=True)]

    def _before_first_step(self) -> None:
        self._matrix_owners = ()
        if isinstance(muon := self.optimizer, Muon) and muon.takes_gradients_as_given and self.communicator.size > 1:
            self._matrix_owners = (*assign_matrices(muon, self.objective.trainable_weights, self.communicator).items(),)

    def _shared_directions(self, gradients: Tensors, norm: tf.Tensor) -> Directions:
        """They come before the update, which cannot communicate and must be made whole or not at all."""
        if not (owners := dict(self._matrix_owners)):
            return {}
        variables, scale = self.objective.trainable_weights, self._clipping_factor(norm)
        return shared_directions(self.optimizer, variables, gradients, scale, owners, self.communicator, self._compiled)

    def _clip_and_apply(self, gradients: Tensors, norm: tf.Tensor, directions: Directions) -> tf.Tensor:
        if self.max_grad_norm:
            factor = self._clipping_factor(norm)
            gradients = [gradient * factor for gradient in gradients]
        return self._apply(gradients, directions)

    def _apply_by_shape(self, gradients: Tensors, norm: tf.Tensor, directions: Directions) -> tf.Tensor:
        with self.optimizer.compiling_by_shape(self._clipping_factor(norm)):
            return self._apply(gradients, directions)

    def _apply(self, gradients: Tensors, directions: Directions) -> tf.Tensor:
        with self.optimizer.taking_directions(directions) if directions else contextlib.nullcontext():
            self.optimizer.apply(gradients, self.objective.trainable_weights)
        return tf.constant(True)

    def _clipping_factor(self, norm: tf.Tensor) -> tf.Tensor:
        return self.max_grad_norm / tf.maximum(norm, self.max_grad_norm) if self.max_grad_norm else tf.ones([])

    @property
    def is_staged(self) -> bool:
        """A GPU is fastest with a micro-batch as one program. A CPU starts sooner with parts, and in less memory."""
        has_encoder = isinstance(getattr(self.objective, "encoder", None), Encoder)
        return self.xla and for_cpu() and has_encoder and not tf.config.functions_run_eagerly()

    def _compiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return compiled(function, function.__name__) if self.xla else tf.function(function, autograph=False)
