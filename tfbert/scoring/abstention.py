"""When a classifier should keep silent, so that at most a stated share of its answers is wrong.

Held-out rows are in two parts. One chooses: the epoch, the temperature, the greatest distance and the cut-offs to try.
The other is reserved for testing those cut-offs, as in "Learn then Test" (Angelopoulos et al., 2021).
"""

import math
from typing import NamedTuple

import numpy as np
from scipy import special

RESERVED_SHARE = 2 / 3
RISK = 0.05  # That the bound does not hold.
NEVER = 2.0  # No probability reaches it.
_FAMILIAR_SHARE = 0.95  # Of the choosing rows, so many count as like the training texts.
_MOST_CUT_OFFS = 200
_CURVE_POINTS = 50


class Answers(NamedTuple):
    """A classifier's answers to held-out rows."""

    confidence: np.ndarray
    distance: np.ndarray  # From the training texts.
    is_wrong: np.ndarray

    def only(self, rows: np.ndarray) -> "Answers":
        return Answers(*(column[rows] for column in self))


class CutOff(NamedTuple):
    """A text is answered if its likeliest class has at least this probability, and it lies within this distance."""

    max_error: float
    least_probability: float
    greatest_distance: float

    def admits(self, answers: Answers) -> np.ndarray:
        return (answers.confidence >= self.least_probability) & (answers.distance <= self.greatest_distance)

    def scores(self, answers: Answers) -> dict[str, float]:
        """In percent."""
        wrong = answers.is_wrong[self.admits(answers)]
        coverage = len(wrong) / len(answers.is_wrong)
        return {"coverage": 100 * coverage, "answered_error": 100 * float(wrong.sum()) / max(len(wrong), 1)}

    def curve(self, answers: Answers) -> list[dict[str, float]]:
        """The scores of ever lower cut-offs, with this distance."""
        shares = np.linspace(1, 0, _CURVE_POINTS + 1)[1:]
        tried = np.quantile(answers.confidence, shares, method="lower")
        return [self._replace(least_probability=least).scores(answers) for least in np.unique(tried)[::-1]]


def fewest_answers(max_error: float) -> int:
    """So many answers, all of them right, are needed to show the bound."""
    return math.ceil(math.log(RISK) / math.log1p(-max_error))


def find_cut_off(choosing: Answers, reserved: Answers, max_error: float) -> CutOff:
    """The lowest cut-off whose error the reserved rows show to be within `max_error`, by an exact binomial test.

    Cut-offs are tested from the highest down. One that passes hands its share of the risk on to the next, and one that
    fails loses it (Wiens, 2003). So that one early mistake does not end all, a few cut-offs each bring a new share.
    """
    found = CutOff(max_error, NEVER, float(np.quantile(choosing.distance, _FAMILIAR_SHARE, method="higher")))
    shares = np.linspace(0, 1, _MOST_CUT_OFFS + 1)[1:]  # Of the texts, that each cut-off should admit.
    tried = [*np.quantile(choosing.confidence, 1 - shares[:-1]).tolist(), 0.0]
    starts = np.searchsorted(shares, _starting_shares(len(reserved.is_wrong), max_error)).tolist()
    risk = 0.0
    for place, least in enumerate(tried):
        risk += RISK * starts.count(place) / len(starts)
        wrong = reserved.is_wrong[found._replace(least_probability=least).admits(reserved)]
        if risk and len(wrong) and special.bdtr(wrong.sum(), len(wrong), max_error) <= risk:
            found = found._replace(least_probability=least)
        else:
            risk = 0.0
    return found


def _starting_shares(rows: int, max_error: float) -> list[float]:
    """The first admits just enough rows to pass, and each further one three times as many, up to two thirds of all."""
    shares = [min(1.5 * fewest_answers(max_error) / rows, 1)]
    while 3 * shares[-1] <= 2 / 3:
        shares.append(3 * shares[-1])
    return shares
