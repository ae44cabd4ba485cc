"""LAMB (You et al., 2019, arXiv:1904.00962) with trust-ratio clipping."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
from keras import ops

from tfbert.config import LAMB_VARIANTS
from tfbert.optimizers.adamw import AdamW, Corrections, VariableState, as_patterns, matches, variable_path

_GLUONNLP_WEIGHT_NORMS = (1e-3, 10.0)


class TrustRatio(NamedTuple):
    """One variable's ratio in the last update."""

    unclipped: float
    applied: float
    times_clipped: int  # Over all updates so far.


@keras.saving.register_keras_serializable("tfbert")
class LAMB(AdamW):
    """Adam whose step for each variable is scaled by the trust ratio, norm(weight) / norm(update).

    The update includes the weight decay, and the ratio is 1 where a norm is 0. It takes the arguments of
    `tfa.optimizers.LAMB`, and gives its results with `variant="addons"`.

    Args:
        learning_rate, beta_1, beta_2, epsilon, weight_decay, exclude_from_weight_decay, name: As for `AdamW`.
        exclude_from_layer_adaptation: Regular expressions for the variables whose ratio is always 1. If there are
            none, these are the variables without weight decay; the GluonNLP variants then adapt every variable.
        variant: "default" clips the ratio. "addons" does not. "gluonnlp" has no bias correction and clips the weight
            norm to [0.001, 10] instead. "gluonnlp-bias-corrected" clips nothing and has epsilon inside the root.
        min_trust_ratio, max_trust_ratio: Where the default variant clips. None is no upper bound.
        **kwargs: `rate_factors`, those of every Keras optimizer, and Addons' `lr`, `decay` and `weight_decay_rate`.
    """

    def __init__(
        self,
        learning_rate: Any = 0.001,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-6,
        weight_decay: float = 0.0,
        exclude_from_weight_decay: Sequence[str] | None = None,
        exclude_from_layer_adaptation: Sequence[str] | None = None,
        name: str = "LAMB",
        *,
        variant: str = "default",
        min_trust_ratio: float = 0.0,
        max_trust_ratio: float | None = 10.0,
        **kwargs: Any,
    ) -> None:
        if variant not in LAMB_VARIANTS:
            raise ValueError(f"variant must be one of {', '.join(LAMB_VARIANTS)}, not {variant!r}.")
        if min_trust_ratio < 0 or (max_trust_ratio is not None and max_trust_ratio < min_trust_ratio):
            raise ValueError(f"Need 0 <= min_trust_ratio <= max_trust_ratio, not {min_trust_ratio}, {max_trust_ratio}.")
        learning_rate = kwargs.pop("lr", learning_rate)
        weight_decay = kwargs.pop("weight_decay_rate", weight_decay)
        decay = float(kwargs.pop("decay", 0.0))
        super().__init__(
            learning_rate, beta_1, beta_2, epsilon, weight_decay, exclude_from_weight_decay, name, **kwargs
        )
        self.variant = variant
        self.decay = decay
        self.min_trust_ratio = min_trust_ratio
        self.max_trust_ratio = max_trust_ratio
        self._adaptation_exclusions = as_patterns(exclude_from_layer_adaptation)

    def build(self, variables: Sequence[Any]) -> None:
        if self.built:
            return
        super().build(variables)
        self._records = [  # A TrustRatio for each adapted variable.
            self.add_variable((3,), name=f"trust_ratio_{index}", dtype="float32") if self._adapts(variable) else None
            for index, variable in enumerate(variables)
        ]

    def _adapts(self, variable: Any) -> bool:
        if self._adaptation_exclusions or self.variant.startswith("gluonnlp"):
            return not matches(variable, self._adaptation_exclusions)
        return self.decays(variable)

    def trust_ratios(self) -> dict[str, TrustRatio]:
        """The last update's ratios by variable path, for the variables that are adapted."""
        records = zip(self._trainable_variables, self._records, strict=True)
        values = {variable_path(variable): record.numpy() for variable, record in records if record is not None}
        return {path: TrustRatio(float(value[0]), float(value[1]), int(value[2])) for path, value in values.items()}

    def slots(self, variable: Any) -> dict[str, keras.Variable]:
        record = self._records[self._get_variable_index(variable)]
        return super().slots(variable) | ({} if record is None else {"trust_ratio": record})

    def _direction(self, mean: Any, square: Any, corrections: Corrections) -> Any:
        if self.variant == "gluonnlp":
            return mean / (ops.sqrt(square) + self.epsilon)
        if self.variant == "gluonnlp-bias-corrected":
            return mean * corrections.mean / ops.sqrt(square * corrections.square + self.epsilon)
        return super()._direction(mean, square, corrections)

    def _rate(self, state: VariableState, update: Any, learning_rate: Any) -> Any:
        if self.decay:
            learning_rate /= 1 + self.decay * ops.cast(self.iterations, state.variable.dtype)
        record = state.slots.get("trust_ratio")
        if record is None:
            return learning_rate
        weight_norm = ops.sqrt(ops.sum(ops.square(state.variable)))
        update_norm = ops.sqrt(ops.sum(ops.square(update)))

        def ratio_for(norm: Any, low: float = 0.0, high: float | None = None) -> Any:
            ratio = ops.maximum(norm / update_norm, low)
            ratio = ratio if high is None else ops.minimum(ratio, high)
            return ops.where(ops.logical_and(norm > 0, update_norm > 0), ratio, 1.0)

        applied = unclipped = ratio_for(weight_norm)
        if self.variant == "default":
            applied = ratio_for(weight_norm, self.min_trust_ratio, self.max_trust_ratio)
        elif self.variant == "gluonnlp":
            applied = ratio_for(ops.clip(weight_norm, *_GLUONNLP_WEIGHT_NORMS))
        times_clipped = record[2] + ops.cast(applied != unclipped, "float32")
        self.assign(record, ops.stack([ops.cast(unclipped, "float32"), ops.cast(applied, "float32"), times_clipped]))
        return learning_rate * applied

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {
            "exclude_from_layer_adaptation": list(self._adaptation_exclusions),
            "variant": self.variant,
            "min_trust_ratio": self.min_trust_ratio,
            "max_trust_ratio": self.max_trust_ratio,
            "decay": self.decay,
        }
