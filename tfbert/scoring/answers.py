"""SQuAD's exact match and F1, and the doubt above which a question is best left unanswered."""

import collections
import itertools
import re
import statistics
import string
import unicodedata
from collections.abc import Sequence

import numpy as np

from tfbert.scoring.intervals import folds

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
# Thai, Lao, Myanmar, Khmer, kana and Chinese characters.
UNSPACED = re.compile(
    "[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003134f]"
)


def as_scored(answer: str, context: str) -> str:
    """The answer in the form in which it is compared.

    In a context whose script has no spaces, each character counts as a word, and no script's punctuation counts.
    The context decides, so that English which quotes a Chinese name keeps the official script's scores.
    """
    start = context[:1000]
    if len(UNSPACED.findall(start)) <= len(re.findall(r"[^\W\d]+", UNSPACED.sub(" ", start))):
        return answer
    plain = "".join(character for character in answer if unicodedata.category(character)[0] != "P")
    return UNSPACED.sub(r" \g<0> ", plain)


def _words(answer: str) -> list[str]:
    return re.sub(r"\b(a|an|the)\b", " ", answer.lower().translate(_NO_PUNCTUATION)).split()


def score_answer(predicted: str | None, accepted: Sequence[str]) -> tuple[float, float]:
    """(exact, F1) against the best of the accepted answers. With none, only an empty prediction is right."""
    if predicted is None:
        return 0.0, 0.0
    found = _words(predicted)
    golds = [words for words in map(_words, accepted) if words] or [[]]

    def f1(gold: list[str]) -> float:
        shared = (collections.Counter(gold) & collections.Counter(found)).total()
        return 2 * shared / (len(gold) + len(found)) if gold or found else 1.0

    return float(found in golds), max(map(f1, golds))


def score_answers(predicted: Sequence[str | None], accepted: Sequence[Sequence[str]]) -> dict[str, float]:
    """The mean scores of all questions, under the names that SQuAD 2.0's own script uses."""
    scored = list(map(score_answer, predicted, accepted))
    groups = {"": scored}
    if not all(accepted):
        groups["HasAns_"] = [pair for pair, answers in zip(scored, accepted, strict=True) if answers]
        groups["NoAns_"] = [pair for pair, answers in zip(scored, accepted, strict=True) if not answers]
    scores: dict[str, float] = {}
    for prefix, pairs in groups.items():
        if pairs:
            exact, f1 = (100 * statistics.fmean(column) for column in zip(*pairs, strict=True))
            scores |= {f"{prefix}exact": exact, f"{prefix}f1": f1, f"{prefix}total": len(pairs)}
    return scores


def best_threshold(doubts: Sequence[float], predicted: Sequence[str], accepted: Sequence[Sequence[str]]) -> float:
    """The threshold with the highest F1, where a question is left unanswered if its doubt is above it."""
    gains: dict[float, float] = collections.defaultdict(float)  # Of answering over abstaining.
    for doubt, answer, answers in zip(doubts, predicted, accepted, strict=True):
        gains[doubt] += score_answer(answer, answers)[1] - score_answer("", answers)[1]
    levels = sorted(gains)
    # Halfway between two doubts, so that rounding cannot move a question across.
    thresholds = [levels[0] - 1, *((low + high) / 2 for low, high in itertools.pairwise(levels)), levels[-1] + 1]
    totals = itertools.accumulate((gains[level] for level in levels), initial=0.0)
    return max(zip(totals, thresholds, strict=True), key=lambda pair: pair[0])[1]


def cross_fitted_thresholds(
    doubts: Sequence[float], predicted: Sequence[str], accepted: Sequence[Sequence[str]]
) -> list[float]:
    """For each question, the best threshold of the folds that it is not in. One that it helped choose would flatter."""
    rows = list(zip(doubts, predicted, accepted, strict=True))
    thresholds = np.zeros(len(rows))
    for others, own in folds(len(rows)):
        if len(others):
            thresholds[own] = best_threshold(*zip(*(rows[place] for place in others), strict=True))
    return thresholds.tolist()
