"""The arithmetic of packing: equal shares of a batch, and sequences side by side in rows."""

import bisect

import numpy as np


def partition(lengths: np.ndarray, parts: int) -> np.ndarray:
    """The part that each sequence goes to, so that all get equally many, and nearly equal numbers of tokens.

    They are assigned from the longest down, in a round robin that turns back at each end.
    """
    turn, place = np.divmod(np.arange(len(lengths)), parts)
    assigned = np.empty(len(lengths), np.int64)
    assigned[np.argsort(-lengths, kind="stable")] = np.where(turn % 2, parts - 1 - place, place)
    return assigned


def fit_into_rows(lengths: np.ndarray, width: int) -> tuple[np.ndarray, int]:
    """Where each sequence starts, as row x width + column, and the number of rows.

    From the longest down, each goes into the fullest row that has room for it.
    """
    starts = np.zeros(len(lengths), np.int64)
    gaps: list[tuple[int, int]] = []  # (room, row), ascending.
    rows = 0
    for index in np.argsort(-lengths, kind="stable").tolist():
        length = int(lengths[index])
        place = bisect.bisect_left(gaps, (length, 0))
        room, row = gaps.pop(place) if place < len(gaps) else (width, rows)
        rows = max(rows, row + 1)
        starts[index] = (row + 1) * width - room
        bisect.insort(gaps, (room - length, row))
    return starts, rows
