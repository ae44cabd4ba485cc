"""Checks that a run is sound: that its loss has not diverged, and that its ranks still have the same weights."""

import math
import statistics
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfbert.console import log
from tfbert.errors import Diverged, TfbertError
from tfbert.modeling.weights import named_weights
from tfbert.training.callbacks import StepCallback
from tfbert.training.objective import Objective
from tfbert.training.trainer import Trainer

MAX_SKIPPED_IN_A_ROW = 30  # float16's loss scale needs 15 of them to come all the way down.
MAX_EXPLODED_IN_A_ROW = 200
_RECENT = 5
_EXPLODED = 10  # Times the first loss, or times 1 where that is more.
_WORSE = 2  # A run fails that ends at so many times its first loss, or a coin's loss if that is more.
_COIN_LOSS = math.log(2)
_TELLING_BATCH = 8  # Sequences. The loss of fewer is too noisy to compare so closely.
_NOT_FINITE = 1e38  # Stands for such a loss, which JSON cannot hold.
_LARGEST_WEIGHT = 65_504  # float16's largest number. A trained encoder's weights are in the tens.
# Processors of different kinds round an update differently. This is how far that may take a weight between two
# checkpoints, as a share of the largest weight in its variable.
ROUNDING = 1e-3


class StopOnDivergence(StepCallback):
    """Tells a run that has broken from one that has had a bad step, and stops the first kind on all ranks.

    Args:
        losses: The run's first finite loss and its most recent ones, which a checkpoint keeps.
        done: The steps that the run has behind it.
        batch_size: The sequences of a step.
    """

    def __init__(self, losses: Sequence[float] = (), done: int = 0, batch_size: int = 1) -> None:
        super().__init__()
        self.losses = tuple(losses)
        self.proven = done - 1  # The last step whose weights have given a sound loss.
        self._skipped = self._exploded = 0  # Steps in a row.
        self._is_telling = batch_size >= _TELLING_BATCH

    @property
    def has_exploded(self) -> bool:
        """Whether most of the recent losses are far above the first."""
        return bool(self.losses) and self._is_too_high(statistics.median_high(self.losses[1:]))

    @property
    def is_in_doubt(self) -> bool:
        """Whether even the latest loss is far too high, so that the weights may not be worth saving."""
        return self.has_exploded or (bool(self.losses) and self._is_too_high(self.losses[-1]))

    @property
    def _got_worse(self) -> bool:
        if not (self._is_telling and self.losses):
            return False
        return min(self.losses[1:][-3:]) > _WORSE * max(self.losses[0], _COIN_LOSS)

    def _is_too_high(self, loss: float) -> bool:
        return loss > _EXPLODED * max(self.losses[0], 1)

    def after_step(self, step: int, logs: dict[str, Any]) -> None:
        loss = float(logs["loss"]) if math.isfinite(logs["loss"]) else _NOT_FINITE
        if self.losses or loss < _NOT_FINITE:
            first, *recent = self.losses or (loss,)
            self.losses = (first, *[*recent, loss][-_RECENT:])
            if not self._is_too_high(loss):
                self.proven = step - 1
        self._skipped = self._skipped + 1 if logs["skipped"] else 0
        self._exploded = self._exploded + 1 if self.has_exploded else 0
        if self._skipped == 1 and "loss_scale" not in logs:  # With loss scaling, a skipped step is routine.
            log.warning(f"Step {step} was skipped, as its gradient is not finite.")
        if self._skipped >= MAX_SKIPPED_IN_A_ROW:
            raise _diverged(f"The gradient has not been finite for {self._skipped} steps, up to step {step}.")
        if self._exploded >= MAX_EXPLODED_IN_A_ROW:
            self.check_end(step)

    def check_end(self, step: int) -> None:
        """Fails a run that ends badly. It comes before the last checkpoint, so that no restart makes a model of it."""
        if self.has_exploded or self._got_worse:
            loss = statistics.median_high(self.losses[1:])
            now = "is not finite" if loss == _NOT_FINITE else f"is {loss:.3g}"
            raise _diverged(
                f"The run has diverged: its loss began at {self.losses[0]:.3g}, and {now} at step {step:,}."
            )
        applied = int(self.model.optimizer.iterations.numpy())
        if 2 * applied < step:
            raise _diverged(f"Only {applied:,} of {step:,} updates were made: the others' gradients were not finite.")


def check_weights(model: Objective, step: int) -> None:
    """Fails on weights that are huge or not numbers, which the loss would show only one step later."""
    body: Any = getattr(model, "encoder", model)
    encoder = {id(variable) for variable in body.weights}
    for name, variable in named_weights(model).items():
        limit = _LARGEST_WEIGHT if id(variable) in encoder else math.inf  # A head may be as large as its labels.
        if variable.dtype == "float32" and not tf.reduce_all(tf.abs(variable.value) < limit):
            raise _diverged(f"The run has diverged: at step {step:,}, {name} is huge or not a number.")


def _diverged(cause: str) -> Diverged:
    advice = "Start a new run with a lower --learning-rate, or with --precision float32."
    return Diverged(f"{cause} {advice}", on_all_ranks=True)


def reconcile_weights(trainer: Trainer, step: int) -> None:
    """Checks that the ranks, which never exchange weights after the start, still have the same ones.

    Every rank must call it. Ranks that differ by rounding get rank 0's state, and more than that fails on all.
    """
    ranks = trainer.communicator
    if ranks.size == 1:
        return
    variables = named_weights(trainer.objective)
    checksums = ranks.gather({name: zlib.crc32(variable.numpy().tobytes()) for name, variable in variables.items()})
    differing = [name for name in variables if len({theirs[name] for theirs in checksums}) > 1]
    if not differing:
        return
    own = {name: variables[name].numpy().copy() for name in differing}
    trainer.synchronize()
    far = [name for name in differing if not _is_rounding(own[name], variables[name].numpy())]
    for rank, names in enumerate(ranks.gather(far)):
        if names:
            raise TfbertError(
                f"At step {step:,}, rank {rank} has other weights than rank 0, in {len(names)} of {len(variables)} "
                f"variables, such as {names[0]}. This step is not saved, and the same command goes on from the "
                "last checkpoint. If it happens again, suspect the hardware of those ranks.",
                on_all_ranks=True,
            )
    if ranks.rank == 0:
        log.warning(
            f"At step {step:,}, the ranks' weights differed by rounding in {len(differing)} of {len(variables)} "
            "variables, and all go on with rank 0's. To avoid it, give them the same kind of device, number of "
            "threads and --xla."
        )


def _is_rounding(own: np.ndarray, reference: np.ndarray) -> bool:
    return bool(np.abs(own - reference).max() <= ROUNDING * np.abs(reference).max())
