"""The settings with which a preset is pre-trained where no flag says otherwise, as docs/pretraining.md explains."""

import math
from typing import Any

from tfbert.config.presets import PRESET_SHAPES, PRESETS, Preset
from tfbert.config.run import BatchSettings, DataSettings, ModelSettings, OptimizerSettings
from tfbert.config.tasks import PretrainSettings

_RECIPE: dict[str, Any] = {"init": "local", "dropout": 0.0, "schedule": "wsd"}
_MASKS = {"mask_prob": 0.4, "eval_mask_prob": PretrainSettings.mask_prob}
_TRUST_RATIO = 0.1

# Positions in a batch. Muon's cost grows with the cube of the width, and only a batch that grows too keeps it small.
_MODERN_POSITIONS = {"tiny": 2048, "mini": 4096, "small": 16_384, "medium": 16_384, "base": 32_768, "large": 65_536}
_SMALLEST_BATCH, _LARGEST_MODERN_BATCH = 4, 1024

# The best rates at tiny, with so many positions in a batch. LAMB's is with its ratios clipped at `_TRUST_RATIO`.
_RATES, _POSITIONS = {"muon": 4e-3, "adamw": 1e-3, "lamb": 1e-2}, 1024
_TINY_WIDTH = PRESET_SHAPES["tiny"][1]
# From this batch on, LAMB is as published, and so is its rate: NVIDIA's for 65,536, scaled by the square root.
_VERY_LARGE_BATCH, _PUBLISHED_RATE, _PUBLISHED_BATCH = 4096, 6e-3, 65_536
_UNCLIPPED_RATE = 4e-3  # The best at tiny for LAMB as published.


def preset_defaults(
    data: DataSettings, model: ModelSettings, batch: BatchSettings, optimizer: OptimizerSettings, task: PretrainSettings
) -> dict[str, Any]:
    """None for one of BERT's sizes with a given rate, which has been chosen for the flags' own defaults."""
    preset = PRESETS.get(model.model or "")
    if not preset or (optimizer.was_given("learning_rate") and not preset.is_modern):
        return {}
    size = batch.total_batch_size if batch.was_given("total_batch_size") else _batch_size(preset, data.max_length)
    defaults = _RECIPE | {"total_batch_size": size} | _optimizer_defaults(preset, optimizer, size, data.max_length)
    if preset.is_modern:
        defaults["accumulate"] = "auto"
    if optimizer.was_given("decay_power") and not preset.is_modern:  # Its decay follows the warm-up at once.
        defaults["schedule"] = "linear"
    return defaults | ({} if task.was_given("mask_prob") else _MASKS)


def scaled_rate(optimizer: str, width: int, positions: int = _POSITIONS) -> float:
    """The best rate at tiny, carried to a model of that width and a batch of so many positions."""
    return _RATES[optimizer] * max(positions / _POSITIONS, 1) ** 0.25 * _TINY_WIDTH / width


def _batch_size(preset: Preset, max_length: int) -> int:
    """A small model learns from many small updates. BERT's batch is at most the flag's own default."""
    if preset.is_modern:
        positions, largest = _MODERN_POSITIONS[preset.size], _LARGEST_MODERN_BATCH
    else:
        positions, largest = _POSITIONS * PRESET_SHAPES[preset.size][1] // _TINY_WIDTH, BatchSettings.total_batch_size
    return min(max(positions // max_length, _SMALLEST_BATCH), largest)


def _optimizer_defaults(preset: Preset, given: OptimizerSettings, batch_size: int, max_length: int) -> dict[str, Any]:
    is_very_large = batch_size >= _VERY_LARGE_BATCH
    usual = "muon" if preset.is_modern and not is_very_large else "lamb"
    name = given.optimizer if given.was_given("optimizer") else usual
    rate = scaled_rate(name, PRESET_SHAPES[preset.size][1], batch_size * max_length)

    defaults: dict[str, Any] = {"optimizer": name}
    bound = given.max_trust_ratio if given.lamb_variant == "default" else math.inf
    is_chosen = any(map(given.was_given, ("lamb_variant", "max_trust_ratio", "learning_rate")))
    if name == "lamb" and is_very_large:
        rate = _PUBLISHED_RATE * (min(batch_size, _PUBLISHED_BATCH) / _PUBLISHED_BATCH) ** 0.5
    elif name == "lamb" and is_chosen:
        rate = rate * max(_TRUST_RATIO / bound, _UNCLIPPED_RATE / _RATES["lamb"])
    elif name == "lamb":
        defaults["max_trust_ratio"] = _TRUST_RATIO
    if name == "lamb" and defaults.get("max_trust_ratio", bound) > 1 and not preset.is_modern:
        defaults["init"] = "bert"  # Unless it is clipped, LAMB takes steps as large as those weights are.
    return defaults | {"learning_rate": float(f"{rate:.2g}")}
