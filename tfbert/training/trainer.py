"""The training step: accumulate, average, clip, apply."""

from typing import NamedTuple

import keras
import tensorflow as tf

from tfbert.backends import Backend, Compiled, Staged, for_cpu
from tfbert.distributed import Communicator, LocalCommunicator
from tfbert.modeling.dropout import fold
from tfbert.modeling.encoder import Encoder
from tfbert.training.accumulation import Accumulator, BatchTotals, CachedGradient, Gradient, LossScale
from tfbert.training.keras_loop import KerasLoop, Logs
from tfbert.training.objective import Batch, CoupledObjective, Objective
from tfbert.training.update import choose_update


class Clipping(NamedTuple):
    """How a gradient is clipped. The update multiplies it by `factor`, which saves a pass over all its values."""

    norm: tf.Tensor
    factor: tf.Tensor


class Trainer(KerasLoop):
    """Trains an Objective with `compile()` and `fit()`, on batches from `tfbert.data.make_dataset`.

    One Keras step is one optimizer update. Its gradient is that of the mean loss over the whole batch, however the
    batch is split over ranks and micro-batches.

    Args:
        objective: The model, with its variables made.
        communicator: Reaches the other ranks. By default there are none.
        max_grad_norm: The global norm to which the gradient is clipped; 0 does not clip.
        seed: Decides dropout.
        xla: Whether to compile the micro-batch and the update. On a CPU, an objective with an `encoder` of ours is
            compiled in stages, and what it computes outside that encoder and our heads runs as a plain graph.
        longest: A bound on the length of a batch, which spares short texts the graph for long ones.
        scoring: The back end of `evaluate`, if not the plain one.
    """

    def __init__(
        self,
        objective: Objective,
        communicator: Communicator | None = None,
        max_grad_norm: float = 1.0,
        seed: int = 0,
        xla: bool = True,
        longest: int | None = None,
        scoring: Backend | None = None,
    ) -> None:
        super().__init__(objective, communicator or LocalCommunicator(), scoring or Backend(longest))
        self.max_grad_norm = max_grad_norm
        self.seed = seed
        self.xla = xla
        self.backend = _choose_backend(objective, xla, longest)
        self.loss_scale = LossScale() if objective.compute_dtype == "float16" else None
        accumulator = CachedGradient if isinstance(objective, CoupledObjective) else Accumulator
        self.accumulator = accumulator(objective, self.communicator, self.backend, self.loss_scale)
        # Unlike the optimizer's `iterations`, this also counts updates that were skipped. int64 can live on a GPU.
        self.steps_done = self.add_weight(shape=(), initializer="zeros", dtype="int64", trainable=False, name="steps")
        self.built = True

    def train_step(self, data: Batch) -> Logs:
        """Makes one update from this rank's share of a batch, whose features are [micro-batches, rows, ...]."""
        own_gradient, counts = self._accumulate(data)
        gradient = self._average(own_gradient)
        clipping = self._clip(gradient)
        outcome = self._apply(gradient, clipping, counts)
        return gradient.logs() | counts.logs() | outcome

    def _accumulate(self, data: Batch) -> tuple[Gradient, BatchTotals]:
        """Sums the gradient over this rank's micro-batches."""
        # A loss is a mean over the labels of the whole batch, so all ranks count theirs first.
        counts = BatchTotals.of(data, self.objective, self.communicator)
        # Dropout is a hash of the seed, the step and the example, and so the same on whichever rank that is.
        dropout_keys = fold(fold(self.seed, self.steps_done), data["example_id"])
        with self.backend.attached_to(self.objective):
            return self.accumulator.sum({**data, "dropout_key": dropout_keys}, counts), counts

    def _average(self, gradient: Gradient) -> Gradient:
        """Adds up the ranks' parts of the batch's mean. From here on, all ranks hold the same numbers.

        On CPUs, each bucket of tensors leaves as soon as the last micro-batch's backward pass has made it.
        """
        losses, *tensors = self.communicator.sum([gradient.losses, *gradient.tensors])
        return Gradient(gradient.terms, losses, tensors)

    def _clip(self, gradient: Gradient) -> Clipping:
        """Finds the factor that brings the gradient's global norm down to `max_grad_norm`."""
        norm = self.backend.compile(tf.linalg.global_norm)(gradient.tensors)
        if not self.max_grad_norm:
            return Clipping(norm, tf.ones([]))
        return Clipping(norm, self.max_grad_norm / tf.maximum(norm, self.max_grad_norm))

    def _apply(self, gradient: Gradient, clipping: Clipping, counts: BatchTotals) -> Logs:
        """Has the optimizer move the weights, unless the gradient is not finite, and counts the step."""
        logs = {"learning_rate": tf.cast(self.optimizer.learning_rate, tf.float32)}
        is_finite = tf.math.is_finite(clipping.norm) & tf.math.is_finite(gradient.loss)
        is_real = counts.sequences > 0  # A batch of filler alone, which tries out the memory, changes nothing.
        applied = self.update.apply(gradient.tensors, clipping.factor, only_if=is_finite & is_real)
        if self.loss_scale is not None:
            logs["loss_scale"] = tf.identity(self.loss_scale.scale)
            self.loss_scale.update(is_finite | ~is_real, counts=is_real)
        with tf.control_dependencies([applied]):  # A step that loses a rank must leave everything as it was.
            self.steps_done.assign_add(tf.cast(is_real, tf.int64))
        return logs | {"grad_norm": clipping.norm, "skipped": tf.cast(~applied, tf.float32)}

    def compute_gradients(self, data: Batch) -> tuple[list[tf.Tensor], Logs]:
        """The first half of a step: the raw gradient for each of `objective.trainable_weights`, and the losses."""
        own_gradient, counts = self._accumulate(data)
        gradient = self._average(own_gradient)
        return gradient.tensors, gradient.logs() | counts.logs()

    def compile(self, optimizer: keras.optimizers.Optimizer) -> None:
        """Takes an optimizer and makes its state. The losses come from the Objective."""
        super().compile(optimizer)
        self.update = choose_update(self.optimizer, self.objective.trainable_weights, self.xla, self.is_staged)

    def _before_first_step(self) -> None:
        self.update.divide_work(self.communicator)

    @property
    def is_staged(self) -> bool:
        return isinstance(self.backend, Staged)


def _choose_backend(objective: Objective, xla: bool, longest: int | None) -> Backend:
    """A GPU is fastest with a micro-batch as one program. A CPU starts sooner with stages, and in less memory."""
    if not xla or tf.config.functions_run_eagerly():
        return Backend(longest)
    if for_cpu() and isinstance(getattr(objective, "encoder", None), Encoder):
        return Staged(longest)
    return Compiled(longest)
