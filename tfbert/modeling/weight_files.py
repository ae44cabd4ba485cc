"""Weights on disk, under the names and in the shapes of our variables, however they are stored."""

import abc
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import safetensors

from tfbert import files
from tfbert.errors import UserError


class WeightFiles(abc.ABC):
    path: Path  # The file to name in messages.
    paths: Sequence[Path]  # All that hold weights.
    shapes: dict[str, list[int]]

    @abc.abstractmethod
    def read(self, name: str) -> np.ndarray: ...

    def digest(self, cache: Path) -> str:
        digests = [files.remembered_digest(path, cache) for path in self.paths]
        return files.digest(digests) if digests[1:] else digests[0]


class Safetensors(WeightFiles):
    """One file, or the shards that a `.index.json` lists."""

    def __init__(self, path: Path) -> None:
        self.path, self.paths = path, [path]
        if path.suffix == ".json":
            self.paths = [path.with_name(name) for name in shard_names(path)]
        self.shapes, self._places = {}, {}
        for shard in self.paths:
            if not shard.is_file():
                raise UserError(f"{shard} is missing. Copy or fetch the whole model again.")
            names = stored_names(shard)
            with safetensors.safe_open(shard, "numpy") as file:
                for name, key in names.items():
                    self.shapes[name], self._places[name] = file.get_slice(key).get_shape(), (shard, key)

    def read(self, name: str) -> np.ndarray:
        shard, key = self._places[name]
        with safetensors.safe_open(shard, "numpy") as file:
            return file.get_tensor(key)


def shard_names(index: Path) -> list[str]:
    places = files.read_json(index).get("weight_map")
    names = list(places.values()) if isinstance(places, dict) else []
    if not names or not all(isinstance(name, str) and name.endswith(".safetensors") for name in names):
        raise UserError(f"{index} must have a weight_map from weights to .safetensors files.")
    if outside := [name for name in names if Path(name).name != name]:
        raise UserError(f"{index} names {outside[0]}, but shards must lie beside their index.")
    return sorted(set(names))


def stored_names(path: Path) -> dict[str, str]:
    """Maps the current name of each weight in a safetensors file to the name under which it is stored."""
    try:
        with safetensors.safe_open(path, "numpy") as file:
            return {current_name(name): name for name in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise UserError(f"{path} is damaged, or is not a safetensors file ({error}). Fetch it again.") from error


def current_name(name: str) -> str:
    """Older checkpoints say gamma and beta, and those of a bare encoder have no `bert.` prefix."""
    name = name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")
    return f"bert.{name}" if name.startswith(("embeddings.", "encoder.", "pooler.")) else name
