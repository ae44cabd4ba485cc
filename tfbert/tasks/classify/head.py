"""A classifier's head, and what the training labels say of it: its classes, or the scale of its scores."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Self

import numpy as np

from tfbert.console import log
from tfbert.items.labelled import LabelledText, count_classes, count_label_sets
from tfbert.readers.reading import Reading
from tfbert.tasks.head import Head

# The values of `problem_type`, as transformers calls them.
SINGLE_LABEL = "single_label_classification"
MULTI_LABEL = "multi_label_classification"
REGRESSION = "regression"
_USUAL_SIZE = 10  # A head that starts near 0 reaches scores up to this size.


@dataclasses.dataclass(frozen=True, kw_only=True)
class ClassifyHead(Head):
    """A head with one label is a regression. A model from elsewhere may leave any field open."""

    of_training = (*Head.of_training, "label_counts", "positive_label", "probed", "abstention")

    problem_type: str | None = None
    text_pair: bool | None = None
    label_counts: Mapping[str, int] | None = None  # How many training texts have each label.
    positive_label: str | None = None  # Of two classes, the one whose f1 counts.
    label_scale: Sequence[float] | None = None  # The mean and the spread by which scores are standardised.
    label_shares: Sequence[float] | None = None  # With several labels, the share of the training texts that has each.
    thresholds: Sequence[float] | None = None  # With several labels, the probability from which each is given.
    distilled: bool | None = None  # Whether the labels are those of a teacher.
    probed: bool | None = None  # Whether its run began by fitting it to the starting model's vectors.
    abstention: Mapping[str, float] | None = None  # The fields of a `CutOff`.

    @property
    def is_regression(self) -> bool:
        return len(self.labels) == 1 and not self.is_multi_label

    @property
    def is_multi_label(self) -> bool:
        return self.problem_type == MULTI_LABEL

    @property
    def is_reranker(self) -> bool:
        return len(self.labels) == 1 and self.problem_type != REGRESSION

    def with_labels(self, labels: Sequence[str]) -> Self:
        head = super().with_labels(labels)
        if self.label_shares is None:
            return head
        shares = dict(zip(self.labels, self.label_shares, strict=True))
        return head.replace(label_shares=[shares.get(name, min(self.label_shares)) for name in labels])

    def continues(self, before: Self) -> bool:
        if self.labels != before.labels:
            return False
        if before.label_scale or not self.label_scale:
            return before.label_scale == self.label_scale
        # That head gave its scores as they are, whichever those were. It helps if ours are of a like size.
        mean, spread = self.label_scale
        return spread >= 1 and abs(mean) <= _USUAL_SIZE * spread


def head_for_classes(items: Iterable[LabelledText], before: ClassifyHead, reading: Reading) -> ClassifyHead:
    counts = count_classes(items, reading, before.labels)
    return ClassifyHead(problem_type=SINGLE_LABEL, labels=tuple(counts), label_counts=dict(sorted(counts.items())))


def head_for_label_sets(items: Iterable[LabelledText], before: ClassifyHead) -> ClassifyHead:
    counts, texts = count_label_sets(items, before.labels)
    return ClassifyHead(
        problem_type=MULTI_LABEL,
        labels=tuple(counts),
        label_counts=dict(sorted(counts.items())),
        label_shares=[count / (texts + 1) for count in counts.values()],
    )


def head_for_scores(items: Iterable[LabelledText], before: ClassifyHead, may_scale: bool) -> ClassifyHead:
    """Scores are standardised where a head could not learn them as they are, or as the starting head's were."""
    head = ClassifyHead(problem_type=REGRESSION, labels=("LABEL_0",))
    if not may_scale:
        return head
    scores = np.fromiter((float(item.label or "") for item in items), np.float64)
    mean = float(scores.mean())
    spread = float(scores.std()) or 1.0
    old = before.label_scale
    if old and abs(mean - old[0]) < 3 * old[1] and 1 / 3 < spread / old[1] < 3:
        mean, spread = old
    elif abs(mean) <= _USUAL_SIZE and 1 / _USUAL_SIZE**2 <= spread <= _USUAL_SIZE:
        return head
    log.info(
        f"The training loss is that of (score - {mean:.6g}) / {spread:.6g}. The model gives the scores themselves."
    )
    return head.replace(label_scale=[mean, spread])
