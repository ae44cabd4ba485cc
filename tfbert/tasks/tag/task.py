"""The tagging task."""

import dataclasses
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from tfbert.config import ExportSettings, TagSettings
from tfbert.console import printable
from tfbert.data.examples import Features, StoredExamples
from tfbert.data.shared_work import SharedWork
from tfbert.items.labels import count_labels, in_order
from tfbert.items.spans import Span, SpannedText
from tfbert.items.tagged import Tagged, read_tagged
from tfbert.modeling import ModelFolder
from tfbert.modeling.architecture import EncoderConfig
from tfbert.modeling.starting_point import StartingPoint
from tfbert.readers.lines import Line
from tfbert.scoring.comparison import Outcomes
from tfbert.scoring.entities import entity_f1_terms, holds_iob2, score_entities, split_tag
from tfbert.scoring.intervals import of_ratio
from tfbert.serving import Served
from tfbert.tasks.base import Task
from tfbert.tasks.evaluation import Evaluation, Result
from tfbert.tasks.rows import Counts, Row
from tfbert.tasks.tag import alignment, spaced
from tfbert.tasks.tag.alignment import Labelled
from tfbert.tasks.tag.model import TagHead, TagModel
from tfbert.tasks.tag.pipeline import TagPipeline, Unit
from tfbert.tasks.tag.texts import TaggedText, as_text, joined_either_way
from tfbert.text import Tokenizer

_MOST_CUT = 0.01  # The share of entities that may end within a word, if a tagger is to be read at words.


class Tag(Task):
    name = "tag"
    settings_type = TagSettings
    defaults = TagSettings.run_defaults
    head_type = TagHead
    head_kind = "token"
    settings: TagSettings
    head: TagHead

    @property
    def unit(self) -> Unit:
        """A model of ours that does not say was trained on spaced words. One from elsewhere is read at words."""
        return Unit(self.head.tag_unit or (Unit.SPACED_WORD if self.head.max_length else Unit.WORD))

    def read(self, paths: Sequence[Path]) -> Iterator[Tagged]:
        """Tags become IOB2, whatever their scheme, unless the user or a trained model wants another."""
        head = self.head
        has_other_scheme = head.labels and not head.label_word_parts and not holds_iob2(head.labels)
        keeps_tags = bool(self.settings.keep_tags or head.keep_tags or has_other_scheme)
        settings = dataclasses.replace(self.settings, keep_tags=keeps_tags)
        known_kinds = alignment.kinds_of(head.labels) | {"O"}
        for item in read_tagged(paths, settings, self.reading, head.labels):
            if head.labels:
                self._report_unseen(item, known_kinds)
            yield item

    def _report_unseen(self, item: Tagged, known: set[str]) -> None:
        """Warns of each kind of entity that is not `known`, and adds it to those."""
        if isinstance(item, SpannedText):
            kinds = [(item.line, span.label) for span in item.spans]
        else:
            kinds = [(line, split_tag(tag)[1]) for line, tag in zip(item.lines, item.tags, strict=True)]
        for line, kind in kinds:
            if kind not in known:
                self.reading.warn("unseen", f"{line.where}: {kind!r} was not seen in training, and counts as missed.")
                known.add(kind)

    def texts_of(self, item: Tagged | TaggedText) -> Sequence[str]:
        return [as_text(item).text]

    def add_labels(self, item: Tagged | TaggedText, rows: Sequence[Row], counts: Counts) -> None:
        labelled = Labelled.FIRST_PARTS
        if self.head.label_word_parts:
            labelled = Labelled.TOKENS if self.head.tag_unit else Labelled.PARTS
        alignment.add_labels(as_text(item), rows, self.head.labels, labelled, counts)

    def encode_for_training(
        self, groups: Iterable[list[Any]], tokenizer: Tokenizer, max_length: int, counts: Counts, work: SharedWork
    ) -> Iterator[tuple[list[Any], list[list[Row]]]]:
        for group in groups:
            if self.unit is Unit.SPACED_WORD:
                texts = spaced.as_texts(group, tokenizer, bool(self.head.label_word_parts))
            else:
                texts = [as_text(item, joined_either_way) for item in group]
            yield group, self.encode(texts, tokenizer, max_length, counts)

    def model(self, config: EncoderConfig, seed: int = 0, dtype: str = "float32") -> TagModel:
        return TagModel(config, seed, dtype, self.head, self.settings.loss)

    def pipeline(self, width: int | None = None) -> TagPipeline:
        return TagPipeline(list(self.head.labels), self.settings.overlap, self.unit, width)

    def exported(self, folder: ModelFolder, max_length: int, settings: ExportSettings) -> Served:
        return self.served(folder, max_length, settings)._replace(pipeline=self.pipeline(settings.max_entities))

    def measure(self, results: Iterable[Result], tune: bool) -> Evaluation:
        found = []
        wanted = []
        hits: list[bool] = []
        texts = []
        for item, answer, rows in results:
            text = as_text(item)
            found.append(set(map(Span, answer["start"], answer["end"], answer["label"][: answer["count"]])))
            wanted.append(text.entities)
            texts.append(text.text)
            hits += alignment.hits(text, rows, self.head.labels, found[-1])
        scores = score_entities(found, wanted) | {"accuracy": 100 * sum(hits) / len(hits)}
        doubt = "The model finds none of the held-out entities." if any(wanted) and not scores["recall"] else ""
        terms = entity_f1_terms(found, wanted)
        shown = [{"text": text, "label": _listed(text, spans)} for text, spans in zip(texts, wanted, strict=True)]
        outcomes = Outcomes(shown, list(map(_listed, texts, found)), *terms)
        return Evaluation(scores, doubt=doubt, intervals={"f1": of_ratio(*terms)}, outcomes=outcomes)

    def describe_head(self, items: Iterator[Any], start: StartingPoint) -> TagHead:
        """A tagger is read at words where that loses next to no entity, as it then makes fewer mistakes."""
        settings = self.settings
        entities = Counts()
        if not settings.text_as_written:
            items = spaced.as_sentences(items, start.vocabulary, settings.label_word_parts)
        elif settings.label_word_parts:
            items = alignment.with_parts(items, start.vocabulary)

        def tags() -> Iterator[tuple[Line, str]]:
            for text in map(as_text, items):
                entities.update(all=len(text.entities), whole=text.whole_words)
                yield from ((word.line, word.tag) for word in text.words)

        labels = in_order(count_labels(tags()), (self.starting_head(start) or TagHead()).labels)
        at_words = entities["whole"] >= (1 - _MOST_CUT) * entities["all"] or not settings.label_word_parts
        unit = Unit.WORD if at_words else Unit.TOKEN
        return TagHead(
            labels=tuple(labels),
            settings={"overlap": settings.overlap},
            keep_tags=settings.keep_tags or None,
            label_word_parts=settings.label_word_parts or None,
            tag_unit=unit.value if settings.text_as_written else None,
        )

    def score_names(self, held_out: StoredExamples) -> Sequence[str]:
        return ("f1", "precision", "recall", "accuracy")

    def hold_out_key(self, item: Any) -> tuple[Sequence[str], Hashable]:
        if self.unit is Unit.SPACED_WORD:
            return [" ".join(spaced.as_sentence(item).words)], None
        return self.texts_of(item), None

    def labels_of(self, item: Any) -> Collection[str]:
        return {span.label for span in as_text(item).entities}

    def show_labels(self, row: Features, tokens: list[str]) -> tuple[list[str], str]:
        shown = []
        for token, number, is_read in zip(tokens, row["tags"], row["is_read"], strict=True):
            tag = self.head.labels[number] if is_read else "O"
            shown.append(token if tag == "O" else f"{token}/{printable(tag)}")
        return shown, ""


def _listed(text: str, entities: Iterable[Span]) -> str:
    return ", ".join(f"{text[span.start : span.end]} ({span.label})" for span in sorted(entities))
