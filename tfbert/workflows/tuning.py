"""Turns settings into an optimizer."""

import re
from typing import Any

from tfbert.config import OptimizerSettings
from tfbert.modeling.families import DEFAULT_FAMILY
from tfbert.modeling.family import Family
from tfbert.optimizers import LAMB, AdamW, Muon, WarmupDecay
from tfbert.workflows.phases import Phases


def make_optimizer(settings: OptimizerSettings, steps: int, layers: int = 0, family: Family = DEFAULT_FAMILY) -> AdamW:
    rate = _schedule(settings, steps)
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
    return Muon(rate, settings.muon_momentum, fallback=settings.muon_fallback, **shared)


def _schedule(settings: OptimizerSettings, steps: int) -> WarmupDecay:
    assert settings.learning_rate is not None
    phases, cosine = Phases.of(settings, steps), settings.schedule == "cosine"
    hold = phases.hold_end - phases.warmup_end
    return WarmupDecay(settings.learning_rate, steps, phases.warmup_end, settings.decay_power, hold, cosine)
