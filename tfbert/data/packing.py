"""The arithmetic of packing: equal shares of a batch, and sequences side by side in rows."""

import bisect

import numpy as np


def deal(lengths: np.ndarray, hands: int) -> np.ndarray:
    """The hand that each sequence goes to, so that all get equally many, and nearly equal numbers of tokens.

    They are dealt from the longest down, to and fro.
    """
    turn, seat = np.divmod(np.arange(len(lengths)), hands)
    dealt = np.empty(len(lengths), np.int64)
    dealt[np.argsort(-lengths, kind="stable")] = np.where(turn % 2, hands - 1 - seat, seat)
    return dealt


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
