"""The settings with which a preset is pre-trained where no flag says otherwise. docs/recipes.md gives the reasons."""

from typing import Any

from tfbert.config.presets import PRESETS
from tfbert.config.run import BatchSettings, ModelSettings, OptimizerSettings
from tfbert.config.tasks import PretrainSettings

_BATCH_SIZES = {"tiny": 16, "mini": 32, "small": 64, "medium": 128, "base": 256, "large": 512}
_VERY_LARGE_BATCH = 4096
_TRUST_RATIO = 0.1
_RATES = {"muon": 6e-3, "adamw": 1e-3, "lamb": 4e-3}  # At tiny.


def preset_defaults(
    model: ModelSettings, batch: BatchSettings, optimizer: OptimizerSettings, task: PretrainSettings
) -> dict[str, Any]:
    preset = PRESETS.get(model.model or "")
    if not preset or (optimizer.was_given("learning_rate") and not preset.is_modern):
        return {}
    defaults: dict[str, Any] = {"init": "local", "dropout": 0.0, "total_batch_size": _BATCH_SIZES[preset.size]}
    defaults |= {"optimizer": "muon", "learning_rate": 6e-3, "schedule": "wsd"} if preset.is_modern else {}
    return defaults
