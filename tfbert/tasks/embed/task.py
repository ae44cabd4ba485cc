"""The embedding task."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import tensorflow as tf

from tfbert.config import EmbedSettings, ExportSettings, TrainSettings
from tfbert.config.finetuning_defaults import size_defaults
from tfbert.config.tasks import EMBED_DEFAULTS
from tfbert.console import log
from tfbert.data.examples import StoredExamples
from tfbert.data.hold_out import UNSCORED, HoldOut
from tfbert.errors import UserError
from tfbert.modeling import ModelFolder
from tfbert.modeling.architecture import EncoderConfig
from tfbert.modeling.families import family_of
from tfbert.modeling.sentence_modules import SentenceModules, has_modules
from tfbert.modeling.starting_point import StartingPoint
from tfbert.readers.beir import Beir, find_with_splits
from tfbert.readers.pairs import Pair, read_pairs
from tfbert.serving import Served
from tfbert.serving.embedding import Embedding
from tfbert.serving.predictor import GraphPredictor, Predictor
from tfbert.storage.paths import Files, name_files
from tfbert.streams import Spool
from tfbert.tasks.base import Evaluation, Task
from tfbert.tasks.embed.collection import beir_pairs, from_beir, from_pairs
from tfbert.tasks.embed.evaluation import Embedder, score_pairs, score_search
from tfbert.tasks.embed.examples import PairExamples, ScoredPairs, Searched
from tfbert.tasks.embed.model import EmbedModel, LossSettings
from tfbert.tasks.embed.modules import modules_of, usual_length
from tfbert.tasks.embed.storing import Storing
from tfbert.tasks.finetuning.sources import Source
from tfbert.tasks.teaching import Teacher
from tfbert.text import Vocabulary
from tfbert.training import Trainer


class Embed(Task):
    name = "embed"
    settings_type = EmbedSettings
    settings: EmbedSettings
    defaults = EMBED_DEFAULTS
    scores_its_start = True
    example_name = "pairs"
    modules: SentenceModules
    teacher: Teacher | None = None

    def defaults_from(self, start: StartingPoint, settings: TrainSettings) -> dict[str, Any]:
        is_trained = bool(start.folder and has_modules(start.folder.path))
        defaults = size_defaults(start.config.hidden_size, settings.optimizer, only_adapts=is_trained)
        own = modules_of(start.folder, self.settings).max_length
        return defaults | {"max_length": min(own or start.config.max_length, start.config.max_length)}

    def suited_to(self, start: StartingPoint, defaults: Mapping[str, Any]) -> Self:
        task = super().suited_to(start, defaults)
        task.modules = modules_of(start.folder, task.settings)
        if any(task.modules.steps):
            log.info("The starting model's Dense modules are kept as they are, and the encoder learns through them.")
        size = task.modules.size(start.config.hidden_size)
        if too_large := [wanted for wanted in task.settings.sizes if wanted > size]:
            raise UserError(f"--matryoshka has {too_large[0]}, and the model's vectors have {size} dimensions.")
        if task.settings.teacher:
            task.teacher, task.prepares_together = Teacher(task.settings, embeds=True), True
            if not has_modules(task.teacher.folder.path):
                log.warning(f"{task.settings.teacher} is no sentence-transformers model, and may make a poor teacher.")
        return task

    def refuse_unsuitable(self, settings: TrainSettings) -> None:
        if settings.batch.batching != "pack":
            raise UserError(
                "An embedding model's batches are always drawn at random and packed, since like lengths would give "
                "its answers away. Leave out --batching."
            )
        if settings.batch.total_batch_size < 2:
            raise UserError("An embedding model learns from the other pairs of a batch. Raise --total-batch-size.")

    def own_identity(self, cache: str | None) -> dict[str, Any]:
        pooling = SentenceModules(self.modules.poolings, self.modules.steps)
        own = {"starting model's pooling": pooling.digest}
        return own | (self.teacher.identity(cache) if self.teacher else {"teacher": None})

    def find_data(self, patterns: Files, held_out: bool) -> list[Path]:
        return find_with_splits(patterns, "test" if held_out else "train")

    def surveyed(self, paths: Sequence[Path], start: StartingPoint, max_length: int, cache: str | None) -> Self:
        task = self.with_head(
            {"architectures": [family_of(start.config).architecture], "tfbert_max_length": max_length}
        )
        task.modules = self.modules._replace(max_length=max_length)
        return task

    def adopt(self, folder: ModelFolder) -> Self:
        self.modules = modules_of(folder, self.settings)
        return self

    def read(self, paths: Sequence[Path], allow_alone: bool = False) -> Iterator[Pair]:
        def pairs_in(path: Path) -> Iterator[Pair]:
            beir = Beir.of(path)
            return (
                beir_pairs(beir, self.reading) if beir else read_pairs(path, self.settings, self.reading, allow_alone)
            )

        first, is_empty = None, True
        for pair in itertools.chain.from_iterable(map(pairs_in, paths)):
            first, is_empty = first or (pair if pair.positive else None), False
            if first and pair.positive and (pair.score is None) != (first.score is None):
                raise pair.line.refusal(f"only one of this pair and that of {first.line.where} has a score.")
            yield pair
        if not (is_empty or first) and self.settings.positive_column:
            raise UserError(f"No training file has the column {self.settings.positive_column!r}.")
        if is_empty:
            raise UserError(f"There are no examples in {name_files(paths)}.")

    def storing(self, paths: Sequence[Path], vocabulary: Vocabulary, max_length: int, cache: str | None) -> Storing:
        source = Source([file for path in paths for file in Beir.of(path) or [path]], cache)
        return Storing(self, self.modules, source, vocabulary, max_length)

    def examples(
        self, files: Files, vocabulary: Vocabulary, max_length: int, seed: int | None = 0, cache: str | None = None
    ) -> StoredExamples:
        paths, before = self.find_data(files, held_out=seed is None), self.reading.skipped
        storing = self.storing(paths, vocabulary, max_length, cache)
        if seed is not None:
            return self._checked(storing.to_train_on(lambda: self.read(paths, bool(self.teacher)), self.teacher))
        if not any(map(Beir.of, paths)):
            return _held_out(storing, list(self.read(paths)), self.reading.skipped - before)
        if paths[1:] or not (beir := Beir.of(paths[0])):
            raise UserError("A BEIR folder is scored by itself. Give --eval nothing else beside it.")
        return storing.searched(from_beir(beir, self.reading), self.reading.skipped - before)

    def split(
        self, paths: Sequence[Path], vocabulary: Vocabulary, max_length: int, hold_out: HoldOut, cache: str | None
    ) -> tuple[StoredExamples, StoredExamples]:
        """An anchor's pairs are on one side."""
        storing, spool, before = self.storing(paths, vocabulary, max_length, cache), Spool(), self.reading.skipped
        pairs = map(spool.keep, self.read(paths, bool(self.teacher)))
        is_held = hold_out.choose(([pair.anchor], None if pair.positive else UNSCORED) for pair in pairs)
        if not (held_out := [pair for pair in itertools.compress(spool, is_held) if pair.positive]):
            raise UserError(f"--hold-out {hold_out.share:g} leaves no pair of {len(spool):,} examples to score on.")
        train = storing._replace(part=["train", *hold_out]).to_train_on(
            lambda: itertools.compress(spool, ~is_held), self.teacher, self.reading.skipped - before
        )
        return self._checked(train), _held_out(storing._replace(part=["held out", *hold_out]), held_out, 0)

    def _checked(self, examples: PairExamples) -> PairExamples:
        if examples.histogram.sum() < 2:
            raise UserError("An embedding model learns by telling examples apart, and there is only one.")
        if examples.store.totals.get("scored pairs"):
            if self.settings.document_prompt is not None:
                raise UserError("Both texts of a scored pair take --query-prompt. Leave out --document-prompt.")
            if not examples.has_several_scores:
                raise UserError("All training pairs have one score. If they all belong together, give --ignore-scores.")
            self.modules = self.modules.as_role("query")  # So that it embeds as it was trained, without any flag.
        return examples

    def show_example(self, examples: StoredExamples, vocabulary: Vocabulary) -> str:
        assert isinstance(examples, PairExamples)
        [texts] = examples.members(np.zeros(1, np.int64)).texts
        return " | ".join(self._shown(examples.texts, text, vocabulary) for text in texts[:3] if text >= 0)

    def model(self, config: EncoderConfig, seed: int = 0, dtype: str = "float32") -> EmbedModel:
        own = self.settings
        loss = LossSettings(own.scale, own.sizes, own.teacher_weight if self.teacher else 0, own.temperature)
        return EmbedModel(config, seed, dtype, self.modules, loss, self.head)

    def scores_of(self, held_out: StoredExamples) -> Sequence[str]:
        is_search = isinstance(held_out, Searched)
        return ("ndcg_at_10", "mrr_at_10", "recall_at_100") if is_search else ("spearman", "pearson")

    def score(self, trainer: Trainer, examples: StoredExamples, dataset: tf.data.Dataset, tune: bool) -> Evaluation:
        embedder = Embedder(trainer, rows=dataset.element_spec["example_id"].shape[1])
        if isinstance(examples, Searched):
            return score_search(embedder, examples, self.settings.scale)
        assert isinstance(examples, ScoredPairs)
        return score_pairs(embedder, examples, self.settings.scale)

    @classmethod
    def has_head(cls, folder: ModelFolder) -> bool:
        return has_modules(folder.path)

    @classmethod
    def settings_of(cls, folder: ModelFolder) -> dict[str, Any]:
        return {"max_length": usual_length(modules_of(folder, EmbedSettings()), folder)}

    def served(self, folder: ModelFolder, max_length: int | None, settings: ExportSettings) -> Served:
        folder.load_whole(encoder := folder.family.encoder(folder.config))
        modules = self.modules._replace(max_length=max_length or usual_length(self.modules, folder))
        assert modules.max_length
        return Served(encoder, folder.vocabulary(), Embedding(modules), modules.max_length, settings, modules)

    def predictor(self, folder: ModelFolder, max_length: int | None, top_k: int) -> Predictor:
        return GraphPredictor(self.served(folder, max_length, ExportSettings()))


def _held_out(storing: Storing, pairs: Iterable[Pair], skipped: int) -> StoredExamples:
    """Pairs without scores are searched: each anchor must find its positives among all positives and negatives."""
    pairs = list(pairs)
    return storing.searched(from_pairs(pairs), skipped) if pairs[0].score is None else storing.scored(pairs, skipped)
