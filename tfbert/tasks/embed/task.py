"""The embedding task."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import tensorflow as tf
from more_itertools import always_iterable

from tfbert.config import EmbedSettings, ExportSettings, InferenceSettings, TrainSettings
from tfbert.config.defaults import gently, size_defaults
from tfbert.console import log
from tfbert.data.examples import StoredExamples
from tfbert.data.shared_work import SharedWork
from tfbert.data.store import Store
from tfbert.errors import UserError
from tfbert.items.pairs import Pair, starts_with_documents
from tfbert.losses import Target, find_loss
from tfbert.modeling import ModelFolder
from tfbert.modeling.architecture import EncoderConfig
from tfbert.modeling.sentence_modules import SentenceModules, has_modules
from tfbert.modeling.starting_point import StartingPoint
from tfbert.readers.reading import Reading
from tfbert.retrieval.collection import Collection, from_pairs
from tfbert.scoring.ranking import SCORE_NAMES
from tfbert.serving import Served
from tfbert.serving.embedding import Embedding
from tfbert.storage.paths import Files
from tfbert.streams import in_groups
from tfbert.tasks.base import DataFiles, Task
from tfbert.tasks.embed.evaluation import Embedder, score_pairs, score_search
from tfbert.tasks.embed.examples import Framer, PairExamples, ScoredPairs, Searched, roles_of
from tfbert.tasks.embed.model import EmbedModel
from tfbert.tasks.embed.retriever import Retriever
from tfbert.tasks.evaluation import Evaluation
from tfbert.tasks.pairs import PairTask, with_caveat
from tfbert.tasks.rows import Counts, PerRow, Row
from tfbert.tasks.stores import ITEMS_AT_ONCE, REVISION, Items, Preparation, reading_recipe, store_rows
from tfbert.tasks.teacher import Teacher
from tfbert.text import Tokenizer, Vocabulary
from tfbert.training import Objective, Trainer


class Embed(PairTask):
    """Text embeddings.

    Its items are pairs. Its head is the pooling, which a folder keeps as sentence-transformers' `modules`.
    """

    name = "embed"
    settings_type = EmbedSettings
    defaults = EmbedSettings.run_defaults
    example_name = "pairs"
    scores_its_start = True
    settings: EmbedSettings
    modules = SentenceModules()

    @property
    def takes_texts_alone(self) -> bool:
        return bool(self.teacher)

    @property
    def may_keep_its_start(self) -> bool:
        """Not where short vectors are asked for, which the score of whole ones says nothing of."""
        return super().may_keep_its_start and not self.settings.matryoshka

    def model(self, config: EncoderConfig, seed: int = 0, dtype: str = "float32") -> EmbedModel:
        return EmbedModel(config, seed, dtype, self.modules, self.settings, self.head)

    def pipeline(self) -> Embedding:
        return Embedding(self.modules)

    def score_names(self, held_out: StoredExamples) -> Sequence[str]:
        return SCORE_NAMES if isinstance(held_out, Searched) else ("spearman", "pearson")

    def score(self, trainer: Trainer, examples: StoredExamples, dataset: tf.data.Dataset, tune: bool) -> Evaluation:
        embedder = Embedder(trainer, rows=dataset.element_spec["example_id"].shape[1])
        if isinstance(examples, Searched):
            return score_search(embedder, examples, self.settings.scale)
        assert isinstance(examples, ScoredPairs)
        return score_pairs(embedder, examples, self.settings.scale)

    def show_example(self, examples: Any, vocabulary: Vocabulary, number: int = 0) -> str:
        [texts] = examples.members(np.array([number], np.int64)).texts
        return " | ".join(Task.show_example(self, examples.texts, vocabulary, text) for text in texts[:3] if text >= 0)

    # The settings of a run.

    def defaults_from(self, start: StartingPoint, values: Mapping[str, Any]) -> dict[str, Any]:
        is_trained = bool(start.folder and self.has_head(start.folder))
        limit = start.config.max_length
        own_length = start.folder.modules.max_length if start.folder else None
        defaults = size_defaults(start.config.hidden_size, values["optimizer"], only_adapts=is_trained)
        if is_trained and not values["teacher"] and self._are_documents(values["train"]):
            log.info("Pairs made of documents can make a trained model worse. Only real queries in --eval can tell.")
            defaults = gently(defaults)
        return {**defaults, "max_length": min(own_length or limit, limit), **self.defaults}

    def _are_documents(self, patterns: Files) -> bool:
        quiet = Reading(self.settings, quiet=True, rules=self.rules)
        paths = (self.find_files(pattern, held_out=False) for pattern in always_iterable(patterns))
        return all(starts_with_documents(own, self.settings, quiet) for own in paths)

    def for_run(self, start: StartingPoint, settings: TrainSettings) -> Self:
        if settings.batch.batching != "pack":
            raise UserError(
                "An embedding model's batches are always drawn at random and packed, since like lengths would give "
                "its answers away. Leave out --batching."
            )
        if settings.batch.total_batch_size < 2:
            raise UserError("An embedding model learns from the other pairs of a batch. Raise --total-batch-size.")
        task = self._embedding_as(start.folder, by_cosine=True)
        if any(task.modules.steps):
            log.info("The starting model's Dense modules are kept as they are, and the encoder learns through them.")
        size = task.modules.size(start.config.hidden_size)
        if too_large := [wanted for wanted in self.settings.matryoshka_sizes if wanted > size]:
            raise UserError(f"--matryoshka has {too_large[0]}, and the model's vectors have {size} dimensions.")
        if self.settings.teacher:
            task.teacher = Teacher(self.settings, embeds=True)
            if not self.has_head(task.teacher.folder):
                log.warning(f"{self.settings.teacher} is no sentence-transformers model, and may make a poor teacher.")
        return task

    def identity(self, cache: str | None) -> dict[str, Any]:
        pooling = SentenceModules(self.modules.poolings, self.modules.steps)
        return {"starting model's pooling": pooling.digest} | super().identity(cache)

    def initialize(self, model: Objective, start: StartingPoint) -> None:
        start.initialize(model, ())

    # From files to examples.

    def survey(self, paths: Sequence[Path], start: StartingPoint, preparation: Preparation) -> tuple[Self, Items]:
        task, items = super().survey(paths, start, preparation)
        task.modules = self.modules._replace(max_length=preparation.max_length)
        return task, items

    def prepare(
        self, data: DataFiles, start: StartingPoint, preparation: Preparation
    ) -> tuple[Self, StoredExamples, StoredExamples | None]:
        task, train, held_out = super().prepare(data, start, preparation)
        assert isinstance(train, PairExamples)
        if train.histogram.sum() < 2:
            raise UserError("An embedding model learns by telling examples apart, and there is only one.")
        is_scored = bool(train.store.totals.get("scored pairs"))
        find_loss(Target.SCORED_PAIRS if is_scored else Target.PAIRS, self.settings.loss)  # Refuses one that is unfit.
        if is_scored:
            if self.settings.document_prompt is not None:
                raise UserError("Both texts of a scored pair take --query-prompt. Leave out --document-prompt.")
            if not train.has_several_scores:
                raise UserError("All training pairs have one score. If they all belong together, give --ignore-scores.")
            task.modules = task.modules.as_role("query")  # So that it embeds as it was trained, without any flag.
        return task, train, held_out

    def training_examples(self, items: Items, preparation: Preparation) -> PairExamples:
        teacher = self.teacher

        def rows(framer: Framer, counts: Counts, work: SharedWork) -> Iterator[Row]:
            groups = in_groups(items, ITEMS_AT_ONCE, lambda pair: len(pair.texts))
            if not teacher:
                yield from (row for group in groups for row in framer.pairs(group, counts))
                return
            for group, vectors in teacher.outputs(groups, lambda: _embedding_by(teacher), _with_roles, work):
                for row, vector in zip(framer.pairs(group, counts), vectors, strict=True):
                    yield row | {"teacher_vector": PerRow(vector)}

        kind = ["pairs", *(teacher.recipe(preparation.cache) if teacher else []), *self.mixing]
        return PairExamples(self._store(items, kind, rows, preparation, shared=bool(teacher)))

    def held_out_examples(self, items: Items, preparation: Preparation) -> StoredExamples:
        """What a score is measured on.

        Pairs without scores are searched: each anchor must find its positives among all positives and negatives.
        """
        pairs = items.load()
        if pairs[0].score is None:
            return with_caveat(self.searched(from_pairs(pairs), items, preparation), pairs)

        def rows(framer: Framer, counts: Counts, _: SharedWork) -> Iterator[Row]:
            return (row for group in in_groups(pairs, ITEMS_AT_ONCE) for row in framer.pairs(group, counts))

        return ScoredPairs(self._store(items, ["scored"], rows, preparation), [pair.score or 0 for pair in pairs])

    def searched(self, collection: Collection, items: Items, preparation: Preparation) -> Searched:
        """The stores of a collection that was made of the `items`."""

        def store(role: str, texts: Callable[[], Iterable[str]], items: Items) -> Store:
            def rows(framer: Framer, counts: Counts, _: SharedWork) -> Iterator[Row]:
                return (row for group in in_groups(texts(), ITEMS_AT_ONCE) for row in framer.texts(group, role, counts))

            return self._store(items, [role], rows, preparation)

        queries = store("query", lambda: collection.queries, items.only(np.zeros(0, bool), items.part))
        return Searched(store("document", collection.documents, items), queries, collection)

    def _store(
        self,
        items: Items,
        kind: list[Any],
        rows: Callable[[Framer, Counts, SharedWork], Iterable[Row]],
        preparation: Preparation,
        shared: bool = False,
    ) -> Store:
        modules = self.modules

        def make_rows(tokenizer: Tokenizer, counts: Counts, work: SharedWork) -> Iterable[Row]:
            return rows(Framer(modules, tokenizer, preparation.max_length), counts, work)

        framing = [modules.prompts["query"], modules.prompts["document"], modules.lowercase, modules.include_prompt]
        recipe = [self.name, REVISION, preparation.vocabulary.digest, preparation.max_length, framing, kind]
        return store_rows(
            items, [*recipe, *reading_recipe(self.settings), *items.part], make_rows, preparation, "", shared
        )

    # A trained model.

    @classmethod
    def has_head(cls, folder: ModelFolder) -> bool:
        return has_modules(folder.path)

    @classmethod
    def settings_of(cls, folder: ModelFolder) -> dict[str, Any]:
        length = folder.modules.max_length or super().settings_of(folder)["max_length"]
        return {"max_length": min(length, folder.config.max_length)}

    def for_model(self, folder: ModelFolder) -> Self:
        return self._embedding_as(folder, by_cosine=not folder.modules.compares_by_dot)

    def _embedding_as(self, folder: ModelFolder | None, by_cosine: bool) -> Self:
        """The task that embeds as the folder and its own settings say. For cosines, its vectors have length 1."""
        settings = self.settings
        if folder:
            flags = InferenceSettings(
                normalize=by_cosine or None, pooling=settings.pooling, dimensions=settings.dimensions
            )
            modules = folder.modules.overruled_by(flags, folder.name, folder.config.hidden_size)
        else:
            modules = SentenceModules(poolings=(settings.pooling or "mean",), steps=(None,))
        prompts = dict(modules.prompts)
        for role, given in (("query", settings.query_prompt), ("document", settings.document_prompt)):
            prompts[role] = modules.as_role(role).default_prompt if given is None else given
        task = self.with_head(self.head)
        task.modules = modules._replace(prompts=prompts, compares_by_dot=not by_cosine)
        return task

    def served(self, folder: ModelFolder, max_length: int, settings: ExportSettings) -> Served:
        encoder = folder.family.encoder(folder.config)
        folder.load_whole(encoder)
        return Served(encoder, folder.vocabulary(), self.pipeline(), max_length, settings, self.modules)

    def retriever(self, folder: ModelFolder, max_length: int | None = None, precision: str = "float32") -> Retriever:
        served = self.served(folder, max_length or self.settings_of(folder)["max_length"], ExportSettings())
        return Retriever(folder, served._replace(precision=precision))


def _with_roles(pairs: Sequence[Pair]) -> list[tuple[str, str]]:
    return [found for pair in pairs for found in zip(pair.texts, roles_of(pair), strict=True)]


def open_retriever(folder: ModelFolder, precision: str = "float32") -> Retriever:
    """Any model, embedding as its folder says."""
    return Embed().for_model(folder).retriever(folder, precision=precision)


def _embedding_by(teacher: Teacher) -> Callable[[Sequence[Pair]], np.ndarray]:
    """A function from pairs to their texts' vectors, by a model with its own tokenizer, length and prompts."""
    folder = teacher.folder
    task = Embed()._embedding_as(folder, by_cosine=True)
    served = task.served(folder, task.settings_of(folder)["max_length"], ExportSettings())
    embed = Retriever(folder, served, teacher.as_function)

    def vectors(pairs: Sequence[Pair]) -> np.ndarray:
        texts, roles = zip(*_with_roles(pairs), strict=True)
        found = np.zeros((len(texts), embed.dimensions), np.float32)
        for role in set(roles):
            places = np.flatnonzero(np.array(roles) == role)
            found[places] = embed([texts[place] for place in places], role)
        return found

    return vectors
