"""Scores for search, as trec_eval defines them."""

from collections.abc import Mapping, Sequence

import numpy as np

DEPTH = 100  # So many results of a query are scored.
SCORE_NAMES = ("ndcg_at_10", "mrr_at_10", "recall_at_100")
_TOP = 10


def score_each(
    rankings: Sequence[Sequence[int]], relevant: Sequence[Mapping[int, float]], top: int = _TOP, depth: int = DEPTH
) -> dict[str, np.ndarray]:
    """Each query's scores from 0 to 1, given its documents, the best first, and the relevant ones' grades.

    A query without a relevant document scores 0.
    """
    found = []
    for ranking, grades in zip(rankings, relevant, strict=True):
        unfound = dict(grades)  # A document that comes twice counts once.
        gains = np.array([unfound.pop(document, 0) for document in ranking[:depth]], float)
        first = gains[:top]
        reciprocal_rank = 1 / (np.flatnonzero(first)[0] + 1) if first.any() else 0
        found.append((_ndcg(first, grades, top), reciprocal_rank, np.count_nonzero(gains) / max(len(grades), 1)))
    return dict(zip((f"ndcg_at_{top}", f"mrr_at_{top}", f"recall_at_{depth}"), np.transpose(found), strict=True))


def shuffled_ndcg(candidates: Sequence[int], grades: Mapping[int, float]) -> float:
    """What these candidates get on average in a random order."""
    gain = sum(grades.get(document, 0) for document in candidates) / max(len(candidates), 1)
    return _ndcg(np.full(min(len(candidates), _TOP), gain), grades, _TOP)


def chance_ndcg(documents: int) -> float:
    """What a random order gets on average, for a query with one relevant document."""
    return _discounted(np.ones(min(documents, _TOP))) / documents


def _ndcg(gains: np.ndarray, grades: Mapping[int, float], top: int) -> float:
    ideal = np.sort(list(grades.values()))[::-1][:top]
    return _discounted(gains) / (_discounted(ideal) or 1)


def _discounted(gains: np.ndarray) -> float:
    return float(gains @ (1 / np.log2(np.arange(len(gains)) + 2)))
