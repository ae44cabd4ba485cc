"""The one interface through which training reaches other ranks."""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, TypeVar

from tfbert.errors import TfbertError, explain

if TYPE_CHECKING:
    import keras
    import tensorflow as tf

    from tfbert.distributed.buckets import TableGradient

T = TypeVar("T")


class Communicator(abc.ABC):
    """One rank's link to the others of its job. Every rank must make the same calls in the same order."""

    name: str
    rank: int = 0
    size: int = 1
    local_rank: int = 0  # Among the ranks of this host.
    local_size: int = 1
    elastic: bool = False  # Whether ranks may leave and join.
    hosts_changed: bool = False  # Whether this rank has been told that some are about to.
    # Whether gradients travel during the backward pass. Not with GPUs, where one XLA program makes them all at once.
    overlaps: bool = False

    @property
    def transport(self) -> str:
        """What carries the gradients."""
        return self.name

    @property
    def seconds_waited(self) -> float:
        """The time spent in collectives so far."""
        return 0.0

    @abc.abstractmethod
    def total(self, counts: tf.Tensor) -> tf.Tensor:
        """The sum of an integer tensor over ranks. Works in a graph."""

    @abc.abstractmethod
    def sum(self, parts: Sequence[tf.Tensor | TableGradient]) -> list[tf.Tensor]:
        """The sum over ranks of each float32 tensor, by allreduces of a fixed order. Works in a graph.

        A back end that compresses leaves the first tensor exact. Only a job that `overlaps` has `TableGradient`s.
        """

    def average(self, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """Their `sum`, divided by the number of ranks."""
        return [total / self.size for total in self.sum(tensors)]

    def assemble(self, part: tf.Tensor) -> tf.Tensor:
        """A float32 tensor of which each rank has some entries, and zeros for the others. Works in a graph."""
        return self.sum([part])[0]  # Exact, since each entry is added to zeros.

    @abc.abstractmethod
    def broadcast_variables(self, variables: Sequence[keras.Variable]) -> None:
        """Gives every rank the values of rank 0."""

    @abc.abstractmethod
    def gather(self, value: T) -> list[T]:
        """Every rank's value, in the order of ranks.

        It must be data: numbers, strings and NumPy arrays, in lists, tuples, dicts, NamedTuples or dataclasses.
        """

    def start(self) -> None:  # noqa: B027
        """Meets the other ranks, for a back end that can do so only after `connect` has claimed the devices."""

    def regroup(self) -> None:
        """For an `elastic` job: meets the ranks that there are now. Rank and size may change."""
        raise NotImplementedError

    def watching(self) -> contextlib.AbstractContextManager[None]:
        """Goes around the call of a graph that communicates, and turns a collective's failure into PeerLost."""
        return contextlib.nullcontext()

    def _keeping_in_touch(self) -> contextlib.AbstractContextManager[None]:
        """A block that ends when all ranks have reached its end. Until then each only has to be alive."""
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def together(self, patient: bool = False) -> Iterator[None]:
        """If the block fails on any rank with a message for the user, it fails on all, so that none waits for ever.

        The block itself must not communicate. It must be `patient` if it can take one rank much longer than another.
        """
        failure: TfbertError | None = None
        with self._keeping_in_touch() if patient else contextlib.nullcontext():
            try:
                yield
            except (TfbertError, OSError) as error:
                failure = explain(error)
        failures = self.gather(failure)
        for rank, found in enumerate(failures):
            if found:
                message = f"On rank {rank}: {found}" if rank else str(found)
                raise type(found)(message, on_all_ranks=True) from failure

    def on_rank_zero(self, action: Callable[[], T], patient: bool = False) -> T:
        """Runs `action` on rank 0 alone, and gives its result or its failure to every rank."""
        results: list[T] = []
        with self.together(patient):
            if self.rank == 0:
                results.append(action())
        return self.gather(results)[0][0]


class LocalCommunicator(Communicator):
    """One process, alone."""

    name = "local"

    def total(self, counts: tf.Tensor) -> tf.Tensor:
        return counts

    def sum(self, parts: Sequence[tf.Tensor | TableGradient]) -> list[tf.Tensor]:
        return list(parts)

    def broadcast_variables(self, variables: Sequence[keras.Variable]) -> None:
        pass

    def gather(self, value: T) -> list[T]:
        return [value]
