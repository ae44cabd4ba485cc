"""AdamW as PyTorch computes it, which is also all of LAMB except the trust ratio."""

import contextlib
import functools
import math
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf
from keras import ops

from tfbert.tf_internals import compiled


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

    _compiled_update: Callable[..., None] | None = None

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
        self.beta_1, self.beta_2, self.epsilon = float(beta_1), float(beta_2), float(epsilon)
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

    def _extras(self, variable: Any) -> tuple[Any, ...]:
        """What `_advance` must know of a variable. It cannot ask, as variables of one shape share its trace."""
        return ()

    @property
    def takes_gradients_as_given(self) -> bool:
        """Whether nothing, such as Keras's clipping, works on them before the update."""
        is_extended = not type(self).__module__.startswith("tfbert.")
        changes = self.clipnorm, self.global_clipnorm, self.clipvalue, self.gradient_accumulation_steps
        return not (is_extended or any(changes))

    @contextlib.contextmanager
    def compiling_by_shape(self, scale: tf.Tensor) -> Iterator[None]:
        """Goes around the tracing of `apply`. Variables of one shape then share one compiled update.

        It multiplies each gradient by `scale`, which saves a pass over them all.
        """

        def update(scale: tf.Tensor, gradient: tf.Tensor, *others: Any) -> None:
            self._update(gradient * scale, *others)

        self.__dict__["_compiled_update"] = functools.partial(compiled(update, "update"), scale)
        try:
            yield
        finally:
            del self.__dict__["_compiled_update"]

    def update_step(self, gradient: Any, variable: Any, learning_rate: Any) -> None:
        index = self._get_variable_index(variable)
        if isinstance(gradient, tf.IndexedSlices):  # An embedding's. Its moments decay in every row all the same.
            gradient = tf.convert_to_tensor(gradient)
        update, slots, factor = self._update, self.slots(variable), self._factors[index]
        if self._compiled_update:
            update, factor = self._compiled_update, tf.constant(factor, variable.dtype)
            slots = {name: slot.value for name, slot in slots.items()}
        gradient, learning_rate = ops.cast(gradient, variable.dtype), ops.cast(learning_rate, variable.dtype)
        update(gradient, variable, slots, learning_rate, factor, self._decayed[index], *self._extras(variable))

    def _update(
        self,
        gradient: Any,
        variable: Any,
        slots: Mapping[str, Any],
        learning_rate: Any,
        factor: Any,
        decays: bool,
        *extras: Any,
    ) -> None:
        update = self._advance(gradient, slots, *extras)
        if self.weight_decay and decays:
            update += self.weight_decay * variable
        self.assign_sub(variable, self._rate(slots, variable, update, learning_rate) * factor * update)

    def _advance(self, gradient: Any, slots: Mapping[str, Any], *extras: Any) -> Any:
        """Takes the gradient into the slots, and gives the direction in which the variable moves."""
        mean = self.beta_1 * slots["momentum"] + (1 - self.beta_1) * gradient
        square = self.beta_2 * slots["velocity"] + (1 - self.beta_2) * ops.square(gradient)
        self.assign(slots["momentum"], mean)
        self.assign(slots["velocity"], square)
        return self._direction(mean, square)

    def _direction(self, mean: Any, square: Any) -> Any:
        return self._unbiased(mean, self.beta_1) / (ops.sqrt(self._unbiased(square, self.beta_2)) + self.epsilon)

    def _rate(self, slots: Mapping[str, Any], variable: Any, update: Any, learning_rate: Any) -> Any:
        return learning_rate

    def _unbiased(self, moment: Any, beta: float) -> Any:
        if beta == 0:
            return moment
        return moment * self._correction(beta, moment.dtype)

    def _correction(self, beta: float, dtype: Any) -> Any:
        """1 / (1 - beta ** t), which float32 would get wrong in the fifth digit for beta = 0.999."""
        return -1 / ops.expm1(ops.cast(self.iterations + 1, dtype) * math.log(beta))

    def _backend_update_step(self, *arguments: Any) -> None:
        """All variables of one update share the corrections, so that it is traced sooner."""
        if not self._compiled_update:
            self.__dict__["_correction"] = functools.cache(self._correction)
        try:
            super()._backend_update_step(*arguments)
        finally:
            self.__dict__.pop("_correction", None)  # Under a tf.distribute strategy, each replica comes here.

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
