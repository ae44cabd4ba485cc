"""Makes a classifier's probabilities mean what they say, and measures how far they do."""

from typing import NamedTuple, Self

import numpy as np
from scipy import special

_CANDIDATES = 100
_BINS = 15
_HOTTEST = 20.0  # A temperature lies between this and its inverse.


class Likeliest(NamedTuple):
    """Each row's likeliest classes. Thousands of logits for every row would fill memory.

    Where classes are left out, the last column has the label -1, and the logit that they would have if all were alike.
    """

    labels: np.ndarray  # [rows, candidates]
    logits: np.ndarray
    classes: int

    @classmethod
    def of(cls, logits: np.ndarray, gold: np.ndarray) -> Self:
        """Keeps each row's right class too, unless that is -1."""
        classes = logits.shape[1]
        if classes <= _CANDIDATES:
            return cls(np.broadcast_to(np.arange(classes, dtype=np.int32), logits.shape), logits, classes)
        ranked = np.where(np.arange(classes) == gold[:, None], np.inf, logits)
        labels = np.sort(np.argpartition(-ranked, _CANDIDATES)[:, :_CANDIDATES]).astype(np.int32)
        others = logits.copy()
        np.put_along_axis(others, labels, -np.inf, 1)
        mean = special.logsumexp(others, 1) - np.log(classes - _CANDIDATES)
        kept = np.column_stack([np.take_along_axis(logits, labels, 1), mean])
        return cls(np.pad(labels, [(0, 0), (0, 1)], constant_values=-1), kept, classes)

    def only(self, rows: np.ndarray) -> Self:
        return self._replace(labels=self.labels[rows], logits=self.logits[rows])

    def adjusted(self, temperature: float = 1.0, shifts: np.ndarray | None = None) -> Self:
        """With every logit divided by the temperature, and then moved by its class's shift."""
        moves = 0.0 if shifts is None else np.append(shifts, shifts.min())[self.labels]
        return self._replace(logits=self.logits.astype(np.float64) / temperature + moves)

    @property
    def predicted(self) -> np.ndarray:
        return np.take_along_axis(self.labels, self.logits.argmax(1)[:, None], 1)[:, 0]

    @property
    def confidence(self) -> np.ndarray:
        """The probability of the predicted class."""
        return np.exp(self._log_probabilities().max(1))

    def losses(self, gold: np.ndarray) -> np.ndarray:
        """Each row's cross-entropy, which is 0 for a class that the model lacks."""
        return -np.where(self.labels == gold[:, None], self._log_probabilities(), 0).sum(1)

    def _log_probabilities(self) -> np.ndarray:
        logits = self.logits.astype(np.float64)
        counts = np.where(self.labels < 0, self.classes - _CANDIDATES, 1)
        return logits - special.logsumexp(logits, 1, counts, keepdims=True)


def best_temperature(answers: Likeliest, gold: np.ndarray) -> float:
    """The temperature with the lowest cross-entropy (Guo et al., 2017).

    A log-normal prior around 1 keeps a few rows that are all right from making the model certain of everything.
    """
    from scipy import optimize

    def loss(log_temperature: float) -> float:
        return answers.adjusted(np.exp(log_temperature)).losses(gold).sum() + log_temperature**2 / 2

    reach = np.log(_HOTTEST)
    return float(np.exp(optimize.minimize_scalar(loss, bounds=(-reach, reach), options={"xatol": 1e-7}).x))


def calibration_error(confidence: np.ndarray, is_right: np.ndarray) -> float:
    """The expected calibration error: the mean gap between confidence and accuracy, in 15 bins of equal width."""
    bins = np.minimum((confidence * _BINS).astype(int), _BINS - 1)
    return float(np.abs(np.bincount(bins, confidence - is_right)).sum() / len(confidence))
