"""When a run's rate rises, holds and decays."""

from typing import NamedTuple, Self

from tfbert.config import OptimizerSettings
from tfbert.errors import UserError


class Phases(NamedTuple):
    """Each is the number of updates that are done when it ends."""

    warmup_end: int
    hold_end: int
    steps: int

    @classmethod
    def of(cls, settings: OptimizerSettings, steps: int) -> Self:
        warmup = round(settings.warmup_ratio * steps) if settings.warmup_steps is None else settings.warmup_steps
        if warmup > steps:
            raise UserError(f"--warmup-steps is {warmup:,}, but the run has only {steps:,} steps.")
        before_decay = steps - round(settings.decay_ratio * steps) if settings.schedule == "wsd" else 0
        return cls(warmup, max(warmup, before_decay), steps)

    def decayed(self, done: int) -> float:
        """How far through the decay the update after `done` ones is: 0 before it, and 1 for the last update."""
        return max(done + 1 - self.hold_end, 0) / max(self.steps - self.hold_end, 1)
