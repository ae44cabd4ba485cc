"""Muon (Jordan et al., 2024), scaled so that it shares AdamW's rate (Liu et al., 2025, arXiv:2502.16982)."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tfbert.config import MUON_FALLBACKS
from tfbert.optimizers.adamw import Corrections, VariableState, as_patterns, matches, variable_path
from tfbert.optimizers.lamb import LAMB
from tfbert.tf_internals import transposed

_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_SMALLEST_NORM = 1e-7
_ADAM_RMS = 0.2  # The usual root mean square of an update of Adam's.


class Matrices(NamedTuple):
    """A variable as Muon sees it: a matrix, whose longer side is cut into equal parts."""

    rows: int
    columns: int
    parts: int = 1

    @property
    def sides(self) -> tuple[int, int]:
        """The shorter and the longer side of one part."""
        shorter, longer = sorted([min(self.rows, self.columns), max(self.rows, self.columns) // self.parts])
        return shorter, longer

    def flops(self, rounds: int) -> int:
        shorter, longer = self.sides
        return self.parts * rounds * 2 * shorter**2 * (2 * longer + shorter)


def orthogonalize(x: tf.Tensor, rounds: int, dtype: str = "float32") -> tf.Tensor:
    """Newton-Schulz rounds, which take the singular values of a matrix near 1 and keep its singular vectors.

    `dtype` is that of the products' operands.
    """
    if x.shape[0] > x.shape[1]:  # The products are then of the shorter side.
        return transposed(orthogonalize(transposed(x), rounds, dtype))
    a, b, c = _COEFFICIENTS
    y = tf.cast(x / tf.maximum(tf.norm(x), _SMALLEST_NORM), dtype)
    for _ in range(rounds):
        gram = tf.matmul(y, y, transpose_b=True)
        square = tf.matmul(gram, gram)
        factor = a * tf.eye(x.shape[0], dtype=x.dtype) + b * tf.cast(gram, x.dtype) + c * tf.cast(square, x.dtype)
        y = tf.matmul(tf.cast(factor, dtype), y)
    return tf.cast(y, x.dtype)


@keras.saving.register_keras_serializable("tfbert")
class Muon(LAMB):
    """Moves each hidden matrix along its orthogonalised momentum, and the other variables by AdamW or LAMB.

    A variable with more than two axes is folded into the squarest matrix that their order allows.

    Args:
        learning_rate, weight_decay, exclude_from_weight_decay, name: As for `AdamW`. They hold for all variables.
        momentum: Decay of a matrix's running mean of gradients.
        nesterov: Whether the direction looks one update ahead.
        ns_steps: Newton-Schulz rounds.
        ns_dtype: "float32" or "bfloat16", for the operands of their products.
        exclude_from_muon: Regular expressions for matrices that are not hidden: embeddings, and a model's last layer.
        fused: Maps regular expressions to the number of matrices that lie side by side in the variables that they
            match, such as 3 for Q, K and V. Each is orthogonalised alone.
        fallback: "adamw" or "lamb", for the other variables.
        **kwargs: Those of `LAMB`.
    """

    def __init__(
        self,
        learning_rate: Any = 0.001,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_steps: int = 5,
        weight_decay: float = 0.0,
        exclude_from_weight_decay: Sequence[str] | None = None,
        exclude_from_muon: Sequence[str] | None = ("embedding",),
        fused: Mapping[str, int] | None = None,
        fallback: str = "adamw",
        name: str = "Muon",
        ns_dtype: str = "float32",
        **kwargs: Any,
    ) -> None:
        if fallback not in MUON_FALLBACKS:
            raise ValueError(f"fallback must be one of {', '.join(MUON_FALLBACKS)}, not {fallback!r}.")
        if not 0 <= momentum < 1 or ns_steps < 1:
            raise ValueError(f"Need 0 <= momentum < 1 and ns_steps >= 1, not {momentum} and {ns_steps}.")
        if ns_dtype not in ("float32", "bfloat16"):
            raise ValueError(f"ns_dtype must be float32 or bfloat16, not {ns_dtype!r}.")
        if fallback == "adamw" and kwargs.get("variant", "default") != "default":
            raise ValueError('A variant of LAMB needs fallback="lamb".')
        super().__init__(
            learning_rate,
            weight_decay=weight_decay,
            exclude_from_weight_decay=exclude_from_weight_decay,
            name=name,
            **kwargs,
        )
        self.momentum = float(momentum)
        self.nesterov = nesterov
        self.ns_steps = ns_steps
        self.ns_dtype = ns_dtype
        self.fallback = fallback
        self._muon_exclusions = as_patterns(exclude_from_muon)
        self._fused = tuple((fused or {}).items())

    def matrices(self, variable: Any) -> Matrices | None:
        """How a variable is seen as matrices, or None for one that the fallback moves."""
        shape = tuple(variable.shape)
        folds = [Matrices(math.prod(shape[:axis]), math.prod(shape[axis:])) for axis in range(1, len(shape))]
        squarest = max(folds, key=lambda fold: fold.sides[0], default=Matrices(1, 1))
        if squarest.sides[0] == 1 or matches(variable, self._muon_exclusions):
            return None
        parts = next((parts for pattern, parts in self._fused if matches(variable, [pattern])), 1)
        if parts < 1 or squarest.sides[1] % parts:
            raise ValueError(f"{variable_path(variable)} has the shape {shape}, which is not {parts} matrices.")
        return squarest._replace(parts=parts)

    def direction(self, gradient: Any, mean: Any, matrices: Matrices) -> tf.Tensor:
        """Where a matrix would move, given its running `mean` before this gradient. It changes no state."""
        ahead = self._mixed(mean, gradient)
        if self.nesterov:
            ahead = self._mixed(ahead, gradient)
        axis = int(matrices.columns > matrices.rows)
        parts = tf.split(tf.reshape(ahead, [matrices.rows, matrices.columns]), matrices.parts, axis)
        turned = tf.concat([orthogonalize(part, self.ns_steps, self.ns_dtype) for part in parts], axis)
        return tf.reshape(turned, gradient.shape) * (_ADAM_RMS * matrices.sides[1] ** 0.5)

    def _mixed(self, mean: Any, gradient: Any) -> Any:
        return self.momentum * mean + (1 - self.momentum) * gradient

    def _has_velocity(self, variable: Any) -> bool:
        return self.matrices(variable) is None

    def _adapts(self, variable: Any) -> bool:
        return self.fallback == "lamb" and self.matrices(variable) is None and super()._adapts(variable)

    def state_of(self, variable: Any) -> VariableState:
        with_path = self._trainable_variables[self._get_variable_index(variable)]  # Keras passes on the bare value.
        return super().state_of(variable)._replace(matrices=self.matrices(with_path))

    def _advance(self, gradient: Any, state: VariableState, corrections: Corrections) -> Any:
        if state.matrices is None:
            return super()._advance(gradient, state, corrections)
        mean = tf.convert_to_tensor(state.slots["momentum"])  # As it is before the next line.
        self.assign(state.slots["momentum"], self._mixed(mean, gradient))
        return self.direction(gradient, mean, state.matrices) if state.direction is None else state.direction

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {
            "momentum": self.momentum,
            "nesterov": self.nesterov,
            "ns_steps": self.ns_steps,
            "ns_dtype": self.ns_dtype,
            "exclude_from_muon": list(self._muon_exclusions),
            "fused": dict(self._fused),
            "fallback": self.fallback,
        }
