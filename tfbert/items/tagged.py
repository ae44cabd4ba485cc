"""Tagged texts: sentences of words with their tags, or texts with spans."""

import collections
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tfbert.config import TagSettings
from tfbert.formats import with_formats
from tfbert.formats.base import SAMPLE, Source
from tfbert.formats.conll import TAG, TaggedSentence
from tfbert.items.checks import UnreadFields, with_prose
from tfbert.items.schemes import respelling
from tfbert.items.spans import TEXTS, SpannedText, read_spans, with_lost_spans_told
from tfbert.readers.cells import unpacked
from tfbert.readers.delimited import SAMPLE_ROWS
from tfbert.readers.lines import Line
from tfbert.readers.reading import Reading
from tfbert.readers.records import Record, find_name, first_name, tell_columns
from tfbert.readers.tables import header_with
from tfbert.scoring.entities import to_iob2
from tfbert.streams import look_ahead

_WORDS = ("tokens", "words")
_TAGS = ("tags", "ner_tags", "labels", "ner")


class WrittenSentence(NamedTuple):
    """A `TaggedSentence` whose record also has the text that its words were split from."""

    lines: Sequence[Line]
    words: Sequence[str]
    tags: Sequence[str]
    text: str


Tagged = TaggedSentence | WrittenSentence | SpannedText


def read_tagged(
    paths: Iterable[Path], settings: TagSettings, reading: Reading | None = None, known_labels: Sequence[str] = ()
) -> Iterator[Tagged]:
    """The sentences or spanned texts of these files. Tags of any scheme become IOB2, unless they are to be kept.

    `known_labels` are a trained model's.
    """
    given = [name for name in (settings.word_column, settings.tag_column) if name]
    header = header_with(*([name] for name in (*TEXTS, *_WORDS, *given)))
    first = Source("tag", list(paths), settings, reading or Reading(settings), header, given, known_labels)
    for source, format in with_formats(first):
        sample, found = look_ahead(format.read(source), SAMPLE)
        if sample and isinstance(sample[0], Record):
            if not _has_word_lists(sample, settings):
                texts = (item for item in read_spans(source, format, found) if item.text.strip())
                yield from with_lost_spans_told(with_prose(texts, lambda item: [item.text], source), source, format)
                continue
            found = _from_lists(found, source, UnreadFields(source, format, given))
        sentences = _with_names((sentence for sentence in found if sentence.words), source)
        if settings.respell_tags and not settings.keep_tags:
            sentences = _respelt(sentences, source)
        yield from sentences if settings.keep_tags else (one._replace(tags=to_iob2(one.tags)) for one in sentences)


def _has_word_lists(sample: Sequence[Record], settings: TagSettings) -> bool:
    """Whether these records have lists of words, or at least no text in which spans could lie."""
    names = [settings.word_column, *_WORDS] if settings.word_column else _WORDS
    cells = (unpacked(record.fields.get(first_name(names, record) or "")) for record in sample[:SAMPLE_ROWS])
    has_words = any(isinstance(cell, list) and cell and isinstance(cell[0], str | int) for cell in cells)
    return has_words or not (settings.word_column or any(first_name(TEXTS, record) for record in sample))


def _with_names(sentences: Iterable[Any], source: Source) -> Iterator[Any]:
    """One file's sentences, with names in place of any tags that are numbers."""
    names = source.settings.tag_names.split(",") if source.settings.tag_names else []
    sample, sentences = look_ahead(sentences, SAMPLE_ROWS)
    has_names = any(TAG.match(tag) for sentence in sample for tag in sentence.tags)
    known: dict[str, str] = {}

    def named(sentence: TaggedSentence) -> TaggedSentence:
        if not known.keys() >= set(sentence.tags):
            pairs = zip(sentence.lines, sentence.tags, strict=True)
            known.update({tag: _named(line, tag, names, has_names) for line, tag in pairs})
        return sentence._replace(tags=list(map(known.__getitem__, sentence.tags)))

    return source.reading.sift(named, sentences)


def _respelt(sentences: Iterable[Any], source: Source) -> Iterator[Any]:
    """One file's sentences with their tags in the form of B-PER, unless the model knows them as they are written."""
    sample, sentences = look_ahead(sentences, SAMPLE)
    tags = collections.Counter(tag for sentence in sample for tag in sentence.tags)
    respell = respelling(tags, str(source.path), source.reading.rules.reads_by_format)
    if not respell or any(tag in source.known_labels for tag in tags if respell(tag) not in (tag, "O")):
        return sentences
    shown = ", ".join(f"{tag!r} as {respell(tag)!r}" for tag in sorted(tags) if respell(tag) != tag)
    source.reading.tell("scheme", f"Tags are read as entities: {shown[:100]}. --keep-tags takes them as they are.")
    return (sentence._replace(tags=[respell(tag) for tag in sentence.tags]) for sentence in sentences)


def _named(line: Line, tag: str, names: Sequence[str], among_names: bool) -> str:
    """The tag, or the name that it stands for if it is a number. `among_names` says that other tags are like B-PER."""
    tag = tag.strip()
    if not tag:
        raise line.error("a word has an empty tag.")
    if not tag.isdecimal():
        return tag
    if tag == "0" and among_names and not names:
        return "O"
    if len(tag) > 9 or int(tag) >= len(names):
        raise line.error(
            f"the tag {tag[:40]} is a number without a name. Give all in order, as in --tag-names O,B-PER,I-PER."
        )
    return names[int(tag)].strip()


def _from_lists(records: Iterable[Record], source: Source, unread: UnreadFields) -> Iterator[Tagged]:
    settings = source.settings
    reading = source.reading

    def column(record: Record, given: str | None, usual: Sequence[str], flag: str) -> str:
        present = [name for name in usual if find_name(name, record.fields)]
        name, *others = [given] if given else present or usual[:1]
        if others:
            reading.warn("tags", f"{name!r} is read, and not {others[0]!r}. {flag} names another.")
        _strings(record, name, f"{flag} names another.")
        return str(find_name(name, record.fields))

    names: Collection[str] = ()
    columns = ("", "")

    def sentence(record: Record) -> Tagged:
        nonlocal names, columns
        unread.check(record)
        if not names or record.fields.keys() != names:  # JSON records may differ.
            columns = (
                column(record, settings.word_column, _WORDS, "--word-column"),
                column(record, settings.tag_column, _TAGS, "--tag-column"),
            )
            names = record.fields.keys()
            tell_columns(reading, {"words": columns[0], "tags": columns[1]}, names)
        words = _strings(record, columns[0])
        tags = _strings(record, columns[1])
        if len(words) != len(tags):
            raise record.line.error(f"{len(words)} words, but {len(tags)} tags.")
        found = TaggedSentence([record.line] * len(words), words, tags)
        text = record.fields.get("text")
        return WrittenSentence(*found, text) if isinstance(text, str) and _spells(text, words) else found

    return reading.sift(sentence, records)


def _strings(record: Record, column: str, remedy: str = "") -> list[str]:
    values = unpacked(record.get(column, remedy))
    if not isinstance(values, list) or not {str, int}.issuperset(map(type, values)):
        raise record.line.error(f"{column!r} must be a list of strings.")
    return list(map(str, values))


def _spells(text: str, words: Iterable[str]) -> bool:
    """Whether the text has these words in order, and nothing else but spaces."""
    end = 0
    for word in words:
        start = text.find(word, end)
        if start < 0 or text[end:start].strip():
            return False
        end = start + len(word)
    return not text[end:].strip()
