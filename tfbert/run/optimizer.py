"""From a run's settings to its optimizer, and to the schedule by which the rate rises, holds and decays."""

import re
from typing import Any, NamedTuple, Self

from tfbert.config import OptimizerSettings
from tfbert.errors import UserError
from tfbert.modeling.families import DEFAULT_FAMILY
from tfbert.modeling.family import Family
from tfbert.optimizers import LAMB, AdamW, Muon, WarmupDecay


class Schedule(NamedTuple):
    """The course of the rate. Each field is the number of updates that the run has made at that point."""

    start: int
    warmup_end: int
    hold_end: int
    end: int

    @classmethod
    def of(cls, settings: OptimizerSettings, end: int, start: int = 0) -> Self:
        steps = end - start
        warmup = round(settings.warmup_ratio * steps) if settings.warmup_steps is None else settings.warmup_steps
        if warmup > steps:
            raise UserError(f"--warmup-steps is {warmup:,}, but its schedule has only {steps:,} steps.")
        before_decay = steps - round(settings.decay_ratio * steps) if settings.schedule == "wsd" else 0
        return cls(start, start + warmup, start + max(warmup, before_decay), end)

    def decayed(self, done: int) -> float:
        """How far through the decay the update after `done` ones is: 0 before it, and 1 for the last update."""
        return max(done + 1 - self.hold_end, 0) / max(self.end - self.hold_end, 1)


def make_optimizer(
    settings: OptimizerSettings,
    steps: int,
    layers: int = 0,
    family: Family = DEFAULT_FAMILY,
    precision: str = "float32",
    start: int = 0,
) -> AdamW:
    """The optimizer, whose rate follows its schedule from `start` finished updates to `steps`."""
    rate = _learning_rate(settings, Schedule.of(settings, steps, start))
    from_the_top = [*(f"{family.layers_prefix}{index}." for index in reversed(range(layers))), family.embeddings_prefix]
    shared: dict[str, Any] = {
        "weight_decay": settings.weight_decay,
        "exclude_from_weight_decay": family.no_decay,
        "rate_factors": {re.escape(name): settings.layer_decay**depth for depth, name in enumerate(from_the_top, 1)},
    }
    if settings.optimizer == "adamw":
        return AdamW(rate, **shared)
    shared |= {"variant": settings.lamb_variant, "max_trust_ratio": settings.max_trust_ratio}
    if settings.optimizer == "lamb":
        return LAMB(rate, **shared)
    all_but_hidden = f"^(?!.*({'|'.join(map(re.escape, family.hidden_weights))}))"
    shared |= {"exclude_from_muon": [all_but_hidden], "fused": dict.fromkeys(family.fused_qkv, 3)}
    shared["ns_dtype"] = "bfloat16" if precision == "bfloat16" else "float32"
    return Muon(rate, settings.muon_momentum, fallback=settings.muon_fallback, **shared)


def _learning_rate(settings: OptimizerSettings, schedule: Schedule) -> WarmupDecay:
    start, warmup_end, hold_end, end = schedule
    cosine = settings.schedule == "cosine"
    hold = hold_end - warmup_end
    return WarmupDecay(settings.peak_rate, end - start, warmup_end - start, settings.decay_power, hold, cosine, start)
