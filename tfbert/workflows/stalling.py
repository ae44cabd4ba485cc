"""Tells a pre-training run whose model has learnt word frequencies and nothing else."""

import collections
import statistics
from typing import Any

from tfbert.config import PRESETS
from tfbert.config.preset_defaults import scaled_rate
from tfbert.console import log
from tfbert.modeling.families import family_of
from tfbert.training.callbacks import StepCallback
from tfbert.workflows.planning import Run

_RECENT = 100  # Steps.
_FIRST_CHECK = 5_000  # Steps. A model that will learn has begun to by then.
_NEAR = 0.95  # A text's topic alone is worth a few percent of the loss.


class StallWatch(StepCallback):
    """Compares the training loss with `blind_loss`, that of the best model which reads no other token.

    It looks at the end of a run, and in a long one also at steps that double from `_FIRST_CHECK`.
    """

    def __init__(self, blind_loss: float, run: Run) -> None:
        super().__init__()
        self._blind_loss, self._run = blind_loss, run
        self._losses: collections.deque[float] = collections.deque(maxlen=min(_RECENT, max(run.steps // 10, 1)))

    def after_step(self, step: int, logs: dict[str, Any]) -> None:
        if not logs["skipped"]:
            self._losses.append(float(logs["mlm_loss"]))
        rounds, beyond = divmod(step, _FIRST_CHECK)
        is_due = step == self._run.steps or self.model.stop_training or (not beyond and rounds.bit_count() == 1)
        if is_due and self._losses and (loss := statistics.fmean(self._losses)) > _NEAR * self._blind_loss:
            log.warning(
                f"After {step:,} steps the model has learnt little more than word frequencies: its loss is {loss:.2f}, "
                f"and {self._blind_loss:.2f} needs no context. {_advice(self._run, step)}"
            )


def _advice(run: Run, step: int) -> str:
    model, optimizer = run.settings.model, run.settings.optimizer
    if model.init_from:
        return "Train for longer, or try a --learning-rate three times higher or lower."
    is_preset, has_local_start = model.model in PRESETS, bool(family_of(run.start.config).initialize_locally)
    if is_preset and optimizer.was_given("learning_rate"):
        remedies = [f"leave out --learning-rate, so that {model.model} gets the settings that suit it"]
    else:
        rate = "" if is_preset else f" --learning-rate {scaled_rate('muon', run.start.config.hidden_size):.1g}"
        remedies = ["use --init local"] * (has_local_start and model.init != "local")
        remedies += [f"use --optimizer muon{rate}"] * (optimizer.optimizer != "muon")
    if step < _FIRST_CHECK:
        remedies.append("make more updates, by more --epochs or a smaller --total-batch-size")
    if not (is_preset and PRESETS[str(model.model)].is_modern):
        remedies.append("take a --model such as modern-tiny, which learns far sooner")
    return f"You could {'; or '.join(remedies or ['try a --learning-rate three times lower'])}."
