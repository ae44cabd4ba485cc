"""Keras's `compile`, `fit` and `evaluate`, adapted to a step that talks to other ranks and meets several shapes."""

import collections
import contextlib
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tfbert.backends import Backend
from tfbert.console import log
from tfbert.distributed import Communicator
from tfbert.errors import TfbertError
from tfbert.resources import settle_allocator
from tfbert.training.objective import Batch, Objective

Logs = dict[str, tf.Tensor]


class StepCost(NamedTuple):
    """Where a step's time went on this rank."""

    input_seconds: float = 0.0  # Waiting for the batch.
    compute_seconds: float = 0.0
    communication_seconds: float = 0.0  # In collectives, and so also waiting for slower ranks.
    new_shapes: int = 0  # 1 if the batch's shape was met for the first time, so that it had to be compiled.


class KerasLoop(keras.Model):
    """The part of the Trainer that deals with Keras. The Trainer itself supplies `train_step`.

    Attributes:
        last_cost: Where the time of the last step of `fit` went.
    """

    train_function: Callable[..., Logs] | None
    test_function: Callable[..., Logs] | None

    def __init__(self, objective: Objective, communicator: Communicator, scoring: Backend) -> None:
        super().__init__(name="trainer", dtype="float32")
        self.objective = objective
        self.communicator = communicator
        self.last_cost = StepCost()
        self._scoring = scoring
        self._is_out_of_data = False
        self._forget_graphs()

    def compile(self, optimizer: keras.optimizers.Optimizer) -> None:
        # Keras would compile the whole step, and the allreduce cannot run inside XLA.
        super().compile(optimizer, jit_compile=False, auto_scale_loss=False)
        self._forget_graphs()
        if not self.objective.trainable_weights:
            raise ValueError("The objective has no variables yet. Build its layers in __init__, or call it once.")
        if not self.optimizer.built:
            self.optimizer.build(self.objective.trainable_weights)

    def fit(self, x: tf.data.Dataset, *args: Any, **kwargs: Any) -> keras.callbacks.History:
        """Keras's `fit`, after `synchronize`. An epoch that ends early is an error, unless a callback stops it."""
        if kwargs.get("epochs", 1) > 1 and not kwargs.get("steps_per_epoch"):
            log.warning("Each of fit()'s epochs repeats the dataset's order and masks. Give make_dataset a later stop.")
        self.synchronize()
        callbacks = [kwargs.get("callbacks") or [], _WholeEpochs()]
        return super().fit(x, *args, **{"shuffle": False, **kwargs, "callbacks": callbacks})

    def synchronize(self) -> None:
        """Gives every rank the weights and the optimizer state of rank 0."""
        self.communicator.broadcast_variables([*self.weights, *self.optimizer.variables])

    def rehearse(self, blank: Batch, signature: dict[str, tf.TensorSpec]) -> None:
        """Runs a step on a batch of nothing but filler, to learn whether its shape fits in memory."""
        self._is_new(blank)
        self._run_step(blank, signature)
        settle_allocator()

    def make_train_function(self, force: bool = False) -> None:
        # Keras would trace the step anew for each of the first few shapes; the dataset's signature covers them all.
        if force:
            self._forget_graphs()
        self.train_function = self._timed_step

    def _forget_graphs(self) -> None:
        self._step = _traced_once(self.train_step)
        self._shapes_met = set[str]()
        self._has_stepped = False

    def _before_first_step(self) -> None:
        """Every rank comes here before its step is traced, so they can agree on what it does."""

    def _is_new(self, batch: Batch) -> int:
        """1 the first time that micro-batches of this shape are met, else 0."""
        before = len(self._shapes_met)
        self._shapes_met.add(repr([tuple(batch[name].shape[1:]) for name in sorted(batch)]))
        return len(self._shapes_met) - before

    @property
    def is_staged(self) -> bool:
        """Whether the step's graph does little but call compiled parts."""
        return False

    def _run_step(self, batch: Batch, signature: dict[str, tf.TensorSpec]) -> Logs:
        if not self._has_stepped:
            self._before_first_step()
            self._has_stepped = True
        optimizing = _without_grappler() if self.is_staged else contextlib.nullcontext()
        with _failing_aloud("A training step"), self.communicator.watching(), optimizing:
            return self._step(batch, signature)

    def _timed_step(self, iterator: tf.data.Iterator) -> Logs:
        began = time.perf_counter()
        waited = self.communicator.seconds_waited
        batch = next(iterator, None)
        self._is_out_of_data = batch is None
        if batch is None:
            raise StopIteration
        loaded = time.perf_counter()
        logs = self._run_step(batch, iterator.element_spec)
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
        if self.test_function is None:
            self.test_function = _traced_once(self.test_step)
        step = self.test_function
        micro_batches = x.take(steps or -1).unbatch()

        @_failing_aloud("An evaluation step")
        def sums_of(batch: Batch) -> Logs:
            sums = step(batch, micro_batches.element_spec)
            outputs = sums.pop("outputs", None)
            if collect and outputs is not None:
                collect(*tf.nest.map_structure(lambda values: values.numpy(), (dict(batch), outputs)))
            return sums

        return _mean_scores(map(sums_of, micro_batches), self.communicator)

    def test_step(self, data: Batch) -> Logs:
        """Sums over one micro-batch."""
        with self._scoring.attached_to(self.objective):
            return _sum_scores(self.objective, data)

    @property
    def metrics(self) -> list[keras.Metric]:
        """There are none: a step's logs are exact for the whole batch, where Keras's means would see one rank."""
        return []


class _WholeEpochs(keras.callbacks.Callback):
    """Fails an epoch that ends early. Keras says nothing if the dataset or a callback raises OutOfRangeError."""

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._done = 0
        self.model._is_out_of_data = False

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._done += 1

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        planned = self.params["steps"]
        is_whole = self._done == planned if planned else self.model._is_out_of_data
        if not (is_whole or self.model.stop_training):
            steps = f"{self._done:,} of {planned:,}" if planned else f"{self._done:,}"
            raise TfbertError(
                f"Training ended after {steps} steps: the dataset ran out, or a callback raised OutOfRangeError or "
                "StopIteration."
            )


@contextlib.contextmanager
def _failing_aloud(what: str) -> Iterator[None]:
    """Turns the errors that a caller would take for the end of the data into a failure."""
    try:
        yield
    except (tf.errors.OutOfRangeError, StopIteration) as error:
        raise TfbertError(
            f"{what} failed with {type(error).__name__}: {' '.join(str(error).split())[-300:]}"
        ) from error


@contextlib.contextmanager
def _without_grappler() -> Iterator[None]:
    """Turns off TensorFlow's graph optimizer, which would take seconds over a staged step and find nothing to gain."""
    before = tf.config.optimizer.get_experimental_options().get("disable_meta_optimizer", False)
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": True})
    try:
        yield
    finally:
        tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": before})


def _traced_once(step: Callable[[Batch], Logs]) -> Callable[[Batch, Any], Logs]:
    """`step` as a graph that is traced once for each dataset signature, whatever shapes that allows."""
    graphs: dict[Any, Callable[[Batch], Logs]] = {}

    def run(batch: Batch, signature: dict[str, tf.TensorSpec]) -> Logs:
        key = tuple(signature.items())
        if key not in graphs:
            graphs[key] = tf.function(step, input_signature=[signature], autograph=False)
        return graphs[key](batch)

    return run


def _sum_scores(objective: Objective, batch: Batch) -> dict[str, tf.Tensor]:
    """One micro-batch's sums of losses, hits and labels, under the names that `_mean_scores` reads."""
    losses = objective.sum_losses(batch, training=False)
    parts = {"loss": losses.sums, "hits": losses.hits, "labels": objective.count_labels(batch)}
    sums = {f"{term}_{kind}": value for kind, part in parts.items() for term, value in part.items()}
    if losses.outputs is not None:
        sums["outputs"] = losses.outputs
    return sums | {"sequences": tf.math.count_nonzero(batch["example_id"] >= 0)}


def _mean_scores(batch_sums: Iterable[Mapping[str, tf.Tensor]], communicator: Communicator) -> dict[str, float]:
    """The means over all ranks' micro-batches. Ranks meet only once, at the end, so their shares may be unequal."""
    local: dict[str, float] = collections.defaultdict(float)
    for found in batch_sums:
        for name, value in found.items():
            local[name] += float(value)
    shares = communicator.gather(local)
    sums = {name: sum(share[name] for share in shares) for name in local}

    scores = {"loss": 0.0}
    for term in sorted(name.removesuffix("_labels") for name in sums if name.endswith("_labels")):
        count = int(sums[f"{term}_labels"])
        scores[f"{term}_loss"] = sums[f"{term}_loss"] / max(count, 1)
        scores["loss"] += scores[f"{term}_loss"]
        if f"{term}_hits" in sums and count:
            scores[f"{term}_accuracy"] = 100 * sums[f"{term}_hits"] / count
        scores[f"{term}_labels"] = count
    return scores | {"sequences": int(sums["sequences"])}
