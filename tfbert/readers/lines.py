"""A file's bytes, unpacked and decoded, as numbered lines."""

import codecs
import functools
import io
import itertools
import re
import sys
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from more_itertools import consume

from tfbert import limits, urls
from tfbert.errors import BadRecord, UserError, reading_errors
from tfbert.readers.reading import Reading
from tfbert.readers.skimming import Skimmer

SAMPLE_BYTES = 2**20  # A file's encoding is told from so many of its first bytes.
PIECE_CHARACTERS = 2**16
new_tuple: Any = tuple.__new__  # It makes a NamedTuple in half the time, for code that runs for every row of a file.
_PARQUET = b"PAR1\x15"
_ZIP = b"PK\x03\x04"
_NOT_TEXT = {  # By a pattern for the first bytes.
    _ZIP: "is a zip or Office file. Unpack it, or export it as text.",
    rb"(?s).{257}ustar(\x00|  \x00)": "is a tar archive. Unpack it, and give its folder.",
    rb"\xd0\xcf\x11\xe0": "is an old or a locked Office file. Save it as .xlsx without a password, or as CSV.",
    _PARQUET: "is a Parquet file, where text is needed.",
    b"x\x9c": "is packed as spaCy's .spacy files are. Write each Doc's to_json() on a line of its own.",
    b"%PDF-": "is a PDF file. Export it as text.",
    rb"\{\\rtf1": "is an RTF file. Save it as plain text.",
    rb"(?s).{3}\0{5}.{4}\n": "holds TFRecords, which only pre-training reads, plain or as gzip. Give text.",
}
# Its middle would drown the accents.
_LONG_ASCII = re.compile(rb"(?<![\t-\r -~])([\t-\r -~]{64})[\t-\r -~]+([\t-\r -~]{64})")
_EVIDENCE_BYTES = 2**14  # chardet scores no more, and a damaged byte in the rest would only rule out UTF-8.
_LEAST_CONFIDENCE = 0.1  # Below it, the text resembles no language.
_LESS_CONFIDENCE = {"cp1252": 0, "mac-roman": 0.025, "cp437": 0.025, "cp850": 0.025}  # It does for Excel's usual ones.
_LEAST_LEAD = 0.05  # Over an encoding that reads all characters otherwise, as a share of the confidence.
_HOLDS_NUL = "holds a NUL character, so the file is binary, damaged, or UTF-16 without its mark. Save it as UTF-8."


class Line(NamedTuple):
    """A line of a file, or a row's place in one, which every message about a record names."""

    source: str
    number: int
    text: str  # Without its line break.
    unit: str = "line"
    flaw: str = ""  # Why the text cannot be trusted. The reader that knows where its record ends raises it.
    goes_on: bool = False  # It is a piece of a long line, and not the last.
    ending: str = "\n"  # Its line break, which within a quoted cell is a part of the text.

    @property
    def where(self) -> str:
        # Results name their lines too, and do not pass through the console, which words local copies as URLs.
        return f"{urls.as_urls(self.source)}, {self.unit} {self.number}"

    def record(self, number: int) -> "Line":
        """The place of one of the records that share this line."""
        return self._replace(unit=f"{self.unit} {self.number}, record", number=number)

    def error(self, problem: str) -> BadRecord:
        """The error for a problem of this record alone, which --skip-bad-records passes over."""
        return BadRecord(f"{self.where}: {problem}")

    def refusal(self, problem: str) -> UserError:
        """The error for a problem that skipping this record would not mend."""
        return UserError(f"{self.where}: {problem}")

    def sound_text(self) -> str:
        """The text, if it has no flaw. Otherwise the flaw is raised as a bad record."""
        if self.flaw:
            raise self.error(self.flaw)
        return self.text


def read_pieces(
    path: Path | None, reading: Reading, skimmer: Skimmer | None = None, content: bytes | None = None
) -> Iterator[Line]:
    """The lines of a file, or of standard input for None. A long one comes in pieces, so memory is bounded.

    With the file's `content`, its path only names it.
    """
    source = str(path or "standard input")
    number = 1
    ending = "\n"
    goes_on = False
    with reading_errors(source), _opened(path, content) as raw:
        file = _decoded(_unpacked(raw, source), source, reading)
        readline = functools.partial(skimmer.readline, file) if skimmer else file.readline
        try:
            while piece := readline(PIECE_CHARACTERS):
                if piece == "\n" and ending == "\r":  # The last piece's limit fell between a CR and its LF.
                    ending = piece
                    continue
                text = piece.rstrip("\r\n")
                ending = piece[len(text) :]
                goes_on = len(text) == PIECE_CHARACTERS
                flaw = _HOLDS_NUL if "\0" in text else ""
                yield new_tuple(Line, (source, number, text, "line", flaw, goes_on, ending or "\n"))
                if not goes_on:
                    number += 1
                    number += skimmer.pass_rows(file, number) if skimmer else 0
        except UnicodeDecodeError as error:
            if skimmer:  # It has read ahead, so only another pass can name the line.
                consume(read_pieces(path, reading))
            number += error.object.count(b"\n", 0, error.start)  # The decoder works ahead of the lines.
            raise Line(source, number, "").refusal(
                f"not {file.encoding.upper()} text ({error.reason}). "
                "Mend this line, or give the file's --encoding, such as windows-1252."
            ) from error
    if goes_on:
        yield Line(source, number, "")


def _opened(path: Path | None, content: bytes | None) -> Any:
    if content is not None:
        return io.BufferedReader(io.BytesIO(content), min(len(content) + 1, SAMPLE_BYTES))
    return open(path or sys.stdin.fileno(), "rb", SAMPLE_BYTES, closefd=bool(path))


def _decoded(file: Any, source: str, reading: Reading) -> io.TextIOWrapper:
    """The one place where bytes become text. Line breaks stay as they are."""
    import chardet

    sample = file.peek()
    for magic, problem in _NOT_TEXT.items():
        if re.match(magic, sample):
            raise UserError(f"{source} {problem}")
    is_new = reading.rules.reads_by_format
    found = chardet.detect_all(
        _LONG_ASCII.sub(rb"\1\2", sample) if is_new else sample,
        ignore_threshold=True,
        max_bytes=_EVIDENCE_BYTES if is_new else SAMPLE_BYTES,
        compat_names=False,
        exclude_encodings=["iso8859-1", "iso8859-15"],  # They win ties with Windows-1252, and lack its quotes.
    )
    guess = found[0]["encoding"] or "ascii"
    is_proven = guess in ("utf-8", "utf-8-sig", "utf-16", "utf-32")
    given = reading.settings.encoding
    encoding = "utf-8" if guess == "ascii" else guess
    if given and (is_new or not is_proven):
        encoding = codecs.lookup(given).name
        if is_proven and not guess.startswith(encoding):
            reading.warn("encoding", f"{source} looks like {guess.upper()}, but is read as --encoding says.")
    elif not encoding.startswith("utf-"):
        _vouch_for(found, sample, source, reading)
    if encoding == "utf-8" and sample.startswith(codecs.BOM_UTF8):
        encoding = "utf-8-sig"
    return io.TextIOWrapper(file, encoding, newline="")


def _vouch_for(found: Sequence[Any], sample: bytes, source: str, reading: Reading) -> None:
    """Shows how chardet's first guess reads, and stops unless chardet is confident of it and has no close second."""

    def shown(guess: Any, among: str) -> str:
        words = re.findall(rf"\w{{0,12}}[{among}]\w{{0,12}}", sample.decode(guess["encoding"], "replace"))
        return f"{guess['encoding'].upper()}: {', '.join(map(repr, list(dict.fromkeys(words))[:3])) or 'no such word'}"

    def beyond_ascii(guess: Any) -> str:
        return re.sub(r"[\0-\x7f]+", "", sample.decode(guess["encoding"], "replace"))

    def refusal(readings: str) -> UserError:
        return UserError(
            f"{source} is damaged UTF-8, or does not show its encoding. It reads as {readings}. Save it as UTF-8, or "
            "give --encoding, such as windows-1252, mac-roman or cp850. With utf-8, the damaged line is named."
        )

    best, *others = found
    first = shown(best, r"^\0-\x7f")
    if reading.has_flags and reading.rules.stops_at_doubts:
        if best["confidence"] < _LESS_CONFIDENCE.get(best["encoding"], _LEAST_CONFIDENCE):
            raise refusal(first)
        own = beyond_ascii(best)
        known = set(own)
        for other in others:
            lead = max(1 - other["confidence"] / best["confidence"], 0)
            if lead < _LEAST_LEAD:
                new = "".join(one for one in beyond_ascii(other) if one not in known and one.isprintable())
                if lead * len(own) < _LEAST_LEAD * len(new):
                    raise refusal(f"{first}, or as {shown(other, ''.join(set(new)))}")
    reading.warn("encoding", f"{source} is read as {first}. If that is wrong, give --encoding.")


def _unpacked(raw: Any, source: str) -> Any:
    """A file's content, unpacked if it is compressed. Its `peek` gives `SAMPLE_BYTES`, or what a pipe has so far."""
    from xopen import xopen

    packed: Any = _CountedFile(raw)
    # The name matters only for pzstd's files, which begin with a frame that xopen does not know.
    file = xopen(packed, "rb", threads=0, format="zst" if source.endswith(".zst") else None)
    if file is packed:
        return raw
    return io.BufferedReader(_BombGuard(file, packed, source), SAMPLE_BYTES)


class _CountedFile(io.RawIOBase):
    """Counts the bytes that are read of a file. It gives few at a time, so that reading ahead adds little."""

    def __init__(self, file: io.BufferedReader) -> None:
        self._file = file
        self.peek = file.peek
        self.count = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        size = self._file.readinto(memoryview(buffer)[: io.DEFAULT_BUFFER_SIZE])
        self.count += size
        return size


class _BombGuard(io.RawIOBase):
    """Holds back what swells too much, so that a compression bomb is refused before any work is spent on it."""

    def __init__(self, unpacked: Any, packed: _CountedFile, source: str) -> None:
        self._unpacked = unpacked
        self._packed = packed
        self._source = source
        self._held = bytearray()
        self._total = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self._held or self._total > limits.UNPACKED_RATIO * self._packed.count:
            chunk = self._unpacked.read(SAMPLE_BYTES)
            if not chunk:
                break
            self._held += chunk
            self._total += len(chunk)
            limits.check_unpacking(self._source, self._total, self._packed.count)
        size = min(len(buffer), len(self._held))
        buffer[:size] = self._held[:size]
        del self._held[:size]
        return size


def first_piece(
    path: Path, reading: Reading, skimmer: Skimmer | None = None, content: bytes | None = None
) -> tuple[Line | None, Iterator[Line]]:
    """The first piece that is not blank, by which a file's format is told, and all pieces from that one on."""
    pieces = itertools.dropwhile(lambda line: not line.text.strip(), read_pieces(path, reading, skimmer, content))
    first = next(pieces, None)
    if first is None:
        reading.warn("empty", f"{path} is empty.")
        return None, pieces
    if first.text.count("\0") > len(first.text) // 4:  # No record of such a file would be sound.
        raise first.refusal(first.flaw)
    return first, itertools.chain([first], pieces)


def whole_lines(pieces: Iterable[Line]) -> Iterator[Line]:
    """Joins the pieces of each long line, and drops the byte-order marks that remain where files were joined."""
    parts: list[Line] = []
    size = 0
    for line in pieces:
        if parts or line.goes_on:
            parts.append(line)
            size += len(line.text)
            if size > limits.RECORD_CHARACTERS:
                raise line.refusal(f"longer than the limit of {limits.RECORD_CHARACTERS:,} characters.")
            if line.goes_on:
                continue
            line = line._replace(text="".join(part.text for part in parts), flaw=max(part.flaw for part in parts))
            parts = []
            size = 0
        yield line._replace(text=line.text[1:]) if line.text[:1] == "\ufeff" else line


def read_lines(path: Path | None, reading: Reading) -> Iterator[Line]:
    """The whole lines of a file, or of standard input for None."""
    return whole_lines(read_pieces(path, reading))


def whole_text(pieces: Iterable[Line], limit: int) -> str:
    """The text of a file of which no line can be skipped, such as one JSON value. Every line ends in a line feed."""
    text = io.StringIO()
    for piece in pieces:
        if piece.flaw:
            raise piece.refusal(piece.flaw)
        text.write(piece.text if piece.goes_on else f"{piece.text}\n")
        if text.tell() > limit:
            raise UserError(f"{piece.source} is read whole, and is longer than the limit of {limit:,} characters.")
    return text.getvalue()


def read_text(path: Path, limit: int) -> str:
    """The whole of a small file, such as a config or a vocabulary, if it has at most `limit` characters."""
    return whole_text(read_pieces(path, Reading()), limit)


def suffix(path: Path) -> str:
    """The extension in lower case, apart from that of a compression."""
    return Path(re.sub(r"\.(gz|bz2|xz|zstd?)$", "", path.name.lower())).suffix


def is_parquet(path: Path) -> bool:
    return _starts_with(path, _PARQUET)


def is_workbook(path: Path) -> bool:
    try:
        return _starts_with(path, _ZIP) and zipfile.Path(path, "xl/workbook.xml").exists()
    except (zipfile.BadZipFile, NotImplementedError, ValueError):
        return suffix(path) == ".xlsx"  # A damaged one.


def is_binary_table(path: Path) -> bool:
    """Whether the file is Parquet or xlsx, and so has no lines to look at."""
    return is_parquet(path) or is_workbook(path)


def _starts_with(path: Path, magic: bytes) -> bool:
    with path.open("rb") as file:
        return file.read(len(magic)) == magic
