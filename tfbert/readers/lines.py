"""What a file holds, told by its first bytes, and those bytes unpacked."""

import codecs
import contextlib
import io
import itertools
import re
import sys
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from tfbert import limits, urls
from tfbert.errors import BadRecord, UserError, reading_errors
from tfbert.readers.reading import Reading

CHUNK_BYTES = 2**16
_PARQUET, _ZIP = b"PAR1\x15", b"PK\x03\x04"
_COMPRESSIONS = {  # By fsspec's names.
    rb"\x1f\x8b": "gzip",
    rb"BZh\d(1AY|\x17rE)": "bz2",
    rb"\xfd7zXZ\x00": "xz",
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": "zstd",
}
_LONG_WINDOW = {"options": {100: 31}}  # zstd's window_log_max. Dumps are made with `zstd --long=31`.
_NOT_TEXT = {
    _ZIP: "is a zip or Office file. Unpack it, or export it as text.",
    rb"(?s).{257}ustar(\x00|  \x00)": "is a tar archive. Unpack it, and give its folder.",
    rb"\xd0\xcf\x11\xe0": "is an old or a locked Office file. Save it as .xlsx without a password, or as CSV.",
    _PARQUET: "is a Parquet file, where text is needed.",
    b"%PDF-": "is a PDF file. Export it as text.",
    rb"\{\\rtf1": "is an RTF file. Save it as plain text.",
    rb"(?s).{3}\0{5}.{4}\n": "holds TFRecords, which only pre-training reads, plain or as gzip. Give text.",
}


def suffix(path: Path) -> str:
    """The extension in lower case, apart from that of a compression."""
    return Path(re.sub(r"\.(gz|bz2|xz|zstd?)$", "", path.name.lower())).suffix


def _starts_with(path: Path, magic: bytes) -> bool:
    with path.open("rb") as file:
        return file.read(len(magic)) == magic


def is_plain(path: Path) -> bool:
    """Whether it is neither compressed nor of a format that is known not to be text."""
    with path.open("rb") as file:
        head = file.read(512)
    return not _look_up(head, _COMPRESSIONS | _NOT_TEXT)


def is_parquet(path: Path) -> bool:
    return _starts_with(path, _PARQUET)


def is_workbook(path: Path) -> bool:
    try:
        return _starts_with(path, _ZIP) and zipfile.Path(path, "xl/workbook.xml").exists()
    except (zipfile.BadZipFile, NotImplementedError, ValueError):
        return suffix(path) == ".xlsx"  # A damaged one.


def read_chunks(path: Path | None, source: str) -> Iterator[bytes]:
    """The bytes of a text file, or of standard input for None, as soon as they are there."""
    with open(path or sys.stdin.fileno(), "rb", closefd=path is not None) as raw:
        compression = _look_up(raw.peek(8), _COMPRESSIONS)
        chunks = _unpacked(raw, compression, source) if compression else iter(lambda: raw.read1(CHUNK_BYTES), b"")
        if problem := _look_up(first := next(chunks, b""), _NOT_TEXT):
            raise UserError(f"{source} {problem}")
        yield first
        yield from chunks


def _look_up(start: bytes, by_magic: dict[bytes, str]) -> str | None:
    return next((found for magic, found in by_magic.items() if re.match(magic, start)), None)


class _Counted(io.RawIOBase):
    def __init__(self, file: io.BufferedReader) -> None:
        self._file, self.count = file, 0

    def readinto(self, buffer: Any) -> int:
        self.count += (size := self._file.readinto(buffer))
        return size


def _unpacked(raw: io.BufferedReader, compression: str, source: str) -> Iterator[bytes]:
    """What swells too much is held back, so that a bomb is refused before any work is spent on its content."""
    from fsspec.compression import compr

    packed, held, size = _Counted(raw), [], 0
    with compr[compression](packed, mode="rb", **(_LONG_WINDOW if compression == "zstd" else {})) as file:
        while chunk := file.read(CHUNK_BYTES):
            held.append(chunk)
            limits.check_unpacking(source, size := size + len(chunk), packed.count)
            if size <= limits.UNPACKED_RATIO * packed.count:
                yield from held
                held = []
    yield from held


def decode(chunks: Iterator[bytes], source: str, reading: Reading) -> Iterator[tuple[str, str]]:
    """Texts with their encoding, which chardet tells from the first chunk beyond ASCII. Bad bytes become surrogates."""
    for sample in chunks:
        if not sample.isascii():
            break
        yield sample.decode(), "utf-8"
    else:
        return
    import chardet

    sample += b"" if sample[-1:].isascii() else next(chunks, b"")  # A character may have been cut in two.
    found = chardet.detect(_without_damage(sample), encoding_era=chardet.EncodingEra.MODERN_WEB, prefer_superset=True)
    encoding = (found["encoding"] or reading.settings.encoding or "utf-8").lower()
    if not encoding.startswith("utf"):
        encoding = reading.settings.encoding or encoding
        if not reading.settings.encoding:
            words = dict.fromkeys(re.findall(r"\w{0,12}[^\0-\x7f]\w{0,12}", sample.decode(encoding, "replace")))
            message = f"{source} is read as {encoding.title()}: {', '.join(map(repr, [*words][:3]))}."
            reading.warn("encoding", f"{message} If that is wrong, give --encoding.")
    for text in codecs.iterdecode(itertools.chain([sample], chunks), encoding, "surrogateescape"):
        yield text, encoding


def _without_damage(sample: bytes) -> bytes:
    """One bad byte in UTF-8 is a bad record. chardet would take it for a file in another encoding."""
    sound = sample.decode("utf-8", "ignore")
    return sound.encode() if len(sample) - len(sound.encode()) <= len(re.findall("[^\0-\x7f]", sound)) else sample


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
        for block, encoding in decode(read_chunks(path, source), source, reading):  # noqa: B007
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
        if path.is_file() and 0 < path.stat().st_size < limit and is_plain(path):
            text = path.read_text("utf-8-sig")
            if text.endswith("\n") and "\0" not in text:
                return text
    return whole_text(read_pieces(path, Reading()), limit)
