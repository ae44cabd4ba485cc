"""Scoring held-out items: the ranks run the model on their shares, and rank 0 measures the answers."""

import itertools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfbert.data.examples import Features
from tfbert.errors import Diverged
from tfbert.scoring.comparison import Outcomes
from tfbert.scoring.intervals import of_ratio
from tfbert.tasks.rows import RowExamples
from tfbert.training import Trainer

if TYPE_CHECKING:
    from tfbert.tasks.base import Task


class Evaluation(NamedTuple):
    """What scoring a model on held-out data has found."""

    scores: dict[str, Any]
    tuned: Mapping[str, Any] = {}  # Fields of the head that were fitted to the held-out data, such as thresholds.
    predictions: Mapping[str, str] | None = None  # Where the task has an official format for them.
    details: Mapping[str, Any] = {}  # Those of `run_folder.DETAILS` that the task has.
    mistakes: Sequence[Mapping[str, Any]] | None = None  # A table's rows, the most confident first.
    doubt: str = ""  # A sign that the model has learnt nothing, as a sentence.
    intervals: Mapping[str, tuple[float, float]] = {}  # At 95%, for some of the scores; the main one first.
    guessing: Mapping[str, float] = {}  # What the best answer that ignores the text gets, where that is not 0.
    outcomes: Outcomes | None = None  # For `tfbert compare`.
    choosing: Mapping[str, float] | None = None  # The scores of the rows that may choose the model, if not all may.
    by_query: Mapping[str, np.ndarray] = {}  # A search's scores for each query, or NaN where a query has none.

    def among(self, queries: np.ndarray | bool = True) -> dict[str, float]:
        """A search's scores for some of its queries, without another pass over the documents."""
        return {name: float(np.nanmean(values, where=queries)) for name, values in self.by_query.items()}

    def for_choosing(self, metric: str) -> tuple[float, float | None]:
        """The score by which the best model is chosen, and the loss that breaks a tie."""
        scores = self.choosing or self.scores
        return scores[metric], scores.get("loss")


class Result(NamedTuple):
    """A held-out item with the model's answer."""

    item: Any
    answer: Any  # What the pipeline's `decode` gives for it, in Python's own types.
    rows: Sequence[Any]  # What the pipeline's `reduce` has kept of each of its rows.


def score_rows(
    task: "Task", trainer: Trainer, examples: RowExamples, dataset: tf.data.Dataset, tune: bool
) -> Evaluation:
    """Runs the model over held-out rows. Every rank must call it, and gets the same."""
    own_rows: list[tuple[int, int, Any]] = []  # Each row's number, its item's, and what is kept of its logits.

    def collect(batch: Features, logits: Any) -> None:
        is_real = batch["example_id"] >= 0
        real = {name: values[is_real] for name, values in batch.items()}
        reduced = task.reduce(real, tf.nest.map_structure(lambda values: values[is_real], logits))
        own_rows.extend(zip(real["example_id"].tolist(), real["item"].tolist(), reduced, strict=True))

    def measure() -> Evaluation:
        by_item = ([row[2] for row in own] for _, own in itertools.groupby(rows, lambda row: row[1]))
        found = task.measure(task.results(zip(examples.items, by_item, strict=True)), tune)
        return found._replace(outcomes=None) if tune else found  # A run has no use for them.

    losses = require_numbers(trainer.evaluate(dataset, collect=collect))
    rows = sorted(itertools.chain.from_iterable(trainer.communicator.gather(own_rows)), key=lambda row: row[0])
    found = trainer.communicator.on_rank_zero(measure, patient=True)
    return found._replace(scores=found.scores | {name: losses[name] for name in losses if name not in found.scores})


def search_evaluation(
    queries: Sequence[str],
    each: Mapping[str, np.ndarray],
    beside: Mapping[str, Mapping[str, np.ndarray]],
    **losses: np.ndarray,
) -> Evaluation:
    """From each query's scores, and `beside` them those of other ways to search, by their names."""
    named = {**each, **{f"{way}_{name}": values for way, own in beside.items() for name, values in own.items()}}
    ndcg = each["ndcg_at_10"]
    found = Evaluation(
        {},
        by_query={name: 100 * values for name, values in named.items()} | losses,
        intervals={"ndcg_at_10": of_ratio(ndcg)},
        outcomes=Outcomes([{"query": query} for query in queries], (100 * ndcg).tolist(), ndcg, np.ones(len(ndcg))),
    )
    return found._replace(scores=found.among())


def require_numbers(losses: dict[str, Any]) -> dict[str, Any]:
    """Passes on held-out losses, unless the model has diverged."""
    if np.isnan(losses["loss"]):
        raise Diverged(
            "The model's outputs are not numbers, so it has no scores. It has diverged, as from too high a "
            "--learning-rate, or needs --precision float32.",
            on_all_ranks=True,
        )
    return losses
