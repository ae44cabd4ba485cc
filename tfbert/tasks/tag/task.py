"""The tagging task."""

import collections
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from tfbert.config import ExportSettings, TagSettings
from tfbert.config.tasks import TAG_DEFAULTS
from tfbert.console import printable
from tfbert.data.examples import Features
from tfbert.data.shared_work import SharedWork
from tfbert.data.store import Store
from tfbert.modeling import ModelFolder
from tfbert.modeling.architecture import EncoderConfig
from tfbert.modeling.families import family_of
from tfbert.readers.lines import Line
from tfbert.readers.records import Record
from tfbert.readers.spans import Span, SpannedText
from tfbert.readers.tagged import Tagged, read_tagged, tags_in
from tfbert.scoring.entities import entity_f1_interval, holds_iob2, score_entities, split_tag, to_iob2
from tfbert.serving import Served
from tfbert.streams import look_ahead
from tfbert.tasks.base import Evaluation
from tfbert.tasks.finetuning.labels import Labels, collect_labels
from tfbert.tasks.finetuning.pipeline_task import PipelineTask
from tfbert.tasks.finetuning.rows import Counts, Row
from tfbert.tasks.tag import alignment, spaced
from tfbert.tasks.tag.alignment import Labelled
from tfbert.tasks.tag.joining import joined_either_way
from tfbert.tasks.tag.model import TagModel
from tfbert.tasks.tag.pipeline import TagPipeline, Unit
from tfbert.tasks.tag.schemes import respelling
from tfbert.tasks.tag.texts import TaggedText, as_text, telling_of_spans
from tfbert.text import Tokenizer, Vocabulary

Item = Tagged | TaggedText | str  # Labelled, or a text to predict.
_WORD_PARTS = "tfbert_label_word_parts"
_UNIT = "tfbert_tag_unit"
_MOST_CUT = 0.01  # The share of entities that may end within a word, if a tagger is to be read at words.
_SAMPLE_SENTENCES = 1000


class Tag(PipelineTask[Item]):
    name = "tag"
    settings_type = TagSettings
    settings: TagSettings
    defaults = TAG_DEFAULTS
    head_kind = "token"

    @property
    def score_names(self) -> Sequence[str]:
        return ("f1", "precision", "recall", "accuracy")

    @property
    def _unit(self) -> Unit:
        """A model of ours that does not say was trained on spaced words. One from elsewhere is read at words."""
        return Unit(self.head.get(_UNIT, Unit.SPACED_WORD if "tfbert_max_length" in self.head else Unit.WORD))

    def read(self, paths: Sequence[Path]) -> Iterator[Tagged]:
        """Tags become IOB2, whatever their scheme, unless the user or a trained model wants another."""
        labels = Labels(self.head) if "id2label" in self.head else None
        keep = self.settings.keep_tags or self.head.get("tfbert_keep_tags")
        keep = keep or (labels and _WORD_PARTS not in self.head and not holds_iob2(labels.names))
        told = alignment.kinds_of(labels) | {"O"} if labels else set()
        for path in paths:
            items = telling_of_spans(read_tagged([path], self.settings, self.reading), self.reading)
            for item in self._respelt(items, path, labels) if self.settings.respell_tags and not keep else items:
                if labels:
                    self._tell_unseen(item, told)
                yield item if keep or isinstance(item, SpannedText) else item._replace(tags=to_iob2(item.tags))

    def _tell_unseen(self, item: Tagged, known: set[str]) -> None:
        """Each kind that is not `known` is told of once, and added to those."""
        if isinstance(item, SpannedText):
            kinds = [(item.line, span.label) for span in item.spans]
        else:
            kinds = [(line, split_tag(tag)[1]) for line, tag in zip(item.lines, item.tags, strict=True)]
        for line, kind in kinds:
            if kind not in known:
                self.reading.warn("unseen", f"{line.where}: {kind!r} was not seen in training, and counts as missed.")
                known.add(kind)

    def _respelt(self, items: Iterator[Any], path: Path, labels: Labels | None) -> Iterator[Any]:
        sample, sentences = look_ahead(items, _SAMPLE_SENTENCES)
        tags = collections.Counter(tags_in(sample))
        respell = respelling(tags, str(path))
        # A model may have been trained on the tags as they are written.
        if not respell or (labels and any(tag in labels.ids for tag in tags if respell(tag) not in (tag, "O"))):
            return sentences
        shown = ", ".join(f"{tag!r} as {respell(tag)!r}" for tag in sorted(tags) if respell(tag) != tag)
        self.reading.tell("scheme", f"Tags are read as entities: {shown[:100]}. --keep-tags takes them as they are.")
        return (sentence._replace(tags=[*map(respell, sentence.tags)]) for sentence in sentences)

    def parse(self, record: Record) -> str:
        return record.text("text")

    def describe_head(self, items: Iterable[Any], start: Mapping[str, Any]) -> dict[str, Any]:
        """A tagger is read at words where that loses next to no entity, as it then makes fewer mistakes."""
        settings, entities = self.settings, Counts()

        def tags() -> Iterator[tuple[Line, str]]:
            for item in items:
                found = as_text(item)
                entities.update(all=len(found.entities), whole=found.whole_words)
                yield from ((word.line, word.tag) for word in found.words)

        head = collect_labels(tags(), start) | {"tfbert_settings": {"overlap": settings.overlap}}
        chosen = {"tfbert_keep_tags": settings.keep_tags, _WORD_PARTS: settings.label_word_parts}
        at_words = entities["whole"] >= (1 - _MOST_CUT) * entities["all"] or not settings.label_word_parts
        unit = {_UNIT: (Unit.WORD if at_words else Unit.TOKEN).value} if settings.text_as_written else {}
        return head | {key: True for key in chosen if chosen[key]} | unit

    def _as_trained(self, items: Iterator[Any], vocabulary: Vocabulary) -> Iterator[Item]:
        if self.settings.text_as_written:
            return alignment.with_parts(items, vocabulary) if self.settings.label_word_parts else items
        sentences = map(spaced.as_sentence, items)
        return spaced.with_word_parts(sentences, vocabulary) if self.settings.label_word_parts else sentences

    def _likeness(self, item: Any) -> tuple[Sequence[str], None]:
        is_spaced = self._unit is Unit.SPACED_WORD
        return [" ".join(spaced.as_sentence(item).words)] if is_spaced else self.texts_of(item), None

    def _labels_of(self, item: Any) -> Collection[str]:
        return {span.label for span in as_text(item).entities}

    def _can_score(self, store: Store, items: int) -> bool:
        """A store of version 1 does not mark the units."""
        return super()._can_score(store, items) and "token/word_is_unit" in store.shard(0)

    def _labelled(self, row: Features, tokens: list[str]) -> tuple[list[str], str]:
        tags = (
            self.head["id2label"][str(tag)] if read else "O"
            for tag, read in zip(row["tags"], row["is_read"], strict=True)
        )
        return [
            token if tag == "O" else f"{token}/{printable(tag)}" for token, tag in zip(tokens, tags, strict=True)
        ], ""

    def model(self, config: EncoderConfig, seed: int = 0, dtype: str = "float32") -> TagModel:
        name = self.layout(family_of(config)).name
        return TagModel(config, seed, dtype, name, len(self.head["id2label"]), self.head, "token")

    def pipeline(self, width: int | None = None) -> TagPipeline:
        return TagPipeline(list(self.head["id2label"].values()), self.settings.overlap, self._unit, width)

    def served(self, folder: ModelFolder, max_length: int | None, settings: ExportSettings) -> Served:
        return super().served(folder, max_length, settings)._replace(pipeline=self.pipeline(settings.max_entities))

    def texts_of(self, item: Item) -> Sequence[str]:
        return [item if isinstance(item, str) else as_text(item).text]

    def _encode_to_train_on(
        self, groups: Iterable[list[Any]], tokenizer: Tokenizer, max_length: int, counts: Counts, work: SharedWork
    ) -> Iterator[list[Row]]:
        def texts(group: list[Any]) -> list[Any]:
            if self._unit is not Unit.SPACED_WORD:
                return [as_text(item, joined_either_way) for item in group]
            sentences = [*map(spaced.as_sentence, group)]
            if _WORD_PARTS not in self.head:
                sentences = spaced.with_unknown_for_empty(sentences, tokenizer)
            return [as_text(sentence, " ".join) for sentence in sentences]

        return super()._encode_to_train_on(map(texts, groups), tokenizer, max_length, counts, work)

    def encode(self, items: Sequence[Any], tokenizer: Tokenizer, max_length: int, counts: Counts) -> list[list[Row]]:
        if any(isinstance(item, str) for item in items):
            return super().encode(items, tokenizer, max_length, counts)
        texts, labels, labelled = [*map(as_text, items)], Labels(self.head), Labelled.FIRST_PARTS
        if _WORD_PARTS in self.head:
            labelled = Labelled.TOKENS if _UNIT in self.head else Labelled.PARTS
        encoded = super().encode(texts, tokenizer, max_length, counts)
        for text, rows in zip(texts, encoded, strict=True):
            alignment.add_labels(text, rows, labels, labelled, counts)
        return encoded

    def measure(self, results: Iterable[tuple[Any, Sequence[Any]]], tune: bool) -> Evaluation:
        found, wanted, hits, names = [], [], list[bool](), Labels(self.head).names
        for item, rows, answer in self.decoded(results):
            text = as_text(item)
            found.append(set(map(Span, answer["start"], answer["end"], answer["label"][: answer["count"]])))
            wanted.append(text.entities)
            hits += alignment.hits(text, rows, names, found[-1])
        scores = score_entities(found, wanted) | {"accuracy": 100 * sum(hits) / len(hits)}
        is_blind = any(wanted) and not scores["recall"]
        doubt = "The model finds none of the held-out entities." if is_blind else ""
        return Evaluation(scores, doubt=doubt, intervals={"f1": entity_f1_interval(found, wanted)})
