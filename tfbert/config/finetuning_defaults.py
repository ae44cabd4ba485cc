"""The rate and the length of a fine-tuning run where no flag gives them, as docs/finetuning.md explains."""

import math
from collections.abc import Mapping
from typing import Any

from tfbert.config.run import OptimizerSettings

STEPS_A_BIT = "steps_a_bit"  # Kept among a run's defaults, although it is no setting.

_BASE_WIDTH, _BASE_RATE, _HIGHEST_RATE = 768, 5e-5, 1e-3
_ADAPTING = 0.4  # Of the rate, for a model that can do the task already.
_TINY_WIDTH, _TINY_STEPS_A_BIT = 128, 600
MANY_EPOCHS = 20
_OF_LITTLE_DATA = 0.3  # The share of the wanted steps that a new head gets, however many epochs that takes.
_LONG_EPOCH = 2000  # Steps. Two such epochs are enough.


def size_defaults(
    width: int, optimizer: OptimizerSettings, only_adapts: bool = False, is_student: bool = False
) -> dict[str, Any]:
    """A narrower model needs a higher rate, and more steps. A student has more to learn from each text."""
    narrowness = _BASE_WIDTH / width
    rate = min(_BASE_RATE * narrowness * (max(narrowness, 1) if is_student else 1), _HIGHEST_RATE)
    defaults: dict[str, Any] = {}
    if only_adapts:
        rate *= _ADAPTING
    else:
        defaults[STEPS_A_BIT] = round(_TINY_STEPS_A_BIT * math.sqrt(min(_TINY_WIDTH / width, 1)))
    return defaults if optimizer.optimizer == "lamb" else defaults | {"learning_rate": float(f"{rate:.2g}")}


def default_epochs(usual: int, defaults: Mapping[str, Any], labels: int, steps_per_epoch: int, has_floor: bool) -> int:
    """Little data is passed over more often, and more so the more labels there are to tell apart."""
    if STEPS_A_BIT not in defaults:
        return usual
    wanted = defaults[STEPS_A_BIT] * math.log2(max(labels, 2)) / steps_per_epoch
    most = max(MANY_EPOCHS, math.ceil(_OF_LITTLE_DATA * wanted) if has_floor else 0)
    return min(max(math.ceil(wanted), 2 if steps_per_epoch >= _LONG_EPOCH else usual), most)
