"""AdamW as PyTorch computes it, which is also all of LAMB except the trust ratio."""

import math
import re
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf
from keras import ops


class VariableState(NamedTuple):
    """All that an update must know of a variable, so that variables of one shape can share a compiled update."""

    variable: tf.Variable
    slots: Mapping[str, tf.Variable]
    rate_factor: tf.Tensor
    decays: bool
    matrices: Any = None  # How Muon sees the variable, if it moves it.
    direction: tf.Tensor | None = None  # Muon's direction, if that has been worked out already.


class Corrections(NamedTuple):
    """The factors that undo the bias of Adam's two running means towards their start at 0."""

    mean: Any
    square: Any


def variable_path(variable: Any) -> str:
    return getattr(variable, "path", variable.name)


def matches(variable: Any, patterns: Sequence[str]) -> bool:
    return any(re.search(pattern, variable_path(variable)) for pattern in patterns)


def as_patterns(patterns: str | Sequence[str] | None) -> list[str]:
    return [patterns] if isinstance(patterns, str) else list(patterns or ())


@keras.saving.register_keras_serializable("tfbert")
class AdamW(keras.optimizers.Optimizer):
    """Adam with decoupled weight decay.

    Unlike Keras's own, it adds epsilon after the bias correction and keeps its exclusions when it is saved.

    Args:
        learning_rate: A number, a schedule or a callable.
        beta_1: Decay of the gradient's running mean.
        beta_2: Decay of the squared gradient's running mean.
        epsilon: Keeps the division finite.
        weight_decay: Each update gains `weight_decay * weight`, and is then scaled by the learning rate.
        exclude_from_weight_decay: Regular expressions, searched for in each variable's path.
        name: The optimizer's name.
        rate_factors: Maps regular expressions to factors on the learning rate of the variables that they match.
        **kwargs: Those of every Keras optimizer, such as `global_clipnorm`.
    """

    def __init__(
        self,
        learning_rate: Any = 0.001,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-6,
        weight_decay: float = 0.0,
        exclude_from_weight_decay: Sequence[str] | None = None,
        name: str = "AdamW",
        rate_factors: Mapping[str, float] | None = None,
        **kwargs: Any,
    ) -> None:
        # Variables that were excluded as objects are saved by position, as their optimizer state is.
        excluded_positions = kwargs.pop("excluded_positions", ())
        if not callable(learning_rate):
            learning_rate = float(learning_rate)
        super().__init__(learning_rate=learning_rate, weight_decay=float(weight_decay or 0), name=name, **kwargs)
        self.beta_1 = float(beta_1)
        self.beta_2 = float(beta_2)
        self.epsilon = float(epsilon)
        if not (0 <= self.beta_1 < 1 and 0 <= self.beta_2 < 1):
            raise ValueError(f"beta_1 and beta_2 must be in [0, 1), not {beta_1} and {beta_2}.")
        self._decay_exclusions = as_patterns(exclude_from_weight_decay)
        self._excluded_positions = set(excluded_positions)
        self._rate_factors = tuple((rate_factors or {}).items())
        self._excluded_keys: set[Any] = set()

    def exclude_from_weight_decay(self, var_list: Sequence[Any] = (), var_names: Sequence[str] = ()) -> None:
        """Adds exclusions the Keras way: variables, or regular expressions for their paths."""
        if self.built:
            raise ValueError("Exclusions must be given before the optimizer is built.")
        self._excluded_keys.update(self._var_key(variable) for variable in var_list or ())
        self._decay_exclusions += as_patterns(var_names)

    def build(self, variables: Sequence[Any]) -> None:
        if self.built:
            return
        super().build(variables)
        self._means: list[keras.Variable] = []
        self._squares: list[keras.Variable | None] = []
        for variable in variables:  # A saved model has them in this order.
            self._means += self.add_optimizer_variables([variable], "momentum")
            has_velocity = self._has_velocity(variable)
            self._squares += self.add_optimizer_variables([variable], "velocity") if has_velocity else [None]
        self._excluded_positions.update(
            index for index, variable in enumerate(variables) if self._var_key(variable) in self._excluded_keys
        )
        self._decayed = [
            index not in self._excluded_positions and not matches(variable, self._decay_exclusions)
            for index, variable in enumerate(variables)
        ]
        self._factors = [
            math.prod(factor for pattern, factor in self._rate_factors if matches(variable, [pattern]))
            for variable in variables
        ]
        if self._decay_exclusions and all(self._decayed):
            warnings.warn(f"exclude_from_weight_decay={self._decay_exclusions} matches no variable.", stacklevel=2)

    def decays(self, variable: Any) -> bool:
        """Whether weight decay applies to a variable that the optimizer was built with."""
        return self._decayed[self._get_variable_index(variable)]

    def slots(self, variable: Any) -> dict[str, keras.Variable]:
        """The state that is kept for one variable."""
        index = self._get_variable_index(variable)
        slots = {"momentum": self._means[index], "velocity": self._squares[index]}
        return {name: slot for name, slot in slots.items() if slot is not None}

    def _has_velocity(self, variable: Any) -> bool:
        return True

    def state_of(self, variable: Any) -> VariableState:
        """What `update_variable` takes for a variable that the optimizer was built with."""
        index = self._get_variable_index(variable)
        slots = {name: slot.value for name, slot in self.slots(variable).items()}
        rate_factor = tf.constant(self._factors[index], variable.dtype)
        if isinstance(variable, keras.Variable):
            variable = variable.value
        return VariableState(variable, slots, rate_factor, self._decayed[index])

    def bias_corrections(self, dtype: Any) -> Corrections:
        """Those of the coming update: 1 / (1 - beta ** t)."""
        updates = ops.cast(self.iterations + 1, dtype)

        def correction(beta: float) -> Any:
            # Written as a power, float32 would get it wrong in the fifth digit for beta = 0.999.
            return -1 / ops.expm1(updates * math.log(beta)) if beta else 1.0

        return Corrections(correction(self.beta_1), correction(self.beta_2))

    def update_step(self, gradient: Any, variable: Any, learning_rate: Any) -> None:
        """Keras's way in to `update_variable`."""
        gradient = tf.convert_to_tensor(gradient)  # An embedding's is sparse, but its moments decay in every row.
        self.update_variable(gradient, self.state_of(variable), learning_rate, self.bias_corrections(variable.dtype))

    def update_variable(self, gradient: Any, state: VariableState, rate: Any, corrections: Corrections) -> None:
        """Moves one variable and its slots by a dense gradient, at the learning `rate`."""
        variable = state.variable
        update = self._advance(tf.cast(gradient, variable.dtype), state, corrections)
        if self.weight_decay and state.decays:
            update += self.weight_decay * variable
        rate = self._rate(state, update, tf.cast(rate, variable.dtype))
        self.assign_sub(variable, rate * state.rate_factor * update)

    def _advance(self, gradient: Any, state: VariableState, corrections: Corrections) -> Any:
        """Takes the gradient into the slots, and gives the direction in which the variable moves."""
        slots = state.slots
        mean = self.beta_1 * slots["momentum"] + (1 - self.beta_1) * gradient
        square = self.beta_2 * slots["velocity"] + (1 - self.beta_2) * ops.square(gradient)
        self.assign(slots["momentum"], mean)
        self.assign(slots["velocity"], square)
        return self._direction(mean, square, corrections)

    def _direction(self, mean: Any, square: Any, corrections: Corrections) -> Any:
        return mean * corrections.mean / (ops.sqrt(square * corrections.square) + self.epsilon)

    def _rate(self, state: VariableState, update: Any, learning_rate: Any) -> Any:
        """The learning rate for one variable, which LAMB scales by its trust ratio."""
        return learning_rate

    def _apply_weight_decay(self, variables: Sequence[Any]) -> None:
        """Turns off Keras's separate decay: ours is part of the update, where LAMB's trust ratio sees it."""

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {
            "beta_1": self.beta_1,
            "beta_2": self.beta_2,
            "epsilon": self.epsilon,
            "exclude_from_weight_decay": list(self._decay_exclusions),
            "rate_factors": dict(self._rate_factors),
            "excluded_positions": sorted(self._excluded_positions),
        }
