"""What a run starts from: a trained model, or a shape and a vocabulary."""

import dataclasses
from pathlib import Path
from typing import Any, Self

from tfbert import files
from tfbert.config import PRESET_SHAPES, DataSettings, ModelSettings
from tfbert.errors import UserError, suggestion
from tfbert.modeling.architecture import EncoderConfig
from tfbert.modeling.families import DEFAULT_FAMILY, family_named_in, family_of, preset_config
from tfbert.modeling.folder import ModelFolder, check_vocabulary, find_model
from tfbert.readers import limits
from tfbert.readers.json_files import read_object
from tfbert.readers.reading import Reading
from tfbert.text import Vocabulary
from tfbert.text.loading import read_vocabulary
from tfbert.text.protocols import AnyVocabulary


@dataclasses.dataclass(frozen=True)
class StartingPoint:
    config: EncoderConfig
    vocabulary: AnyVocabulary
    folder: ModelFolder | None  # None from scratch.
    init: str = "bert"

    @classmethod
    def resolve(cls, settings: ModelSettings, data: DataSettings, with_weights: bool = True) -> Self:
        settings.require_vocabulary(data)
        folder, max_length = None, data.max_length
        if settings.init_from:
            folder = find_model(settings.init_from, with_weights)
            config, vocabulary = folder.config, folder.vocabulary(settings.cased)
        else:
            if settings.vocab:
                vocabulary = read_vocabulary(Path(settings.vocab).expanduser(), settings.cased)
            else:
                vocabulary = Vocabulary.made_up(DEFAULT_FAMILY.config.vocab_size)
            config = _new_config(settings.model or "tiny", vocabulary, max_length)
        config.check_length(max_length)
        return cls(config.with_dropout(settings.dropout), vocabulary, folder, settings.init)

    def initialize(self, model: Any, fresh: tuple[str, ...]) -> None:
        """Sets a new model's weights, except those whose names start as in `fresh`."""
        if self.folder:
            self.folder.load_into(model, fresh)
        elif self.init == "local":
            if not (initialize := family_of(self.config).initialize_locally):
                raise UserError(f"A {family_of(self.config).title} model has no --init local.")
            initialize(model.encoder)

    def identity(self, cache: str | None) -> dict[str, str | None]:
        """Digests of the content, so that a folder may move between two starts of a run."""
        weights = self.folder.weight_files.digest(files.cache_folder(cache)) if self.folder else None
        return {
            "architecture": files.digest(dataclasses.asdict(self.config)),
            "vocabulary or its casing": self.vocabulary.digest,
            "weights to start from": weights,
        }


def _new_config(model: str, vocabulary: AnyVocabulary, max_length: int) -> EncoderConfig:
    if model in PRESET_SHAPES:
        preset = preset_config(model, len(vocabulary))
        return dataclasses.replace(preset, max_position_embeddings=max(preset.max_position_embeddings, max_length))
    path = Path(model).expanduser()
    if not path.is_file():
        raise UserError(
            f"--model must be one of {', '.join(PRESET_SHAPES)}, or a config.json, and {model!r} is neither."
            + (suggestion(model, PRESET_SHAPES) or " To start from a model's weights, use --init-from.")
        )
    content = read_object(path, Reading(), limits.CONFIG_CHARACTERS)
    family = family_named_in(content, model)
    # Configs from elsewhere hold many keys that the model does not use, so only a near miss can be called a mistake.
    known = {field.name for field in dataclasses.fields(family.config)}
    for key in sorted(content.keys() - known):
        if hint := suggestion(key.lower(), known - content.keys(), likeness=0.85):
            raise UserError(f"{model}: there is no setting {key!r}.{hint}")
    config = family.config.from_dict({"vocab_size": len(vocabulary)} | content, model)
    shape = ("num_hidden_layers", "hidden_size", "num_attention_heads", "intermediate_size")
    if missing := [key for key in shape if key not in content]:
        raise UserError(f"{model} lacks {', '.join(missing)}, which a {family.title} config.json must state.")
    check_vocabulary(vocabulary, config, model)
    return config
