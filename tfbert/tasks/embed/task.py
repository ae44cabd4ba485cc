"""The embedding task."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import tensorflow as tf

from tfbert.config import EmbedSettings, ExportSettings, InferenceSettings, TrainSettings
from tfbert.config.defaults import size_defaults
from tfbert.console import log
from tfbert.data.examples import StoredExamples
from tfbert.data.hold_out import UNSCORED
from tfbert.data.shared_work import SharedWork
from tfbert.data.store import Store
from tfbert.errors import UserError
from tfbert.formats.beir import Beir, find_with_splits
from tfbert.items.pairs import Pair, read_pairs
from tfbert.losses import Target, find_loss
from tfbert.modeling import ModelFolder
from tfbert.modeling.architecture import EncoderConfig
from tfbert.modeling.sentence_modules import SentenceModules, has_modules
from tfbert.modeling.starting_point import StartingPoint
from tfbert.serving import Served
from tfbert.serving.embedding import ROLES, Embedding
from tfbert.storage.paths import Files
from tfbert.streams import in_groups
from tfbert.tasks.base import DataFiles, Task
from tfbert.tasks.embed.evaluation import Embedder, score_pairs, score_search
from tfbert.tasks.embed.examples import Framer, PairExamples, ScoredPairs, Searched, roles_of
from tfbert.tasks.embed.model import EmbedModel
from tfbert.tasks.embed.search import Collection, from_beir, from_pairs
from tfbert.tasks.evaluation import Evaluation
from tfbert.tasks.head import Head
from tfbert.tasks.rows import Counts, PerRow, Row
from tfbert.tasks.stores import ITEMS_AT_ONCE, REVISION, Items, Preparation, no_examples, reading_recipe, store_rows
from tfbert.tasks.teacher import Teacher
from tfbert.text import Tokenizer, Vocabulary
from tfbert.training import Objective, Trainer


class Embed(Task):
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

    def read(self, paths: Sequence[Path]) -> Iterator[Pair]:
        """The pairs of the files. A student also learns from texts that stand alone."""
        return self._read(paths, allow_alone=bool(self.teacher))

    def read_held_out(self, paths: Sequence[Path]) -> Iterator[Pair]:
        return self._read(paths, allow_alone=False)

    def _read(self, paths: Sequence[Path], allow_alone: bool) -> Iterator[Pair]:
        is_empty = True
        has_pairs = False
        for pair in read_pairs(paths, self.settings, self.reading, allow_alone):
            is_empty = False
            has_pairs |= bool(pair.positive)
            yield pair
        if is_empty:
            raise no_examples(paths)
        if self.settings.positive_column and not has_pairs:
            raise UserError(f"No training file has the column {self.settings.positive_column!r}.")

    def model(self, config: EncoderConfig, seed: int = 0, dtype: str = "float32") -> EmbedModel:
        return EmbedModel(config, seed, dtype, self.modules, self.settings, self.head)

    def pipeline(self) -> Embedding:
        return Embedding(self.modules)

    def score_names(self, held_out: StoredExamples) -> Sequence[str]:
        return (
            ("ndcg_at_10", "mrr_at_10", "recall_at_100") if isinstance(held_out, Searched) else ("spearman", "pearson")
        )

    def score(self, trainer: Trainer, examples: StoredExamples, dataset: tf.data.Dataset, tune: bool) -> Evaluation:
        embedder = Embedder(trainer, rows=dataset.element_spec["example_id"].shape[1])
        if isinstance(examples, Searched):
            return score_search(embedder, examples, self.settings.scale)
        assert isinstance(examples, ScoredPairs)
        return score_pairs(embedder, examples, self.settings.scale)

    def hold_out_key(self, item: Pair) -> tuple[Sequence[str], Hashable]:
        """A pair's anchor, so that all pairs of an anchor are on one side of the split."""
        return [item.anchor], None if item.positive else UNSCORED

    def show_example(self, examples: Any, vocabulary: Vocabulary, number: int = 0) -> str:
        [texts] = examples.members(np.array([number], np.int64)).texts
        return " | ".join(Task.show_example(self, examples.texts, vocabulary, text) for text in texts[:3] if text >= 0)

    # The settings of a run.

    def defaults_from(self, start: StartingPoint, values: Mapping[str, Any]) -> dict[str, Any]:
        is_trained = bool(start.folder and self.has_head(start.folder))
        limit = start.config.max_length
        own_length = start.folder.modules.max_length if start.folder else None
        defaults = size_defaults(start.config.hidden_size, values["optimizer"], only_adapts=is_trained)
        return {**defaults, "max_length": min(own_length or limit, limit), **self.defaults}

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

    def find_files(self, patterns: Files, held_out: bool) -> list[Path]:
        return find_with_splits(patterns, "test" if held_out else "train")

    def items(self, paths: Sequence[Path], cache: str | None, held_out: bool = False) -> Items:
        """The pairs of one input. A BEIR folder is named by its judgements, and its items come from three files."""
        read = self.read_held_out if held_out else self.read
        return Items(
            [file for path in paths for file in Beir.of(path) or [path]], lambda: read(paths), self.reading, cache
        )

    def glance_at(self, held_out: Sequence[Path]) -> None:
        """Does nothing: held-out files are read first anyway, as the training files need no survey."""

    def survey(self, paths: Sequence[Path], start: StartingPoint, preparation: Preparation) -> tuple[Self, Items]:
        task = self.with_head(self.complete_head(Head(), start, preparation))
        task.modules = self.modules._replace(max_length=preparation.max_length)
        return task, self.items(paths, preparation.cache)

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

    def examples(
        self, files: Files, vocabulary: Vocabulary, max_length: int, seed: int | None = 0, cache: str | None = None
    ) -> StoredExamples:
        """The examples of the files.

        A held-out BEIR folder is searched whole, and not only the documents of its pairs.
        """
        paths = self.find_files(files, held_out=seed is None)
        if seed is not None or not any(map(Beir.of, paths)):
            return super().examples(paths, vocabulary, max_length, seed, cache)
        beir = Beir.of(paths[0])
        if len(paths) > 1 or not beir:
            raise UserError("A BEIR folder is scored by itself. Give --eval nothing else beside it.")
        items = self.items(paths, cache)
        before = self.reading.skipped
        collection = from_beir(beir, self.reading, self.settings.keep_same_ids)
        items.skipped = self.reading.skipped - before
        return self.searched(collection, items, Preparation(vocabulary, max_length, cache))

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

        kind = ["pairs", *teacher.recipe(preparation.cache)] if teacher else ["pairs"]
        return PairExamples(self._store(items, kind, rows, preparation, shared=bool(teacher)))

    def held_out_examples(self, items: Items, preparation: Preparation) -> StoredExamples:
        """What a score is measured on.

        Pairs without scores are searched: each anchor must find its positives among all positives and negatives.
        """
        pairs = items.load()
        if pairs[0].score is None:
            return self.searched(from_pairs(pairs), items, preparation)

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
        kind: list[str],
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


def _with_roles(pairs: Sequence[Pair]) -> list[tuple[str, str]]:
    return [found for pair in pairs for found in zip(pair.texts, roles_of(pair), strict=True)]


def _embedding_by(teacher: Teacher) -> Callable[[Sequence[Pair]], np.ndarray]:
    """A function from pairs to their texts' vectors, by a model with its own tokenizer, length and prompts."""
    folder = teacher.folder
    task = Embed()._embedding_as(folder, by_cosine=True)
    modules = task.modules
    served = task.served(folder, task.settings_of(folder)["max_length"], ExportSettings())
    embed = {role: teacher.as_function(served._replace(pipeline=Embedding(modules.as_role(role)))) for role in ROLES}

    def vectors(pairs: Sequence[Pair]) -> np.ndarray:
        texts, roles = zip(*_with_roles(pairs), strict=True)
        found = np.zeros((len(texts), modules.size(folder.config.hidden_size)), np.float32)
        for role in set(roles):
            places = np.flatnonzero(np.array(roles) == role)
            found[places] = embed[role]([[texts[place]] for place in places])
        return found

    return vectors
