"""Random data that is written in any format is read back equal, however its files were saved."""

import dataclasses
import random

import pytest

from tests.formats.exports import EXPORTS, save
from tfbert.config import ClassifySettings, EmbedSettings, TagSettings
from tfbert.formats import FORMATS
from tfbert.formats.beir import find_with_splits
from tfbert.items.labelled import read_labelled
from tfbert.items.pairs import read_pairs
from tfbert.items.questions import read_questions
from tfbert.items.tagged import read_tagged
from tfbert.readers.reading import Reading
from tfbert.tasks.tag.texts import as_text

WESTERN = ["the", "café", "déjà", "vu,", "a;b", "l'été", 'x"y', "Müller", "NA", "7", "(so)", "a|b", "été", "crème"]
WORLDWIDE = [*WESTERN, "😀", "👩‍🔬", "Москва", "𝒜"]
SAVED = [  # The words that an encoding has, the delimiter and the line ending.
    (WORLDWIDE, "utf-8", ",", "\n"),
    (WORLDWIDE, "utf-8-sig", ";", "\r\n"),
    (WORLDWIDE, "utf-16", "\t", "\r\n"),
    (WESTERN, "cp1252", "|", "\r\n"),
    (WESTERN, "mac-roman", ",", "\r"),
]


def random_text(draw, vocabulary):
    words = ["so", *draw.choices(vocabulary, k=draw.randint(2, 9))]
    starts = [len(" ".join([*words[:number], ""])) for number in range(len(words) + 1)]
    edges = sorted(draw.sample(range(len(starts)), draw.choice([0, 2, 2, 4])))
    places = zip(edges[::2], edges[1::2], strict=True)
    spans = [(starts[first], starts[after] - 1, draw.choice(["LOC", "ORG"])) for first, after in places]
    return " ".join(words), draw.choice(["food", "trip", "thé"]), spans


def written_and_read(task, format, texts, write, encoding):
    """What is expected, what is read, and the formats that were recognised."""
    settings = {"classify": ClassifySettings, "embed": EmbedSettings}.get(task, TagSettings)
    settings = settings(encoding=encoding, keep_unmarked=True)
    if (task, format) == ("tag", "doccano"):  # Random spans may fit either way.
        settings = dataclasses.replace(settings, offsets="utf-16")
    reading = Reading(settings)
    if task == "embed":
        pairs = [(text, f"{text} too", f"not {text}") for text, *_ in texts]
        found = [tuple(pair.texts) for pair in read_pairs(write(pairs), settings, reading)]
        return [pair[:2] if format in ("beir", "trec") else pair for pair in pairs], found, reading.formats
    paths = write(texts)
    if task == "classify":
        found = sorted((item.text, item.label) for item in read_labelled(paths, settings, reading))
        return sorted(text[:2] for text in texts), found, reading.formats
    if task == "qa":
        found = [(question.context, question.answers) for question in read_questions(paths, reading=reading)]
        return [(text, [(text[a:b], a) for a, b, _ in spans[:1]]) for text, _, spans in texts], found, reading.formats
    items = map(as_text, read_tagged(paths, settings, reading))
    found = [(item.text.rstrip("\n"), sorted(item.entities)) for item in items]
    return [(text, spans) for text, _, spans in texts], found, reading.formats


@pytest.mark.parametrize(("task", "format", "name"), EXPORTS)
def test_what_a_tool_writes_is_read_back(tmp_path, task, format, name):
    for seed, (vocabulary, encoding, delimiter, newline) in enumerate(SAVED * 2):
        draw = random.Random(f"{seed} {task} {format} {name}")
        texts = [random_text(draw, vocabulary) for _ in range(12)]

        def write(items, seed=seed, encoding=encoding, delimiter=delimiter, newline=newline):
            path = save(tmp_path / str(seed) / name, EXPORTS[task, format, name](items, delimiter), encoding, newline)
            return find_with_splits(path, "train")

        given = None if encoding.startswith("utf") else encoding  # Random words are no language to guess from.
        expected, found, formats = written_and_read(task, format, texts, write, given)
        assert (found, formats) == (expected, [format]), (seed, encoding)


def test_every_format_is_written():
    assert {format for _, format, _ in EXPORTS} == {format.name for format in FORMATS} - {
        "text",
        "documents",
    }  # No export.
