"""How unlike a classifier's training texts a text is."""

import dataclasses
from pathlib import Path
from typing import Self

import numpy as np
import tensorflow as tf

from tfbert.errors import UserError
from tfbert.modeling.weights import Safetensors, write_tensors

FILE = "novelty.safetensors"
_SHRINKAGE = 0.1  # Of the covariance towards a sphere, at least.


@dataclasses.dataclass(frozen=True, eq=False)
class Novelty:
    """The Mahalanobis distance of a vector from the nearest class (Lee et al., 2018). It holds no single text's."""

    whitening: np.ndarray  # [hidden, hidden]
    centres: np.ndarray  # [classes, hidden], whitened.
    mean: np.ndarray  # Of all vectors.

    @classmethod
    def of(cls, vectors: np.ndarray, classes: np.ndarray) -> Self:
        mean = vectors.mean(0, np.float64)
        points = vectors - mean
        _, members, counts = np.unique(classes, return_inverse=True, return_counts=True)
        centres = np.zeros((len(counts), points.shape[1]))
        np.add.at(centres, members, points / counts[members, None])
        residuals = points - centres[members]
        variances, axes = np.linalg.eigh(residuals.T @ residuals / len(points))
        shrinkage = max(_SHRINKAGE, len(variances) / (len(variances) + len(points)))  # Few rows tell little of a shape.
        variances = (1 - shrinkage) * variances + shrinkage * (variances.mean() or 1)
        whitening = axes / np.sqrt(variances * len(variances)) @ axes.T
        return cls(*(part.astype(np.float32, order="C") for part in (whitening, centres @ whitening, mean)))

    def distances(self, vectors: tf.Tensor) -> tf.Tensor:
        """Their squares, in units in which a training text's is about 1."""
        points = tf.matmul(vectors - self.mean, self.whitening)
        nearness = 2 * tf.matmul(points, np.transpose(self.centres)) - np.square(self.centres).sum(1)
        return tf.reduce_sum(tf.square(points), 1) - tf.reduce_max(nearness, 1)

    def write(self, folder: Path) -> None:
        write_tensors(folder / FILE, dataclasses.asdict(self))

    @classmethod
    def read(cls, folder: Path) -> Self:
        if not (folder / FILE).is_file():
            raise UserError(f"The model in {folder} needs its {FILE} in order to abstain. Copy that file there too.")
        stored = Safetensors(folder / FILE)
        return cls(*(stored.read(field.name) for field in dataclasses.fields(cls)))
