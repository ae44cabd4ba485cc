"""A corpus in parts, which workers read apart: a range of a large file, a whole file, or several small ones.

The parts follow from the files' sizes and order, so planning them reads nothing.
"""

import codecs
import contextlib
import dataclasses
import hashlib
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

from tfbert import files, hashing, limits
from tfbert.config import CorpusSettings
from tfbert.errors import UserError
from tfbert.readers.corpus import WIKI_OPENING, Passage, from_pieces, is_delimited, read_corpus
from tfbert.readers.json_files import is_json
from tfbert.readers.lines import Line, first_piece, read_pieces
from tfbert.readers.reading import Reading
from tfbert.storage import copies

A = TypeVar("A")
# All these decide which parts and shards there are, and so the order of training.
PART_BYTES = 2**23
LONGEST_DOCUMENT = 2**21  # Characters. A longer one counts as several, so that none has to fit in memory.
_SMALL_BYTES = 2**18  # Smaller files share a part, of four times this size.
_HEAD_BYTES = 2**14
_IN_MEMORY_BYTES = 2**26
_COUNTED_BYTES = 2**30  # Up to here, a mistake is worth counting the lines before its range.
_NEWLINE = b"\n"
_NO_RANGES = (".gz", ".bz2", ".xz", ".zst", ".zstd", ".csv", ".tsv", ".parquet", ".xlsx")
_BINARY_TABLES = (b"PAR1", b"PK")
# Where a range may begin, the best first.
_LINE = rb"[\r\n]"
_IN_A_DOCUMENT = (_LINE, rb" ", rb"[^\x80-\xbf]")
_IN_TEXT = (rb"(?>\r\n?|\n)[ \t]*[\r\n]", *_IN_A_DOCUMENT)
_IN_WIKI = (_LINE + WIKI_OPENING.encode(), *_IN_A_DOCUMENT)


class Span(NamedTuple):
    """The documents of a file that begin from about `start` to about `stop`."""

    path: Path
    version: copies.Version
    start: int
    stop: int


class Excerpt(NamedTuple):
    """What a span holds."""

    digest: str  # Of its bytes.
    head: bytes  # Of its file.
    passages: Callable[[Reading], Iterator[Passage]]


def plan_parts(paths: Sequence[Path], versions: Sequence[copies.Version]) -> list[list[Span]]:
    whole = (Span(path, version, 0, version.size) for path, version in zip(paths, versions, strict=True))
    parts: list[list[Span]] = []
    for is_small, spans in itertools.groupby(whole, lambda span: span.stop < _SMALL_BYTES):
        if is_small:
            parts += stable_groups(list(spans), 4 * _SMALL_BYTES, lambda span: span.stop)
        else:
            parts += ([own] for span in spans for own in _ranges(span))
    return parts


def _ranges(whole: Span) -> list[Span]:
    if whole.path.suffix.lower() in _NO_RANGES:
        return [whole]
    starts = range(0, whole.stop, PART_BYTES)
    return [whole._replace(start=start, stop=min(start + PART_BYTES, whole.stop)) for start in starts]


def stable_groups(items: Sequence[A], limit: int, size: Callable[[A], int]) -> Iterator[list[A]]:
    """Consecutive items, in groups that end at `limit` or by lot.

    An item's lot goes by the last three sizes. So a new item changes only the groups near it, and not all later ones.
    """
    sizes = np.array([0, 0, *map(size, items)])
    ends = hashing.uniform(hashing.Purpose.SHARDS, sizes[:-2], sizes[1:-1], sizes[2:]) < sizes[2:] / (4 * limit)
    group = []
    total = 0
    for item, is_end in zip(items, ends.tolist(), strict=True):
        group.append(item)
        total += size(item)
        if total >= limit or (is_end and total >= limit / 4):
            yield group
            group = []
            total = 0
    if group:
        yield group


def read_span(span: Span, settings: CorpusSettings, reading: Reading, stack: contextlib.ExitStack) -> Excerpt | None:
    """Reads the span's bytes. None if its file cannot be read in ranges, as the first span then takes it all.

    A table or a large file that is taken whole is read from a disk, on which it stays until the `stack` is closed.
    """
    path, size = span.path, span.version.size
    field = settings.text_field
    has_ranges = copies.has_ranges(path)
    if has_ranges and span.stop - span.start < size:
        head = copies.read_range(path, 0, min(_HEAD_BYTES, size))
        if first := _first_line(path, head, reading):
            return _read_range(span, head, first, field)
    if span.start:
        return None
    if has_ranges and size <= _IN_MEMORY_BYTES and not is_delimited(path):
        content = copies.read_range(path, 0, size)
        if not content.startswith(_BINARY_TABLES):
            digest = hashlib.sha256(content).hexdigest()
            return Excerpt(digest, content[:_HEAD_BYTES], lambda own: _whole(path, content, field, own))
    stack.enter_context(copies.borrowed(path))
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
    return Excerpt(files.file_digest(path), head, lambda own: read_corpus([path], settings, own))


def _whole(path: Path, content: bytes, field: str, reading: Reading) -> Iterator[Passage]:
    first, pieces = first_piece(path, reading, content=content)
    return from_pieces(path, first, pieces, field, reading) if first else iter(())


def _first_line(path: Path, head: bytes, reading: Reading) -> Line | None:
    """The line that tells a file's format, if it is plain text or JSON Lines in UTF-8, and so has ranges."""
    try:
        text = codecs.getincrementaldecoder("utf-8")().decode(head)  # It leaves out a character that is cut short.
    except UnicodeDecodeError:
        return None
    if codecs.lookup(reading.settings.encoding or "utf-8").name != "utf-8" or re.search("[\0\x1b]", text):
        return None
    first, _ = first_piece(path, _as_utf8(reading.quiet()), content=text.encode())
    return None if first and is_json(path, first) and not re.match(r"\s*\{\s*\S", first.text) else first


def _as_utf8(reading: Reading) -> Reading:
    """The same reading, which from now on guesses no encoding."""
    reading.settings = dataclasses.replace(reading.settings, encoding="utf-8")
    return reading


def _read_range(span: Span, head: bytes, first: Line, field: str) -> Excerpt:
    path = span.path
    if is_json(path, first):
        patterns, reach = [_LINE], 4 * limits.RECORD_CHARACTERS
    else:
        patterns, reach = list(_IN_WIKI if first.text.startswith(WIKI_OPENING) else _IN_TEXT), LONGEST_DOCUMENT
    start, stop = (_boundary(span, offset, patterns, reach) if offset else 0 for offset in (span.start, span.stop))
    content = copies.read_range(path, start, stop)
    name = Path(f"{path} from byte {start + 1:,}") if start else path  # The lines before it have not been counted.

    def in_whole_file(place: re.Match[str]) -> str:
        chunks = (copies.read_range(path, at, min(at + PART_BYTES, start)) for at in range(0, start, PART_BYTES))
        return f", line {int(place[1]) + sum(chunk.count(_NEWLINE) for chunk in chunks)}"

    def passages(reading: Reading) -> Iterator[Passage]:
        try:
            yield from from_pieces(path, first, read_pieces(name, _as_utf8(reading), content=content), field, reading)
        except UserError as error:
            if start > _COUNTED_BYTES or _NEWLINE not in content:
                raise
            raise UserError(re.sub(rf" from byte {start + 1:,}, line (\d+)", in_whole_file, str(error))) from error

    return Excerpt(hashlib.sha256(content).hexdigest(), head, passages)


def _boundary(span: Span, offset: int, patterns: Sequence[bytes], reach: int) -> int:
    """Where one range ends and the next begins: at the best of the patterns that is within reach of the offset."""
    size = span.version.size
    end = min(offset + reach, size)
    seen = b""
    while (place := offset + len(seen)) < end:
        seen += copies.read_range(span.path, place, min(place + max(len(seen), _HEAD_BYTES), end))
        if found := re.search(patterns[0], seen):
            return offset + found.start()
    if end == size:
        return size
    return offset + next((found.start() for pattern in patterns[1:] if (found := re.search(pattern, seen))), reach)


def documents(passages: Iterator[Passage]) -> Iterator[list[Passage]]:
    """The passages of each document."""
    document: list[Passage] = []
    size = 0
    for passage in passages:
        if document and (passage.opens_document or size > LONGEST_DOCUMENT):
            yield document
            document = []
            size = 0
        document.append(passage if document else passage._replace(opens_document=True))
        size += len(passage.text)
    if document:
        yield document
