"""A tagged text as it is served, whether its file has words with tags or a text with spans."""

import functools
import itertools
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from tfbert.items.spans import Span, SpannedText, trimmed, without_overlaps
from tfbert.items.tagged import Tagged, WrittenSentence
from tfbert.readers.lines import Line
from tfbert.scoring.answers import UNSPACED
from tfbert.scoring.entities import find_entities
from tfbert.text import characters

_BLANKS = "\\s\u200b\ufeff"
_HANGUL = re.compile("[\uac00-\ud7a3]")
_OPENING = tuple("([{“‘«¿¡$#@/-")
_CLOSING = tuple(".,;:!?)]}”’»%'…/-")


class Word(NamedTuple):
    start: int
    end: int
    tag: str
    line: Line


class TaggedText(NamedTuple):
    text: str
    words: Sequence[Word]  # What is trained on. They do not overlap.
    entities: frozenset[Span]  # What is scored: all that was marked, without any spaces at its ends.
    whole_words: int = 0  # How many of those are whole words to the tokenizer, where that has been looked into.


def joined(words: Sequence[str]) -> str:
    """The text that a list of words stands for.

    It has spaces, unless the script has none or the words are its characters. There a blank word is a space.
    """
    whole = "".join(words)
    if all(len(word) <= 1 for word in words) and (UNSPACED.search(whole) or _HANGUL.search(whole)):
        return "".join(word or " " for word in words)
    if 2 * sum(bool(UNSPACED.search(word)) for word in words) <= sum(map(str.isalpha, words)):
        return " ".join(words)
    text = ""
    for word in words:
        edges = text[-1:] + word[:1]
        parts_latin_words = len(edges) == 2 and edges.isalnum() and not UNSPACED.search(edges)
        text += f" {word}" if parts_latin_words or not word else word
    return text


def joined_either_way(words: Sequence[str]) -> str:
    """As `joined`, but half of all sentences are punctuated as prose is: `(Paris),` for `( Paris ) ,`.

    BPE and unigram tokenizers give the two other tokens, and a tagger must know both.
    """
    text = joined(words)
    if text != " ".join(words) or zlib.crc32(text.encode(errors="replace")) % 2:
        return text
    text = ""
    is_open = True
    quotes = 0
    for word in words:
        quotes += word == '"'
        closes = word.startswith(_CLOSING) or (word == '"' and quotes % 2 == 0)
        text += word if is_open or closes else f" {word}"
        is_open = word in _OPENING or (word == '"' and quotes % 2 == 1)
    return text


def as_text(item: Tagged | TaggedText, join: Callable[[Sequence[str]], str] = joined) -> TaggedText:
    """An item of any file as a text with its words. `join` makes a text of words that came without one."""
    if isinstance(item, TaggedText):
        return item
    if isinstance(item, SpannedText):
        entities = item.entities
        return TaggedText(item.text, words_around(item, without_overlaps(entities)), frozenset(entities))
    text = item.text if isinstance(item, WrittenSentence) else join(item.words)
    words = []
    end = 0
    for line, word, tag in zip(item.lines, item.words, item.tags, strict=True):
        start = text.index(word, end)
        end = start + len(word)
        words.append(Word(start, end, tag, line))
    spans = (Span(words[first].start, words[last].end, label) for label, first, last in find_entities(item.tags))
    return TaggedText(text, words, frozenset(trimmed(text, span) for span in spans))


def words_around(item: SpannedText, spans: Sequence[Span]) -> list[Word]:
    """The text, split at its spaces and at the ends of the spans."""

    def words(start: int, end: int, tags: Iterable[str]) -> Iterator[Word]:
        matches = re.compile(r"\S+").finditer(item.text, start, end)
        return (Word(*match.span(), tag, item.line) for match, tag in zip(matches, tags, strict=False))

    found = list[Word]()
    done = 0
    outside = itertools.repeat("O")
    for start, end, label in spans:
        found += words(done, start, outside)
        found += words(start, end, itertools.chain([f"B-{label}"], itertools.repeat(f"I-{label}")))
        done = end
    return [*found, *words(done, len(item.text), outside)]


def is_within_word(text: str, place: int) -> bool:
    """Whether a place lies inside a word. As in BERT, blanks, signs and Chinese characters part the words."""
    around = text[place - 1 : place + 1] if 0 < place < len(text) else " "
    return not re.search(f"[{_BLANKS}]", around) and _solitary().isdisjoint(around)


@functools.cache
def _solitary() -> frozenset[str]:
    return frozenset(map(chr, characters.solitary()))
