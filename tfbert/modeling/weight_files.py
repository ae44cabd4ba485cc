"""Weights on disk, under the names and in the shapes of our variables, however they are stored."""

import abc
from collections.abc import Callable, Mapping, Sequence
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
    """One file, or the shards that a `.index.json` lists. `rename` leads from stored names to our variables'."""

    def __init__(self, path: Path, rename: Callable[[str], str] = str) -> None:
        self.path, self.paths = path, [path]
        if path.suffix == ".json":
            self.paths = [path.with_name(name) for name in shard_names(path)]
        self.shapes, self._places = {}, {}
        for shard in self.paths:
            if not shard.is_file():
                raise UserError(f"{shard} is missing. Copy or fetch the whole model again.")
            for key, shape in _stored_shapes(shard).items():
                self.shapes[rename(key)], self._places[rename(key)] = shape, (shard, key)

    def read(self, name: str) -> np.ndarray:
        shard, key = self._places[name]
        with safetensors.safe_open(shard, "numpy") as file:
            return file.get_tensor(key)

    def tie(self, name: str, other: str) -> None:
        """Where only the `other` is stored, it stands for both."""
        if name not in self.shapes and other in self.shapes:
            self.shapes[name], self._places[name] = self.shapes[other], self._places[other]


class WithAddedTokens(WeightFiles):
    """In the weights of these `names`, each new token's row is the mean of those of its `pieces`."""

    def __init__(self, stored: WeightFiles, names: Sequence[str], pieces: Mapping[int, list[int]]) -> None:
        self.path, self.paths, self.shapes = stored.path, stored.paths, stored.shapes
        self._stored, self._names, self._pieces = stored, names, pieces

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
