"""Scores for search, as trec_eval defines them."""

from collections.abc import Mapping, Sequence

import numpy as np

DEPTH = 100  # So many results of a query are scored.
SCORE_NAMES = ("ndcg_at_10", "mrr_at_10", "recall_at_100")
_TOP = 10
_DISCOUNTS = 1 / np.log2(np.arange(_TOP) + 2)


def score_each(rankings: Sequence[Sequence[int]], relevant: Sequence[Mapping[int, float]]) -> dict[str, np.ndarray]:
    """Each query's scores from 0 to 1, given its documents, the best first, and the relevant ones' grades.

    A query without a relevant document scores 0.
    """
    found = []
    for ranking, grades in zip(rankings, relevant, strict=True):
        gains = np.array([grades.get(document, 0) for document in ranking[:DEPTH]], float)
        top = gains[:_TOP]
        ideal = np.sort(list(grades.values()))[::-1][:_TOP]
        ndcg = top @ _DISCOUNTS[: len(top)] / (ideal @ _DISCOUNTS[: len(ideal)] or 1)
        reciprocal_rank = 1 / (np.flatnonzero(top)[0] + 1) if top.any() else 0
        found.append((ndcg, reciprocal_rank, np.count_nonzero(gains) / max(len(grades), 1)))
    return dict(zip(SCORE_NAMES, np.transpose(found), strict=True))


def shuffled_ndcg(candidates: Sequence[int], grades: Mapping[int, float]) -> float:
    """What these candidates get on average in a random order."""
    ideal = np.sort(list(grades.values()))[::-1][:_TOP]
    gain = sum(grades.get(document, 0) for document in candidates) / max(len(candidates), 1)
    return float(gain * _DISCOUNTS[: len(candidates)].sum() / (ideal @ _DISCOUNTS[: len(ideal)] or 1))


def chance_ndcg(documents: int) -> float:
    """What a random order gets on average, for a query with one relevant document."""
    return float(_DISCOUNTS[:documents].sum() / documents)
