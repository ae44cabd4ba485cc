"""The reranking task."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
from scipy import special

from tfbert import files
from tfbert.config import ExportSettings, RerankSettings, TrainSettings
from tfbert.config.defaults import size_defaults
from tfbert.config.search import BM25
from tfbert.console import log
from tfbert.data.examples import Features, StoredExamples
from tfbert.data.shared_work import SharedWork
from tfbert.errors import UserError
from tfbert.formats.beir import corpus_around, find_corpus
from tfbert.losses import Loss, Target, find_loss
from tfbert.modeling import ModelFolder
from tfbert.modeling.architecture import EncoderConfig
from tfbert.modeling.folder import find_model
from tfbert.modeling.starting_point import StartingPoint
from tfbert.readers.documents import read_documents
from tfbert.retrieval.collection import Collection, from_pairs
from tfbert.scoring.ranking import DEPTH, SCORE_NAMES
from tfbert.serving import Served
from tfbert.serving.predictor import outputs_of_texts
from tfbert.tasks.embed.task import open_retriever
from tfbert.tasks.evaluation import Evaluation, Result
from tfbert.tasks.pairs import PairTask, with_caveat
from tfbert.tasks.rerank import lists
from tfbert.tasks.rerank.lists import Candidates, Judged, ListRows, PairRows, Rankings
from tfbert.tasks.rerank.model import (
    SIGMOID,
    ListwiseModel,
    RerankHead,
    RerankModel,
    RerankPipeline,
    declared_activation,
)
from tfbert.tasks.rows import Counts, Row, frame_items
from tfbert.tasks.stores import Items, Preparation, row_examples
from tfbert.tasks.teacher import Teacher
from tfbert.text import Tokenizer, Vocabulary

_LISTS_IN_BATCH = 4
_HOLD_OUT = 0.1


class Rerank(PairTask):
    """A cross-encoder. Its files hold pairs, its items are each query's documents, and a row is one of those."""

    name = "rerank"
    settings_type = RerankSettings
    defaults = RerankSettings.run_defaults
    head_type = RerankHead
    head_kind = "sequence"
    example_name = "pairs"
    settings: RerankSettings
    head: RerankHead
    scores_its_start = False

    @property
    def loss(self) -> Loss:
        return find_loss(Target.CLASSES, self.settings.loss, Target.LISTS)

    def model(self, config: EncoderConfig, seed: int = 0, dtype: str = "float32") -> RerankModel:
        config.check_pairs()
        kind = ListwiseModel if self.loss.target is Target.LISTS else RerankModel
        return kind(config, seed, dtype, self.head, self.loss, self.teacher)

    def pipeline(self) -> RerankPipeline:
        return RerankPipeline(self.head.gives_logits)

    def texts_of(self, item: Judged | Candidates) -> Sequence[str]:
        """A query stands for all its rows, as it is what a search is scored by."""
        return [item.query]

    def reduce(self, batch: Features, logits: Any) -> list[Any]:
        return logits[:, 0].tolist()

    def results(self, reduced: Iterable[tuple[Any, Sequence[Any]]]) -> Iterator[Result]:
        return (Result(item, None, rows) for item, rows in reduced)

    def measure(self, results: Iterable[Result], tune: bool) -> Evaluation:
        items, _, logits = zip(*results, strict=True)
        return lists.score_reranking(items, logits)

    def score_names(self, held_out: StoredExamples) -> Sequence[str]:
        return SCORE_NAMES

    def show_example(self, examples: Any, vocabulary: Vocabulary, number: int = 0) -> str:
        return super().show_example(examples.rows if isinstance(examples, ListRows) else examples, vocabulary, number)

    def show_labels(self, row: Features, tokens: list[str]) -> tuple[list[str], str]:
        return tokens, f"{row['label']:g}"

    # The settings of a run.

    def defaults_from(self, start: StartingPoint, values: Mapping[str, Any]) -> dict[str, Any]:
        """A model that reranks already gets a lower rate. It is always scored, lest it get worse unseen."""
        is_trained = self.starting_head(start) is not None
        defaults = size_defaults(start.config.hidden_size, values["optimizer"], only_adapts=is_trained)
        if is_trained and values["keep_best"] and not values["eval"]:
            defaults["hold_out"] = _HOLD_OUT
        if self.with_settings(RerankSettings.pick(values)).loss.target is Target.LISTS:
            defaults["total_batch_size"] = _LISTS_IN_BATCH
        return {**defaults, "max_length": start.config.max_length, **self.defaults}

    def for_run(self, start: StartingPoint, settings: TrainSettings) -> Self:
        is_listwise = self.loss.target is Target.LISTS
        if settings.batch.batching != "pack" and (is_listwise or settings.data.mix):
            raise UserError("With --mix or a loss over lists, batches are always packed. Leave out --batching.")
        task = self.with_head(self.head)
        task.example_name = "queries" if is_listwise else "pairs"
        task.scores_its_start = self.starting_head(start) is not None
        if self.settings.teacher:
            task.teacher = Teacher(self.settings)
            self.require_one_output(task.teacher.folder)
        return task

    def starting_head(self, start: StartingPoint) -> RerankHead | None:
        return self.head_of(start.folder) if start.folder and self.has_one_output(start.folder) else None

    def new_head(self, start: StartingPoint) -> RerankHead:
        before = self.starting_head(start) or RerankHead()
        return RerankHead(labels=before.labels, activation=before.activation)

    # From pairs to lists, and from those to rows.

    def more_files(self) -> list[Path]:
        return find_corpus(self.settings.corpus)

    def _pool(self, items: Items) -> Callable[[], Iterator[str]]:
        """The documents of all pairs of the items' files, of any BEIR folder among them, and of --corpus."""
        corpus = corpus_around(items.paths, self.settings.corpus)

        def documents() -> Iterator[str]:
            yield from (text for pair in items.whole for text in pair.texts[1:])
            for path in corpus:
                yield from (one.titled for one in read_documents(path, self.settings, self.reading.aside(), None))

        return documents

    def _retrieve(self, collection: Collection, depth: int, items: Items) -> Rankings:
        """What the retriever finds. A model's findings are kept in the cache."""
        if self.settings.retriever in (None, BM25):
            return collection.by_bm25(depth)
        retriever = open_retriever(find_model(str(self.settings.retriever)))

        def find(_: object) -> dict[str, Rankings]:
            log.info(f"{retriever.folder.name} finds the candidates.")
            return {"rankings": retriever.rankings(collection, depth)}

        recipe = [self.name, retriever.digest(), depth, collection.queries, self.settings.values()]
        return items.derived(lambda: collection.queries, []).survey(recipe, find)["rankings"]

    def _retriever_recipe(self) -> list[str]:
        name = self.settings.retriever
        return [] if name is None or name == BM25 else [open_retriever(find_model(name)).digest()]

    def training_examples(self, items: Items, preparation: Preparation) -> StoredExamples:
        def judged() -> Iterator[Judged]:
            found = lists.judged_lists(items.keep())
            own.skipped = items.skipped
            return lists.with_negatives(
                found,
                self._pool(items),
                lambda collection: self._retrieve(collection, depth, items),
                self.settings.negatives,
            )

        depth = max(self.settings.candidates, self.settings.negatives + 1)
        own = items.derived(judged, [*items.part, *self.mixing, *self._retriever_recipe()])
        store = row_examples(self, own, preparation, is_held_out=False).store
        if not np.ptp(PairRows(store).column("row/label")):
            raise UserError("No query has a negative, and none was found. Give more documents with --corpus FILES.")
        if self.loss.target is not Target.LISTS:
            return PairRows(store)
        examples = ListRows(store)
        if examples.sizes.max() < 2:
            raise UserError(f"--loss {self.settings.loss} compares a query's documents, and each query has only one.")
        return examples

    def held_out_examples(self, items: Items, preparation: Preparation) -> StoredExamples:
        """Where most queries come with a list of better and worse documents, those lists are the candidates."""
        pairs = list(items.keep())
        collection = from_pairs(pairs, self._pool(items)).answerable()
        if not collection.queries:
            raise UserError("No held-out pair has a score above 0, so there is nothing to find.")
        listed = zip(collection.listed, collection.relevant, strict=True)
        has_lists = sum(len({grades.get(number) for number in own}) > 1 for own, grades in listed)
        if self.settings.retriever or 2 * has_lists <= len(collection.queries):
            return with_caveat(self.searched(collection, items, preparation), pairs)
        log.info("Each held-out query's own documents are reranked. With --retriever bm25, all are searched.")
        rankings = collection.lists_by_bm25()
        found = lists.candidate_lists(collection, rankings, rankings, max(map(len, rankings)))
        return self._candidate_rows(found, items, preparation)

    def searched(self, collection: Collection, items: Items, preparation: Preparation) -> StoredExamples:
        count = self.settings.candidates
        rankings = self._retrieve(collection, max(count, DEPTH), items)
        by_bm25 = rankings if self.settings.retriever in (None, BM25) else collection.by_bm25(DEPTH)
        return self._candidate_rows(lists.candidate_lists(collection, rankings, by_bm25, count), items, preparation)

    def _candidate_rows(self, found: list[Candidates], items: Items, preparation: Preparation) -> StoredExamples:
        part = ["candidates", *items.part, files.digest([[own.query, own.ranking] for own in found])]
        return row_examples(self, items.derived(lambda: found, part), preparation, is_held_out=True)

    def encode(self, items: Sequence[Any], tokenizer: Tokenizer, max_length: int, counts: Counts) -> list[list[Row]]:
        counts["queries"] += len(items)
        framed = itertools.chain(*frame_items(self.pipeline(), _pairs_of(items), tokenizer, max_length, counts))
        return [[next(framed) | {"label": float(label)} for label in item.labels] for item in items]

    def encode_for_training(
        self, groups: Iterable[list[Any]], tokenizer: Tokenizer, max_length: int, counts: Counts, work: SharedWork
    ) -> Iterator[tuple[list[Any], list[list[Row]]]]:
        teacher = self.teacher

        def load() -> Callable[[list[Judged]], np.ndarray]:
            assert teacher
            reranker = Reranker(teacher.folder, as_function=teacher.as_function)
            return lambda group: reranker.logits(_pairs_of(group))

        untaught = ((group, np.zeros(0)) for group in groups)
        for group, logits in teacher.outputs(groups, load, _pairs_of, work) if teacher else untaught:
            encoded = self.encode(group, tokenizer, max_length, counts)
            counts["with a mined negative"] += sum(item.mined for item in group)
            for item, rows in zip(group, encoded, strict=True):
                for row in rows:
                    row["source"] = item.source
            for row, logit in zip(itertools.chain(*encoded), logits, strict=bool(teacher)):
                row["teacher"] = float(logit)
            yield group, encoded

    # A trained model.

    @classmethod
    def has_one_output(cls, folder: ModelFolder) -> bool:
        """Whether a model can rerank. Only one that says that it does so opens as a reranker unasked."""
        return super().has_head(folder) and len(super().head_of(folder).labels) == 1

    @classmethod
    def require_one_output(cls, folder: ModelFolder) -> None:
        if not cls.has_one_output(folder):
            raise UserError(f"{folder.name} is no reranker. `tfbert finetune rerank` trains one.")

    @classmethod
    def has_head(cls, folder: ModelFolder) -> bool:
        return bool(declared_activation(folder)) and cls.has_one_output(folder)

    @classmethod
    def head_of(cls, folder: ModelFolder) -> RerankHead:
        return super().head_of(folder).replace(activation=declared_activation(folder) or SIGMOID)

    @classmethod
    def settings_of(cls, folder: ModelFolder) -> dict[str, Any]:
        """The length is the tokenizer's, as for `CrossEncoder`."""
        path = folder.path / "tokenizer_config.json"
        stated = files.read_json(path).get("model_max_length") if path.is_file() else None
        settings = super().settings_of(folder)
        return settings | {"max_length": min(settings["max_length"], int(stated or settings["max_length"]))}

    def for_model(self, folder: ModelFolder) -> Self:
        self.require_one_output(folder)
        task = super().for_model(folder)
        if not task.head.activation.endswith(("Identity", "Sigmoid")):
            raise UserError(f"{folder.name} scores by {task.head.activation}, which tfbert does not compute.")
        return task


class Reranker:
    """A trained reranker, outside of training."""

    def __init__(
        self,
        folder: ModelFolder,
        max_length: int | None = None,
        as_function: Callable[[Served], Any] = outputs_of_texts,
    ) -> None:
        task = Rerank().for_model(folder)
        max_length = max_length or Rerank.settings_of(folder)["max_length"]
        folder.config.check_length(max_length)
        self.folder = folder
        self._gives_logits = task.head.gives_logits
        self._outputs = as_function(task.served(folder, max_length, ExportSettings()))

    def logits(self, pairs: Sequence[Sequence[str]]) -> np.ndarray:
        logits = self._outputs(pairs)[:, 0].astype(np.float64) if pairs else np.zeros(0)
        if not np.isfinite(logits).all():
            raise UserError(f"The outputs of {self.folder.name} are not numbers. It is damaged.")
        return logits

    def rank(self, query: str, documents: Sequence[str]) -> list[dict[str, Any]]:
        """Each document's `index` and `score`, the best first."""
        logits = self.logits([(query, document) for document in documents])
        scores = (logits if self._gives_logits else special.expit(logits)).tolist()
        return [{"index": index, "score": scores[index]} for index in np.argsort(-logits, kind="stable").tolist()]


def _pairs_of(items: Sequence[Judged | Candidates]) -> list[tuple[str, str]]:
    return [(item.query, document) for item in items for document in item.documents]
