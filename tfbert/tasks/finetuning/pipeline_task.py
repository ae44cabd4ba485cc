"""The base of the tasks that ship. Their steps are those of a `Pipeline`, so they score what they serve."""

import abc
import collections
import dataclasses
import itertools
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import tensorflow as tf
from more_itertools import take

from tfbert.config import ExportSettings, TrainSettings
from tfbert.config.finetuning_defaults import size_defaults
from tfbert.config.tasks import TeacherSettings
from tfbert.console import log, printable
from tfbert.data.examples import Features
from tfbert.data.hold_out import HoldOut, hash_of
from tfbert.errors import UserError
from tfbert.modeling import ModelFolder
from tfbert.modeling.families import family_of
from tfbert.modeling.starting_point import StartingPoint
from tfbert.readers.reading import Reading
from tfbert.serving import Served
from tfbert.serving.chunks import Tensors
from tfbert.serving.pipeline import Pipeline, by_item
from tfbert.serving.predictor import GraphPredictor, Predictor, in_requests
from tfbert.serving.texts import Strings, Texts
from tfbert.storage.paths import Files, find_files
from tfbert.streams import Spool, in_groups
from tfbert.tasks.finetuning.inheriting import OldRow, continued, copy_rows, matching_rows
from tfbert.tasks.finetuning.labels import KNOWN_LABELS, naming
from tfbert.tasks.finetuning.rows import Counts, Row, RowExamples
from tfbert.tasks.finetuning.sources import Source
from tfbert.tasks.finetuning.task import REVISION, Finetuning, Item
from tfbert.text import Tokenizer, Vocabulary, as_tensor
from tfbert.training import Objective

_GLANCE = 100  # Items.


class PipelineTask(Finetuning[Item]):
    """A subclass adds labels to the rows of `encode`, and scores the answers of `decoded`. Its items can be pickled."""

    _surveyed: tuple[Source, Spool, int] | None = None  # The training items, and how many records were skipped.

    @abc.abstractmethod
    def pipeline(self) -> Pipeline: ...

    @abc.abstractmethod
    def texts_of(self, item: Item) -> Sequence[str]:
        """In the order of the pipeline's inputs."""

    @property
    def _is_extended(self) -> bool:
        """A user's subclass may have changed any step in Python, so none may be remembered or passed over."""
        return not type(self).__module__.startswith("tfbert.")

    def defaults_from(self, start: StartingPoint, settings: TrainSettings) -> dict[str, Any]:
        if self._is_extended:
            return {}
        is_student = isinstance(self.settings, TeacherSettings) and bool(self.settings.teacher)
        defaults = size_defaults(start.config.hidden_size, settings.optimizer, is_student=is_student)
        # A batch is only as long as its texts, so the limit costs short ones nothing.
        return defaults | {"max_length": self.defaults.get("max_length", start.config.max_length)}

    def glance_at(self, paths: Sequence[Path]) -> None:
        if not self._is_extended:
            (headless := self.with_head({})).reading = Reading(self.settings, quiet=True)
            take(_GLANCE, headless.read(paths))

    def surveyed(self, paths: Sequence[Path], start: StartingPoint, max_length: int, cache: str | None) -> Self:
        if type(self).survey is not Finetuning.survey:
            return super().surveyed(paths, start, max_length, cache)
        family, source = family_of(start.config), Source(paths, cache)
        blank = self.with_head(self._blank_head(family, max_length))

        def describe(items: Iterator[Item]) -> dict[str, Any]:
            return blank._describe(blank._as_trained(items, start.vocabulary), paths, start.folder)

        def spool_and_describe() -> dict[str, Any]:
            spool, before = Spool(), self.reading.skipped
            found = describe(items := map(spool.keep, blank.read(paths)))
            collections.deque(items, maxlen=0)  # The head may not have needed them all.
            blank._surveyed = source, spool, self.reading.skipped - before
            return found

        recipe = [self.name, REVISION, dataclasses.asdict(self.settings), start.vocabulary.digest]
        recipe.append(self._starting_head(start.folder))
        found = (
            describe(blank.read(paths))
            if self._is_extended
            else source.remembered(recipe, spool_and_describe, self.reading)
        )
        task = blank.with_head(blank.head | found)
        if self.rules > 1 and not self._is_extended:
            task._go_on_from(start)
        task.fresh_weights = task._fresh_weights(family, start.folder)
        return task

    def _go_on_from(self, start: StartingPoint) -> None:
        """Gives the head the labels of the starting model's too, and notes which labels that one knows."""
        before = self._starting_head(start.folder) or {}
        if len(own := _names(self.head)) < 2 or not _names(before):
            return
        names = continued(own, _names(before), getattr(self.settings, "drop_labels", False))
        self._rename(names)
        # A run's own checkpoint knows every label, and remembers which of them its starting model did.
        known = before.get(KNOWN_LABELS, []) if start.begun_from else sorted(self._old_rows(before))
        self.head |= {KNOWN_LABELS: known} if known else {}
        if absent := sorted({*names} - {*own}):
            shown = printable(", ".join(absent[:5]) + ", ..." * (len(absent) > 5))
            log.info(
                f"The model keeps {len(absent):,} label(s) that --train lacks ({shown}). They fade without texts of "
                "their own. --drop-labels gives them up."
            )
        elif not (known or start.begun_from):
            log.info("The starting model's labels are those of another job, so the head is new.")

    def _rename(self, names: Sequence[str]) -> None:
        self.head |= naming(names)

    def _old_rows(self, before: Mapping[str, Any]) -> dict[int, OldRow]:
        rows = matching_rows(_names(self.head), _names(before))
        return {index: rows[name] for index, name in enumerate(_names(self.head)) if name in rows}

    def initialize(self, model: Objective, start: StartingPoint) -> None:
        super().initialize(model, start)
        if KNOWN_LABELS in self.head and start.folder and not start.begun_from:
            copy_rows(self._old_rows(self._starting_head(start.folder) or {}), start.folder, model.head)

    @property
    def _starts_afresh(self) -> bool:
        return KNOWN_LABELS not in self.head

    @property
    def scores_its_start(self) -> bool:
        return len(self.head.get(KNOWN_LABELS, ())) == len(_names(self.head)) > 1

    def _as_trained(self, items: Iterator[Item], vocabulary: Vocabulary) -> Iterator[Item]:
        """The items, and any more that have the labels which `encode` will add."""
        return items

    def examples(
        self, files: Files, vocabulary: Vocabulary, max_length: int, seed: int | None = 0, cache: str | None = None
    ) -> RowExamples:
        if seed is None or not self._surveyed or self._surveyed[0].paths != find_files(files):
            return super().examples(files, vocabulary, max_length, seed, cache)
        (source, spool, skipped), self._surveyed = self._surveyed, None
        store = self._store(source, spool.__iter__, skipped, vocabulary, max_length, self.begun_store)
        return RowExamples(store, lambda: self.read(source.unchanged_paths()))

    def split(
        self, paths: Sequence[Path], vocabulary: Vocabulary, max_length: int, hold_out: HoldOut, cache: str | None
    ) -> tuple[RowExamples, RowExamples]:
        (source, spool, skipped), self._surveyed = self._surveyed or self._spooled(paths, cache), None
        is_held = chosen = hold_out.choose(map(self._likeness, spool))
        if self.rules > 1:
            is_held = hold_out.sparing(chosen, ((self._likeness(item)[0], self._labels_of(item)) for item in spool))
        if not (held_out := [*filter(self._can_be_scored, itertools.compress(spool, is_held))]):
            raise UserError(f"--hold-out {hold_out.share:g} leaves none of the {len(spool):,} examples to score on.")

        def examples(side: str, items: Callable[[], Iterable[Item]], skipped: int) -> RowExamples:
            part, is_held_out = [side, *hold_out, *np.flatnonzero(is_held != chosen).tolist()], side != "train"
            store = self._store(source, items, skipped, vocabulary, max_length, self.begun_store, part, is_held_out)
            return RowExamples(store, items)

        train = examples("train", lambda: itertools.compress(spool, ~is_held), skipped)
        return train, examples("held out", lambda: held_out, 0)

    def _spooled(self, paths: Sequence[Path], cache: str | None) -> tuple[Source, Spool, int]:
        source, spool, before = Source(paths, cache), Spool(), self.reading.skipped
        for item in self.read(paths):
            spool.keep(item)
        return source, spool, self.reading.skipped - before

    def _likeness(self, item: Item) -> tuple[Sequence[str], Hashable]:
        """For `split`: the texts that must not be on both sides, and the class that must."""
        return self.texts_of(item), None

    def _labels_of(self, item: Item) -> Collection[str]:
        """For `split`: each keeps a text to train on."""
        return ()

    def _row_hash(self, item: Item) -> int:
        return hash_of(self.texts_of(item))

    def _can_be_scored(self, item: Item) -> bool:
        return True

    def encode(self, items: Sequence[Item], tokenizer: Tokenizer, max_length: int, counts: Counts) -> list[list[Row]]:
        pipeline, encoded = self.pipeline(), []
        for group in in_requests([*map(self.texts_of, items)]):
            texts = [Texts(as_tensor(column), tokenizer) for column in zip(*group, strict=True)]
            framed, truncated = tf.nest.map_structure(np.asarray, pipeline.frame(max_length, *texts))
            lengths, sizes = framed.pop("attention_mask").sum(1), np.bincount(framed.pop("item"))
            counts.update(pipeline.count(max_length, len(texts), {"truncated": truncated, "rows": sizes}))
            rows = (
                {name: values[index, :length] if values.ndim > 1 else values[index] for name, values in framed.items()}
                for index, length in enumerate(lengths)
            )
            encoded += [list(itertools.islice(rows, size)) for size in sizes]
        return encoded

    def condense(self, row: Features, logits: np.ndarray) -> Any:
        return self._condense({name: np.asarray(values)[None] for name, values in row.items()}, logits[None])[0]

    def condense_batch(self, batch: Features, logits: np.ndarray) -> list[Any]:
        return (super().condense_batch if self._is_extended else self._condense)(batch, logits)

    def _condense(self, batch: Features, logits: np.ndarray) -> list[Any]:
        found = self.pipeline().reduce(tf.nest.map_structure(tf.constant, batch), tf.constant(logits))
        rows = zip(*map(np.asarray, tf.nest.flatten(found)), strict=True)
        return [tf.nest.pack_sequence_as(found, row) for row in rows]

    def decode(self, item: Item, condensed: Sequence[Any]) -> dict[str, Any]:
        pipeline, texts = self.pipeline(), (Strings(as_tensor([text])) for text in self.texts_of(item))
        return pipeline.show(by_item(pipeline.quote(self._decode([condensed]), *texts))[0])

    def decoded(self, results: Iterable[tuple[Item, Sequence[Any]]]) -> Iterator[tuple[Any, Sequence[Any], Any]]:
        """Each item and its condensed rows, with the pipeline's answer."""
        for group in in_groups(results, 256):
            items, condensed = zip(*group, strict=True)
            yield from zip(items, condensed, by_item(self._decode(condensed)), strict=True)

    def _decode(self, condensed: Sequence[Sequence[Any]]) -> Tensors:
        rows = tf.nest.map_structure(_stacked, *itertools.chain.from_iterable(condensed))
        items = np.repeat(np.arange(len(condensed), dtype=np.int32), [*map(len, condensed)])
        return self.pipeline().decode(rows, tf.constant(items), len(condensed))

    def served(self, folder: ModelFolder, max_length: int | None, settings: ExportSettings) -> Served:
        model, max_length = self.loaded(folder, max_length)
        return Served(model, folder.vocabulary(), self.pipeline(), max_length, settings)

    def predictor(self, folder: ModelFolder, max_length: int | None, top_k: int) -> Predictor:
        if self._is_extended:
            return super().predictor(folder, max_length, top_k)
        served = PipelineTask.served(self, folder, max_length, ExportSettings())
        return GraphPredictor(served, lambda record: self.texts_of(self.parse(record)))


def _names(head: Mapping[str, Any]) -> list[str]:
    return list(head.get("id2label", {}).values())


def _stacked(*rows: np.ndarray) -> tf.Tensor:
    """Rows from batches of different lengths, padded with zeros."""
    stacked = np.zeros((len(rows), *map(max, zip(*(row.shape for row in rows), strict=True))), rows[0].dtype)
    for index, row in enumerate(rows):
        stacked[index, ...][tuple(map(slice, row.shape))] = row
    return tf.constant(stacked)
