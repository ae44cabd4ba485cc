"""Shows what training would read from some files. It reads them as training does, and loads no TensorFlow."""

import collections
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from more_itertools import chunked, consume

from tfbert.commands.flags import Given
from tfbert.config import ClassifySettings, PairSettings, QASettings, TagSettings
from tfbert.console import printable
from tfbert.errors import UserError
from tfbert.formats.beir import find_with_splits
from tfbert.items.labelled import LabelledText, as_labels_show, read_labelled
from tfbert.items.labels import checked_classes, count_labels, in_order
from tfbert.items.pairs import Pair, read_pairs
from tfbert.items.questions import Question, answerable_questions
from tfbert.items.spans import Span, SpannedText, without_overlaps
from tfbert.items.tagged import Tagged, read_tagged
from tfbert.readers.lines import Line
from tfbert.readers.reading import Reading
from tfbert.scoring.entities import find_entities
from tfbert.storage.paths import find_files, name_files, watching
from tfbert.streams import Spool
from tfbert.tasks import TASKS

Item = TypeVar("Item")
_EXAMPLES = 3
_SHOWN = 300  # Characters of an example.
_LABELS_SHOWN = 20
_AT_ONCE = 100  # Items. Many more would keep waking the garbage collector.
_HASHES_HELD = 2**16
_PARTS = 32


def _hashes(values: Sequence[Any]) -> np.ndarray:
    return np.fromiter(map(hash, values), np.int64, len(values))


class Tally:
    """Counts items, their lengths and their repeats. Their hashes go to temporary files, so memory stays flat."""

    def __init__(self, paths: Sequence[Path], reading: Reading, has_scores: bool = False) -> None:
        self._paths = paths
        self._reading = reading
        self._has_scores = has_scores
        self._least = self._most = np.nan  # Of the scores.
        self._lengths = collections.Counter[int]()
        self._examples: list[str] = []
        self._hashes: list[np.ndarray] = []  # Each is [2, items], for their texts and their answers.
        self._held = 0
        self._parts = [Spool() for _ in range(_PARTS)]

    def passing(
        self, items: Iterable[Item], parts: Callable[[Item], tuple[str, Any]], show: Callable[[Item], str]
    ) -> Iterator[Item]:
        """The items, counted as they pass. `parts` gives an item's texts as one, and what it is to be answered with."""

        def counted(group: list[Item]) -> list[Item]:
            self.add(*zip(*map(parts, group), strict=True))
            self._examples += [show(item)[:_SHOWN] for item in group[: _EXAMPLES - len(self._examples)]]
            return group

        groups = map(counted, chunked(items, _AT_ONCE))
        first = next(groups, None)
        if not first:
            raise UserError(f"There are no examples in {name_files(self._paths)}.")
        return itertools.chain(first, itertools.chain.from_iterable(groups))

    def add(self, texts: Sequence[str], answers: Sequence[Any]) -> None:
        self._lengths.update(map(len, texts))
        if self._has_scores:
            scores = np.array(answers, float)  # None becomes NaN.
            self._least = np.fmin.reduce(scores, initial=self._least)
            self._most = np.fmax.reduce(scores, initial=self._most)
            hashes = scores.view(np.int64)  # Python has one hash for -1 and -2.
        else:
            hashes = _hashes(answers)
        self._hashes.append(np.stack([_hashes(texts), hashes]))
        self._held += len(texts)
        if self._held >= _HASHES_HELD:
            self._put_hashes_away()

    def summary(self, **own: Any) -> dict[str, Any]:
        """All that was counted, with the task's `own` figures."""
        reading = self._reading
        left_out = reading.left_out + collections.Counter(bad=reading.skipped)
        lengths = sorted(self._lengths)
        ranks = np.cumsum([self._lengths[length] for length in lengths])
        shares = {"least": 0, "median": 0.5, "p95": 0.95, "most": 1}
        if not np.isnan(self._least):
            own["scores"] = {"least": float(self._least), "most": float(self._most)}
        return {
            "format": ", ".join(reading.formats),
            "records": self._lengths.total(),
            "left_out": left_out.total(),
            "left_out_as": dict(left_out),
            **own,
            "characters": {name: lengths[ranks.searchsorted(share * ranks[-1])] for name, share in shares.items()},
            **self._repeats(),
            "examples": self._examples,
        }

    def _put_hashes_away(self) -> None:
        hashes = np.hstack([np.zeros((2, 0), np.int64), *self._hashes])
        self._hashes = []
        self._held = 0
        numbers = hashes[0].astype(np.uint8) % _PARTS
        for number, part in enumerate(self._parts):
            part.keep(hashes.compress(numbers == number, axis=1))

    def _repeats(self) -> dict[str, int]:
        """How many items equal an earlier one, and how many texts have several answers."""
        self._put_hashes_away()
        repeated = 0
        contradictory = 0
        for part in self._parts:
            texts, answers = np.hstack(list(part))
            items = np.sort(texts ^ (3 * answers))
            repeated += int((items[1:] == items[:-1]).sum())
            order = texts.argsort()
            texts, answers = texts[order], answers[order]
            differs = (texts[1:] == texts[:-1]) & (answers[1:] != answers[:-1])
            contradictory += len(np.unique(texts[1:][differs]))
        return {"repeated": repeated, "contradictory": contradictory}


def inspect(task: str, given: Given) -> dict[str, Any]:
    """The summary of the files of --train."""
    settings = TASKS.settings_type(task).pick(given)
    patterns = given.get("train", ())
    paths = find_with_splits(patterns, "train") if task in ("embed", "rerank") else find_files(patterns)
    if not paths:
        raise UserError("Give --train FILES.")
    with watching(paths):
        return _SUMMARIES[task](paths, settings)


def describe(summary: dict[str, Any]) -> str:
    """A summary for people, with a line for each figure."""
    lines = []
    for name, value in summary.items():
        if name == "examples":
            lines += ["Examples", *(f"  {printable(example)}" for example in value)]
            continue
        if isinstance(value, dict):
            counts = [f"{printable(key)} {count:,}" for key, count in value.items()]
            value = ", ".join(counts[:_LABELS_SHOWN]) + (f", ... ({len(counts):,})" if counts[_LABELS_SHOWN:] else "")
        if value != "":
            shown = f"{value:,}" if type(value) is int else value
            lines.append(f"{name.replace('_', ' ').capitalize():15}{shown}")
    return "\n".join(lines)


def _commonest_first(counts: dict[str, int]) -> dict[str, int]:
    return dict(collections.Counter(counts).most_common())


def _of_labelled(paths: Sequence[Path], settings: ClassifySettings) -> dict[str, Any]:
    reading = Reading(settings)

    def parts(item: LabelledText) -> tuple[str, Any]:
        text = item.text if item.text_pair is None else f"{item.text}\n{item.text_pair}"
        return text, float(item.label or 0) if settings.regression else item.answer

    def show(item: LabelledText) -> str:
        texts = " | ".join(text[: _SHOWN // 3] for text in item.texts.values())
        return f"{texts} -> {item.label or ', '.join(item.labels or ['no label'])}"

    def summary(settings: ClassifySettings) -> dict[str, Any]:
        reading.skipped = 0
        reading.left_out.clear()
        tally = Tally(paths, reading, has_scores=settings.regression)
        answers = collections.Counter[Any]()  # Of the plain rows.

        def count_plain(texts: list[list[str]], found: list[Any]) -> None:
            tally.add(_joined(texts), found)
            if not settings.regression:
                answers.update(found)

        reading.count_plain = count_plain
        items = tally.passing(read_labelled(paths, settings, reading), parts, show)
        if settings.regression:
            consume(items)
            return tally.summary()
        if settings.multi_label:
            counts = count_labels((item.line, label) for item in items for label in item.labels or ())
        else:
            counts = checked_classes(((item.line, str(item.label)) for item in items), reading)
        for answer, count in answers.items():
            for label in answer if settings.multi_label else [answer]:
                counts[label] += count
        return tally.summary(multi_label=bool(settings.multi_label), labels=_commonest_first(in_order(counts)))

    return as_labels_show(summary, settings)


def _joined(texts: Sequence[Sequence[str]]) -> Sequence[str]:
    """Each row's text, or its first two as one."""
    return list(map("\n".join, zip(*texts[:2], strict=True))) if texts[1:] else texts[0]


def _with_spans(item: Tagged) -> SpannedText:
    """An item as a text with the entities that are trained on."""
    if isinstance(item, SpannedText):
        return item if item.is_tidy else item._replace(spans=without_overlaps(item.entities))
    letters = list(itertools.accumulate(map(len, item.words), initial=0))  # Before each word, without the spaces.
    entities = find_entities(item.tags)
    spans = [Span(letters[first] + first, letters[last + 1] + last, label) for label, first, last in entities]
    return SpannedText(item.lines[0], " ".join(item.words), spans)


def _marked(item: SpannedText) -> str:
    """The text from shortly before its first span, with each as [Oslo](LOC)."""
    done = max(item.spans[0].start - _SHOWN // 5, 0) if item.spans else 0
    shown = "..." if done else ""
    for start, end, label in item.spans:
        shown += f"{item.text[done:start]}[{item.text[start:end]}]({label})"
        done = end
    return shown + item.text[done:]


def _of_tagged(paths: Sequence[Path], settings: TagSettings) -> dict[str, Any]:
    reading = Reading(settings)
    tally = Tally(paths, reading)
    texts = map(_with_spans, read_tagged(paths, settings, reading))
    marked: list[str] = []  # Most texts may have no span to show.

    def kinds() -> Iterator[tuple[Line, str]]:
        for item in tally.passing(texts, lambda item: (item.text, tuple(item.spans)), _marked):
            if item.spans and len(marked) < _EXAMPLES:
                marked.append(_marked(item)[:_SHOWN])
            for span in item.spans:
                yield item.line, span.label

    counts = count_labels(kinds())
    if not counts:
        raise UserError(f"No text in {name_files(paths)} has an entity, so there is nothing to learn.")
    return tally.summary(labels=_commonest_first(counts)) | {"examples": marked}


def _of_questions(paths: Sequence[Path], settings: QASettings) -> dict[str, Any]:
    def answer(item: Question) -> str:
        return item.answers[0].text if item.answers else "no answer"

    reading = Reading(settings)
    tally = Tally(paths, reading)
    questions = tally.passing(
        answerable_questions(paths, reading),
        lambda item: (f"{item.question}\n{item.context}", answer(item)),
        lambda item: f"{item.question} -> {answer(item)}",
    )
    answered = sum(bool(question.answers) for question in questions)
    summary = tally.summary(labels={})
    return summary | {"labels": {"answerable": answered, "unanswerable": summary["records"] - answered}}


def _of_pairs(paths: Sequence[Path], settings: PairSettings) -> dict[str, Any]:
    def show(pair: Pair) -> str:
        texts = [text[: _SHOWN // 4] for text in pair.texts]
        shown = " | ".join([*texts[:2], *(f"not: {text}" for text in texts[2:3])])
        return shown if pair.score is None else f"{shown} -> {pair.score:g}"

    reading = Reading(settings)
    tally = Tally(paths, reading, has_scores=True)
    counts = {"pairs": 0, "negatives": 0}

    def count_plain(texts: list[list[str]], scores: list[float]) -> None:
        tally.add(_joined(texts), scores)
        counts["pairs"] += len(scores)
        counts["negatives"] += sum(map(len, texts[2:]))

    reading.count_plain = count_plain
    found = read_pairs(paths, settings, reading, makes_pairs=True)
    for pair in tally.passing(found, lambda pair: (f"{pair.anchor}\n{pair.positive}", pair.score), show):
        counts["pairs"] += 1
        counts["negatives"] += len(pair.negatives)
    return tally.summary(**counts)


_SUMMARIES: dict[str, Callable[[Sequence[Path], Any], dict[str, Any]]] = {
    "classify": _of_labelled,
    "tag": _of_tagged,
    "qa": _of_questions,
    "embed": _of_pairs,
    "rerank": _of_pairs,
}
