"""Scores two models on the same rows, and tells whether they differ by more than chance."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tfbert import writers
from tfbert.commands.evaluate import HeldOut, open_held_out
from tfbert.commands.models import TrainedModel, open_to_score
from tfbert.config import CompareSettings
from tfbert.console import log
from tfbert.distributed import Communicator
from tfbert.errors import UserError
from tfbert.scoring.comparison import Outcomes, Paired
from tfbert.tasks.classify.task import Classify
from tfbert.tasks.evaluation import Evaluation

_ROUNDING = 1e-6


class _Side(NamedTuple):
    model: TrainedModel
    held_out: HeldOut

    def score(self, rows: int, ranks: Communicator) -> Evaluation:
        folder, task, _ = self.model
        with ranks.together(patient=True):
            objective = task.model(folder.config)
            folder.load_whole(objective)
        found = self.held_out.score(objective, rows, ranks)
        if not found.outcomes:
            raise UserError(f"The {task.name} task gives no `outcomes`, so its models cannot be compared.", True)
        return found


def compare(old_name: str, new_name: str, given: Mapping[str, Any], ranks: Communicator) -> dict[str, Any]:
    """The comparison, in float32. Rank 0 also writes the rows that have changed to --output."""
    settings = CompareSettings.pick(given)
    with ranks.together(patient=True):
        models = [open_to_score(name, "compare", given) for name in (old_name, new_name)]
        old_job, new_job = map(_job_of, models)
        if old_job != new_job:
            raise UserError(f"{old_name} is a model for `{old_job}`, and {new_name} is one for `{new_job}`.")
        old, new = (_Side(model, open_held_out(model, settings.eval, settings.cache_dir)) for model in models)
    is_seen = ranks.on_rank_zero(lambda: _seen_by_either(old, new), patient=True)
    old, new = (side._replace(held_out=side.held_out.without(is_seen)) for side in (old, new))
    before, after = (side.score(settings.batch_size, ranks) for side in (old, new))
    metric = new.model.task.choosing_score(new.held_out.examples) if after.intervals else "mlm_accuracy"
    found = ranks.on_rank_zero(lambda: _compared(new, metric, before, after, settings.output), patient=True)
    return found | {"seen_rows": int(is_seen.sum())}


def _job_of(model: TrainedModel) -> str:
    task = model.task
    if isinstance(task, Classify) and (task.head.is_regression or task.head.is_multi_label):
        return "classify --regression" if task.head.is_regression else "classify --multi-label"
    return task.name


def _seen_by_either(old: _Side, new: _Side) -> np.ndarray:
    by_old, by_new = (side.held_out.seen_by(side.model.folder) for side in (old, new))
    if len(by_old) != len(by_new):
        raise _other_rows()
    is_seen = by_old | by_new
    if len(is_seen) and is_seen.all():
        raise UserError("Each row of --eval has trained one of the models. Give rows that neither has seen.")
    if is_seen.any():
        log.warning(f"{is_seen.sum():,} of the {len(is_seen):,} rows are left out, as a model was trained on them.")
    return is_seen


def _other_rows() -> UserError:
    return UserError(
        "The models read --eval as different rows. Masked LMs need one vocabulary. Give the --max-length and the "
        "--mask-prob, or the columns, that both are to use."
    )


def _compared(new: _Side, metric: str, before: Evaluation, after: Evaluation, output: str | None) -> dict[str, Any]:
    olds, news = before.outcomes, after.outcomes
    assert olds
    assert news
    if [row | {"label": 0} for row in map(dict, olds.rows)] != [row | {"label": 0} for row in map(dict, news.rows)]:
        raise _other_rows()
    positive = after.scores.get("positive_label")
    if metric in ("pearson", "spearman"):
        paired = Paired.by_correlation(olds, news, of_ranks=metric == "spearman")
    elif metric == "f1" and _job_of(new.model) == "classify":
        paired = Paired.by_f1(olds, news, positive)
    else:
        paired = Paired.by_ratio(olds, news)
    gains = news.merit - olds.merit
    changed = {"fixed": np.flatnonzero(gains > _ROUNDING), "broken": np.flatnonzero(gains < -_ROUNDING)}
    if output:
        writers.write_rows(Path(output), _changes(olds, news, changed, np.abs(gains)))
    found = {"metric": metric, **paired.compare(), **{change: len(rows) for change, rows in changed.items()}}
    found |= {"is_worse": found["interval"][1] < 0, "rows": len(gains)}
    if metric == "f1" and positive is not None:
        found["positive_label"] = positive
    for side, scores in (("old", before.scores), ("new", after.scores)):
        found |= {f"{side}_{name}": scores[name] for name in ("coverage", "answered_error") if name in scores}
    if olds.is_answered is not None and news.is_answered is not None:
        found["coverage_interval"] = Paired.by_share(olds.is_answered, news.is_answered).compare()["interval"]
    found["is_worse"] |= _abstains_worse(found)
    return found


def _abstains_worse(found: Mapping[str, Any]) -> bool:
    """Whether the new model answers fewer texts beyond chance, or none, or has lost the old one's bound."""
    if "coverage_interval" in found:
        return found["coverage_interval"][1] < 0
    return "old_coverage" in found or found.get("new_coverage") == 0


def _changes(
    old: Outcomes, new: Outcomes, changed: Mapping[str, np.ndarray], sizes: np.ndarray
) -> list[dict[str, Any]]:
    """The broken rows and then the fixed ones, each with the largest change first."""
    return [
        {"change": change, **new.rows[row], "old": old.answers[row], "new": new.answers[row]}
        for change in ("broken", "fixed")
        for row in sorted(changed[change], key=lambda row: -sizes[row])
    ]


def in_words(found: Mapping[str, Any]) -> str:
    low, high = found["interval"]
    verdict = "worse" if found["is_worse"] else "better" if low > 0 else "as good, as far as these rows can tell"
    told = (
        f"The new model is {verdict}: {found['metric']} goes from {found['old']:.1f} to {found['new']:.1f} "
        f"(95% interval of the change: {low:+.1f} to {high:+.1f}). "
        f"It fixes {found['fixed']:,} of {found['rows']:,} rows, and breaks {found['broken']:,}."
    )
    if not found.keys() & {"old_coverage", "new_coverage"}:
        return told
    old, new = (
        f"{found[name]:.1f}% of the texts" if name in found else "every text, without --max-error"
        for name in ("old_coverage", "new_coverage")
    )
    return f"{told} It answers {new}, and the old one {old}."
