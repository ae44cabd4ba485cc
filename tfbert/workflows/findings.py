"""Tells the user what an evaluation has found beyond its scores."""

from collections.abc import Mapping
from typing import Any

from tfbert.config import TrainSettings
from tfbert.console import log, printable
from tfbert.tasks import Evaluation
from tfbert.training.best_score import BestScore

_SHOWN = 3
_POINTS_STILL_GAINED = 1.0  # Between the last two evaluations, although the rate was falling to 0.


def tell_details(details: Mapping[str, Any]) -> None:
    """The worst of each kind. The result has more."""
    if not details.get("mistakes"):
        return
    classes = sorted(details["per_class"].items(), key=lambda pair: pair[1]["f1"])[:_SHOWN]
    lines = ["The weakest classes:"]
    lines += [f"  {name}: F1 {found['f1']:.1f} on {found['support']:,}" for name, found in classes]
    lines += ["The most confused:"] * bool(details["confusions"])
    lines += [f"  {_mix_up(found)}: {found['count']:,} time(s)" for found in details["confusions"][:_SHOWN]]
    lines += ["The most confident mistakes:"]
    lines += [f"  {_mix_up(found)}: {found['text'][:80]!r}" for found in details["mistakes"][:_SHOWN]]
    for line in lines:
        log.info(printable(line))


def _mix_up(found: Mapping[str, Any]) -> str:
    return f"{found['label'] or 'no label'} taken for {found['predicted_label'] or 'no label'}"


def warn_if_no_better(scores: Mapping[str, Any], starting: Mapping[str, float], metric: str) -> None:
    before = starting.get(f"starting_{metric}")
    if before is not None and not metric.endswith("loss") and scores[metric] < before:
        log.warning(
            f"The starting model scored better: {metric} {before:.1f}, and now {scores[metric]:.1f}. "
            "Keep that one, or give a lower --learning-rate."
        )


def warn_of_poor_training(found: Evaluation, best: BestScore, metric: str, settings: TrainSettings) -> None:
    """At the end of a run. `best` is its standing after the last evaluation."""
    longer = "--steps" if settings.run.steps else "--epochs"
    is_improving = not (best.evaluations_since or metric.endswith("loss")) and best.gain >= _POINTS_STILL_GAINED
    if found.doubt:
        rate = f"{settings.optimizer.learning_rate:g}"
        log.warning(f"{found.doubt} Give more {longer}, or a --learning-rate a few times above or below {rate}.")
    elif is_improving:
        log.warning(
            f"The model was still improving: its last evaluation gained {best.gain:.1f} in {metric}. "
            f"Give more {longer}, or a higher --learning-rate."
        )
