"""Randomness without state: every draw is a hash of the integers that name it.

Nothing here depends on what was drawn before, on which rank asks, or on NumPy's generators, whose streams may change.
"""

import enum

import numpy as np
from numpy.typing import ArrayLike


class Purpose(enum.IntEnum):
    """Keeps draws for different ends apart. The numbers decide results, so they never change."""

    SHUFFLE = 1
    JOIN = 2
    MASK = 3
    PAIR = 4
    CUT = 5
    INITIALIZE = 6
    SHARDS = 7


def bits(*keys: ArrayLike) -> np.ndarray:
    """64 random bits for each combination of the broadcast integer keys (SplitMix64's mixing)."""
    state = np.zeros((), np.uint64)
    with np.errstate(over="ignore"):
        for key in keys:
            state = state + np.asarray(key).astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
            state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
            state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
            state = state ^ (state >> np.uint64(31))
    return state


def uniform(*keys: ArrayLike) -> np.ndarray:
    """Floats in [0, 1)."""
    return (bits(*keys) >> np.uint64(11)) * 2.0**-53


def below(limit: ArrayLike, *keys: ArrayLike) -> np.ndarray:
    """Integers in [0, limit)."""
    return (uniform(*keys) * np.asarray(limit)).astype(np.int64)


def permute(positions: np.ndarray, size: int, *keys: int) -> np.ndarray:
    """The values at `positions` of a random permutation of range(size), which is never held in memory.

    A Feistel network permutes the next power of four; values that fall outside the range go through it again.
    """
    half = np.uint64(max((size - 1).bit_length() + 1, 4) // 2)
    low_bits = (np.uint64(1) << half) - np.uint64(1)
    round_keys = bits(*keys, np.arange(6))
    values = positions.astype(np.uint64)
    pending = np.arange(len(values))
    while len(pending):
        left = values[pending] >> half
        right = values[pending] & low_bits
        for key in round_keys:
            left, right = right, left ^ (bits(key, right) & low_bits)
        values[pending] = (left << half) | right
        pending = pending[values[pending] >= size]
    return values.astype(np.int64)
