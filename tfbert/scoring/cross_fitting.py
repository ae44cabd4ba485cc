"""Scores what is tuned on the held-out data as if it had been tuned elsewhere."""

from collections.abc import Iterator

import numpy as np

_FOLDS = 10


def folds(rows: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Pairs of the rows to tune on and the rows to answer with that tuning. Each row is answered once."""
    numbers = np.arange(rows)
    for fold in range(min(_FOLDS, rows)):
        yield numbers[numbers % _FOLDS != fold], numbers[fold::_FOLDS]
