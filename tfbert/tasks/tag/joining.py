"""The text that a list of words stands for."""

import re
import zlib
from collections.abc import Sequence

from tfbert.scoring.answers import UNSPACED

_HANGUL = re.compile("[\uac00-\ud7a3]")
_OPENING, _CLOSING = tuple("([{“‘«¿¡$#@/-"), tuple(".,;:!?)]}”’»%'…/-")


def joined(words: Sequence[str]) -> str:
    """With spaces, unless the script has none or the words are its characters. There a blank word is a space."""
    whole = "".join(words)
    if all(len(word) <= 1 for word in words) and (UNSPACED.search(whole) or _HANGUL.search(whole)):
        return "".join(word or " " for word in words)
    if 2 * sum(bool(UNSPACED.search(word)) for word in words) <= sum(map(str.isalpha, words)):
        return " ".join(words)
    text = ""
    for word in words:
        edges = text[-1:] + word[:1]
        text += " " * (not word or (len(edges) == 2 and edges.isalnum() and not UNSPACED.search(edges))) + word
    return text


def joined_either_way(words: Sequence[str]) -> str:
    """Half of all sentences are punctuated as prose is: `(Paris),` for `( Paris ) ,`.

    BPE and unigram tokenizers give the two other tokens, and a tagger must know both.
    """
    text = joined(words)
    if text != " ".join(words) or zlib.crc32(text.encode(errors="replace")) % 2:
        return text
    text, is_open, quotes = "", True, 0
    for word in words:
        quotes += word == '"'
        closes = word.startswith(_CLOSING) or (word == '"' and quotes % 2 == 0)
        text += word if is_open or closes else f" {word}"
        is_open = word in _OPENING or (word == '"' and quotes % 2 == 1)
    return text
