"""The last part of a step: the optimizer's update, in the fastest way that the optimizer and the device allow."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from tfbert.backends import for_cpu
from tfbert.distributed import Communicator
from tfbert.optimizers import AdamW, Muon
from tfbert.optimizers.adamw import VariableState
from tfbert.tf_internals import compiled

Tensors = list[tf.Tensor]
Directions = dict[int, tf.Tensor]  # Where Muon's matrices move, by their places among the variables.

# The FLOPs that a rank could compute while an allreduce carries one value. That of a CPU is measured, with Gloo.
_ON_CPUS = 400
_ON_GPUS_OF_A_HOST = 8_000
_ON_GPUS = 80_000
_LATENCY = 250_000  # An allreduce takes as long to begin as to carry so many values.


class Update:
    """Updates through Keras's own `apply`, which suits any optimizer."""

    def __init__(self, optimizer: Any, variables: Sequence[keras.Variable], xla: bool) -> None:
        self._optimizer = optimizer
        self._variables = variables
        self._xla = xla
        self.shared_muon: SharedMuon | None = None

    def divide_work(self, ranks: Communicator) -> None:
        """Lets the ranks agree on work that only one of them need do. Every rank must call it."""

    def apply(self, gradients: Tensors, factor: tf.Tensor, only_if: tf.Tensor) -> tf.Tensor:
        """Updates the variables by the gradients times `factor`, whole or not at all, and tells whether it did."""
        # Ranks cannot talk inside a branch or under XLA, so they exchange their directions first.
        directions = self.shared_muon.directions(gradients, factor) if self.shared_muon else {}

        def update() -> tf.Tensor:
            self._run(gradients, factor, directions)
            return tf.constant(True)

        return tf.cond(only_if, update, lambda: tf.constant(False))

    def _run(self, gradients: Tensors, factor: tf.Tensor, directions: Directions) -> None:
        update = compiled(self._update_all) if self._xla else self._update_all
        update(gradients, factor, directions)

    def _update_all(self, gradients: Tensors, factor: tf.Tensor, directions: Directions) -> None:
        self._optimizer.apply([gradient * factor for gradient in gradients], self._variables)


class DirectUpdate(Update):
    """Calls one of our optimizers for each variable. It is traced sooner so, and ranks can share Muon's work."""

    def divide_work(self, ranks: Communicator) -> None:
        if isinstance(self._optimizer, Muon) and ranks.size > 1:
            owners = assign_matrices(self._optimizer, self._variables, ranks)
            if owners:
                self.shared_muon = SharedMuon(self._optimizer, self._variables, owners, ranks, self._xla)

    def _update_all(self, gradients: Tensors, factor: tf.Tensor, directions: Directions) -> None:
        corrections = functools.cache(self._optimizer.bias_corrections)

        def update(factor: tf.Tensor, gradient: tf.Tensor, state: VariableState, rate: tf.Tensor) -> None:
            self._optimizer.update_variable(gradient * factor, state, rate, corrections(gradient.dtype))

        self._for_each_variable(update, gradients, factor, directions)

    def _for_each_variable(
        self, update: Callable[..., None], gradients: Tensors, factor: tf.Tensor, directions: Directions
    ) -> None:
        rate = tf.cast(self._optimizer.learning_rate, tf.float32)
        for index, (gradient, variable) in enumerate(zip(gradients, self._variables, strict=True)):
            state = self._optimizer.state_of(variable)._replace(direction=directions.get(index))
            update(factor, gradient, state, rate)
        self._optimizer.iterations.assign_add(1)


class UpdateByShape(DirectUpdate):
    """Compiles one small update for all variables of a shape, as the staged back end does for layers."""

    def _run(self, gradients: Tensors, factor: tf.Tensor, directions: Directions) -> None:
        @compiled
        def update(factor: tf.Tensor, gradient: tf.Tensor, state: VariableState, rate: tf.Tensor) -> None:
            corrections = self._optimizer.bias_corrections(gradient.dtype)
            self._optimizer.update_variable(gradient * factor, state, rate, corrections)

        self._for_each_variable(update, gradients, factor, directions)


def choose_update(optimizer: Any, variables: Sequence[keras.Variable], xla: bool, is_staged: bool) -> Update:
    if not isinstance(optimizer, AdamW) or _needs_keras(optimizer, variables):
        return Update(optimizer, variables, xla)
    return (UpdateByShape if is_staged else DirectUpdate)(optimizer, variables, xla)


def _needs_keras(optimizer: AdamW, variables: Sequence[keras.Variable]) -> bool:
    """Whether anything is asked for that only Keras's `apply` does, such as calling a subclass's `update_step`."""
    clips = optimizer.clipnorm or optimizer.global_clipnorm or optimizer.clipvalue
    keeps_more = optimizer.gradient_accumulation_steps or optimizer.use_ema or optimizer.loss_scale_factor
    constrains = any(variable.constraint or variable.overwrite_with_gradient for variable in variables)
    has_own_step = type(optimizer).update_step is not AdamW.update_step
    return bool(clips or keeps_more or constrains or has_own_step)


class SharedMuon:
    """Divides Muon's Newton-Schulz rounds among the ranks, which would otherwise all compute the same ones.

    `owners` has a rank for each matrix, by its place in `variables`.
    """

    def __init__(
        self, muon: Muon, variables: Sequence[keras.Variable], owners: dict[int, int], ranks: Communicator, xla: bool
    ) -> None:
        self.owners = owners
        self._muon = muon
        self._variables = variables
        self._ranks = ranks
        self._xla = xla

    def directions(self, gradients: Tensors, factor: tf.Tensor) -> Directions:
        """Each rank works out its own matrices' directions, and an allreduce gives all of them to all."""

        def direction(gradient: tf.Tensor, factor: tf.Tensor, mean: tf.Tensor, matrices: Any) -> tf.Tensor:
            return self._muon.direction(gradient * factor, mean, matrices)

        traced = compiled(direction) if self._xla else tf.function(direction, autograph=False)

        def share_of(index: int) -> tf.Tensor:
            if self.owners[index] != self._ranks.rank:
                return tf.zeros_like(gradients[index])
            state = self._muon.state_of(self._variables[index])
            return traced(gradients[index], factor, tf.convert_to_tensor(state.slots["momentum"]), state.matrices)

        shares = [share_of(index) for index in self.owners]
        with tf.control_dependencies(gradients):  # Also a rank that has no matrix makes the two allreduces in order.
            # Compression spares the first tensor. With a stand-in there, it treats all matrices alike.
            _, *directions = self._ranks.sum([factor, *shares])
        return dict(zip(self.owners, directions, strict=True))


def assign_matrices(muon: Muon, variables: Sequence[keras.Variable], ranks: Communicator) -> dict[int, int]:
    """A rank for each matrix, by its place in `variables`; empty where the allreduce would cost more than it saves.

    Every rank must call it.
    """
    found = {index: matrices for index, variable in enumerate(variables) if (matrices := muon.matrices(variable))}
    flops = {index: matrices.flops(muon.ns_steps) for index, matrices in found.items()}
    owners = {}
    loads = [0] * ranks.size
    for index in sorted(flops, key=lambda index: flops[index], reverse=True):
        owners[index] = loads.index(min(loads))
        loads[owners[index]] += flops[index]
    values = sum(matrices.rows * matrices.columns for matrices in found.values())
    pays = sum(loads) - max(loads) > _flops_for_a_value(ranks) * (values + _LATENCY)
    return owners if all(ranks.gather(pays)) else {}


def _flops_for_a_value(ranks: Communicator) -> int:
    if for_cpu():
        return _ON_CPUS
    return _ON_GPUS_OF_A_HOST if ranks.local_size == ranks.size else _ON_GPUS
