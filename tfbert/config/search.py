"""The settings of search: of the tasks that learn from pairs, and of `mine`, `index` and `search`."""

import dataclasses
import re
from collections.abc import Sequence

from tfbert.config.inference import BATCH_SIZE_HELP, CACHE_HELP, TABLES_HELP
from tfbert.config.options import Role, Settings, option
from tfbert.config.reading import TableSettings
from tfbert.config.tasks import DECIMAL_COMMA_HELP, FINETUNING_DEFAULTS, HEADER_HELP, TeacherSettings, loss_option
from tfbert.errors import UserError

BM25 = "bm25"  # In the place of an embedding model's name.
MOST_NEGATIVES = 1000
CANDIDATES = 30
_SAME_IDS_HELP = "In a BEIR folder, let a query find the document that has its own id, which BEIR does not."

# The commands, besides training, that take a setting.
_EVALUATING = ("evaluate",)
_HELD_OUT = ("evaluate", "export")
_PAIRS = ("evaluate", "mine")
_READING = ("evaluate", "export", "mine")


@dataclasses.dataclass(frozen=True, kw_only=True)
class PairSettings(TeacherSettings):
    """How queries and their documents are read."""

    anchor_column: str | None = option(
        None,
        "A query's, or a scored pair's first: a name, or a number from 1.  [default: by name]",
        role=Role.READING,
        commands=_READING,
        metavar="C",
    )
    positive_column: str | None = option(
        None, "Its answer's, or the pair's second text's.", role=Role.READING, commands=_READING, metavar="C"
    )
    negative_column: str | None = option(
        None, "Hard negatives'; for several columns, A,B.", role=Role.READING, commands=_READING, metavar="C"
    )
    score_column: str | None = option(
        None, "How alike a pair is: the higher, the more.", role=Role.READING, commands=_HELD_OUT, metavar="C"
    )
    ignore_scores: bool = option(
        False,
        "All pairs belong together, whatever a score or a label says.",
        role=Role.READING,
        commands=_READING,
        flags="--ignore-scores",
    )
    max_negatives: int = option(
        16,
        "Only a pair's first so many negatives are read.",
        role=Role.READING,
        commands=_HELD_OUT,
        minimum=0,
        maximum=MOST_NEGATIVES,
    )
    keep_same_ids: bool = option(False, _SAME_IDS_HELP, role=Role.READING, commands=_HELD_OUT, flags="--keep-same-ids")
    header: bool | None = option(None, HEADER_HELP, role=Role.READING, commands=_READING)
    decimal_comma: bool | None = option(
        None, DECIMAL_COMMA_HELP, role=Role.READING, commands=_HELD_OUT, flags="--decimal-comma"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.ignore_scores and self.score_column:
            raise UserError("Give --score-column or --ignore-scores, not both.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class EmbedSettings(PairSettings):
    """Learn vectors for search or similarity.

    It reads pairs, a BEIR folder, or documents alone. --total-batch-size counts pairs, and all are each other's
    negatives. --max-length is that of a sentence-transformers model, if the run starts from one.

    \b
    tfbert finetune embed --init-from google-bert/bert-base-cased --train pairs.csv --hold-out 0.1 --output runs/embed
    """

    run_defaults = FINETUNING_DEFAULTS | {"batching": "pack", "total_batch_size": 64, "dropout": 0.0}

    pooling: str | None = option(
        None,
        "How tokens' vectors become one.  [default: the model's, else mean]",
        commands=_PAIRS,
        choices=("mean", "cls", "max"),
    )
    query_prompt: str | None = option(
        None,
        "Put before each query, and both texts of a scored pair.  [default: the model's]",
        commands=_PAIRS,
        metavar="TEXT",
    )
    document_prompt: str | None = option(
        None, "Put before each document.  [default: the model's]", commands=_PAIRS, metavar="TEXT"
    )
    scale: float = option(
        20.0, "Cosines are multiplied by it in the loss.", commands=_EVALUATING, minimum=1e-9, maximum=200
    )
    matryoshka: str | None = option(None, "Also train the vectors' first dimensions, as in 256,64.", metavar="SIZES")
    dimensions: int | None = option(
        None, "Keep only the first so many dimensions.", role=Role.FREE, commands=_PAIRS, in_training=False, minimum=1
    )
    loss: str | None = loss_option("contrastive; cosent for scored pairs")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.matryoshka is not None and not re.fullmatch(r"( *[1-9][0-9]{0,5} *(,|$))+", self.matryoshka):
            raise UserError(f"--matryoshka must be sizes such as 256,128,64, not {self.matryoshka!r}.")

    @property
    def matryoshka_sizes(self) -> tuple[int, ...]:
        return tuple(int(size) for size in re.findall(r"\d+", self.matryoshka or ""))


@dataclasses.dataclass(frozen=True, kw_only=True)
class RerankSettings(PairSettings):
    """Score how well a document answers a query.

    It reads what `finetune embed` reads. Pairs with scores are graded lists. --total-batch-size counts pairs of a query
    and a document, or with --loss listwise, queries.

    \b
    tfbert finetune rerank --init-from cross-encoder/ms-marco-MiniLM-L6-v2 --train pairs.csv --output runs/rerank
    """

    run_defaults = FINETUNING_DEFAULTS | {"batching": "pack"}

    retriever: str | None = option(
        None,
        f"What finds the candidates: {BM25}, or an embedding model.  [default: the files' own lists, else {BM25}]",
        role=Role.FREE,
        commands=_HELD_OUT,
        metavar="MODEL",
    )
    candidates: int = option(
        CANDIDATES, "How many documents it finds for a query.", commands=_HELD_OUT, minimum=1, maximum=1000
    )
    corpus: Sequence[str] = option(
        (), "More documents to search, besides the pairs' own.", role=Role.FREE, commands=_HELD_OUT, metavar="FILES"
    )
    negatives: int = option(
        7, "So many of the candidates become the negatives of a query that has none.", minimum=1, maximum=MOST_NEGATIVES
    )
    loss: str | None = loss_option("binary_cross_entropy; there is also listwise")


@dataclasses.dataclass(frozen=True, kw_only=True)
class MineSettings(Settings):
    train: Sequence[str] = option((), "Files, folders or globs with the pairs.", metavar="FILES")
    output: str = option("", f"Write {TABLES_HELP}, or else JSON Lines.", metavar="FILE")
    corpus: Sequence[str] = option((), "More documents to search, besides the pairs' own.", metavar="FILES")
    negatives: int = option(1, "How many to add to each pair.", minimum=1, maximum=100)
    reranker: str | None = option(None, "It judges which of the documents found are no answer.", metavar="MODEL")
    margin: float = option(
        0.05,
        "A negative's cosine, or a reranker's probability for it, is at least this share below the positive's.",
        minimum=-10,
        maximum=10,
    )
    batch_size: int = option(32, BATCH_SIZE_HELP, minimum=1)
    cache_dir: str | None = option(None, CACHE_HELP, metavar="DIR")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.output:
            raise UserError("Give --output FILE, for the pairs with their negatives.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class IndexSettings(TableSettings):
    corpus: Sequence[str] = option(
        (), "Text files, or tables with a text and perhaps a title and an id.", metavar="FILES"
    )
    output: str = option(
        "", "The index's folder. The same command resumes, or follows a changed corpus.", metavar="DIR"
    )
    text_column: str | None = option(None, "A name, or a number from 1.  [default: by its usual name]", metavar="C")
    passage_length: int | None = option(
        None, "The most tokens in a passage, with its title.  [default: the model's, up to 256]", minimum=8
    )
    embed: bool = option(False, "Take a model that was not trained to embed.", flags="--embed")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.output:
            raise UserError("Give --output DIR, for the index.")
        if not self.corpus:
            raise UserError("Give --corpus FILES.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class SearchSettings(Settings):
    top_k: int = option(10, "How many documents to give, each with its best passage.", minimum=1, maximum=1000)
    retriever: str = option("hybrid", "Search by vectors, by words, or by both.", choices=("hybrid", "vectors", BM25))
    reranker: str | None = option(None, "It puts the candidates in order.", metavar="MODEL")
    candidates: int | None = option(
        None, f"How many passages the reranker reads.  [default: {CANDIDATES}, or 3 x --top-k]", minimum=1, maximum=1000
    )
    exact: bool = option(False, "Compare with every vector of a large index, which is slow.", flags="--exact")
    model: str | None = option(None, "Where the index's model is, if it has moved.", metavar="MODEL")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.candidates and not self.reranker:
            raise UserError("--candidates is for a --reranker.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class JudgementSettings(TableSettings):
    eval: Sequence[str] = option(
        (),
        "Print the scores of this search on a BEIR folder, or on a table of `query`, `id` and perhaps `grade`.",
        metavar="FILE",
    )
    keep_same_ids: bool = option(False, _SAME_IDS_HELP, flags="--keep-same-ids")
