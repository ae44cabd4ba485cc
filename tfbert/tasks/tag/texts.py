"""A tagged text as it is served, whether its file has words with tags or a text with spans."""

import collections
import functools
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from tfbert.readers.lines import Line
from tfbert.readers.reading import Reading
from tfbert.readers.spans import Span, SpannedText
from tfbert.readers.tagged import Tagged, WrittenSentence
from tfbert.scoring.entities import find_entities
from tfbert.tasks.tag.joining import joined
from tfbert.text import characters

_OVERLAPPING, _BLANK = "overlap a longer one, so that a tagger cannot give both", "are blank, and are left out"
_BLANKS = "\\s\u200b\ufeff"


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


def as_text(item: Tagged | TaggedText, join: Callable[[Sequence[str]], str] = joined) -> TaggedText:
    """`join` makes a text of words that came without one."""
    if isinstance(item, TaggedText):
        return item
    if isinstance(item, SpannedText):
        entities = _marked(item)
        return TaggedText(item.text, words_around(item, without_overlaps(entities)), frozenset(entities))
    text = item.text if isinstance(item, WrittenSentence) else join(item.words)
    words, end = [], 0
    for line, word, tag in zip(item.lines, item.words, item.tags, strict=True):
        start = text.index(word, end)
        words.append(Word(start, end := start + len(word), tag, line))
    spans = (Span(words[first].start, words[last].end, label) for label, first, last in find_entities(item.tags))
    return TaggedText(text, words, frozenset(_trimmed(text, span) for span in spans))


def _trimmed(text: str, span: Span) -> Span:
    inner = text[span.start : span.end]
    return Span(span.end - len(inner.lstrip()), span.start + len(inner.rstrip()), span.label)


def _marked(item: SpannedText) -> set[Span]:
    return {span for span in (_trimmed(item.text, span) for span in item.spans) if span.start < span.end}


def without_overlaps(spans: Iterable[Span]) -> list[Span]:
    """In order. Of spans that overlap, the longest stays."""
    kept, taken = [], set[int]()
    for span in sorted(spans, key=lambda span: (span.start - span.end, span)):
        if taken.isdisjoint(places := range(span.start, span.end)):
            taken.update(places)
            kept.append(span)
    return sorted(kept)


def words_around(item: SpannedText, spans: Sequence[Span]) -> list[Word]:
    """The text, split at its spaces and at the ends of the spans."""

    def words(start: int, end: int, tags: Iterable[str]) -> Iterator[Word]:
        matches = re.compile(r"\S+").finditer(item.text, start, end)
        return (Word(*match.span(), tag, item.line) for match, tag in zip(matches, tags, strict=False))

    found, done, outside = list[Word](), 0, itertools.repeat("O")
    for start, end, label in spans:
        found += words(done, start, outside)
        found += words(start, end, itertools.chain([f"B-{label}"], itertools.repeat(f"I-{label}")))
        done = end
    return [*found, *words(done, len(item.text), outside)]


def is_within_word(text: str, place: int) -> bool:
    """As BERT parts its words: at blanks, signs and Chinese characters."""
    around = text[place - 1 : place + 1] if 0 < place < len(text) else " "
    return not re.search(f"[{_BLANKS}]", around) and _solitary().isdisjoint(around)


@functools.cache
def _solitary() -> frozenset[str]:
    return frozenset(map(chr, characters.solitary()))


def telling_of_spans(items: Iterable[Tagged], reading: Reading) -> Iterator[Tagged]:
    """Names the first spans that cannot be trained on, and counts them all. The items are those of one file."""
    counts, source = collections.Counter[str](), ""
    for item in items:
        if isinstance(item, SpannedText):
            source, marked = item.line.source, _marked(item)
            lost = [(_BLANK, span) for span in item.spans if not item.text[span.start : span.end].strip()]
            lost += [(_OVERLAPPING, span) for span in sorted(marked.difference(without_overlaps(marked)))]
            for problem, span in lost:
                counts[problem] += 1
                shown = f"{item.text[span.start : span.end][:40]!r} ({span.label!r})"
                reading.warn(problem, f"{item.line.where}: {shown} is among the spans that {problem}.")
        yield item
    if counts:
        told = "; ".join(f"{count:,} {problem}" for problem, count in counts.items())
        reading.warn("spans", f"Of the spans in {source}, {told}.")
