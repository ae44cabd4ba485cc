"""The model folder: Hugging Face's format, and the only one in which a model is written."""

import dataclasses
import functools
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import keras

from tfbert import files
from tfbert.console import log
from tfbert.errors import UserError
from tfbert.modeling import google, weights
from tfbert.modeling.architecture import EncoderConfig
from tfbert.modeling.card import Card, write_card
from tfbert.modeling.families import family_named_in, family_of
from tfbert.modeling.weight_files import Safetensors, WeightFiles, shard_names
from tfbert.run_folder import RunFolder
from tfbert.text.loading import read_vocabulary
from tfbert.text.protocols import AnyVocabulary

FORMAT_VERSION = 1
WEIGHTS = "model.safetensors"
_SHARD_INDEX = f"{WEIGHTS}.index.json"
_PICKLED = ("pytorch_model*.bin", "*.pt", "*.pth")
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


class ModelFolder:
    """A model on disk: a Hugging Face folder, or one with a checkpoint of Google's.

    Args:
        path: The folder, or the prefix of a checkpoint in it.
        name: What to call it in messages.

    Attributes:
        content: All of config.json.
        family, config: The kind of model, and its architecture.
        cased: What the user says of the casing. It overrules the folder's own settings.
    """

    def __init__(self, path: Path, name: str | None = None) -> None:
        self.name, self._checkpoint = name or str(path), google.named_checkpoint(path)
        self.path = path.parent if self._checkpoint else path
        self.cased: bool | None = None
        if not self._checkpoint and not self._safetensors():
            self._checkpoint = google.only_checkpoint(path)
        configs = [found for found in (self.path / google.CONFIG, self.path / "config.json") if found.is_file()]
        if self._checkpoint and configs:
            self.content = google.read_config(configs[0])
        elif (self.path / "config.json").is_file():
            self.content = files.read_json(self.path / "config.json")
        elif self._checkpoint:
            raise UserError(f"{self.path} has no {google.CONFIG}. Copy the model's own there, with its vocab.txt.")
        elif (self.path / google.CONFIG).is_file():
            raise UserError(f"{self.name} has {google.CONFIG}, but no checkpoint such as bert_model.ckpt.index.")
        else:
            raise UserError(f"{self.name} has no config.json, so it is not a model folder.")
        # Folders that tfbert did not write have no version.
        files.check_format(self.path / "config.json", self.content.get("tfbert_format_version", 1), FORMAT_VERSION)
        self.family = family_named_in(self.content, self.name)
        self.config = self.family.config.from_dict(self.content, self.name)

    @classmethod
    def find(cls, name: str | Path, with_weights: bool = True) -> Self:
        """Opens a folder or a checkpoint, or else downloads the model of that name from Hugging Face."""
        path = Path(name).expanduser()
        if path.is_dir() or google.named_checkpoint(path):
            return cls(path)
        if path.exists():
            raise UserError(f"{name} is a file. Give the model's folder.")
        if not _HUB_NAME.fullmatch(name := str(name)):
            raise UserError(f"There is no model folder {name}.")
        # The config comes first, so that another architecture is refused before its weights are fetched.
        cls(_download(name, ["config.json"]), name)
        wanted = ["config.json", "vocab.txt", "tokenizer.json", "tokenizer_config.json"]
        wanted += ["added_tokens.json", "special_tokens_map.json"]
        path = _download(name, [*wanted, WEIGHTS, _SHARD_INDEX] if with_weights else wanted)
        if with_weights and (path / _SHARD_INDEX).is_file() and not (path / WEIGHTS).is_file():
            path = _download(name, [*wanted, _SHARD_INDEX, *shard_names(path / _SHARD_INDEX)])
        return cls(path, name)

    def vocabulary(self, cased: bool | None = None) -> AnyVocabulary:
        if not any((self.path / name).is_file() for name in ("vocab.txt", "tokenizer.json")):
            raise UserError(f"{self.name} has no vocab.txt or tokenizer.json. Save the model's tokenizer there too.")
        cased = self.cased if cased is None else cased
        settings = self.path / "tokenizer_config.json"
        if (
            cased is None
            and self._checkpoint
            and not (settings.is_file() and "do_lower_case" in files.read_json(settings))
        ):
            raise UserError(
                f"{self.name} is a checkpoint in Google's format, which does not record its casing. "
                "Give --uncased if it was trained with do_lower_case, or else --cased."
            )
        vocabulary = read_vocabulary(self.path, cased)
        check_vocabulary(vocabulary, self.config, self.name)
        return vocabulary

    def _safetensors(self) -> Path | None:
        return next(filter(Path.is_file, (self.path / WEIGHTS, self.path / _SHARD_INDEX)), None)

    @functools.cached_property
    def weight_files(self) -> WeightFiles:
        if self._checkpoint:
            return google.GoogleCheckpoint(self._checkpoint)
        if path := self._safetensors():
            return Safetensors(path, self.family.weight_name)
        raise UserError(self._how_to_convert())

    def _how_to_convert(self) -> str:
        named = str(next(iter(self.content.get("architectures") or ()), ""))
        known = re.fullmatch(f"{self.family.architecture.removesuffix('Model')}[A-Za-z]+", named)
        usual = self.family.heads.get("next_sentence") or self.family.head("masked_lm")
        load = f"{named if known else usual.architecture}.from_pretrained({self.name!r}"
        save = ").save_pretrained(FOLDER)` converts them. Put the tokenizer's files in FOLDER too."
        if pickled := [path.name for pattern in _PICKLED for path in sorted(self.path.glob(pattern))]:
            return (
                f"{self.name} has its weights in {pickled[0]}, a pickle, which tfbert never opens because it can run "
                f"code. If you trust them, transformers' `{load}{save}"
            )
        if (self.path / "tf_model.h5").is_file():
            return f"{self.name} has its weights in tf_model.h5. In transformers 4.49, `{load}, from_tf=True{save}"
        return f"{self.name} has no {WEIGHTS}. If it has PyTorch weights, transformers' `{load}{save}"

    @property
    def weight_names(self) -> frozenset[str]:
        return frozenset(self.weight_files.shapes)

    def holds(self, kind: str) -> bool:
        """Whether it has the weights of one of its family's heads."""
        return kind in self.family.heads and self.weight_names.issuperset(self.family.heads[kind].known_by)

    def weight_shape(self, name: str) -> list[int] | None:
        return self.weight_files.shapes.get(name)

    def load_into(self, model: keras.layers.Layer, fresh: tuple[str, ...] = ()) -> weights.LoadReport:
        """Loads weights to train from, and logs the new and the unused. Names that start as in `fresh` stay new."""
        report = self._load(model, fresh)
        if report.new:
            log.info(f"New weights, not from {self.name}: {weights.summarize(report.new)}")
        if report.unused:
            log.info(f"Unused weights of {self.name}: {weights.summarize(report.unused)}")
        return report

    def load_whole(self, model: keras.layers.Layer) -> None:
        """Loads weights to predict with, of which none may be missing."""
        missing, unused = self._load(model, ())
        if missing:
            raise UserError(f"{self.name} lacks {weights.summarize(missing)}, so its answers would mean nothing.")
        if surplus := [name for name in unused if name.startswith(self.family.layers_prefix)]:
            log.warning(
                f"The config of {self.name} has no place for {weights.summarize(surplus)}. Is it the model's own?"
            )

    def _load(self, model: keras.layers.Layer, fresh: tuple[str, ...]) -> weights.LoadReport:
        family, names = self.family, weights.named_weights(model).keys()
        uses_masked_lm = self.weight_names.intersection(names).issuperset(family.head("masked_lm").known_by)
        if uses_masked_lm and self.content.get("tie_word_embeddings") is False:
            raise UserError(f"{self.name} has an untied masked-LM decoder, and tfbert's is tied to the embeddings.")
        encoder = (family.embeddings_prefix, family.layers_prefix)
        if missing := [name for name in names - self.weight_names if name.startswith(encoder)]:  # Only heads may be.
            raise UserError(
                f"{self.weight_files.path} does not hold the {family.title} that its config describes: "
                f"it lacks {weights.summarize(missing)}."
            )
        new, unused = weights.load_weights(model, self.weight_files, fresh)
        return weights.LoadReport(new, [name for name in unused if not re.search(family.redundant, name)])


def find_model(name: str, with_weights: bool = True) -> ModelFolder:
    """Opens a run folder, a model folder or a Hugging Face name."""
    run = RunFolder(name)
    if not run.is_run:
        return ModelFolder.find(name, with_weights)
    path = run.newest_model()
    if not run.finished:
        log.info(f"The run in {name} has not finished; using {path}.")
    return ModelFolder(path)


def check_vocabulary(vocabulary: AnyVocabulary, config: EncoderConfig, source: str) -> None:
    if len(vocabulary) > config.vocab_size:
        raise UserError(
            f"The vocabulary has {len(vocabulary):,} tokens, but vocab_size in {source} is {config.vocab_size:,}. "
            "Use the vocabulary that belongs to the model, or raise vocab_size for a model from scratch."
        )


def save_model(
    folder: str | Path,
    model: keras.layers.Layer,
    config: EncoderConfig,
    vocabulary: AnyVocabulary,
    card: Card | None = None,
    tuned: Mapping[str, Any] = {},
) -> None:
    """Writes a model folder. A model may have `head_config()`, whose result goes into config.json, as `tuned` does."""
    describe_model(Path(folder), model, config, vocabulary, card or Card(), tuned)
    weights.save_weights(model, Path(folder) / WEIGHTS)


def describe_model(
    folder: Path, model: Any, config: EncoderConfig, vocabulary: AnyVocabulary, card: Card, tuned: Mapping = {}
) -> None:
    """Writes all of a model folder but its weights."""
    head = {**getattr(model, "head_config", dict)(), **tuned}
    content = {"model_type": config.model_type, **dataclasses.asdict(config), "pad_token_id": vocabulary.pad_id, **head}
    files.write_json(folder / "config.json", content | {"tfbert_format_version": FORMAT_VERSION})
    vocabulary.save(folder, config.max_position_embeddings)
    write_card(folder, card, family_of(config), content, weights.count_parameters(model), vocabulary.cased)


def _download(name: str, wanted: list[str]) -> Path:
    import huggingface_hub

    try:
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=wanted))
    except Exception as error:  # The hub's client raises its own errors, OSErrors and those of its HTTP library.
        reason = str(error).strip().partition("\n")[0]
        raise UserError(f"{name} is not a folder here, and Hugging Face did not give it: {reason}") from error
