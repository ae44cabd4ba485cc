"""Which evaluation has been the best, for keeping its model and for stopping early."""

import math
from typing import NamedTuple

_LOWER = 1 - 1e-4  # A smaller difference in loss may be rounding, which depends on the workers.


class BestScore(NamedTuple):
    best_step: int = 0  # 0 before the first evaluation.
    best_score: float | None = None
    evaluations_since: int = 0  # Since the score last improved.
    best_loss: float | None = None  # The held-out loss at that step.
    gain: float = 0.0  # Over the best score before it.

    def after(self, step: int, metric: str, score: float, loss: float | None = None) -> "BestScore":
        """Lower is better for a loss, and higher for all else. Of equal scores, that with the lower `loss` stands."""
        sign = -1 if metric.endswith("loss") else 1
        gain = 0.0 if self.best_score is None else sign * (score - self.best_score)
        loss = loss if loss is not None and math.isfinite(loss) else None
        if math.isfinite(score) and (self.best_score is None or gain > 0):
            return BestScore(step, score, 0, loss, gain)
        wins_tie = gain == 0 and loss is not None and self.best_loss is not None and loss < _LOWER * self.best_loss
        best = self._replace(best_step=step, best_loss=loss) if wins_tie else self
        return best._replace(evaluations_since=self.evaluations_since + 1)

    def has_run_out_of(self, patience: int | None) -> bool:
        return patience is not None and self.evaluations_since >= patience
