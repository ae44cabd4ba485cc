"""Where a classifier goes wrong: in which classes, between which, and on which texts."""

import collections
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

_LISTED = 20


class Judged(NamedTuple):
    """A held-out text, with the labels that it should have got and those that it got."""

    where: str
    texts: Mapping[str, str]
    wanted: Collection[str]
    predicted: Collection[str]
    confidence: float  # Of a wrong answer, the probability that the model gave to what is most wrong in it.

    def described(self) -> dict[str, Any]:
        labels = {"label": ", ".join(self.wanted), "predicted_label": ", ".join(self.predicted)}
        return {**self.texts, **labels, "score": self.confidence}


def mistakes_of(judged: Sequence[Judged]) -> list[Judged]:
    """The texts that got wrong labels, the most confident first."""
    wrong = (found for found in judged if set(found.wanted) != set(found.predicted))
    return sorted(wrong, key=lambda found: -found.confidence)


def analyse(judged: Sequence[Judged], labels: Sequence[str]) -> dict[str, Any]:
    """The scores of each class that was wanted or predicted, the commonest confusions, and the worst mistakes."""
    wanted = collections.Counter(label for found in judged for label in found.wanted)
    predicted = collections.Counter(label for found in judged for label in found.predicted)
    right = collections.Counter(label for found in judged for label in found.wanted if label in found.predicted)
    per_class = {
        label: {
            "precision": 100 * right[label] / max(predicted[label], 1),
            "recall": 100 * right[label] / max(wanted[label], 1),
            "f1": 200 * right[label] / (wanted[label] + predicted[label]),
            "support": wanted[label],
        }
        for label in labels
        if wanted[label] or predicted[label]
    }
    mistakes = mistakes_of(judged)
    pairs = collections.Counter(
        (missed, added)
        for found in mistakes
        for missed in set(found.wanted).difference(found.predicted)
        for added in set(found.predicted).difference(found.wanted)
    )
    commonest = sorted(pairs, key=lambda pair: (-pairs[pair], pair))[:_LISTED]
    return {
        "per_class": per_class,
        "confusions": [{"label": a, "predicted_label": b, "count": pairs[a, b]} for a, b in commonest],
        "mistakes": [found.described() for found in mistakes[:_LISTED]],
    }
