"""Between the data's words, which carry the tags, and the units at which a tagger is read: words or tokens.

Where a word has several units, as `Anna-Lena` has, those are its parts. A row's `word_number` says to which of the
data's words a token belongs, and is -1 for one between words, such as a space.
"""

import bisect
import enum
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence, Set

import numpy as np

from tfbert.items.spans import Span
from tfbert.items.tagged import Tagged
from tfbert.scoring.entities import CONTINUING, split_tag, tags_of_parts
from tfbert.tasks.labels import Labels
from tfbert.tasks.rows import Counts, Row
from tfbert.tasks.tag.texts import TaggedText, Word, as_text, is_within_word
from tfbert.text import Vocabulary


class Labelled(enum.Enum):
    """What is given a tag: a word's first part, each of its parts, or every token."""

    FIRST_PARTS = enum.auto()
    PARTS = enum.auto()
    TOKENS = enum.auto()


def with_parts(items: Iterable[Tagged], vocabulary: Vocabulary) -> Iterator[TaggedText]:
    """The texts with their `whole_words`, and then a text that has the tags which only parts of words get.

    Only where a tokenizer marks a word's later pieces with ## does transformers find the same words.
    """
    has_words = any(
        token.startswith("##") for token in itertools.compress(vocabulary.tokens, vocabulary.continues_word)
    )
    examples: dict[str, Word] = {}
    for item in map(as_text, items):
        examples |= {word.tag: word for word in item.words}
        whole = (not any(is_within_word(item.text, edge) for edge in span[:2]) for span in item.entities)
        yield item._replace(whole_words=sum(whole)) if has_words else item
    parts = {part: word._replace(tag=part) for tag, word in examples.items() for part in tags_of_parts(tag, 3)}
    yield TaggedText("", [word for tag, word in parts.items() if tag not in examples], frozenset())


def add_labels(
    item: TaggedText, rows: Sequence[Row], labels: Sequence[str], labelled: Labelled, counts: Counts
) -> None:
    """Gives the rows `word_number`, `tags` and `is_read`, which marks the tokens that have a tag that the model has."""
    shares = [row.pop("in_share") > 0 for row in rows]
    starts, ends, is_unit = (
        np.concatenate([row[name][share] for row, share in zip(rows, shares, strict=True)])
        for name in ("word_starts", "word_ends", "word_is_unit")
    )
    units = np.flatnonzero(ends)
    starts, ends, numbers = starts[units].tolist(), ends[units].tolist(), np.full(len(ends), -1)
    numbers[units] = _word_numbers(item.words, starts, ends)
    _count(item, starts, ends, labels, counts)
    if labelled is Labelled.TOKENS:  # A word's later pieces go with its first.
        numbers = numbers[np.maximum.accumulate(np.arange(len(numbers)) * is_unit)]
    known = _numbers_of(tuple(labels))
    ids = np.array([known.get(tag, -1) for tag in _tags(item.words, numbers.tolist(), labelled)], int)
    limits = np.cumsum([share.sum() for share in shares])[:-1]
    by_row = zip(rows, shares, np.split(numbers, limits), np.split(ids, limits), strict=True)
    for row, share, own_words, own_tags in by_row:
        words, tags = np.full((2, len(share)), -1)
        words[share] = own_words
        tags[share] = own_tags
        row |= {"word_number": words, "tags": np.maximum(tags, 0), "is_read": tags >= 0}


@functools.lru_cache(1)
def _numbers_of(labels: tuple[str, ...]) -> dict[str, int]:
    return Labels(labels).ids


def _word_numbers(words: Sequence[Word], starts: Sequence[int], ends: Sequence[int]) -> list[int]:
    """A unit belongs to the word in which it starts, but an entity gets the units that spell it most closely.

    Units may share a character, whose bytes they split, and may reach across an entity's edge.
    """
    word_starts = [word.start for word in words]
    numbers = [bisect.bisect_right(word_starts, start) - 1 for start in starts]
    free = 0
    for number, word in enumerate(words):
        if word.tag == "O" or word.start == word.end:
            continue
        first = max(bisect.bisect_right(ends, word.start), free)
        after = bisect.bisect_left(starts, word.end)
        inside = [unit for unit in range(first, after) if word.start <= starts[unit] and ends[unit] <= word.end]
        if inside and starts[inside[0]] == word.start:
            first = inside[0]
        if inside and ends[inside[-1]] == word.end:
            numbers[inside[-1] + 1 : after] = [-1] * (after - inside[-1] - 1)
            after = inside[-1] + 1
        if first < after:
            numbers[first:after] = [number] * (after - first)
            free = after
    return numbers


def _tags(words: Sequence[Word], numbers: Sequence[int], labelled: Labelled) -> list[str]:
    """A tag for each token, or an empty one."""
    places: dict[int, list[int]] = {}
    for place, number in enumerate(numbers):
        places.setdefault(number, []).append(place)
    tags = [""] * len(numbers)
    between = places.pop(-1, [])
    for number, own in places.items():
        parts = tags_of_parts(words[number].tag, 1 if labelled is Labelled.FIRST_PARTS else len(own))
        for place, tag in zip(own, parts, strict=False):
            tags[place] = tag
    for place in reversed(between) if labelled is Labelled.TOKENS else ():
        following = tags[place + 1] if place + 1 < len(tags) else "O"
        tags[place] = tags_of_parts(following, 3)[1] if split_tag(following)[0] in CONTINUING else "O"
    return tags


def _count(item: TaggedText, starts: Sequence[int], ends: Sequence[int], labels: Sequence[str], counts: Counts) -> None:
    kinds = kinds_of(labels)
    firsts = set(starts)
    lasts = set(ends)
    counts["words with nothing to tokenize"] += sum(
        bisect.bisect_right(ends, word.start) >= bisect.bisect_left(starts, word.end) for word in item.words
    )
    counts["entities that begin or end where the tagger cannot"] += sum(
        span.start not in firsts or span.end not in lasts for span in item.entities
    )
    counts["entities of a kind unseen in training, which count as missed"] += sum(
        span.label not in kinds for span in item.entities
    )


def kinds_of(labels: Sequence[str]) -> set[str]:
    return {split_tag(name)[1] for name in labels}


def hits(item: TaggedText, rows: Sequence[Row], names: Sequence[str], served: Set[Span]) -> Iterator[bool]:
    """For each of the data's words, whether its first part got its tag. One without parts goes by what is `served`."""
    numbers, firsts = np.unique(_at_units(rows, "word_number"), return_index=True)
    found = dict(zip(numbers, _at_units(rows, "tag")[firsts], strict=True))
    for number, word in enumerate(item.words):
        if number in found:
            yield names[found[number]] in (word.tag, tags_of_parts(word.tag, 2)[0])
        else:
            kind = next((span.label for span in served if span.start <= word.start < span.end), "O")
            yield kind == split_tag(word.tag)[1]


def _at_units(rows: Sequence[Row], name: str) -> np.ndarray:
    return np.concatenate([row[name][row["word_ends"] > 0] for row in rows])
