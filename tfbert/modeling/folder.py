"""Finds and opens a model: on a disk, in a bucket or on Hugging Face."""

import functools
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import keras

from tfbert import files, remote_run, urls
from tfbert.console import log
from tfbert.errors import StorageError, UserError
from tfbert.modeling import novelty, sentence_modules, weights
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
# The files of a model in a bucket that may not be needed.
_OTHER_FRAMEWORKS = re.compile(
    r".*\.(onnx|h5|msgpack|ot|tflite|gguf)|(onnx|openvino|coreml|checkpoint-\d+)/.*|(.*/)?\..*"
)
_CHECKPOINT_PART = re.compile(r"\.(index|meta|data-\d+-of-\d+)$")
_PICKLED_NAME = re.compile(r".*\.(bin|pt|pth)")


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
        self.name = name or str(path)
        self._checkpoint = named_checkpoint(path)  # The prefix of a checkpoint of Google's, if it is one.
        self.path = path.parent if self._checkpoint else path
        self.cased: bool | None = None
        self.commit: str | None = None
        self._vocabularies: dict[bool | None, Vocabulary] = {}
        if not self._checkpoint and not self._safetensors():
            self._checkpoint = weights.only_checkpoint(path)
        self.content = self._read_config()
        version = self.content.get("tfbert_format_version", 1)  # Folders that tfbert did not write have none.
        files.check_format(self.path / "config.json", version, FORMAT_VERSION)
        self.config = family_named_in(self.content, self.name).config.from_dict(self.content, self.name)

    def _read_config(self) -> dict[str, Any]:
        googles = self.path / GOOGLE_CONFIG
        usual = self.path / "config.json"
        if self._checkpoint:
            for path in (googles, usual):
                if path.is_file():
                    return weights.read_google_config(path)
            raise UserError(f"{self.path} has no {GOOGLE_CONFIG}. Copy the model's own there, with its vocab.txt.")
        if usual.is_file():
            return files.read_json(usual)
        if googles.is_file():
            raise UserError(f"{self.name} has {GOOGLE_CONFIG}, but no checkpoint such as bert_model.ckpt.index.")
        raise UserError(f"{self.name} has no config.json, so it is not a model folder.")

    @property
    def family(self) -> Family:
        return family_of(self.config)

    @classmethod
    def find(cls, name: str | Path, with_weights: bool = True) -> Self:
        """Opens a folder or a checkpoint, or else downloads NAME or NAME@REVISION from Hugging Face."""
        if urls.is_url(name):
            return cls(_fetch_folder(str(name), with_weights), urls.join(name))
        if path := find_local_model(name):
            return cls(path)
        return cls._download(str(name), with_weights)

    @classmethod
    def _download(cls, name: str, with_weights: bool) -> Self:
        hub.require_name(name)
        # The config comes first, so that another architecture is refused before its weights are fetched.
        path = hub.download(name, ["config.json"])
        cls(path, name)
        commit = path.name
        wanted = ["config.json", *tokenizer_files.NAMES]
        if with_weights:
            wanted += [WEIGHTS, _SHARD_INDEX, novelty.FILE, *sentence_modules.FILES]
        path = hub.download(name, wanted, commit)
        if with_weights:  # The files so far may name others.
            named = sentence_modules.module_files(path)
            if (path / _SHARD_INDEX).is_file() and not (path / WEIGHTS).is_file():
                named += shard_names(path / _SHARD_INDEX)
            if named:
                path = hub.download(name, [*wanted, *named], commit)
        folder = cls(path, name)
        folder.commit = commit
        return folder

    def vocabulary(self, cased: bool | None = None) -> Vocabulary:
        """The model's vocabulary. `cased` overrules what the folder says of its casing."""
        if not any((self.path / name).is_file() for name in ("vocab.txt", "tokenizer.json", "vocab.json")):
            raise tokenizer_files.no_tokenizer(self.name)
        cased = self.cased if cased is None else cased
        if cased is None and self._checkpoint and not self._records_casing():
            raise UserError(
                f"{self.name} is a checkpoint in Google's format, which does not record its casing. "
                "Give --uncased if it was trained with do_lower_case, or else --cased."
            )
        if cased not in self._vocabularies:
            self._vocabularies[cased] = read_vocabulary(self.path, cased)
        check_vocabulary(self._vocabularies[cased], self.config, self.name)
        return self._vocabularies[cased]

    def _records_casing(self) -> bool:
        settings = self.path / "tokenizer_config.json"
        return settings.is_file() and "do_lower_case" in files.read_json(settings)

    def _safetensors(self) -> Path | None:
        return next(filter(Path.is_file, (self.path / WEIGHTS, self.path / _SHARD_INDEX)), None)

    @functools.cached_property
    def weight_files(self) -> WeightFiles:
        """The stored weights, whatever their format."""
        if self._checkpoint:
            return weights.GoogleCheckpoint(self._checkpoint)
        if path := self._safetensors():
            stored = Safetensors(path, self.family.weight_name)
            if self.family.tied_decoder and self.content.get("tie_word_embeddings", True):
                stored.tie(self.family.token_weights[0], self.family.tied_decoder)
            return stored
        raise UserError(self._how_to_convert())

    def _how_to_convert(self) -> str:
        """The message for a folder without weights that tfbert can read."""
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
        """How the model embeds a text, by its sentence-transformers files if it has any."""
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
        family = self.family
        names = weights.named_weights(model).keys()
        uses_masked_lm = self.weight_names.intersection(names).issuperset(family.head("masked_lm").known_by)
        if uses_masked_lm and self.content.get("tie_word_embeddings") is False:
            raise UserError(f"{self.name} has an untied masked-LM decoder, and tfbert's is tied to the embeddings.")
        encoder = (family.embeddings_prefix, family.layers_prefix, *family.shared_weights)
        lacking = (name for name in names - self.weight_names if not name.startswith(fresh))
        missing = [name for name in lacking if name.startswith(encoder)]  # A head may be missing.
        if missing:
            raise UserError(
                f"{self.weight_files.path} does not hold the {family.title} that its config describes: "
                f"it lacks {weights.summarize(missing)}."
            )
        new, unused = weights.load_weights(model, stored, fresh)
        return weights.LoadReport(new, [name for name in unused if not re.search(family.redundant, name)])


def is_on_disk(name: str) -> bool:
    """Whether a model's name is a path or a URL, and not a name on Hugging Face."""
    if urls.is_url(name):
        return True
    path = Path(name).expanduser()
    return path.exists() or bool(named_checkpoint(path))


def find_model(name: str, with_weights: bool = True) -> ModelFolder:
    """Opens a run folder, a model folder or a Hugging Face name."""
    if urls.is_url(name):
        _fetch_run_if_any(name)
    run = RunFolder(name)
    if not run.is_run:
        return ModelFolder.find(name, with_weights)
    path = run.newest_model()
    if not run.finished:
        log.info(f"The run in {name} has not finished; using {path}.")
    return ModelFolder(path)


def check_vocabulary(vocabulary: Vocabulary, config: EncoderConfig, source: str) -> None:
    """Refuses a vocabulary with more tokens than the model has embeddings."""
    if len(vocabulary) > config.vocab_size:
        raise UserError(
            f"The vocabulary has {len(vocabulary):,} tokens, but vocab_size in {source} is {config.vocab_size:,}. "
            "Use the vocabulary that belongs to the model, or raise vocab_size for a model from scratch."
        )


def _fetch_run_if_any(url: str) -> None:
    """If the URL is a run folder, copies its newest model to this machine."""
    if Bucket(url).entry("run.json") and not Bucket(url).entry("config.json"):
        remote_run.fetch_model(url)
    else:
        urls.fetched_copy(url).joinpath("run.json").unlink(missing_ok=True)


def _fetch_folder(url: str, with_weights: bool = True) -> Path:
    """Copies a model folder or a checkpoint of Google's from a bucket, and returns the local path."""
    url = urls.join(url)
    prefix = _CHECKPOINT_PART.sub("", url)
    is_checkpoint = "/" in urls.split(prefix)[1] and Bucket(f"{prefix}.index").entry()
    bucket = Bucket(prefix.rpartition("/")[0] if is_checkpoint else url)
    entries = bucket.listing()
    if not entries:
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

    folder = urls.fetched_copy(bucket.url)
    wanted = {name: entry for name, entry in entries.items() if is_wanted(name)}
    try:
        copies.fetch_folder(bucket, wanted, folder, lambda name: name not in entries)
    except FileNotFoundError:
        raise StorageError(f"{url} changed while it was being fetched. Run the command again.") from None
    return urls.fetched_copy(url)
