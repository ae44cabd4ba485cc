"""Prepares the stores of the embedding task."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tfbert.config import EmbedSettings, ExportSettings
from tfbert.data.shared_work import SharedWork
from tfbert.data.store import Shard, Store
from tfbert.modeling.sentence_modules import SentenceModules
from tfbert.readers.pairs import Pair
from tfbert.serving import Served
from tfbert.serving.embedding import Embedding
from tfbert.serving.predictor import outputs_of_texts
from tfbert.streams import in_groups
from tfbert.tasks.base import Task
from tfbert.tasks.embed.collection import Collection
from tfbert.tasks.embed.examples import Framer, PairExamples, ScoredPairs, Searched, roles_of
from tfbert.tasks.embed.modules import modules_of, usual_length
from tfbert.tasks.finetuning.rows import Counts, PerRow, Row, to_shard
from tfbert.tasks.finetuning.sources import Source
from tfbert.tasks.finetuning.task import ITEMS_AT_ONCE, SHARD_ROWS
from tfbert.tasks.teaching import Teacher
from tfbert.text import Tokenizer, Vocabulary

REVISION = 1  # Part of a store's fingerprint. Raise it when the same files would give other rows.


class Storing(NamedTuple):
    task: Task
    modules: SentenceModules
    source: Source
    vocabulary: Vocabulary
    max_length: int
    part: Sequence[Any] = ()  # Tells apart stores that hold only some of the files' pairs.

    def to_train_on(
        self, pairs: Callable[[], Iterable[Pair]], teacher: Teacher | None, skipped: int = 0
    ) -> PairExamples:
        def rows(framer: Framer, counts: Counts, work: SharedWork) -> Iterator[Row]:
            groups = in_groups(pairs(), ITEMS_AT_ONCE, lambda pair: len(pair.texts))
            if not teacher:
                yield from (row for group in groups for row in framer.pairs(group, counts))
                return
            for group, vectors in teacher.answering(groups, lambda: _loaded(teacher), _with_roles, work):
                for row, vector in zip(framer.pairs(group, counts), vectors, strict=True):
                    yield row | {"teacher_vector": PerRow(vector)}

        taught = [teacher.digest(str(self.source.cache))] if teacher else []
        return PairExamples(self._store(["pairs", *taught], rows, skipped, is_shared=bool(teacher)))

    def scored(self, pairs: Sequence[Pair], skipped: int) -> ScoredPairs:
        def rows(framer: Framer, counts: Counts, _: SharedWork) -> Iterator[Row]:
            return (row for group in in_groups(pairs, ITEMS_AT_ONCE) for row in framer.pairs(group, counts))

        return ScoredPairs(self._store(["scored"], rows, skipped), [pair.score or 0 for pair in pairs])

    def searched(self, collection: Collection, skipped: int) -> Searched:
        def store(role: str, texts: Callable[[], Iterable[str]], skipped: int) -> Store:
            def rows(framer: Framer, counts: Counts, _: SharedWork) -> Iterator[Row]:
                return (row for group in in_groups(texts(), ITEMS_AT_ONCE) for row in framer.texts(group, role, counts))

            return self._store([role], rows, skipped)

        queries = store("query", lambda: collection.queries, 0)
        return Searched(store("document", collection.documents, skipped), queries, collection)

    def _store(
        self,
        kind: list[Any],
        rows: Callable[[Framer, Counts, SharedWork], Iterable[Row]],
        skipped: int,
        is_shared: bool = False,
    ) -> Store:
        def build(work: SharedWork) -> Iterator[Shard]:
            framer, counts = Framer(self.modules, Tokenizer(self.vocabulary), self.max_length), Counts()
            for shard in in_groups(rows(framer, counts, work), SHARD_ROWS):
                yield to_shard(shard, dict(counts))
                counts.clear()

        task, source = self.task, self.source
        recipe = task.recipe(task.name, REVISION, self.vocabulary.digest, self.max_length, _framing(self.modules), kind)
        return Store.prepare(
            source.unchanged_paths(),
            [*recipe, *self.part],
            lambda work: task.counting_skipped(build(work), skipped),
            source.cache,
            begun=task.begun_store,
            shared=is_shared,
        )


def _framing(modules: SentenceModules) -> list[Any]:
    return [modules.prompts["query"], modules.prompts["document"], modules.lowercase, modules.include_prompt]


def _with_roles(pairs: Sequence[Pair]) -> list[tuple[str, str]]:
    return [found for pair in pairs for found in zip(pair.texts, roles_of(pair), strict=True)]


def _loaded(teacher: Teacher) -> Callable[[Sequence[Pair]], np.ndarray]:
    """The teacher embeds with its own tokenizer, length and prompts."""
    folder, modules = teacher.folder, modules_of(teacher.folder, EmbedSettings())
    folder.load_whole(encoder := folder.family.encoder(folder.config))

    def as_role(role: str) -> Callable[[Sequence[Sequence[str]]], np.ndarray]:
        pipeline, length = Embedding(modules.as_role(role)), usual_length(modules, folder)
        return outputs_of_texts(Served(encoder, folder.vocabulary(), pipeline, length, ExportSettings()))

    embed = {role: as_role(role) for role in ("query", "document")}

    def vectors(pairs: Sequence[Pair]) -> np.ndarray:
        texts, roles = zip(*_with_roles(pairs), strict=True)
        found = np.zeros((len(texts), modules.size(folder.config.hidden_size)), np.float32)
        for role in set(roles):
            places = np.flatnonzero(np.array(roles) == role)
            found[places] = embed[role]([[texts[place]] for place in places])
        return found

    return vectors
