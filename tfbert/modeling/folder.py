"""The model folder: Hugging Face's format, and the only one in which a model is written."""

import functools
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Self

import keras

from tfbert import files, remote_run, urls
from tfbert.console import log
from tfbert.errors import StorageError, UserError
from tfbert.modeling import sentence_modules, weights
from tfbert.modeling.architecture import EncoderConfig
from tfbert.modeling.families import family_named_in, family_of
from tfbert.modeling.family import Family
from tfbert.modeling.weights import GOOGLE_CONFIG, Safetensors, WeightFiles, WithAddedTokens, shard_names
from tfbert.run_folder import RunFolder
from tfbert.storage import Bucket, copies, hub
from tfbert.storage.paths import find_local_model, named_checkpoint
from tfbert.text import Vocabulary, read_vocabulary, tokenizer_files

FORMAT_VERSION = 1
WEIGHTS = "model.safetensors"
_SHARD_INDEX = f"{WEIGHTS}.index.json"
_PICKLED = ("pytorch_model*.bin", "*.pt", "*.pth")


class ModelFolder:
    """A model on disk: a Hugging Face folder, or one with a checkpoint of Google's.

    Args:
        path: The folder, or the prefix of a checkpoint in it.
        name: What to call it in messages.

    Attributes:
        content: All of config.json.
        config: Its architecture.
        cased: What the user says of the casing. It overrules the folder's own settings.
        commit: That of a model from Hugging Face.
    """

    def __init__(self, path: Path, name: str | None = None) -> None:
        self.name, self._checkpoint = name or str(path), named_checkpoint(path)
        self.path = path.parent if self._checkpoint else path
        self.cased: bool | None = None
        self.commit: str | None = None
        self._vocabularies: dict[bool | None, Vocabulary] = {}
        if not self._checkpoint and not self._safetensors():
            self._checkpoint = weights.only_checkpoint(path)
        configs = [found for found in (self.path / GOOGLE_CONFIG, self.path / "config.json") if found.is_file()]
        if self._checkpoint and configs:
            self.content = weights.read_google_config(configs[0])
        elif (self.path / "config.json").is_file():
            self.content = files.read_json(self.path / "config.json")
        elif self._checkpoint:
            raise UserError(f"{self.path} has no {GOOGLE_CONFIG}. Copy the model's own there, with its vocab.txt.")
        elif (self.path / GOOGLE_CONFIG).is_file():
            raise UserError(f"{self.name} has {GOOGLE_CONFIG}, but no checkpoint such as bert_model.ckpt.index.")
        else:
            raise UserError(f"{self.name} has no config.json, so it is not a model folder.")
        # Folders that tfbert did not write have no version.
        files.check_format(self.path / "config.json", self.content.get("tfbert_format_version", 1), FORMAT_VERSION)
        self.config = family_named_in(self.content, self.name).config.from_dict(self.content, self.name)

    @property
    def family(self) -> Family:
        return family_of(self.config)

    @classmethod
    def find(cls, name: str | Path, with_weights: bool = True) -> Self:
        """Opens a folder or a checkpoint, or else downloads NAME or NAME@REVISION from Hugging Face."""
        if urls.is_url(name):
            return cls(fetch_folder(str(name), with_weights), urls.join(name))
        if path := find_local_model(name):
            return cls(path)
        hub.require_name(name := str(name))
        # The config comes first, so that another architecture is refused before its weights are fetched.
        cls(path := hub.download(name, ["config.json"]), name)
        wanted, commit = ["config.json", *tokenizer_files.NAMES], path.name
        wanted += [WEIGHTS, _SHARD_INDEX, *sentence_modules.FILES] if with_weights else []
        path = hub.download(name, wanted, commit)
        more = sentence_modules.module_files(path) if with_weights else []
        if with_weights and (path / _SHARD_INDEX).is_file() and not (path / WEIGHTS).is_file():
            more += shard_names(path / _SHARD_INDEX)
        folder = cls(hub.download(name, [*wanted, *more], commit) if more else path, name)
        folder.commit = commit
        return folder

    def vocabulary(self, cased: bool | None = None) -> Vocabulary:
        if not any((self.path / name).is_file() for name in ("vocab.txt", "tokenizer.json", "vocab.json")):
            raise tokenizer_files.no_tokenizer(self.name)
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
        if cased not in self._vocabularies:
            self._vocabularies[cased] = read_vocabulary(self.path, cased)
        check_vocabulary(self._vocabularies[cased], self.config, self.name)
        return self._vocabularies[cased]

    def _safetensors(self) -> Path | None:
        return next(filter(Path.is_file, (self.path / WEIGHTS, self.path / _SHARD_INDEX)), None)

    @functools.cached_property
    def weight_files(self) -> WeightFiles:
        if self._checkpoint:
            return weights.GoogleCheckpoint(self._checkpoint)
        if path := self._safetensors():
            stored = Safetensors(path, self.family.weight_name)
            if self.family.tied_decoder and self.content.get("tie_word_embeddings", True):
                stored.tie(self.family.token_weights[0], self.family.tied_decoder)
            return stored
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

    @functools.cached_property
    def modules(self) -> sentence_modules.SentenceModules:
        return sentence_modules.read_modules(self.path, self.name, self.config.hidden_size)

    def holds(self, kind: str) -> bool:
        """Whether it has the weights of one of its family's heads."""
        return kind in self.family.heads and self.weight_names.issuperset(self.family.heads[kind].known_by)

    def weight_shape(self, name: str) -> list[int] | None:
        return self.weight_files.shapes.get(name)

    def load_into(
        self, model: keras.layers.Layer, fresh: tuple[str, ...] = (), pieces: Mapping[int, list[int]] = {}
    ) -> weights.LoadReport:
        """Loads weights to train from, and logs the new and the unused. Names that start as in `fresh` stay new.

        `pieces` has, for each added token, the ids from whose mean it starts.
        """
        stored = WithAddedTokens(self.weight_files, self.family.token_weights, pieces) if pieces else self.weight_files
        report = self._load(model, fresh, stored)
        if report.new:
            log.debug(f"New weights, not from {self.name}: {weights.summarize(report.new)}")
        if report.unused:
            log.debug(f"Unused weights of {self.name}: {weights.summarize(report.unused)}")
        if any(name.startswith(self.family.layers_prefix) for name in report.unused):
            log.info(f"{self.name} holds more than its config has a place for. --verbose lists what is left out.")
        return report

    def load_whole(self, model: keras.layers.Layer) -> None:
        """Loads weights to predict with, of which none may be missing."""
        missing, unused = self._load(model, (), self.weight_files)
        if missing:
            raise UserError(f"{self.name} lacks {weights.summarize(missing)}, so its answers would mean nothing.")
        if surplus := [name for name in unused if name.startswith(self.family.layers_prefix)]:
            raise UserError(
                f"The config of {self.name} has no place for {weights.summarize(surplus)}, so its answers would not be "
                "the model's. Put the model's own config.json there."
            )

    def _load(self, model: keras.layers.Layer, fresh: tuple[str, ...], stored: WeightFiles) -> weights.LoadReport:
        family, names = self.family, weights.named_weights(model).keys()
        uses_masked_lm = self.weight_names.intersection(names).issuperset(family.head("masked_lm").known_by)
        if uses_masked_lm and self.content.get("tie_word_embeddings") is False:
            raise UserError(f"{self.name} has an untied masked-LM decoder, and tfbert's is tied to the embeddings.")
        encoder = (family.embeddings_prefix, family.layers_prefix, *family.shared_weights)
        if missing := [name for name in names - self.weight_names if name.startswith(encoder)]:  # Only heads may be.
            raise UserError(
                f"{self.weight_files.path} does not hold the {family.title} that its config describes: "
                f"it lacks {weights.summarize(missing)}."
            )
        new, unused = weights.load_weights(model, stored, fresh)
        return weights.LoadReport(new, [name for name in unused if not re.search(family.redundant, name)])


def is_on_disk(name: str) -> bool:
    """As against a name on Hugging Face."""
    return urls.is_url(name) or (path := Path(name).expanduser()).exists() or bool(named_checkpoint(path))


def find_model(name: str, with_weights: bool = True) -> ModelFolder:
    """Opens a run folder, a model folder or a Hugging Face name."""
    if urls.is_url(name):
        fetch_run_if_any(name)
    run = RunFolder(name)
    if not run.is_run:
        return ModelFolder.find(name, with_weights)
    path = run.newest_model()
    if not run.finished:
        log.info(f"The run in {name} has not finished; using {path}.")
    return ModelFolder(path)


def check_vocabulary(vocabulary: Vocabulary, config: EncoderConfig, source: str) -> None:
    if len(vocabulary) > config.vocab_size:
        raise UserError(
            f"The vocabulary has {len(vocabulary):,} tokens, but vocab_size in {source} is {config.vocab_size:,}. "
            "Use the vocabulary that belongs to the model, or raise vocab_size for a model from scratch."
        )


_OTHER_FRAMEWORKS = re.compile(
    r".*\.(onnx|h5|msgpack|ot|tflite|gguf)|(onnx|openvino|coreml|checkpoint-\d+)/.*|(.*/)?\..*"
)
_CHECKPOINT_PART = re.compile(r"\.(index|meta|data-\d+-of-\d+)$")
_PICKLED_NAME = re.compile(r".*\.(bin|pt|pth)")


def fetch_run_if_any(url: str) -> None:
    if Bucket(url).entry("run.json") and not Bucket(url).entry("config.json"):
        remote_run.fetch_model(url)
    else:
        urls.fetched_copy(url).joinpath("run.json").unlink(missing_ok=True)


def fetch_folder(url: str, with_weights: bool = True) -> Path:
    """The copy of a model folder, or of the prefix of a checkpoint of Google's."""
    prefix = _CHECKPOINT_PART.sub("", url := urls.join(url))
    is_checkpoint = "/" in urls.split(prefix)[1] and Bucket(f"{prefix}.index").entry()
    bucket = Bucket(prefix.rpartition("/")[0] if is_checkpoint else url)
    if not (entries := bucket.listing()):
        raise UserError(
            f"{url} is a file. Give the model's folder." if bucket.entry() else f"There is no model folder {url}."
        )
    if not entries.keys() & {"config.json", "bert_config.json"}:  # It may be a whole bucket.
        raise UserError(f"{bucket.url} has no config.json, so it is not a model folder.")

    def is_wanted(name: str) -> bool:
        if _OTHER_FRAMEWORKS.fullmatch(name) or (name.endswith(".safetensors") and not with_weights):
            return False
        if name == "trainer.safetensors" or (_PICKLED_NAME.fullmatch(name) and "model.safetensors" in entries):
            return False
        is_of_another_checkpoint = _CHECKPOINT_PART.search(name) and not f"{bucket.url}/{name}".startswith(f"{prefix}.")
        return not (is_checkpoint and is_of_another_checkpoint)

    folder, wanted = urls.fetched_copy(bucket.url), {name: entry for name, entry in entries.items() if is_wanted(name)}
    try:
        copies.fetch_folder(bucket, wanted, folder, lambda name: name not in entries)
    except FileNotFoundError:
        raise StorageError(f"{url} changed while it was being fetched. Run the command again.") from None
    return urls.fetched_copy(url)
