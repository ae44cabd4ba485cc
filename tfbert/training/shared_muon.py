"""Divides Muon's Newton-Schulz rounds among the ranks, which would otherwise all compute the same ones."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tfbert.distributed import Communicator
from tfbert.modeling.products import for_cpu
from tfbert.optimizers import Muon

# The FLOPs that a rank could compute while an allreduce carries one value. That of a CPU is measured, with Gloo.
_ON_CPUS, _ON_GPUS_OF_A_HOST, _ON_GPUS = 400, 8_000, 80_000
_LATENCY = 250_000  # An allreduce takes as long to begin as to carry so many values.


def assign_matrices(optimizer: Muon, variables: Sequence[Any], ranks: Communicator) -> dict[int, int]:
    """A rank for each matrix, by its place in `variables`; empty where the allreduce would cost more than it saves.

    Every rank must call it.
    """
    found = {index: matrices for index, variable in enumerate(variables) if (matrices := optimizer.matrices(variable))}
    flops = {index: matrices.flops(optimizer.ns_steps) for index, matrices in found.items()}
    owners, loads = {}, [0] * ranks.size
    for index in sorted(flops, key=flops.__getitem__, reverse=True):
        owners[index] = loads.index(min(loads))
        loads[owners[index]] += flops[index]
    price = _ON_CPUS if for_cpu() else _ON_GPUS_OF_A_HOST if ranks.local_size == ranks.size else _ON_GPUS
    values = sum(matrices.rows * matrices.columns for matrices in found.values())
    pays = sum(loads) - max(loads) > price * (values + _LATENCY)
    return owners if all(ranks.gather(pays)) else {}


def shared_directions(
    optimizer: Muon,
    variables: Sequence[Any],
    gradients: Sequence[tf.Tensor],
    scale: tf.Tensor,
    owners: dict[int, int],
    ranks: Communicator,
    compile_function: Callable[[Callable[..., Any]], Callable[..., Any]],
) -> dict[int, tf.Tensor]:
    """Each rank works out its own matrices' directions, for the gradients times `scale`, and all get all of them."""

    @compile_function
    def direction(gradient: tf.Tensor, scale: tf.Tensor, mean: tf.Tensor, matrices: Any) -> tf.Tensor:
        return optimizer.direction(gradient * scale, mean, matrices) * ranks.size  # The others add zeros to the mean.

    def share_of(index: int) -> tf.Tensor:
        if owners[index] != ranks.rank:
            return tf.zeros_like(gradients[index])
        mean = tf.convert_to_tensor(optimizer.slots(variables[index])["momentum"].value)
        return direction(gradients[index], scale, mean, optimizer.matrices(variables[index]))

    shares = [scale, *map(share_of, owners)]  # Compression spares the first, and so treats all matrices alike.
    with tf.control_dependencies(gradients):  # Also a rank that has no matrix makes the two allreduces in order.
        _, *directions = ranks.average(shares)
    return dict(zip(owners, directions, strict=True))
