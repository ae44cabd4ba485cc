"""The settings of `predict` and `export`."""

import dataclasses
from collections.abc import Sequence

from tfbert.config.options import Settings, option
from tfbert.config.tasks import TableSettings
from tfbert.errors import UserError


@dataclasses.dataclass(frozen=True, kw_only=True)
class InputSettings(TableSettings):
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
    pooling: str = option(
        "mean",
        "An embedding is the tokens' mean or maximum, or the first one's vector. A sentence-transformers model says.",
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
    tokenizer: bool = option(True, "Without it, all signatures take token ids.")
    pair: bool | None = option(None, "Whether a classifier takes text_pair too.  [default: as it was trained]")
    max_characters: int = option(100_000, "Only so many characters of a text are read.", minimum=1, maximum=10**7)
    max_entities: int = option(512, "The width of a tagger's outputs: its most for one text.", minimum=1, maximum=10**5)


@dataclasses.dataclass(frozen=True, kw_only=True)
class MineSettings(Settings):
    corpus: Sequence[str] = option((), "More documents to search, besides the pairs' own.", metavar="FILES")
    negatives: int = option(1, "How many to add to each pair.", minimum=1, maximum=100)
    margin: float = option(
        0.05, "A negative's cosine is at least this share below the positive's.", minimum=-10, maximum=10
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class QuantizeSettings(Settings):
    quantize: str | None = option(None, "Also write a smaller and faster model for ONNX Runtime.", choices=("int8",))
    eval: Sequence[str] = option((), "Held-out files on which to score both models.", metavar="FILES")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.eval and not self.quantize:
            raise UserError("--eval compares a quantized model with float32: add --quantize int8.")
