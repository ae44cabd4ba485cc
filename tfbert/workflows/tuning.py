"""Turns settings into an optimizer, and decides where compiling is worth its time."""

import re
from typing import Any

import tensorflow as tf

from tfbert.config import OptimizerSettings
from tfbert.data import Buckets
from tfbert.modeling.architecture import EncoderConfig
from tfbert.modeling.families import DEFAULT_FAMILY
from tfbert.modeling.family import Family
from tfbert.optimizers import LAMB, AdamW, WarmupDecay


def make_optimizer(settings: OptimizerSettings, steps: int, layers: int = 0, family: Family = DEFAULT_FAMILY) -> AdamW:
    assert settings.learning_rate is not None
    rate = WarmupDecay(settings.learning_rate, steps, round(settings.warmup_ratio * steps), settings.decay_power)
    from_the_top = [*(f"{family.layers_prefix}{index}." for index in reversed(range(layers))), family.embeddings_prefix]
    shared: dict[str, Any] = {
        "weight_decay": settings.weight_decay,
        "exclude_from_weight_decay": family.no_decay,
        "rate_factors": {re.escape(name): settings.layer_decay**depth for depth, name in enumerate(from_the_top, 1)},
    }
    if settings.optimizer == "adamw":
        return AdamW(rate, **shared)
    return LAMB(rate, variant=settings.lamb_variant, max_trust_ratio=settings.max_trust_ratio, **shared)


def xla_pays(config: EncoderConfig, buckets: Buckets, steps: int, mask_prob: float) -> bool:
    """Whether the run is long enough to win back the time of compiling each bucket's shape.

    The constants are rough figures for one CPU core. They go by the whole run, so a resumed run decides alike.
    """
    if tf.config.get_visible_devices("GPU"):
        return True
    tokens = sum(buckets.tokens) * steps / buckets.steps_per_epoch
    layer = config.hidden_size * (4 * config.hidden_size + 2 * config.intermediate_size)
    flops = 6 * tokens * (config.num_hidden_layers * layer + mask_prob * config.vocab_size * config.hidden_size)
    seconds_saved = 0.2 * flops / 30e9
    return seconds_saved > min(buckets.packed_shapes or len(buckets.keys), steps) * (2 + 0.7 * config.num_hidden_layers)
