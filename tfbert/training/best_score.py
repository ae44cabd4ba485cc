"""Which evaluation has been the best, for keeping its model and for stopping early."""

import math
from typing import NamedTuple


class BestScore(NamedTuple):
    best_step: int = 0  # 0 before the first evaluation.
    best_score: float | None = None
    evaluations_since: int = 0

    def after(self, step: int, metric: str, score: float) -> "BestScore":
        """Lower is better for a loss, and higher for all else. Of equal scores the earlier one stands."""
        sign = -1 if metric.endswith("loss") else 1
        if math.isfinite(score) and (self.best_score is None or sign * score > sign * self.best_score):
            return BestScore(step, score)
        return self._replace(evaluations_since=self.evaluations_since + 1)

    def has_run_out_of(self, patience: int | None) -> bool:
        return patience is not None and self.evaluations_since >= patience
