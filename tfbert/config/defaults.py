"""The defaults that depend on the model: its precision, a preset's recipe, and the rate and length of fine-tuning.

`given` holds the user's own settings by name. The docs on pre-training and fine-tuning give the reasons.
"""

import math
from collections.abc import Mapping
from typing import Any

from tfbert.config.run import PRESET_SHAPES, PRESETS, BatchSettings, DataSettings, OptimizerSettings, Preset
from tfbert.config.tasks import PretrainSettings

_TINY_WIDTH = PRESET_SHAPES["tiny"][1]
_BASE_WIDTH = PRESET_SHAPES["base"][1]

BFLOAT16_WIDTH = 256  # The least hidden size at which bfloat16 gains enough to be worth its rounding.

_PRESET_RECIPE = {"init": "local", "dropout": 0.0, "schedule": "wsd"}
_PRESET_MASKS = {"mask_prob": 0.4, "eval_mask_prob": PretrainSettings.mask_prob}
# Positions in a batch. Muon's cost grows with the cube of the width, and only a batch that grows too keeps it small.
_MODERN_POSITIONS = {"tiny": 2048, "mini": 4096, "small": 16_384, "medium": 16_384, "base": 32_768, "large": 65_536}
_TINY_POSITIONS = 1024
_SMALLEST_BATCH = 4
_LARGEST_MODERN_BATCH = 1024
_TRUST_RATIO = 0.1
# The best rates for a tiny model and `_TINY_POSITIONS`. LAMB's is with its ratios clipped at `_TRUST_RATIO`.
_TINY_RATES = {"muon": 4e-3, "adamw": 1e-3, "lamb": 1e-2}
_UNCLIPPED_LAMB_RATE = 4e-3
# From this batch on, LAMB is as published, and so is its rate: NVIDIA's, scaled by the square root of the batch.
_VERY_LARGE_BATCH = 4096
_PUBLISHED_RATE = 6e-3
_PUBLISHED_BATCH = 65_536

_BASE_RATE = 5e-5
_HIGHEST_RATE = 1e-3
_ADAPTING = 0.4  # The share of the rate for a model that can do the task already.
_GENTLE_RATE = 0.25  # The share of that for one that its data may well make worse.
_IS_GENTLE = "is_gentle"  # Such a run has one epoch. It is kept among its defaults.
STEPS_A_BIT = "steps_a_bit"  # The steps that a run wants for each bit of its labels. It is kept among its defaults.
_TINY_STEPS_A_BIT = 600
MANY_EPOCHS = 20
_LEAST_SHARE = 0.3  # Of the wanted steps, a new head gets this share however many epochs that takes.
_LONG_EPOCH = 2000  # Steps. Two such epochs are enough.


def auto_precision(width: int, has_bfloat16: bool) -> str:
    """What `--precision auto` comes to for a model of that width."""
    return "bfloat16" if has_bfloat16 and width >= BFLOAT16_WIDTH else "float32"


def preset_defaults(given: Mapping[str, Any]) -> dict[str, Any]:
    """The settings with which the preset of `--model` learns soonest. Any other model has none."""
    preset = PRESETS.get(given.get("model", ""))
    if not preset:
        return {}
    max_length = given.get("max_length", DataSettings.max_length)
    batch_size = given.get("total_batch_size") or _preset_batch_size(preset, max_length)
    defaults: dict[str, Any] = {**_PRESET_RECIPE, "total_batch_size": batch_size}
    defaults |= _preset_optimizer(preset, given, batch_size, max_length)
    if preset.is_modern:
        defaults["accumulate"] = "auto"
    elif "decay_power" in given:  # The user means BERT's decay, which follows the warm-up at once.
        defaults["schedule"] = "linear"
    if "mask_prob" not in given:
        defaults |= _PRESET_MASKS
    return defaults


def scaled_rate(optimizer: str, width: int, positions: int = _TINY_POSITIONS) -> float:
    """The best rate for a tiny model, carried to a model of that width and a batch of so many positions."""
    return _TINY_RATES[optimizer] * max(positions / _TINY_POSITIONS, 1) ** 0.25 * _TINY_WIDTH / width


def _preset_batch_size(preset: Preset, max_length: int) -> int:
    """A small model learns most from many small updates."""
    if preset.is_modern:
        positions = _MODERN_POSITIONS[preset.size]
        largest = _LARGEST_MODERN_BATCH
    else:
        positions = _TINY_POSITIONS * PRESET_SHAPES[preset.size][1] // _TINY_WIDTH
        largest = BatchSettings.total_batch_size
    return min(max(positions // max_length, _SMALLEST_BATCH), largest)


def _preset_optimizer(preset: Preset, given: Mapping[str, Any], batch_size: int, max_length: int) -> dict[str, Any]:
    is_very_large = batch_size >= _VERY_LARGE_BATCH
    name = given.get("optimizer", "muon" if preset.is_modern and not is_very_large else "lamb")
    rate = scaled_rate(name, PRESET_SHAPES[preset.size][1], batch_size * max_length)
    defaults: dict[str, Any] = {"optimizer": name}
    if name == "lamb":
        lamb = OptimizerSettings.pick(given)
        trust_ratio = lamb.max_trust_ratio if lamb.lamb_variant == "default" else math.inf
        if is_very_large:
            rate = _PUBLISHED_RATE * (min(batch_size, _PUBLISHED_BATCH) / _PUBLISHED_BATCH) ** 0.5
        elif given.keys() & {"lamb_variant", "max_trust_ratio", "learning_rate"}:
            rate *= max(_TRUST_RATIO / trust_ratio, _UNCLIPPED_LAMB_RATE / _TINY_RATES["lamb"])
        else:
            trust_ratio = defaults["max_trust_ratio"] = _TRUST_RATIO
        if trust_ratio > 1 and not preset.is_modern:
            defaults["init"] = "bert"  # Unless it is clipped, LAMB takes steps as large as the local start's weights.
    return defaults | {"learning_rate": _two_digits(rate)}


def size_defaults(width: int, optimizer: str, only_adapts: bool = False, is_student: bool = False) -> dict[str, Any]:
    """The defaults of fine-tuning a model of that width. A narrower one needs a higher rate, and more steps."""
    narrowness = _BASE_WIDTH / width
    rate = _BASE_RATE * narrowness
    if is_student:  # It has more to learn from each text.
        rate *= max(narrowness, 1)
    rate = min(rate, _HIGHEST_RATE)
    defaults: dict[str, Any] = {}
    if only_adapts:
        rate *= _ADAPTING
    else:
        defaults[STEPS_A_BIT] = round(_TINY_STEPS_A_BIT * math.sqrt(min(_TINY_WIDTH / width, 1)))
    if optimizer != "lamb":
        defaults["learning_rate"] = _two_digits(rate)
    return defaults


def gently(defaults: Mapping[str, Any]) -> dict[str, Any]:
    """These defaults with one epoch and a lower rate."""
    rate = {"learning_rate": defaults["learning_rate"] * _GENTLE_RATE} if "learning_rate" in defaults else {}
    return {**defaults, **rate, _IS_GENTLE: True}


def default_epochs(usual: int, defaults: Mapping[str, Any], labels: int, steps_per_epoch: int, has_floor: bool) -> int:
    """The length of a fine-tuning run. Little data is passed over more often, and more so the more labels it has."""
    if defaults.get(_IS_GENTLE):
        return 1
    if STEPS_A_BIT not in defaults:
        return usual
    wanted = defaults[STEPS_A_BIT] * math.log2(max(labels, 2)) / steps_per_epoch
    fewest = 2 if steps_per_epoch >= _LONG_EPOCH else usual
    most = max(MANY_EPOCHS, math.ceil(_LEAST_SHARE * wanted)) if has_floor else MANY_EPOCHS
    return min(max(math.ceil(wanted), fewest), most)


def _two_digits(rate: float) -> float:
    return float(f"{rate:.2g}")
