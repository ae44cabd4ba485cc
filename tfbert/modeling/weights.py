"""Weight files of every supported format, and the moves between them and Keras variables, which go by name."""

import abc
import collections
import contextlib
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np
import safetensors
import safetensors.numpy
import tensorflow as tf

from tfbert import files
from tfbert.errors import TfbertError, UserError
from tfbert.modeling.families.bert import weight_name


class WeightFiles(abc.ABC):
    """Weights on disk, under the names and in the shapes of our variables, however they are stored."""

    path: Path  # The file to name in messages.
    paths: Sequence[Path]  # All that hold weights.
    shapes: dict[str, list[int]]

    @abc.abstractmethod
    def read(self, name: str) -> np.ndarray: ...

    def digest(self, cache: Path) -> str:
        digests = [files.remembered_digest(path, cache) for path in self.paths]
        return files.digest(digests) if len(digests) > 1 else digests[0]


class Safetensors(WeightFiles):
    """One file, or the shards that a `.index.json` lists. `rename` leads from stored names to our variables'."""

    def __init__(self, path: Path, rename: Callable[[str], str] = str) -> None:
        self.path = path
        self.paths = [path.with_name(name) for name in shard_names(path)] if path.suffix == ".json" else [path]
        self.shapes = {}
        self._places = {}  # For each of our names, the shard and the stored name.
        for shard in self.paths:
            if not shard.is_file():
                raise UserError(f"{shard} is missing. Copy or fetch the whole model again.")
            for key, shape in _stored_shapes(shard).items():
                self.shapes[rename(key)] = shape
                self._places[rename(key)] = (shard, key)

    def read(self, name: str) -> np.ndarray:
        shard, key = self._places[name]
        with safetensors.safe_open(shard, "numpy") as file:
            return file.get_tensor(key)

    def tie(self, name: str, other: str) -> None:
        """Lets the weight `other` stand for `name` too, where only it is stored."""
        if name not in self.shapes and other in self.shapes:
            self.shapes[name] = self.shapes[other]
            self._places[name] = self._places[other]


class WithAddedTokens(WeightFiles):
    """Stored weights with rows for added tokens. In those of these `names`, a new row is the mean of its `pieces`'."""

    def __init__(self, stored: WeightFiles, names: Sequence[str], pieces: Mapping[int, list[int]]) -> None:
        self.path = stored.path
        self.paths = stored.paths
        self.shapes = stored.shapes
        self._stored = stored
        self._names = names
        self._pieces = pieces

    def read(self, name: str) -> np.ndarray:
        old = self._stored.read(name)
        if name not in self._names:
            return old
        # A model may have spare rows, which the first new tokens take.
        rows = np.zeros((max(len(old), max(self._pieces) + 1), *old.shape[1:]), np.float32)
        rows[: len(old)] = old
        for index, pieces in self._pieces.items():
            rows[index] = rows[pieces].mean(0)
        return rows


def shard_names(index: Path) -> list[str]:
    """The files that a `.index.json` lists."""
    places = files.read_json(index).get("weight_map")
    names = list(places.values()) if isinstance(places, dict) else []
    if not names or not all(isinstance(name, str) and name.endswith(".safetensors") for name in names):
        raise UserError(f"{index} must have a weight_map from weights to .safetensors files.")
    if outside := [name for name in names if Path(name).name != name]:
        raise UserError(f"{index} names {outside[0]}, but shards must lie beside their index.")
    return sorted(set(names))


def _stored_shapes(path: Path) -> dict[str, list[int]]:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            return {key: file.get_slice(key).get_shape() for key in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise UserError(f"{path} is damaged, or is not a safetensors file ({error}). Fetch it again.") from error


GOOGLE_CONFIG = "bert_config.json"
_GOOGLE_HEADS = {
    "cls/predictions/output_bias": "cls.predictions.bias",
    "cls/seq_relationship/output_weights": "cls.seq_relationship.weight",
    "cls/seq_relationship/output_bias": "cls.seq_relationship.bias",
    "cls/squad/output_weights": "qa_outputs.weight",
    "cls/squad/output_bias": "qa_outputs.bias",
    "output_weights": "classifier.weight",
    "output_bias": "classifier.bias",
}


def read_google_config(path: Path) -> dict[str, Any]:
    """The content of a bert_config.json, in the terms of a config.json."""
    content = files.read_json(path)
    # What Google calls gelu is the tanh form.
    if content.get("hidden_act", "gelu") == "gelu":
        content["hidden_act"] = "gelu_new"
    return content


def only_checkpoint(folder: Path) -> Path | None:
    """The prefix of the one checkpoint of Google's in a folder, if there is one."""
    prefixes = sorted(path.with_suffix("") for path in folder.glob("*ckpt*.index"))
    if len(prefixes) > 1:
        raise UserError(f"{folder} holds {len(prefixes)} checkpoints. Name one of them, as in {prefixes[-1]}.")
    return prefixes[0] if prefixes else None


class GoogleCheckpoint(WeightFiles):
    """A checkpoint of Google's original BERT code, which NVIDIA's TensorFlow 1 scripts write too.

    Its kernels are [inputs, outputs], and are turned round. Its `output_weights` are [outputs, inputs] already.
    """

    def __init__(self, prefix: Path) -> None:
        self.path = files.free_of_wildcards(prefix)
        self.paths = [Path(f"{prefix}.index"), *sorted(prefix.parent.glob(f"{prefix.name}.data-*"))]
        with self._reading():
            self._reader = tf.train.load_checkpoint(str(prefix))
            shapes = self._reader.get_variable_to_shape_map()
        if "bert/embeddings/word_embeddings" not in shapes:
            kind = "a TensorFlow 2 checkpoint" if "_CHECKPOINTABLE_OBJECT_GRAPH" in shapes else "of another model"
            raise UserError(
                f"{prefix} is {kind}: it has no bert/embeddings/word_embeddings. tfbert reads checkpoints with the "
                "variable names of Google's original BERT code."
            )
        self._keys = {name: key for key in shapes if (name := _our_name(key))}
        self.shapes = {
            name: shapes[key][::-1] if key.endswith("/kernel") else shapes[key] for name, key in self._keys.items()
        }

    def read(self, name: str) -> np.ndarray:
        with self._reading():
            value = self._reader.get_tensor(self._keys[name])
        return value.T if self._keys[name].endswith("/kernel") else value

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (tf.errors.OpError, ValueError, IndexError, RuntimeError) as error:  # The reader's, by kind of damage.
            reason = str(error).strip().partition("\n")[0]
            raise UserError(
                f"{self.path} is damaged, or a part of it is missing ({reason}). Fetch it again."
            ) from error


def _our_name(key: str) -> str | None:
    """Our name for a variable of Google's, or None for what is no weight, such as an optimizer's moments."""
    if key in _GOOGLE_HEADS:
        return _GOOGLE_HEADS[key]
    if not re.search(r"(/kernel|/bias|/gamma|/beta|_embeddings)$", key):
        return None
    name = re.sub(r"layer_(\d+)", r"layer.\1", key).replace("/", ".")
    return weight_name(re.sub(r"\.kernel$|(?<=_embeddings)$", ".weight", name))


class LoadReport(NamedTuple):
    """The weights that a model and a file did not have in common."""

    new: list[str]  # In the model but not in the file: they keep their initial values.
    unused: list[str]  # In the file but not in the model.


def named_weights(model: keras.layers.Layer) -> dict[str, keras.Variable]:
    """Our variables under their checkpoint names, and any others (a user's Keras layers) under their paths."""
    named = {variable.name if "." in variable.name else variable.path: variable for variable in model.weights}
    if len(named) < len(model.weights):
        raise ValueError(f"Two variables of {model.name} have the same name; give their layers different names.")
    return named


def units_of(model: keras.layers.Layer) -> Mapping[str, tuple[float, float]]:
    """The weights that a model's `stored_units()` has a file hold in other units, each with a factor and an offset."""
    return getattr(model, "stored_units", dict)()


def stored_values(model: keras.layers.Layer) -> dict[str, tf.Tensor]:
    """A model's weights by name, as a file holds them."""
    values = {name: tf.identity(variable.value) for name, variable in named_weights(model).items()}
    return values | {name: values[name] * factor + offset for name, (factor, offset) in units_of(model).items()}


def count_parameters(model: keras.layers.Layer) -> int:
    """The size of a model, even one that has never been called, which Keras's `count_params` refuses."""
    return sum(math.prod(variable.shape) for variable in model.weights)


def write_tensors(path: Path, tensors: Mapping[str, np.ndarray]) -> None:
    """Writes a safetensors file."""
    try:
        # transformers wants to be told that the layout is PyTorch's.
        safetensors.numpy.save_file(
            {name: np.asarray(value) for name, value in tensors.items()}, path, metadata={"format": "pt"}
        )
    except safetensors.SafetensorError as error:
        if number := re.search(r"os error (\d+)", str(error)):
            raise OSError(int(number[1]), os.strerror(int(number[1])), str(path)) from error
        raise TfbertError(f"Cannot write {path}: {error}") from error
    files.open_to_others(path)  # safetensors may leave it readable by its owner alone.


def save_weights(model: keras.layers.Layer, path: Path) -> None:
    write_tensors(path, stored_values(model))


def load_weights(model: keras.layers.Layer, stored: WeightFiles, fresh: tuple[str, ...] = ()) -> LoadReport:
    """Loads the stored weights, except those whose names start as in `fresh`."""
    variables = named_weights(model)
    units = units_of(model)
    loaded = {name for name in variables if name in stored.shapes and not name.startswith(fresh)}
    for name in sorted(loaded):
        value = stored.read(name)
        shape = tuple(variables[name].shape)
        if value.shape != shape:
            raise UserError(f"{name} has shape {value.shape} in {stored.path}, but its config makes it {shape}.")
        if name in units:
            factor, offset = units[name]
            value = (value.astype(np.float64) - offset) / factor
        variables[name].assign(value.astype(np.float32, copy=False))
    new = [name for name in variables if name not in loaded]
    unused = [name for name in stored.shapes if name not in loaded]
    return LoadReport(new, unused)


def summarize(names: Iterable[str]) -> str:
    """A list of weights, short enough to read."""
    groups: dict[str, list[str]] = collections.defaultdict(list)
    for name in sorted(names):
        depth = min(name.count("."), 2) or 1
        groups[".".join(name.split(".")[:depth])].append(name)
    return ", ".join(_group(prefix, members) for prefix, members in groups.items())


def _group(prefix: str, members: Sequence[str]) -> str:
    return members[0] if len(members) == 1 else f"{prefix}.* ({len(members)})"
