"""What the back ends that reach other processes share: the gradient's allreduces, and a limit on every wait."""

import abc
import contextlib
import math
import os
import re
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import keras
import tensorflow as tf

from tfbert.distributed import messages
from tfbert.distributed.buckets import TableGradient, dense_part, fill_buckets, ids_in_use, sum_rows
from tfbert.distributed.communicator import Communicator, T
from tfbert.errors import PeerLost

START_SECONDS = 120  # The least that ranks are given to find each other: some read TensorFlow from a cold disk.

_FLOAT16_PEAK = 2.0**14  # Near the top of float16's range, which leaves the most room for small values.
_SCOPE = "tfbert_collective"  # In the name of each of a graph's collectives, and so in the message of its failure.


class Watchdog:
    """A thread that ends this rank if it waits too long for the others. No back end does that in every case."""

    def __init__(self, rank: int, seconds: float) -> None:
        self.rank = rank
        self.seconds = seconds
        self._wait: tuple[float, float] | None = None  # When it began, and how long it may be.
        self._resumed = 0.0
        self.waited = 0.0  # Seconds, over all waits that have ended.
        threading.Thread(target=self._watch, name="watchdog", daemon=True).start()

    @property
    def waiting(self) -> bool:
        return self._wait is not None

    def begin(self, at_least: float = 0) -> None:
        self._wait = time.monotonic(), max(self.seconds, at_least)

    def end(self) -> None:
        wait = self._wait
        self._wait = None
        self.waited += time.monotonic() - wait[0] if wait else 0

    def _watch(self) -> NoReturn:
        while True:
            before = time.monotonic()
            time.sleep(0.5)
            wait = self._wait
            if not wait:
                continue
            began, allowed = wait
            if time.monotonic() - before > 5:  # This process was suspended itself, perhaps with the whole job.
                self._resumed = time.monotonic()
            elif time.monotonic() - max(began, self._resumed) > allowed:
                _give_up(
                    f"Rank {self.rank} has waited {allowed:g} s for the other ranks, so one has stalled or cannot "
                    "be reached. The same command resumes a run. If a rank may take that long, raise --peer-timeout."
                )


def _give_up(message: str) -> NoReturn:
    """Ends the process from any thread, whatever the main one is stuck in."""
    with contextlib.suppress(OSError):
        os.write(2, f"Error: {message}\n".encode())
    os._exit(PeerLost.exit_code)


class Collectives(Communicator):
    """A communicator made of three operations, which each back end brings: `_sum`, `_broadcast` and `_gather`.

    Args:
        rank: For messages, until the back end knows better.
        peer_timeout: The seconds after which a wait for other ranks ends this process; None for no limit.
        compress: Whether `sum` sends float16.
    """

    def __init__(self, rank: int, peer_timeout: float | None, compress: bool) -> None:
        self.watchdog = Watchdog(rank, peer_timeout or math.inf)
        self.compress = compress

    @abc.abstractmethod
    def _sum(self, tensor: tf.Tensor, name: str) -> tf.Tensor: ...

    @abc.abstractmethod
    def _broadcast(self, tensor: tf.Tensor, name: str) -> tf.Tensor: ...

    @abc.abstractmethod
    def _gather(self, message: bytes) -> list[bytes]: ...

    @property
    def seconds_waited(self) -> float:
        return self.watchdog.waited

    def total(self, counts: tf.Tensor) -> tf.Tensor:
        return self._watched(lambda tensor: self._sum(tensor, "counts"), counts)

    def sum(self, parts: Sequence[tf.Tensor | TableGradient]) -> list[tf.Tensor]:
        return self._watched(self._sum_in_buckets, list(parts))

    def _sum_in_buckets(self, parts: list[tf.Tensor | TableGradient]) -> list[tf.Tensor]:
        """Each bucket leaves once it is full and the one before it has left. None waits for another's result."""
        tables = {index: part for index, part in enumerate(parts) if isinstance(part, TableGradient)}
        ids = {index: ids_in_use(table, self._sum) for index, table in tables.items()}
        buckets = fill_buckets(parts) if self.overlaps else [list(range(len(parts)))]
        totals = {}
        before: list[tf.Tensor] = []
        for number, bucket in enumerate(buckets):
            tensors = [dense_part(parts[index]) for index in bucket]
            sizes = [tensor.shape.num_elements() for tensor in tensors]
            # In order, or two ranks that both fail in mid-pass could each wait for a bucket of the other's.
            with tf.control_dependencies(before):
                flat = tf.concat([tf.reshape(tensor, [-1]) for tensor in tensors], 0)
            before = [flat]
            total = self._sum_floats(flat, f"bucket_{number}", exact=0 if number else sizes[0])
            for index, tensor, values in zip(bucket, tensors, tf.split(total, sizes), strict=True):
                totals[index] = tf.reshape(values, tensor.shape)
        for index, table in tables.items():
            with tf.control_dependencies(before):
                rows = sum_rows(table, ids[index], self._sum_floats)
            totals[index] = TableGradient(totals[index], ids[index], rows).whole()
        return [totals[index] for index in range(len(parts))]

    def _sum_floats(self, values: tf.Tensor, name: str, exact: int = 0) -> tf.Tensor:
        """If it is to `compress`: in float16, scaled by a bound that travels along with the first `exact` values."""
        if not self.compress or values.shape[0] == exact:
            return self._sum(values, name)
        first = self._sum(tf.concat([values[:exact], [tf.reduce_max(tf.abs(values[exact:]))]], 0), f"{name}_bound")
        unit = first[-1] / _FLOAT16_PEAK  # If it is not finite, nor is the result, and the update is skipped.
        rest = self._sum(tf.cast(tf.math.divide_no_nan(values[exact:], unit), tf.float16), name)
        return tf.concat([first[:-1], tf.cast(rest, tf.float32) * unit], 0)

    def broadcast_variables(self, variables: Sequence[keras.Variable]) -> None:
        for index, variable in enumerate(variables):
            with self._waiting():
                value = self._broadcast(tf.convert_to_tensor(variable.value), f"variable_{index}")
            variable.assign(value)

    def gather(self, value: T) -> list[T]:
        own = messages.encode(value)
        with self._waiting():
            everyones = self._gather(own)
        return [messages.decode(message) for message in everyones]

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        try:
            yield
        except tf.errors.OpError as error:
            is_of_a_collective = self.watchdog.waiting or _SCOPE in error.message
            if not is_of_a_collective or isinstance(error, tf.errors.ResourceExhaustedError):
                raise
            raise PeerLost(
                f"Rank {self.rank} has lost another rank. If that one gave no message, it was killed or cannot be "
                f"reached, and the same command resumes a run. The back end says: {_reason(error)}"
            ) from error
        finally:
            self.watchdog.end()

    @contextlib.contextmanager
    def _waiting(self, at_least: float = 0) -> Iterator[None]:
        with self.watching():
            self.watchdog.begin(at_least)
            yield

    def _watched(self, collectives: Callable[[Any], Any], inputs: Any) -> Any:
        """Runs collectives on a nest of tensors under the watchdog, eagerly or in a graph.

        In a graph they start as their own inputs come, and the wait begins once all have come.
        """
        if tf.executing_eagerly():
            with self._waiting():
                return collectives(inputs)
        # The graph tells the watchdog, because from outside it a wait looks the same as a long computation.
        with tf.control_dependencies(tf.nest.flatten(inputs)):
            began = tf.numpy_function(self.watchdog.begin, [], [])
        with tf.name_scope(_SCOPE):
            results = collectives(inputs)
        with tf.control_dependencies([began, *tf.nest.flatten(results)]):
            ended = tf.numpy_function(self.watchdog.end, [], [])
        with tf.control_dependencies([ended]):
            return tf.nest.map_structure(tf.identity, results)

    @contextlib.contextmanager
    def _keeping_in_touch(self) -> Iterator[None]:
        done = threading.Event()
        failures = []

        def report() -> None:
            try:
                while not all(self.gather(done.wait(0.25))):  # The slowest rank sets the pace.
                    pass
            except PeerLost as error:
                failures.append(error)
                if not done.is_set() and not self.elastic:  # The work may have hours to go.
                    _give_up(str(error))

        thread = threading.Thread(target=report, daemon=True)
        thread.start()
        yield  # After an unexpected exception this rank leaves, and the others find it gone.
        done.set()
        thread.join()
        if failures:
            raise failures[0]


def _reason(error: tf.errors.OpError) -> str:
    """The message without the nodes and stack frames that TensorFlow puts around it."""
    lines = (re.sub(r"\{\{.*?\}\}|\[Op:.*", "", line).strip() for line in error.message.splitlines())
    around = ("Graph execution error", "Detected at node", "File ", "[[", "<stack traces")
    return next((line for line in lines if line and not line.startswith(around)), type(error).__name__)[:300]
