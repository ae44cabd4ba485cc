"""Turns settings into an optimizer, and decides where compiling is worth its time."""

from typing import Any

import tensorflow as tf

from tfbert.config import OptimizerSettings
from tfbert.data import Buckets
from tfbert.modeling import BertConfig
from tfbert.optimizers import LAMB, AdamW, WarmupDecay

NO_DECAY = (r"\.bias$", r"\.LayerNorm\.weight$")


def make_optimizer(settings: OptimizerSettings, steps: int, layers: int = 0) -> AdamW:
    assert settings.learning_rate is not None
    rate = WarmupDecay(settings.learning_rate, steps, round(settings.warmup_ratio * steps), settings.decay_power)
    from_the_top = [*(rf"\.layer\.{index}\." for index in reversed(range(layers))), r"bert\.embeddings\."]
    shared: dict[str, Any] = {
        "weight_decay": settings.weight_decay,
        "exclude_from_weight_decay": NO_DECAY,
        "rate_factors": {pattern: settings.layer_decay**depth for depth, pattern in enumerate(from_the_top, 1)},
    }
    if settings.optimizer == "adamw":
        return AdamW(rate, **shared)
    return LAMB(rate, variant=settings.lamb_variant, max_trust_ratio=settings.max_trust_ratio, **shared)


def xla_pays(config: BertConfig, buckets: Buckets, steps: int, mask_prob: float) -> bool:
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
