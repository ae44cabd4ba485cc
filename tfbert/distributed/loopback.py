"""The ranks of a TF_CONFIG that are all on one host. They talk over loopback sockets of their own.

TensorFlow's collectives need its gRPC server, which listens on every interface whatever TF_CONFIG says, and runs any
graph that it is sent.
"""

import contextlib
import socket
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import tensorflow as tf

from tfbert.distributed.collectives import START_SECONDS, Collectives
from tfbert.errors import UserError

_GREETING_SECONDS = 5


class LoopbackCommunicator(Collectives):
    """A rank with a socket to each of the others, which `start` opens."""

    name = "tensorflow"

    def __init__(
        self, addresses: Sequence[tuple[str, int]], rank: int, peer_timeout: float | None = None, compress: bool = False
    ) -> None:
        super().__init__(rank, peer_timeout, compress)
        self.rank = self.local_rank = rank
        self.size = self.local_size = len(addresses)
        self._addresses = addresses
        self._peers: dict[int, socket.socket] = {}
        self._senders = ThreadPoolExecutor(self.size - 1, "sender")

    @property
    def transport(self) -> str:
        return "loopback sockets"

    def start(self) -> None:
        """Calls the ranks before this one, and listens until those after it have called."""
        host, port = self._addresses[self.rank]
        try:
            listener = socket.create_server((host, port), backlog=self.size)
        except OSError as error:
            raise UserError(f"Rank {self.rank} cannot listen on {host}:{port}: {error.strerror}.") from error
        with listener, self._waiting(START_SECONDS):
            for rank in range(self.rank):
                self._call(rank)
            while len(self._peers) < self.size - 1:
                self._answer(listener.accept()[0])
        for peer in self._peers.values():
            peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            peer.settimeout(None)

    def _greeting(self, rank: int) -> bytes:
        return f"{rank} of {self._addresses}".encode()

    def _call(self, rank: int) -> None:
        while rank not in self._peers:
            try:
                peer = socket.create_connection(self._addresses[rank])
                _send(peer, _as_bytes(self._greeting(self.rank)))
                self._peers[rank] = peer
            except ConnectionError:  # It has not started yet.
                time.sleep(0.05)

    def _answer(self, caller: socket.socket) -> None:
        """Hangs up on anything but a rank of this job, such as an editor that looks for ports to forward."""
        awaited = {self._greeting(rank): rank for rank in range(self.rank + 1, self.size) if rank not in self._peers}
        caller.settimeout(_GREETING_SECONDS)
        with contextlib.suppress(OSError, KeyError):
            greeting = _receive(caller, at_most=max(map(len, awaited))).tobytes()
            self._peers[awaited[greeting]] = caller
            return
        caller.close()

    def _exchange(self, parts: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Gives each rank its part, and returns what each had for this one. All are flat, and of one dtype."""
        own = parts[self.rank]
        sent = [self._senders.submit(_send, peer, parts[rank]) for rank, peer in self._peers.items()]
        try:
            received = {rank: _receive(peer).view(own.dtype) for rank, peer in self._peers.items()}
            for sending in sent:
                sending.result()
        except BaseException as error:
            for peer in self._peers.values():  # Frees the senders, and tells the ranks that wait for this one.
                with contextlib.suppress(OSError):
                    peer.shutdown(socket.SHUT_RDWR)
            if isinstance(error, OSError):
                raise tf.errors.UnavailableError(None, None, str(error)) from error
            raise
        return [received.get(rank, own) for rank in range(self.size)]

    def _sum(self, tensor: tf.Tensor, name: str) -> tf.Tensor:
        def allreduce(values: np.ndarray) -> np.ndarray:
            """Each rank adds up one slice, in the order of ranks."""
            first, *others = self._exchange(np.array_split(np.ravel(values), self.size))
            with np.errstate(all="ignore"):  # A step whose gradient is not finite is skipped.
                total = sum(others, first)
            return np.concatenate(self._exchange([total] * self.size)).reshape(np.shape(values))

        # A graph runs its Python functions one at a time, in the order of its trace. So these overlap with nothing.
        with tf.device("CPU:0"):
            return tf.ensure_shape(tf.numpy_function(allreduce, [tensor], tensor.dtype), tensor.shape)

    def _broadcast(self, tensor: tf.Tensor, name: str) -> tf.Tensor:
        values = np.ravel(tensor)
        offered = values if self.rank == 0 else values[:0]
        return tf.constant(self._exchange([offered] * self.size)[0].reshape(tensor.shape))

    def _gather(self, message: bytes) -> list[bytes]:
        return [part.tobytes() for part in self._exchange([_as_bytes(message)] * self.size)]


def _as_bytes(content: bytes) -> np.ndarray:
    return np.frombuffer(content, np.uint8)


def _send(peer: socket.socket, values: np.ndarray) -> None:
    peer.sendall(values.nbytes.to_bytes(8))
    if values.size:
        peer.sendall(values.view(np.uint8).data)


def _receive(peer: socket.socket, at_most: int = 2**63) -> np.ndarray:
    size = int.from_bytes(_read(peer, 8).tobytes())
    return _read(peer, min(size, at_most))


def _read(peer: socket.socket, size: int) -> np.ndarray:
    content = np.empty(size, np.uint8)
    rest = content.data
    while rest:
        count = peer.recv_into(rest, 0, socket.MSG_WAITALL)
        if not count:
            raise ConnectionError("the connection was closed")
        rest = rest[count:]
    return content
