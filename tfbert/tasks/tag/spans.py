"""From character spans to words with tags, which cannot say that entities overlap or end within a word."""

import collections
import functools
import re
from collections.abc import Callable, Iterable, Iterator

from tfbert.readers.conll import TaggedSentence
from tfbert.readers.reading import Reading
from tfbert.readers.spans import Span, SpannedText
from tfbert.text import characters

_CUT, _OVERLAPPING, _BLANK = "cut a word, and take in all of it", "overlap a longer one, and are left out", "are blank"
_BLANKS = "\\s\u200b\ufeff"
Notice = Callable[[str, Span], None]


def as_sentences(texts: Iterable[SpannedText], reading: Reading) -> Iterator[TaggedSentence]:
    """Names the first spans that are changed or lost, and counts them all. The texts are those of one file."""
    counts, source = collections.Counter[str](), ""

    def notice(found: SpannedText, problem: str, span: Span) -> None:
        counts[problem] += 1
        shown = f"{found.text[span.start : span.end][:40]!r} ({span.label!r})"
        reading.warn(problem, f"{found.line.where}: {shown} is among the spans that {problem}.")

    for found in texts:
        source = found.line.source
        yield _tagged(found, _usable(found, functools.partial(notice, found)))
    if counts:
        told = "; ".join(f"{count:,} {problem}" for problem, count in counts.items())
        reading.warn("spans", f"Of the spans in {source}, {told}.")


@functools.cache
def _solitary() -> frozenset[str]:
    return frozenset(map(chr, characters.solitary()))


def _is_within_word(text: str, place: int) -> bool:
    """As a served tagger parts its words: at blanks, signs and Chinese characters."""
    around = text[place - 1 : place + 1] if 0 < place < len(text) else " "
    return not re.search(f"[{_BLANKS}]", around) and _solitary().isdisjoint(around)


def _usable(found: SpannedText, notice: Notice) -> list[Span]:
    """Spans of whole words that do not overlap, in order."""
    text, whole = found.text, set()
    for span in dict.fromkeys(found.spans):
        inner = text[span.start : span.end]
        start, end = span.end - len(inner.lstrip()), span.start + len(inner.rstrip())
        if start >= end:
            notice(_BLANK, span)
            continue
        if _is_within_word(text, start) or _is_within_word(text, end):
            notice(_CUT, span)
        while _is_within_word(text, start):
            start -= 1
        while _is_within_word(text, end):
            end += 1
        whole.add(Span(start, end, span.label))
    kept, is_taken = [], bytearray(len(text))
    for span in sorted(whole, key=lambda span: (span.start - span.end, span)):
        if any(is_taken[span.start : span.end]):
            notice(_OVERLAPPING, span)
        else:
            is_taken[span.start : span.end] = [True] * (span.end - span.start)
            kept.append(span)
    return sorted(kept)


def _tagged(found: SpannedText, spans: Iterable[Span]) -> TaggedSentence:
    words, tags, done = list[str](), list[str](), 0
    for start, end, label in spans:
        before, inside = found.text[done:start].split(), found.text[start:end].split()
        words += before + inside
        tags += ["O"] * len(before) + [f"B-{label}"] + [f"I-{label}"] * (len(inside) - 1)
        done = end
    words += (after := found.text[done:].split())
    return TaggedSentence([found.line] * len(words), words, tags + ["O"] * len(after))
