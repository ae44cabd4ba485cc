"""The learning-rate schedule."""

import math
from typing import Any

import keras
from keras import ops


@keras.saving.register_keras_serializable("tfbert")
class WarmupDecay(keras.optimizers.schedules.LearningRateSchedule):
    """Rises linearly to `peak` over `warmup_steps`, stays for `hold_steps`, and falls towards 0 at `total_steps`.

    No update is spent at rate 0: the first has `peak / warmup_steps`, and only the one after the last would have 0.
    A `power` of 1 falls linearly, others polynomially, and 0 not at all. With `cosine`, it falls along half a wave.
    All these steps count from the `start_step`, for a schedule that follows another.
    """

    def __init__(
        self,
        peak: float,
        total_steps: int,
        warmup_steps: int = 0,
        power: float = 1.0,
        hold_steps: int = 0,
        cosine: bool = False,
        start_step: int = 0,
    ) -> None:
        if not 0 <= warmup_steps <= total_steps:
            raise ValueError(f"warmup_steps must be between 0 and total_steps ({total_steps}), not {warmup_steps}.")
        left = total_steps - warmup_steps
        if not 0 <= hold_steps <= left:
            raise ValueError(f"hold_steps must be between 0 and the {left} steps after the warm-up, not {hold_steps}.")
        self.peak = peak
        self.total_steps = total_steps
        self.warmup_steps = warmup_steps
        self.power = power
        self.hold_steps = hold_steps
        self.cosine = cosine
        self.start_step = start_step

    def __call__(self, step: Any) -> Any:
        """The rate of the update that follows `step` finished ones."""
        step = ops.maximum(ops.cast(step - self.start_step, "float32"), 0.0)  # Skipped updates make it lag.
        decay_steps = self.total_steps - self.warmup_steps - self.hold_steps
        rising = (step + 1) / max(self.warmup_steps, 1)
        left = ops.clip((self.total_steps - step) / max(decay_steps, 1), 0.0, 1.0)
        if self.cosine:
            left = ops.square(ops.sin(left * (math.pi / 2)))  # (1 + cos) / 2 would round to 0 near the end.
        falling = ops.power(left, float(self.power))
        if self.hold_steps:  # Exactly the peak, however the division above is rounded.
            falling = ops.where(step <= self.warmup_steps + self.hold_steps, 1.0, falling)
        return self.peak * ops.where(step < self.warmup_steps, rising, falling)

    def get_config(self) -> dict[str, Any]:
        names = ("peak", "total_steps", "warmup_steps", "power", "hold_steps", "cosine", "start_step")
        return {name: getattr(self, name) for name in names}
