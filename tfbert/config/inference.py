"""The settings of the commands that use a trained model, such as `evaluate`, `predict` and `export`."""

import dataclasses
from collections.abc import Sequence

from tfbert.config.options import Settings, option
from tfbert.config.reading import TableSettings
from tfbert.errors import UserError

TABLES_HELP = ".csv, .tsv, .xlsx, .parquet"
BATCH_SIZE_HELP = "Sequences at once on each worker."
CACHE_HELP = "Where prepared stores are kept.  [default: $TFBERT_CACHE, or ~/.cache/tfbert]"


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelOverrides(Settings):
    max_length: int | None = option(None, "The most tokens in a sequence.  [default: the model's]", minimum=5)
    cased: bool | None = option(
        None, "Overrule the model's casing, or state that of a checkpoint of Google's.", flags="--cased/--uncased"
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class EvaluateSettings(Settings):
    eval: Sequence[str] = option((), "Held-out files, folders or globs.", metavar="FILES")
    embed: bool = option(False, "Score its embeddings, whatever its head, as for a BEIR folder.", flags="--embed")
    predictions: str | None = option(None, "Write the answers of a qa model here, in SQuAD's format.", metavar="FILE")
    mistakes: str | None = option(
        None, "Write all of a classifier's mistakes here, as `predict --output` writes.", metavar="FILE"
    )
    batch_size: int = option(32, BATCH_SIZE_HELP, minimum=1)
    cache_dir: str | None = option(None, CACHE_HELP, metavar="DIR")


@dataclasses.dataclass(frozen=True, kw_only=True)
class CompareSettings(Settings):
    eval: Sequence[str] = option((), "Held-out files, folders or globs.", metavar="FILES")
    embed: bool = option(False, "Score their embeddings, whatever their heads, as for a BEIR folder.", flags="--embed")
    output: str | None = option(
        None, f"Write the broken and the fixed rows here, as {TABLES_HELP}, or else JSON Lines.", metavar="FILE"
    )
    batch_size: int = option(32, BATCH_SIZE_HELP, minimum=1)
    cache_dir: str | None = option(None, CACHE_HELP, metavar="DIR")


@dataclasses.dataclass(frozen=True, kw_only=True)
class SelectSettings(Settings):
    input: str | None = option(None, "JSON Lines, or a table in a file.  [default: standard input]", metavar="FILE")
    output: str | None = option(
        None, f"Write {TABLES_HELP}, or else JSON Lines.  [default: standard output]", metavar="FILE"
    )
    count: int = option(100, "How many rows to pick.", minimum=1, maximum=5000)
    batch_size: int = option(32, BATCH_SIZE_HELP, minimum=1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class PredictSettings(Settings):
    input: str | None = option(None, "JSON Lines, or a table in a file.  [default: standard input]", metavar="FILE")
    output: str | None = option(
        None,
        f"Write {TABLES_HELP}, .npy for embeddings, or else JSON Lines.  [default: standard output]",
        metavar="FILE",
    )
    batch_size: int = option(32, BATCH_SIZE_HELP, minimum=1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class InputSettings(TableSettings):
    """How `predict` finds the texts in its input."""

    text_column: str | None = option(
        None, "A name, or a number from 1.  [default: as in training, or by its usual name]", metavar="C"
    )
    text_pair_column: str | None = option(None, "The second text of a pair, or a question's context.", metavar="C")
    header: bool | None = option(None, "Whether the first row names the columns.  [default: unless given by number]")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.text_pair_column and not self.text_column:
            raise UserError("Give --text-column beside --text-pair-column.")

    @property
    def columns(self) -> list[str]:
        return [name for name in (self.text_column, self.text_pair_column) if name]


@dataclasses.dataclass(frozen=True, kw_only=True)
class InferenceSettings(Settings):
    embed: bool = option(False, "Answer with embeddings, whatever the model's head.", flags="--embed")
    top_k: int = option(5, "Tokens to offer for a mask; if given, also labels for a text.", minimum=1)
    pooling: str | None = option(
        None,
        "An embedding is the tokens' mean or maximum, or the first one's vector.  [default: the model's, else mean]",
        choices=("mean", "cls", "max"),
    )
    normalize: bool | None = option(None, "Scale embeddings to length 1.  [default: as the model says, else not]")
    prompt: str | None = option(None, "Put before each text to embed.  [default: the model's own]", metavar="TEXT")
    prompt_name: str | None = option(None, "One of the model's prompts, such as query.", metavar="NAME")
    dimensions: int | None = option(None, "Keep only the first so many dimensions of an embedding.", minimum=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.prompt is not None and self.prompt_name is not None:
            raise UserError("Give --prompt or --prompt-name, not both.")

    @property
    def chooses_prompt(self) -> bool:
        return self.prompt is not None or self.prompt_name is not None


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExportSettings(InferenceSettings):
    """What decides a SavedModel's signatures."""

    tokenizer: bool = option(True, "Without it, all signatures take token ids.")
    pair: bool | None = option(None, "Whether a classifier takes text_pair too.  [default: as it was trained]")
    max_characters: int = option(100_000, "Only so many characters of a text are read.", minimum=1, maximum=10**7)
    max_entities: int = option(512, "The width of a tagger's outputs: its most for one text.", minimum=1, maximum=10**5)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExportTarget(Settings):
    """Where an export goes, and what it holds besides the SavedModel."""

    output: str = option("", "The folder that a server watches. It gets a new version.", metavar="DIR")
    onnx: bool = option(False, "Also write the model for ONNX Runtime, which is faster on a CPU.", flags="--onnx")
    quantize: str | None = option(None, "Also write a smaller and faster model for ONNX Runtime.", choices=("int8",))
    eval: Sequence[str] = option((), "Held-out files on which to score both models.", metavar="FILES")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.output:
            raise UserError("Give --output DIR, the folder that a server watches.")
        if self.eval and not self.quantize:
            raise UserError("--eval compares a quantized model with float32: add --quantize int8.")
