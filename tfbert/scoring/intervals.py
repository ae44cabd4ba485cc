"""95% intervals of scores in percent: how far a score may be from that on endless data of the same kind."""

import math

import numpy as np
from numpy.typing import ArrayLike

Interval = tuple[float, float]
_Z = 1.96


def of_share(share: float, variance: float, rows: int) -> Interval:
    """Wilson's, for as many trials as would have this variance. It keeps a width also at 0 and at 1."""
    trials = share * (1 - share) / variance if variance > 0 and 0 < share < 1 else max(rows, 1)
    middle = share + _Z**2 / (2 * trials)
    reach = _Z * math.sqrt(share * (1 - share) / trials + _Z**2 / (4 * trials**2))
    low, high = (100 * (middle + sign * reach) / (1 + _Z**2 / trials) for sign in (-1, 1))
    return max(low, 0.0), min(high, 100.0)


def of_ratio(earned: ArrayLike, possible: ArrayLike = 1) -> Interval:
    """For the sum of what the rows have earned over the sum of what they could have, as in an accuracy or an F1."""
    earned, possible = np.broadcast_arrays(np.asarray(earned, float), np.asarray(possible, float))
    total = possible.sum() or 1.0
    share = earned.sum() / total
    variance = np.square(earned - share * possible).sum() / total**2
    return of_share(float(share), float(variance), int(np.count_nonzero(possible)))


def of_correlation(percent: float, rows: int) -> Interval:
    """Fisher's."""
    if rows <= 3:
        return -100.0, 100.0
    middle, reach = math.atanh(np.clip(percent / 100, -0.9999, 0.9999)), _Z / math.sqrt(rows - 3)
    return min(100 * math.tanh(middle - reach), percent), max(100 * math.tanh(middle + reach), percent)
