"""A classifier's last layer, fitted in NumPy to vectors that stay as they are."""

from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np
from scipy import special

from tfbert.scoring.calibration import Likeliest, best_temperature

_FREEDOM = 25.0  # The inverse of the penalty on the weights, for vectors that are centred and of length 1.
_ITERATIONS = 200
_FOLDS = 5
_SOFTENING = 2.0  # A temperature. Training goes on from a softened head, as a sure one has nothing left to learn.
_NEIGHBOURS = 10
_SPREADING_ROUNDS = 20
_FROM_NEIGHBOURS = 0.8  # Their share in a text's probabilities.
_UNLABELLED_WEIGHT = 3.0  # Of all of them, against all labelled ones.
_LOGITS_AT_ONCE = 2**22


class LinearHead(NamedTuple):
    weight: np.ndarray  # [classes, hidden]
    bias: np.ndarray

    def logits(self, vectors: np.ndarray) -> np.ndarray:
        return vectors @ self.weight.T + self.bias

    def logits_in_parts(self, vectors: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
        step = max(_LOGITS_AT_ONCE // len(self.bias), 1)
        parts = (slice(start, start + step) for start in range(0, len(vectors), step))
        return ((part, self.logits(vectors[part])) for part in parts)

    def predicted(self, vectors: np.ndarray) -> np.ndarray:
        return np.concatenate([logits.argmax(1) for _, logits in self.logits_in_parts(vectors)])

    def adjusted(self, temperature: float = 1.0, shifts: np.ndarray | None = None) -> Self:
        """The head whose logits are what `Likeliest.adjusted` makes of this one's."""
        bias = self.bias / temperature + (0 if shifts is None else shifts)
        return self._replace(weight=self.weight / temperature, bias=bias)

    def refitted(self, vectors: np.ndarray, labels: np.ndarray, weights: np.ndarray | float = 1.0) -> Self:
        """Logistic regression whose penalty pulls towards this head, so that it keeps what the rows do not touch.

        scikit-learn's pulls towards 0, and drops a class that has no row.
        """
        from scipy import optimize

        mean = vectors.mean(0, np.float64)
        length = np.sqrt(vectors.var(0, np.float64).sum()) or 1.0
        inputs = np.column_stack([(vectors - mean) / length, np.ones(len(vectors))])
        before = self.logits(vectors.astype(np.float64))
        right = np.arange(len(labels)), labels
        row_weights = np.broadcast_to(weights, labels.shape)

        def loss_and_gradient(flat: np.ndarray) -> tuple[float, np.ndarray]:
            log_probabilities = special.log_softmax(before + inputs @ flat.reshape(inputs.shape[1], -1), 1)
            errors = np.exp(log_probabilities)
            errors[right] -= 1
            gradient = inputs.T @ (errors * row_weights[:, None])
            loss = -log_probabilities[right] @ row_weights
            return loss + flat @ flat / (2 * _FREEDOM), gradient.ravel() + flat / _FREEDOM

        start = np.zeros(inputs.shape[1] * len(self.bias))
        options = {"maxiter": _ITERATIONS, "ftol": 1e-13}
        found = optimize.minimize(loss_and_gradient, start, jac=True, method="L-BFGS-B", options=options)
        change = found.x.reshape(inputs.shape[1], -1)
        added = change[:-1].T / length
        return self._replace(weight=self.weight + added, bias=self.bias + change[-1] - added @ mean)


def probe(vectors: np.ndarray, labels: np.ndarray, classes: int) -> LinearHead:
    """The head with which fine-tuning starts. Cross-validation tells how sure it may be."""
    blank = LinearHead(np.zeros((classes, vectors.shape[1])), np.zeros(classes))
    folds = np.argsort(np.argsort(labels, kind="stable")) % _FOLDS
    logits = np.zeros((len(labels), classes))
    for fold in np.unique(folds):
        is_out = folds == fold
        logits[is_out] = blank.refitted(vectors[~is_out], labels[~is_out]).logits(vectors[is_out])
    could_be_learnt = np.bincount(labels)[labels] > 1
    temperature = best_temperature(Likeliest.of(logits, labels).only(could_be_learnt), labels[could_be_learnt])
    return blank.refitted(vectors, labels).adjusted(_SOFTENING * temperature)


def with_unlabelled(head: LinearHead, vectors: np.ndarray, labels: np.ndarray, unlabelled: np.ndarray) -> LinearHead:
    """The head, refitted to the labelled vectors and to the classes that it and their neighbours give the others."""
    soft = head.adjusted(_SOFTENING)
    guessed = _spread(soft, vectors, labels, unlabelled).argmax(1)
    weight = min(_UNLABELLED_WEIGHT * len(labels) / len(guessed), 1)
    weights = np.repeat([1, weight], [len(labels), len(guessed)])
    refitted = soft.refitted(np.concatenate([vectors, unlabelled]), np.concatenate([labels, guessed]), weights)
    # Its own guesses are no reason to be surer.
    return refitted.adjusted(_mean_margin(refitted, unlabelled) / _mean_margin(head, unlabelled))


def _spread(head: LinearHead, vectors: np.ndarray, labels: np.ndarray, unlabelled: np.ndarray) -> np.ndarray:
    """Label spreading (Zhou et al., 2004): each unlabelled text's probabilities are mixed with its neighbours'."""
    from sklearn import neighbors, preprocessing

    points = np.concatenate([vectors, unlabelled])
    points = preprocessing.normalize(points - points.mean(0))
    edges = neighbors.kneighbors_graph(points, min(_NEIGHBOURS, len(points) - 1))
    averaging = preprocessing.normalize(edges + edges.T, "l1")[len(labels) :]
    own = special.softmax(head.logits(unlabelled), 1)
    known = np.zeros((len(labels), len(head.bias)))
    known[np.arange(len(labels)), labels] = 1
    mixed = own
    for _ in range(_SPREADING_ROUNDS):
        mixed = _FROM_NEIGHBOURS * (averaging @ np.concatenate([known, mixed])) + (1 - _FROM_NEIGHBOURS) * own
    return mixed


def _mean_margin(head: LinearHead, vectors: np.ndarray) -> float:
    """By how much the highest logit leads the next."""
    second, first = np.partition(head.logits(vectors), -2)[:, -2:].T
    return float(np.mean(first - second)) or 1.0
