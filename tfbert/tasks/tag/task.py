"""The tagging task."""

import collections
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from tfbert.config import ExportSettings, TagSettings
from tfbert.config.tasks import TAG_DEFAULTS
from tfbert.console import printable
from tfbert.data.examples import Features
from tfbert.data.store import Store
from tfbert.modeling import ModelFolder
from tfbert.modeling.architecture import EncoderConfig
from tfbert.modeling.families import family_of
from tfbert.readers.conll import TaggedSentence
from tfbert.readers.records import Record
from tfbert.readers.tagged import read_tagged
from tfbert.scoring.entities import holds_iob2, score_entities, to_iob2
from tfbert.serving import Served
from tfbert.streams import look_ahead
from tfbert.tasks.base import Evaluation
from tfbert.tasks.finetuning.labels import Labels, collect_labels
from tfbert.tasks.finetuning.pipeline_task import PipelineTask
from tfbert.tasks.finetuning.rows import Counts, Row
from tfbert.tasks.tag import alignment
from tfbert.tasks.tag.model import TagModel
from tfbert.tasks.tag.pipeline import TagPipeline
from tfbert.tasks.tag.schemes import respelling
from tfbert.tasks.tag.spans import as_sentences
from tfbert.text.protocols import AnyTokenizer, AnyVocabulary

Item = TaggedSentence | str  # Words with their tags, or a text to predict.
_WORD_PARTS = "tfbert_label_word_parts"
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

    def read(self, paths: Sequence[Path]) -> Iterator[TaggedSentence]:
        """As IOB2, whatever their scheme, unless the user or a trained model wants another."""
        labels = Labels(self.head) if "id2label" in self.head else None
        keep = self.settings.keep_tags or self.head.get("tfbert_keep_tags")
        keep = keep or (labels and _WORD_PARTS not in self.head and not holds_iob2(labels.names))

        def known(sentence: TaggedSentence) -> TaggedSentence:
            sentence = sentence if keep else sentence._replace(tags=to_iob2(sentence.tags))
            if labels:
                for tag, line in zip(sentence.tags, sentence.lines, strict=True):
                    labels.id(tag, line)
            return sentence

        sentences = read_tagged(paths, self.settings, self.reading, as_sentences)
        if self.settings.respell_tags and not keep:
            sentences = itertools.chain.from_iterable(self._respelt(path, labels) for path in paths)
        return self.reading.sift(known, sentences)

    def _respelt(self, path: Path, labels: Labels | None) -> Iterator[TaggedSentence]:
        sentences = read_tagged([path], self.settings, self.reading, as_sentences)
        sample, sentences = look_ahead(sentences, _SAMPLE_SENTENCES)
        tags = collections.Counter(tag for sentence in sample for tag in sentence.tags)
        respell = respelling(tags, str(path))
        # A model may have been trained on the tags as they are written.
        if not respell or (labels and any(tag in labels.ids for tag in tags if respell(tag) not in (tag, "O"))):
            return sentences
        shown = ", ".join(f"{tag!r} as {respell(tag)!r}" for tag in sorted(tags) if respell(tag) != tag)
        self.reading.tell("scheme", f"Tags are read as entities: {shown[:100]}. --keep-tags takes them as they are.")
        return (sentence._replace(tags=[*map(respell, sentence.tags)]) for sentence in sentences)

    def parse(self, record: Record) -> str:
        return record.text("text")

    def describe_head(self, items: Iterable[Item], start: Mapping[str, Any]) -> dict[str, Any]:
        sentences = (item for item in items if isinstance(item, TaggedSentence))
        labels = collect_labels((pair for item in sentences for pair in zip(item.lines, item.tags, strict=True)), start)
        chosen = {"tfbert_keep_tags": self.settings.keep_tags, _WORD_PARTS: self.settings.label_word_parts}
        kept = {key: True for key in chosen if chosen[key]}
        return labels | kept | {"tfbert_settings": {"overlap": self.settings.overlap}}

    def _as_trained(self, items: Iterator[Any], vocabulary: AnyVocabulary) -> Iterator[Item]:
        return alignment.with_word_parts(items, vocabulary) if self.settings.label_word_parts else items

    def _can_score(self, store: Store, items: int) -> bool:
        """A store of version 1 may lack the words' offsets."""
        return super()._can_score(store, items) and "token/word_ends" in store.shard(0)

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
        is_ours = "tfbert_max_length" in self.head  # One from elsewhere reads a text as transformers does.
        return TagPipeline(list(self.head["id2label"].values()), self.settings.overlap, is_ours, width)

    def served(self, folder: ModelFolder, max_length: int | None, settings: ExportSettings) -> Served:
        return super().served(folder, max_length, settings)._replace(pipeline=self.pipeline(settings.max_entities))

    def texts_of(self, item: Item) -> Sequence[str]:
        return [item if isinstance(item, str) else " ".join(item.words)]

    def encode(self, items: Sequence[Any], tokenizer: AnyTokenizer, max_length: int, counts: Counts) -> list[list[Row]]:
        if not all(isinstance(item, TaggedSentence) for item in items):
            return super().encode(items, tokenizer, max_length, counts)
        labels, word_parts = Labels(self.head), _WORD_PARTS in self.head
        sentences = items if word_parts else alignment.with_unknown_for_empty(items, tokenizer)
        encoded = super().encode(sentences, tokenizer, max_length, counts)
        for sentence, rows in zip(sentences, encoded, strict=True):
            alignment.add_labels(sentence, rows, labels, word_parts, counts)
        return encoded

    def measure(self, results: Iterable[tuple[Any, Sequence[Any]]], tune: bool) -> Evaluation:
        found, wanted, hits, names = [], [], list[bool](), Labels(self.head).names
        for sentence, rows, answer in self.decoded(results):
            served = zip(answer["label"][: answer["count"]], answer["start"], answer["end"], strict=False)
            found.append(set(served))
            wanted.append(alignment.gold_spans(sentence, rows))
            hits += alignment.hits(sentence, rows, names)
        scores = score_entities(found, wanted) | {"accuracy": 100 * sum(hits) / len(hits)}
        is_blind = any(wanted) and not scores["recall"]
        return Evaluation(scores, doubt="The model finds none of the held-out entities." if is_blind else "")
