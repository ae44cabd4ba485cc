"""Moves weights between Keras variables and files, by name."""

import collections
import math
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import keras
import numpy as np
import safetensors
import safetensors.numpy
import tensorflow as tf

from tfbert import files
from tfbert.errors import TfbertError, UserError
from tfbert.modeling.weight_files import WeightFiles


class LoadReport(NamedTuple):
    new: list[str]  # In the model but not in the file: they keep their initial values.
    unused: list[str]  # In the file but not in the model.


def named_weights(model: keras.layers.Layer) -> dict[str, keras.Variable]:
    """Our variables under their checkpoint names, and any others (a user's Keras layers) under their paths."""
    named = {variable.name if "." in variable.name else variable.path: variable for variable in model.weights}
    if len(named) < len(model.weights):
        raise ValueError(f"Two variables of {model.name} have the same name; give their layers different names.")
    return named


def units_of(model: keras.layers.Layer) -> Mapping[str, tuple[float, float]]:
    """A model's `stored_units()` may give a weight a factor and an offset, which make a file's value of its own."""
    return getattr(model, "stored_units", dict)()


def stored_values(model: keras.layers.Layer) -> dict[str, tf.Tensor]:
    values = {name: tf.identity(variable.value) for name, variable in named_weights(model).items()}
    return values | {name: values[name] * factor + offset for name, (factor, offset) in units_of(model).items()}


def count_parameters(model: keras.layers.Layer) -> int:
    """Keras's `count_params` refuses a model that has never been called, as an Objective need not be."""
    return sum(math.prod(variable.shape) for variable in model.weights)


def write_tensors(path: Path, tensors: Mapping[str, np.ndarray]) -> None:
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
    loaded = {name for name in variables if name in stored.shapes and not name.startswith(fresh)}
    for name in sorted(loaded):
        value, shape = stored.read(name), tuple(variables[name].shape)
        if value.shape != shape:
            raise UserError(f"{name} has shape {value.shape} in {stored.path}, but its config makes it {shape}.")
        if name in (units := units_of(model)):
            value = (value.astype(np.float64) - units[name][1]) / units[name][0]
        variables[name].assign(value.astype(np.float32, copy=False))
    return LoadReport(*([name for name in names if name not in loaded] for names in (variables, stored.shapes)))


def summarize(names: Iterable[str]) -> str:
    """A list of weights, short enough to read."""
    groups: dict[str, list[str]] = collections.defaultdict(list)
    for name in sorted(names):
        groups[".".join(name.split(".")[: min(name.count("."), 2) or 1])].append(name)
    return ", ".join(_group(prefix, members) for prefix, members in groups.items())


def _group(prefix: str, members: Sequence[str]) -> str:
    return members[0] if len(members) == 1 else f"{prefix}.* ({len(members)})"
