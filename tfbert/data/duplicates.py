"""Finds the documents that repeat an earlier one, by sorting their hashes on disk. Memory holds a bit for each."""

import os
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tfbert import files
from tfbert.streams import in_groups

_SORTED_AT_ONCE = 2**22  # Documents.
_RANGES = 2**12  # Of hashes, by their first bits.
_ENTRY = np.dtype([("hash", "<u8"), ("number", "<i8")])
_HELD_OUT = -1  # In place of a document's number.


class Repeats(NamedTuple):
    bits: np.ndarray  # Packed, in little-endian order: 1 for each document to drop.
    duplicates: int  # How many of those repeat a document that is kept.
    held_out: int  # How many equal a held-out one.
    held_out_sum: int  # Of the hashes of those.


def find_repeats(held_out: Iterable[np.ndarray], own: Iterable[np.ndarray]) -> Repeats:
    """Each argument gives the uint64 hashes of documents, a block at a time. The result is about the `own` ones."""
    count = 0

    def entries() -> Iterator[np.ndarray]:
        nonlocal count
        for hashes in held_out:
            yield _entries(hashes, _HELD_OUT)
        for hashes in own:
            yield _entries(hashes, count + np.arange(len(hashes)))
            count += len(hashes)

    with files.naming(Path(tempfile.gettempdir())), tempfile.TemporaryFile() as file:
        runs = []  # For each sorted run, the offsets in the file at which its ranges begin.
        for group in in_groups(entries(), _SORTED_AT_ONCE, len):
            run = _sorted(group)
            places = np.searchsorted(run["hash"] // np.uint64(2**64 // _RANGES), np.arange(_RANGES + 1))
            runs.append(file.tell() + _ENTRY.itemsize * places)
            file.write(run.tobytes())
        file.flush()

        bits = np.zeros(-(-count // 8), np.uint8)
        dropped = held = held_sum = 0
        step = max(_RANGES // max(len(runs), 1), 1)
        for low in range(0, _RANGES if runs else 0, step):
            spans = ((int(run[low]), int(run[min(low + step, _RANGES)])) for run in runs)
            found = _sorted(
                [np.frombuffer(os.pread(file.fileno(), end - start, start), _ENTRY) for start, end in spans]
            )
            firsts = np.searchsorted(found["hash"], found["hash"])
            is_dropped = (firsts < np.arange(len(found))) & (found["number"] != _HELD_OUT)
            is_held = is_dropped & (found["number"][firsts] == _HELD_OUT)
            numbers = found["number"][is_dropped]
            np.bitwise_or.at(bits, numbers >> 3, (1 << (numbers & 7)).astype(np.uint8))
            dropped += len(numbers)
            held += int(is_held.sum())
            held_sum += int(found["hash"][is_held].sum())
    return Repeats(bits, dropped - held, held, held_sum % 2**64)


def _entries(hashes: np.ndarray, numbers: np.ndarray | int) -> np.ndarray:
    entries = np.empty(len(hashes), _ENTRY)
    entries["hash"] = hashes
    entries["number"] = numbers
    return entries


def _sorted(parts: list[np.ndarray]) -> np.ndarray:
    """By hash. Equal ones keep their order."""
    entries = np.concatenate(parts)
    return entries[np.argsort(entries["hash"], kind="stable")]


def dropped_among(bits: np.ndarray, first: int, count: int) -> np.ndarray:
    """Of `Repeats.bits`, the flags of so many documents from the `first` on."""
    flags = np.unpackbits(bits[first // 8 : -(-(first + count) // 8)], bitorder="little")
    return flags[first % 8 :][:count].astype(bool)
