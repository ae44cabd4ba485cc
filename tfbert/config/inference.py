"""The settings of `predict` and `export`."""

import dataclasses

from tfbert.config.options import Settings, option


@dataclasses.dataclass(frozen=True, kw_only=True)
class InferenceSettings(Settings):
    embed: bool = option(False, "Answer with embeddings, whatever the model's head.", flags="--embed")
    top_k: int = option(5, "Tokens to offer for a mask.", minimum=1)
    pooling: str = option(
        "mean", "An embedding is the mean over tokens, or the first token's vector.", choices=("mean", "cls")
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExportSettings(InferenceSettings):
    tokenizer: bool = option(True, "Without it, all signatures take token ids.")
    pair: bool | None = option(None, "Whether a classifier takes text_pair too.  [default: as it was trained]")
    max_characters: int = option(100_000, "Only so many characters of a text are read.", minimum=1, maximum=10**7)
