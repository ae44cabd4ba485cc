"""One Keras step is one optimizer update: accumulate, allreduce, clip, apply."""

import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tfbert.console import log
from tfbert.distributed import Communicator, LocalCommunicator
from tfbert.modeling.dropout import fold
from tfbert.resources import settle_allocator
from tfbert.training.evaluation import mean_scores, sum_scores
from tfbert.training.loss_scale import LossScale
from tfbert.training.objective import Batch, Objective

Tensors = list[tf.Tensor]
Logs = dict[str, tf.Tensor]


class StepCost(NamedTuple):
    """Where a step's time went on this rank."""

    input_seconds: float = 0.0  # Waiting for the batch.
    compute_seconds: float = 0.0
    communication_seconds: float = 0.0  # In collectives, and so also waiting for slower ranks.
    new_shapes: int = 0  # 1 if the batch's shape was met for the first time, so that it had to be compiled.


class Trainer(keras.Model):
    """Trains an Objective with `compile()` and `fit()`, on batches from `tfbert.data.make_dataset`.

    The gradient is that of the mean loss over the whole batch, however the batch is split over ranks and
    micro-batches.

    Args:
        objective: The model, with its variables made.
        communicator: Reaches the other ranks. By default there are none.
        max_grad_norm: The global norm to which the gradient is clipped; 0 does not clip.
        seed: Decides dropout.
        xla: Whether to compile the micro-batch and the update.

    Attributes:
        last_cost: Of the last step of `fit`.
    """

    train_function: Callable[..., Logs] | None
    test_function: Callable[..., Logs] | None

    def __init__(
        self,
        objective: Objective,
        communicator: Communicator | None = None,
        max_grad_norm: float = 1.0,
        seed: int = 0,
        xla: bool = True,
    ) -> None:
        super().__init__(name="trainer", dtype="float32")
        self.objective, self.communicator = objective, communicator or LocalCommunicator()
        self.max_grad_norm, self.seed, self.xla = max_grad_norm, seed, xla
        self.loss_scale = LossScale() if objective.compute_dtype == "float16" else None
        # Unlike the optimizer's `iterations`, this also counts updates that were skipped. int64 can live on a GPU.
        self.steps_done = self.add_weight(shape=(), initializer="zeros", dtype="int64", trainable=False, name="steps")
        self.last_cost = StepCost()
        self._forget_graphs()
        self.built = True

    def train_step(self, data: Batch) -> Logs:
        """Takes this rank's share of one update, with features of shape [micro-batches, rows, ...]."""
        gradients, logs = self.compute_gradients(data)
        logs["learning_rate"] = tf.cast(self.optimizer.learning_rate, tf.float32)
        # From here on every rank holds the same numbers, so all take the same branch.
        norm = self._compiled(tf.linalg.global_norm)(gradients)
        finite = tf.math.is_finite(norm) & tf.math.is_finite(logs["loss"])
        real = logs["sequences"] > 0  # A rehearsal has none, and changes nothing.
        apply = self._compiled(self._clip_and_apply)
        applied = tf.cond(finite & real, lambda: apply(gradients, norm), lambda: tf.constant(False))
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
        sums = self._accumulate({**data, "dropout_key": keys}, terms, weights)
        losses, *gradients = self.communicator.average(sums)
        logs = {f"{term}_loss": losses[index] for index, term in enumerate(terms)}
        logs |= {"tokens": tokens, "sequences": sequences, "padding_fraction": 1 - tokens / positions}
        return gradients, {"loss": tf.reduce_sum(losses), **logs}

    def _accumulate(self, data: Batch, terms: Sequence[str], weights: tf.Tensor) -> Tensors:
        """The weighted loss terms, and then their gradients, summed over this rank's micro-batches."""
        variables = [variable.value for variable in self.objective.trainable_weights]

        @self._compiled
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
            return [losses * ranks, *(tf.convert_to_tensor(gradient) * (ranks / scale) for gradient in gradients)]

        def sums_of(index: tf.Tensor | int) -> Tensors:
            return micro_step({name: values[index] for name, values in data.items()}, weights)

        if data["example_id"].shape[0] == 1:
            return sums_of(0)
        # Micro-batches of filler at the end are left out. Two always run, so that a rehearsal needs the sums' memory.
        numbers = tf.range(1, tf.shape(data["example_id"])[0] + 1)
        count = tf.reduce_max(tf.where(tf.reduce_any(data["example_id"] >= 0, 1) | (numbers <= 2), numbers, 0))
        # The sums start from zero in every step and live in no variable, so a NaN cannot outlast its step.
        # They start as scalars, which take no memory beside the first gradient.
        shapes = [tf.TensorShape([len(terms)]), *(variable.shape for variable in variables)]
        _, sums = tf.while_loop(
            lambda index, _: index < count,
            lambda index, so_far: (index + 1, [new + old for new, old in zip(sums_of(index), so_far, strict=True)]),
            (0, [tf.zeros([])] * len(shapes)),
            shape_invariants=(tf.TensorShape([]), [tf.TensorShape(None)] * len(shapes)),
            parallel_iterations=1,  # One micro-batch's activations at a time.
        )
        return [tf.ensure_shape(total, shape) for total, shape in zip(sums, shapes, strict=True)]

    def _clip_and_apply(self, gradients: Tensors, norm: tf.Tensor) -> tf.Tensor:
        if self.max_grad_norm:
            factor = self.max_grad_norm / tf.maximum(norm, self.max_grad_norm)
            gradients = [gradient * factor for gradient in gradients]
        self.optimizer.apply(gradients, self.objective.trainable_weights)
        return tf.constant(True)

    def _compiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return tf.function(function, jit_compile=self.xla, autograph=False)

    def compile(self, optimizer: keras.optimizers.Optimizer) -> None:
        """Takes an optimizer and makes its state. The losses come from the Objective."""
        # Keras would compile the whole step, and the allreduce cannot run inside XLA.
        super().compile(optimizer, jit_compile=False, auto_scale_loss=False)
        self._forget_graphs()
        if not self.objective.trainable_weights:
            raise ValueError("The objective has no variables yet. Build its layers in __init__, or call it once.")
        if not self.optimizer.built:
            self.optimizer.build(self.objective.trainable_weights)

    def fit(self, x: tf.data.Dataset, *args: Any, **kwargs: Any) -> keras.callbacks.History:
        """Keras's `fit`, after `synchronize`."""
        if kwargs.get("epochs", 1) > 1 and not kwargs.get("steps_per_epoch"):
            log.warning("Each of fit()'s epochs repeats the dataset's order and masks. Give make_dataset a later stop.")
        self.synchronize()
        return super().fit(x, *args, **{"shuffle": False, **kwargs})

    def synchronize(self) -> None:
        """Gives every rank the weights and the optimizer state of rank 0."""
        self.communicator.broadcast_variables([*self.weights, *self.optimizer.variables])

    def rehearse(self, blank: Batch, signature: dict[str, tf.TensorSpec]) -> None:
        """Runs a step on a batch of nothing but filler, to learn whether its shape fits in memory."""
        self._is_new(blank)
        with self.communicator.watching():
            self._step(blank, signature)
        settle_allocator()

    def make_train_function(self, force: bool = False) -> None:
        # Keras would trace the step anew for each of the first few shapes; the dataset's signature covers them all.
        if force:
            self._forget_graphs()
        self.train_function = self._timed_step

    def _forget_graphs(self) -> None:
        self._step, self._is_new = traced_once(self.train_step), _first_time()

    def _timed_step(self, iterator: tf.data.Iterator) -> Logs:
        began, waited = time.perf_counter(), self.communicator.seconds_waited
        batch = next(iterator)
        loaded = time.perf_counter()
        with self.communicator.watching():
            logs = self._step(batch, iterator.element_spec)
        logs["grad_norm"].numpy()  # A GPU may still be at work.
        talking = self.communicator.seconds_waited - waited
        self.last_cost = StepCost(loaded - began, time.perf_counter() - loaded - talking, talking, self._is_new(batch))
        if self.last_cost.new_shapes:
            settle_allocator()
        return logs

    def evaluate(
        self,
        x: tf.data.Dataset,
        *_: Any,
        steps: int | None = None,
        collect: Callable[..., None] | None = None,
        **__: Any,
    ) -> dict[str, float]:
        """Mean losses, accuracies in percent and counts over all ranks' shares of a dataset. Always a dict.

        `collect` is given each of this rank's micro-batches and the objective's outputs for it, as NumPy arrays.
        """
        step = self.test_function = self.test_function or traced_once(self.test_step)
        micro_batches = x.take(steps or -1).unbatch()

        def sums_of(batch: Batch) -> Logs:
            sums = step(batch, micro_batches.element_spec)
            outputs = sums.pop("outputs", None)
            if collect and outputs is not None:
                collect({name: values.numpy() for name, values in batch.items()}, outputs.numpy())
            return sums

        return mean_scores(map(sums_of, micro_batches), self.communicator)

    def test_step(self, data: Batch) -> Logs:
        """Sums over one micro-batch."""
        return sum_scores(self.objective, data)

    @property
    def metrics(self) -> list[keras.Metric]:
        """None: a step's logs are exact for the whole batch, where Keras's running means would see one rank."""
        return []


def _first_time() -> Callable[[Batch], int]:
    """Gives 1 for a batch whose micro-batches have a shape that it has not been given before, else 0."""
    seen: set[object] = set()

    def check(batch: Batch) -> int:
        before = len(seen)
        seen.add(tuple(tuple(batch[name].shape[1:]) for name in sorted(batch)))
        return len(seen) - before

    return check


def traced_once(step: Callable[[Batch], Logs]) -> Callable[[Batch, Any], Logs]:
    """`step` as a graph that is traced once for each dataset signature, whatever shapes that allows."""
    graphs: dict[Any, Callable[[Batch], Logs]] = {}

    def run(batch: Batch, signature: dict[str, tf.TensorSpec]) -> Logs:
        key = tuple(signature.items())
        if key not in graphs:
            graphs[key] = tf.function(step, input_signature=[signature], autograph=False)
        return graphs[key](batch)

    return run
