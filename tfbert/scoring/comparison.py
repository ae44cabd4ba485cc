"""Two models on the same rows: the difference between their scores, and how much of it may be chance."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tfbert.scoring.classes import f1_of_classes

_SHUFFLES = 2000


class Outcomes(NamedTuple):
    """How a model has done on each held-out row. Its usual score is the sum of `earned` over that of `possible`.

    A row is answered the better, the less it has earned below what was possible.
    """

    rows: Sequence[Mapping[str, Any]]  # For a table: its texts, and under "label" the right answer.
    answers: Sequence[Any]
    earned: np.ndarray
    possible: np.ndarray
    is_answered: np.ndarray | None = None  # If the model abstains.

    @classmethod
    def of_values(cls, rows: Sequence[Mapping[str, Any]], values: Sequence[float]) -> "Outcomes":
        """For a correlation, which ignores the values' scale. So a row loses its error in standard units."""
        errors = np.abs(_standardised(values) - _standardised([row["label"] for row in rows]))
        return cls(rows, values, -errors, np.zeros(len(rows)))

    @property
    def merit(self) -> np.ndarray:
        return self.earned - self.possible


class Paired(NamedTuple):
    """Two models' terms of a score, each [terms, rows], and the function that makes a score from 0 to 1 of them."""

    old: np.ndarray
    new: np.ndarray
    score: Callable[[np.ndarray], float]

    @classmethod
    def by_ratio(cls, old: Outcomes, new: Outcomes) -> "Paired":
        terms = (np.array([own.earned, own.possible], float) for own in (old, new))
        return cls(next(terms), next(terms), lambda terms: terms[0].sum() / (terms[1].sum() or 1))

    @classmethod
    def by_share(cls, old: np.ndarray, new: np.ndarray) -> "Paired":
        return cls(old[None], new[None], lambda terms: float(terms.mean()))

    @classmethod
    def by_f1(cls, old: Outcomes, new: Outcomes, positive: str | None) -> "Paired":
        """The F1 of one class, or the mean of all. The models' classes may differ, and so may their names for one."""
        gold = [row["label"] for row in new.rows]
        renamed = {row["label"]: name for row, name in zip(old.rows, gold, strict=True)}
        olds = [renamed.get(name, name) for name in old.answers]
        names, numbers = np.unique([gold, olds, new.answers], return_inverse=True)
        wanted, before, after = numbers.reshape(3, 1, -1)
        number = names.tolist().index(positive) if positive in names.tolist() else None
        return cls(before, after, lambda terms: f1_of_classes(terms[0], wanted[0], number))

    @classmethod
    def by_correlation(cls, old: Outcomes, new: Outcomes, of_ranks: bool) -> "Paired":
        from scipy import stats

        columns = [row["label"] for row in new.rows], old.answers, new.answers
        gold, before, after = (_standardised(stats.rankdata(own) if of_ranks else own) for own in columns)
        return cls(before[None], after[None], lambda terms: float(np.mean(_standardised(terms[0]) * gold)))

    def compare(self) -> dict[str, Any]:
        """The scores and their difference in percent, with its 95% interval.

        That reaches as far as the difference does by chance, when each row's two answers are swapped at random. So it
        leaves out 0 exactly if a paired permutation test tells the models apart.
        """
        random = np.random.default_rng(0)
        swaps = (random.random(self.old.shape[1]) < 0.5 for _ in range(_SHUFFLES))
        by_chance = [
            self.score(np.where(swap, self.old, self.new)) - self.score(np.where(swap, self.new, self.old))
            for swap in swaps
        ]
        reach = float(np.quantile(np.abs(by_chance), 0.95, method="higher"))
        old, new = float(self.score(self.old)), float(self.score(self.new))
        interval = [round(100 * (new - old + sign * reach), 9) for sign in (-1, 1)]
        return {"old": 100 * old, "new": 100 * new, "difference": 100 * new - 100 * old, "interval": interval}


def _standardised(values: Any) -> np.ndarray:
    return (np.asarray(values, float) - np.mean(values)) / (np.std(values) or 1)
