"""What a run starts from: a trained model, or a shape and a vocabulary."""

import atexit
import dataclasses
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

from tfbert import files, limits
from tfbert.config import DataSettings, ModelSettings
from tfbert.console import log
from tfbert.errors import UserError, suggestion
from tfbert.modeling.architecture import EncoderConfig
from tfbert.modeling.families import DEFAULT_FAMILY, family_named_in, family_of, preset_config
from tfbert.modeling.families.modernbert import ModernBertConfig
from tfbert.modeling.family import Family
from tfbert.modeling.folder import ModelFolder, check_vocabulary, find_model
from tfbert.readers.json_files import read_object
from tfbert.readers.reading import Reading
from tfbert.storage import on_disk
from tfbert.storage.paths import find_model_config
from tfbert.text import Vocabulary, add_tokens, read_new_tokens, read_vocabulary

VOCABULARY_KEY = "vocabulary or its casing"
WEIGHTS_KEY = "weights to start from"
ADDED_KEY = "list of --add-tokens"


@dataclasses.dataclass(frozen=True)
class StartingPoint:
    """The config, the vocabulary and perhaps the weights with which a run begins."""

    config: EncoderConfig
    vocabulary: Vocabulary
    folder: ModelFolder | None  # None from scratch.
    init: str = "bert"
    new_tokens: tuple[str, ...] = ()  # Those of --add-tokens.
    pieces: Mapping[int, list[int]] = dataclasses.field(default_factory=dict)  # For each added token, its old ids.
    commit: str | None = None  # Of a model from Hugging Face.
    # Where the folder is a run's own checkpoint, the digest of the weights from which that run began.
    begun_from: str | None = None

    @classmethod
    def resolve(
        cls, settings: ModelSettings, data: DataSettings, with_weights: bool = True, checks_length: bool = True
    ) -> Self:
        """Opens the model of --init-from, or else makes a config for --model and --vocab."""
        settings.require_vocabulary(data)
        folder = None
        if settings.init_from:
            folder = find_model(settings.init_from, with_weights)
            config = folder.config
            vocabulary = folder.vocabulary(settings.cased)
        else:
            if settings.vocab:
                vocabulary = read_vocabulary(on_disk(settings.vocab), settings.cased)
            else:
                vocabulary = Vocabulary.made_up(DEFAULT_FAMILY.config.vocab_size)
            config = _new_config(settings.model or "tiny", vocabulary, data.max_length)
        if checks_length:
            config.check_length(data.max_length)
        pieces: Mapping[int, list[int]] = {}
        if tokens := _new_tokens(settings):
            vocabulary, pieces = add_tokens(vocabulary, tokens)
            config = dataclasses.replace(config, vocab_size=max(config.vocab_size, len(vocabulary)))
            log.info(f"Added {len(pieces):,} tokens from {settings.add_tokens}.")
        commit = folder.commit if folder else None
        return cls(config.with_dropout(settings.dropout), vocabulary, folder, settings.init, tokens, pieces, commit)

    @classmethod
    def resumed(cls, checkpoint: Path, settings: ModelSettings, begun_from: str, commit: str | None) -> Self:
        """The start of a resumed run. Its checkpoint holds all that it needs, so the starting model may be gone."""
        folder = ModelFolder(checkpoint)
        vocabulary = folder.vocabulary(settings.cased)
        return cls(folder.config, vocabulary, folder, settings.init, _new_tokens(settings), {}, commit, begun_from)

    @property
    def family(self) -> Family:
        return family_of(self.config)

    def with_rotary_base(self, theta: float | None) -> Self:
        """The start with the base of --global-rope-theta, if that is given."""
        if theta is None:
            return self
        if not isinstance(self.config, ModernBertConfig):
            raise UserError(f"A {self.family.title} model has no rotary positions: leave out --global-rope-theta.")
        return dataclasses.replace(self, config=dataclasses.replace(self.config, global_rope_theta=theta))

    def initialize(self, model: Any, fresh: tuple[str, ...]) -> None:
        """Sets a new model's weights, except those whose names start as in `fresh`."""
        if self.begun_from:  # They come with the rest of the checkpoint.
            return
        if self.folder:
            self.folder.load_into(model, fresh, self.pieces)
        elif self.init == "local":
            initialize = self.family.initialize_locally
            if not initialize:
                raise UserError(f"A {self.family.title} model has no --init local.")
            initialize(model.encoder)

    def identity(self, cache: str | None) -> dict[str, str | None]:
        """Digests of the content, by which a resumed run knows its start even if the folder has moved."""
        weights = self.begun_from
        if self.folder and not weights:
            weights = self.folder.weight_files.digest(files.cache_folder(cache))
        return {
            "architecture": files.digest(dataclasses.asdict(self.config)),
            VOCABULARY_KEY: self.vocabulary.digest,
            WEIGHTS_KEY: weights,
            ADDED_KEY: files.digest(self.new_tokens) if self.new_tokens else None,
        }


def _new_tokens(settings: ModelSettings) -> tuple[str, ...]:
    if not settings.add_tokens:
        return ()
    tokens = read_new_tokens(on_disk(settings.add_tokens))
    if not tokens:
        raise UserError(f"{settings.add_tokens} has no tokens. Give one a line.")
    return tokens


def _new_config(model: str, vocabulary: Vocabulary, max_length: int) -> EncoderConfig:
    """The config of a model from scratch, from a preset's name or a config file."""
    path = find_model_config(model)
    if not path:
        preset = preset_config(model, len(vocabulary))
        return dataclasses.replace(preset, max_position_embeddings=max(preset.max_position_embeddings, max_length))
    content = read_object(path, Reading(), limits.CONFIG_CHARACTERS)
    family = family_named_in(content, model)
    # Configs from elsewhere hold many keys that the model does not use, so only a near miss can be called a mistake.
    known = {field.name for field in dataclasses.fields(family.config)}
    for key in sorted(content.keys() - known):
        if hint := suggestion(key.lower(), known - content.keys(), likeness=0.85):
            raise UserError(f"{model}: there is no setting {key!r}.{hint}")
    config = family.config.from_dict(
        {"vocab_size": len(vocabulary), **content, "pad_token_id": vocabulary.pad_id}, model
    )
    if missing := [key for key in config.shape_keys if key not in content]:
        raise UserError(f"{model} lacks {', '.join(missing)}, which a {family.title} config.json must state.")
    check_vocabulary(vocabulary, config, model)
    return config


class Outline(NamedTuple):
    """A model folder without the values of its weights: what a rank needs of a checkpoint that only rank 0 sees."""

    files: dict[str, tuple[bytes, int]]  # By name: how each begins, and its size.

    @classmethod
    def of(cls, folder: Path) -> Self:
        files = {}
        for path in filter(Path.is_file, folder.rglob("*")):
            is_weights = path.parent == folder and path.suffix == ".safetensors"
            content = _header(path) if is_weights else path.read_bytes()
            files[path.relative_to(folder).as_posix()] = content, path.stat().st_size
        return cls(files)

    def as_folder(self) -> Path:
        """Writes a folder that lasts as long as this process. Its weights are zeros, which take no room on a disk."""
        folder = Path(tempfile.mkdtemp(prefix="tfbert-outline-"))
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
        for name, (content, size) in self.files.items():
            path = folder / name
            if not path.resolve().is_relative_to(folder.resolve()):
                raise ValueError(f"{name!r} is not a file of a model folder.")
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("wb") as file:
                file.write(content)
                file.truncate(size)
        return folder


def _header(path: Path) -> bytes:
    """The start of a safetensors file, which has its own length and then the tensors' names and shapes."""
    with path.open("rb") as file:
        length = file.read(8)
        return length + file.read(int.from_bytes(length, "little"))
