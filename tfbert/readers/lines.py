"""A text file as numbered lines."""

import contextlib
import io
import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from tfbert import urls
from tfbert.errors import BadRecord, UserError, reading_errors
from tfbert.readers import containers, limits
from tfbert.readers.decoding import decode
from tfbert.readers.reading import Reading

PIECE_CHARACTERS = 2**16
_BREAK = re.compile(r"(\r\n?|\n)")
_UNDECODED = re.compile("[\udc80-\udcff]")
_SEEMS_UTF8 = re.compile("[ßÇÈÉ][‘’“”…–—«»]")  # As in "Spaß…", whose last two bytes are one character of UTF-8.


class Line(NamedTuple):
    source: str
    number: int
    text: str  # Without its line break.
    unit: str = "line"
    flaw: str = ""  # Why the text cannot be trusted. The reader that knows where its record ends raises it.
    goes_on: bool = False  # It is a piece of a long line, and not the last.
    ending: str = "\n"  # Its line break, which within a quoted cell is a part of the text.

    @property
    def where(self) -> str:
        return f"{urls.as_urls(self.source)}, {self.unit} {self.number}"

    def error(self, problem: str) -> BadRecord:
        return BadRecord(f"{self.where}: {problem}")

    def refusal(self, problem: str) -> UserError:
        """For a problem that skipping this record would not mend."""
        return UserError(f"{self.where}: {problem}")

    def sound_text(self) -> str:
        if self.flaw:
            raise self.error(self.flaw)
        return self.text


def read_pieces(path: Path | None, reading: Reading) -> Iterator[Line]:
    """The lines of a file, or of standard input for None. A long one comes in pieces, so memory is bounded."""
    source, number, rest, encoding, goes_on = str(path or "standard input"), 1, "", "utf-8", False
    breaks = io.IncrementalNewlineDecoder(None, translate=False)  # It never parts a CR from its LF.

    def piece(text: str, goes_on: bool = False, ending: str = "\n") -> Line:
        return Line(source, number, text, "line", _flaw(text, encoding, reading), goes_on, ending)

    with reading_errors(source):
        for block, encoding in decode(containers.read_chunks(path, source), source, reading):  # noqa: B007
            *ended, rest = _BREAK.split(rest + breaks.decode(block))
            for text, ending in zip(ended[::2], ended[1::2], strict=True):
                yield piece(text, ending=ending)
                number, goes_on = number + 1, False
            if len(rest) >= PIECE_CHARACTERS:
                yield piece(rest, goes_on := True)
                rest = ""
    if breaks.decode("", final=True) or rest or goes_on:
        yield piece(rest)


def _flaw(text: str, encoding: str, reading: Reading) -> str:
    if "\0" in text:
        return "holds a NUL character, so the file is binary, damaged, or UTF-16 without its mark. Save it as UTF-8."
    if text.isascii():
        return ""
    if _UNDECODED.search(text):
        return f"not {encoding.upper()} text. Save the file as UTF-8, or give its --encoding, such as windows-1251."
    if not (encoding.startswith("utf") or reading.settings.encoding):  # Files may have been joined.
        raw = (text := _SEEMS_UTF8.sub("", text)).encode(encoding, "replace")
        if len(raw) == len(text) and not raw.isascii() and "\ufffd" not in raw.decode("utf-8", "replace"):
            return f"UTF-8 in a file that is otherwise {encoding.title()}. Save all as UTF-8, or give --encoding."
    return ""


def first_piece(path: Path, reading: Reading) -> tuple[Line | None, Iterator[Line]]:
    """The first piece that is not blank, by which a file's format is told, and all pieces from that one on."""
    pieces = itertools.dropwhile(lambda line: not line.text.strip(), read_pieces(path, reading))
    first = next(pieces, None)
    if first is None:
        reading.warn("empty", f"{path} is empty.")
    elif first.text.count("\0") > len(first.text) // 4:  # No record of such a file would be sound.
        raise first.refusal(first.flaw)
    return first, itertools.chain([first] if first else [], pieces)


def whole_lines(pieces: Iterable[Line]) -> Iterator[Line]:
    """Without the byte-order marks that joined files keep."""
    parts: list[Line] = []
    size = 0
    for line in pieces:
        if parts or line.goes_on:
            parts.append(line)
            if (size := size + len(line.text)) > limits.RECORD_CHARACTERS:
                raise line.refusal(f"longer than the limit of {limits.RECORD_CHARACTERS:,} characters.")
            if line.goes_on:
                continue
            line = line._replace(text="".join(part.text for part in parts), flaw=max(part.flaw for part in parts))
            parts, size = [], 0
        yield line._replace(text=line.text[1:]) if line.text.startswith("\ufeff") else line


def read_lines(path: Path | None, reading: Reading) -> Iterator[Line]:
    return whole_lines(read_pieces(path, reading))


def whole_text(pieces: Iterable[Line], limit: int) -> str:
    """For files that are one thing, of which no line can be skipped. Every line ends in a line feed."""
    text = io.StringIO()
    for piece in pieces:
        if piece.flaw:
            raise piece.refusal(piece.flaw)
        text.write(piece.text if piece.goes_on else f"{piece.text}\n")
        if text.tell() > limit:
            raise UserError(f"{piece.source} is read whole, and is longer than the limit of {limit:,} characters.")
    return text.getvalue()


def read_text(path: Path, limit: int) -> str:
    # Telling the encoding and numbering the lines of a vocabulary would take a tenth of a second of every start.
    with contextlib.suppress(OSError, UnicodeDecodeError):
        if path.is_file() and 0 < path.stat().st_size < limit and containers.is_plain(path):
            text = path.read_text("utf-8-sig")
            if text.endswith("\n") and "\0" not in text:
                return text
    return whole_text(read_pieces(path, Reading()), limit)
