"""Tells a pre-training run whose model has learnt word frequencies and nothing else."""

import collections
import statistics
from typing import Any

from tfbert.config import PRESETS, ModelSettings, TrainSettings
from tfbert.console import log
from tfbert.training.callbacks import StepCallback

_RECENT = 100  # Steps.
_FIRST_CHECK = 5_000  # Steps. A model that will learn has begun to by then.
_NEAR = 0.95  # A text's topic alone is worth a few percent of the loss.


class StallWatch(StepCallback):
    """Compares the training loss with `blind_loss`, that of the best model which reads no other token.

    It looks at the end of a run, and in a long one also at steps that double from `_FIRST_CHECK`.
    """

    def __init__(self, blind_loss: float, settings: TrainSettings, steps: int) -> None:
        super().__init__()
        self._blind_loss, self._settings, self._last = blind_loss, settings, steps
        self._losses: collections.deque[float] = collections.deque(maxlen=min(_RECENT, max(steps // 10, 1)))

    def after_step(self, step: int, logs: dict[str, Any]) -> None:
        if not logs["skipped"]:
            self._losses.append(float(logs["mlm_loss"]))
        rounds, beyond = divmod(step, _FIRST_CHECK)
        is_due = step == self._last or self.model.stop_training or (not beyond and rounds.bit_count() == 1)
        if is_due and self._losses and (loss := statistics.fmean(self._losses)) > _NEAR * self._blind_loss:
            advice = _advice(self._settings.model, self._settings.optimizer.was_given("learning_rate"), step)
            log.warning(
                f"After {step:,} steps the model has learnt little more than word frequencies: its loss is {loss:.2f}, "
                f"and {self._blind_loss:.2f} needs no context. {advice}"
            )


def _advice(model: ModelSettings, rate_was_given: bool, step: int) -> str:
    if model.init_from:
        return "Train for longer, or try a --learning-rate three times higher or lower."
    remedies = []
    if model.model in PRESETS and rate_was_given:
        remedies.append(f"leave out --learning-rate, so that {model.model} gets the settings that suit it")
    else:
        remedies += ["use --init local"] * (model.init != "local")
        remedies += ["use --optimizer muon --learning-rate 3e-3"] * (model.model not in PRESETS)
    if step < _FIRST_CHECK:
        remedies.append("make more updates, by more --epochs or a smaller --total-batch-size")
    if not str(model.model).startswith("modern-"):
        remedies.append("take a --model such as modern-tiny, which learns far sooner")
    return f"You could {'; or '.join(remedies or ['try a --learning-rate three times lower'])}."
