"""The one place where bytes become text."""

import codecs
import itertools
import re
from collections.abc import Iterator

from tfbert.readers.reading import Reading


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
