"""What a classifier's job takes without an encoder: TF-IDF of tokens and their pairs, with a linear model."""

import warnings
from typing import Any

import numpy as np

from tfbert.scoring import classes, label_sets
from tfbert.tasks.classify.kinds import LabelKind, SeveralClasses
from tfbert.tasks.classify.one_class import OneClass
from tfbert.tasks.rows import RowExamples

# It has to stay cheap, so it learns from a sample of larger data, and is left out for more labels.
_MOST_TOKENS = 2 * 10**6
_MOST_TOKENS_BY_LABELS = 10**8
_MOST_LABELS = 500
_PAIRS = 2**20  # Pairs of tokens are hashed to so many features.
_ROWS_AT_ONCE = 4096


def tfidf_scores(kind: LabelKind, train: RowExamples, held_out: RowExamples, for_f1: bool) -> dict[str, float]:
    """Its scores on the held-out rows, and as `rows` how many it has learnt from."""
    from sklearn.exceptions import ConvergenceWarning

    labels = len(kind.head.labels)
    if kind.head.distilled:
        train = train.only(train.column("row/has_label") > 0)
    if labels > _MOST_LABELS or train.histogram.sum() < 2:
        return {}
    mean_length = np.average(np.arange(len(train.histogram)), weights=train.histogram)
    train = train.sample(int(min(_MOST_TOKENS, _MOST_TOKENS_BY_LABELS / labels) / mean_length))
    feature = "label_bytes" if isinstance(kind, SeveralClasses) else "label"
    (known, wanted), (asked, gold) = _counts(train, feature), _counts(held_out, feature)
    known, asked = _weighted(known, asked)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        warnings.simplefilter("ignore", UserWarning)  # Of labels that no row has, or that each have one.
        if isinstance(kind, OneClass):
            scores = _of_classes(kind, known, wanted, asked, gold, for_f1)
        elif isinstance(kind, SeveralClasses):
            scores = _of_label_sets(labels, known, wanted, asked, gold)
        else:
            scores = _of_values(known, wanted, asked, gold)
    return scores | {"rows": len(wanted)}


def _counts(examples: RowExamples, feature: str) -> tuple[Any, np.ndarray]:
    """A sparse matrix with each row's tokens and pairs of tokens, and the rows' labels."""
    from scipy import sparse

    parts = []
    labels = []
    count = int(examples.histogram.sum())
    for ids in np.array_split(np.arange(count), -(-count // _ROWS_AT_ONCE)):
        batch = examples.load(ids, int(examples.lengths(ids).max()), 0)
        rows, places = np.nonzero(batch["attention_mask"][:, 1:])
        before, tokens = (batch["input_ids"][rows, places + step].astype(np.int64) for step in (0, 1))
        columns = np.concatenate([tokens % _PAIRS, _PAIRS + (before * 1_000_003 + tokens * 7919) % (_PAIRS - 3)])
        entries = np.ones(len(columns)), (np.tile(rows, 2).astype(np.int32), columns.astype(np.int32))
        parts.append(sparse.csr_array(entries, shape=(len(ids), 2 * _PAIRS)))
        labels.append(batch[feature])
    return sparse.vstack(parts, "csr"), np.concatenate(labels)


def _weighted(known: Any, asked: Any) -> tuple[Any, Any]:
    from sklearn.feature_extraction.text import TfidfTransformer

    used = np.unique(known.indices)
    weighting = TfidfTransformer(sublinear_tf=True).fit(known[:, used])
    return weighting.transform(known[:, used]), weighting.transform(asked[:, used])


def _of_classes(
    kind: OneClass, known: Any, wanted: np.ndarray, asked: Any, gold: np.ndarray, for_f1: bool
) -> dict[str, float]:
    from sklearn.svm import LinearSVC

    predicted = np.full(len(gold), wanted[0])
    if np.ptp(wanted):
        model = LinearSVC(class_weight="balanced" if for_f1 else None, tol=1e-2, random_state=0)
        predicted = model.fit(known, wanted).predict(asked)
    numbers = np.where(gold < 0, len(kind.head.labels), gold).tolist()
    scores = classes.score_classes(predicted.tolist(), numbers, kind.positive(numbers))
    return {name: scores[name] for name in ("accuracy", "f1", "macro_f1")}


def _of_label_sets(labels: int, known: Any, wanted: np.ndarray, asked: Any, gold: np.ndarray) -> dict[str, float]:
    from scipy import sparse
    from sklearn.svm import LinearSVC

    wanted, gold = (np.unpackbits(packed.astype(np.uint8), 1, labels).astype(bool) for packed in (wanted, gold))
    model = LinearSVC(C=0.3, class_weight="balanced", tol=1e-2, random_state=0)
    given = [
        model.fit(known, marks).predict(asked) if marks.any() != marks.all() else np.full(len(gold), marks[0])
        for marks in wanted.T
    ]
    scores = label_sets.score_label_sets(sparse.csr_array(np.transpose(given)), sparse.csr_array(gold))
    return {"micro_f1": scores["micro_f1"]}


def _of_values(known: Any, wanted: np.ndarray, asked: Any, gold: np.ndarray) -> dict[str, float]:
    from sklearn.linear_model import Ridge

    return classes.score_values(Ridge().fit(known, wanted).predict(asked).tolist(), gold.tolist())
