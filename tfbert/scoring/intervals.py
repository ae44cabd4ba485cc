"""How far a score may be trusted: its 95% interval in percent, and folds that keep tuning from flattering it."""

import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike

Interval = tuple[float, float]
_Z = 1.96
_FOLDS = 10


def of_share(share: float, variance: float, rows: int) -> Interval:
    """Wilson's interval, for as many trials as would have this variance. It keeps a width also at 0 and at 1."""
    trials = share * (1 - share) / variance if variance > 0 and 0 < share < 1 else max(rows, 1)
    middle = share + _Z**2 / (2 * trials)
    reach = _Z * math.sqrt(share * (1 - share) / trials + _Z**2 / (4 * trials**2))
    low, high = (100 * (middle + sign * reach) / (1 + _Z**2 / trials) for sign in (-1, 1))
    return max(low, 0.0), min(high, 100.0)


def of_ratio(earned: ArrayLike, possible: ArrayLike = 1) -> Interval:
    """The interval of what the rows have earned in all over what they could have, as in an accuracy or an F1."""
    earned, possible = np.broadcast_arrays(np.asarray(earned, float), np.asarray(possible, float))
    total = possible.sum() or 1.0
    share = earned.sum() / total
    variance = np.square(earned - share * possible).sum() / total**2
    return of_share(float(share), float(variance), int(np.count_nonzero(possible)))


def of_correlation(percent: float, rows: int) -> Interval:
    """Fisher's interval of a correlation."""
    if rows <= 3:
        return -100.0, 100.0
    middle = math.atanh(np.clip(percent / 100, -0.9999, 0.9999))
    reach = _Z / math.sqrt(rows - 3)
    return min(100 * math.tanh(middle - reach), percent), max(100 * math.tanh(middle + reach), percent)


def folds(rows: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Pairs of the rows to tune on and the rows to answer with that tuning. Each row is answered once."""
    numbers = np.arange(rows)
    for fold in range(min(_FOLDS, rows)):
        yield numbers[numbers % _FOLDS != fold], numbers[fold::_FOLDS]
