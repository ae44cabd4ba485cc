"""The back end on TensorFlow's own collectives, for a TF_CONFIG of several hosts. Nothing has to be compiled."""

import functools
import signal
import threading
import zlib
from typing import Any

import numpy as np
import tensorflow as tf

from tfbert.distributed.collectives import START_SECONDS, Collectives
from tfbert.distributed.launcher import Cluster

_GROUP = 2**20  # Clear of the keys that tf.distribute counts up from 1.


@functools.cache  # A process can have only one, whatever the number of its runs.
def _start_server() -> Any:
    return tf.distribute.MultiWorkerMirroredStrategy()  # No model is in it.


class TensorFlowCommunicator(Collectives):
    """A task of a TF_CONFIG. `start` fixes TensorFlow's devices, and meets the other tasks."""

    name = "tensorflow"

    def __init__(self, cluster: Cluster, peer_timeout: float | None = None, compress: bool = False) -> None:
        super().__init__(cluster.rank, peer_timeout, compress)
        self.rank = cluster.rank
        self.size = len(cluster.addresses)
        self.local_rank, self.local_size = cluster.local_place()

    @property
    def transport(self) -> str:
        return "TensorFlow's collectives"

    def start(self) -> None:
        handler = signal.getsignal(signal.SIGTERM)
        with self._waiting(START_SECONDS):
            _start_server()
            self._gather(b"")
        # TensorFlow has put in a handler of its own, with which a SIGTERM would go unnoticed.
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)

    def _collective(self, op: Any, tensor: tf.Tensor, purpose: str, **arguments: Any) -> tf.Tensor:
        """Runs an op on the CPU, where any type works, under a key for this shape and type, as TensorFlow needs."""
        key = zlib.crc32(f"{purpose} {tensor.dtype.name} {tensor.shape.as_list()}".encode()) >> 1
        with tf.device("/device:CPU:0"):
            if not tensor.shape.is_fully_defined():
                key = tf.bitwise.bitwise_xor(key, tf.size(tensor))
            return op(group_size=self.size, group_key=_GROUP, instance_key=key, **arguments)

    def _sum(self, tensor: tf.Tensor, name: str) -> tf.Tensor:
        arguments = {"ordering_token": [], "merge_op": "Add", "final_op": "Id"}
        return self._collective(tf.raw_ops.CollectiveReduceV2, tensor, name, input=tensor, **arguments)

    def _broadcast(self, tensor: tf.Tensor, name: str) -> tf.Tensor:
        if self.rank == 0:
            return self._collective(tf.raw_ops.CollectiveBcastSendV2, tensor, "broadcast", input=tensor)
        shape = tf.constant(tensor.shape.as_list(), tf.int32)
        return self._collective(tf.raw_ops.CollectiveBcastRecvV2, tensor, "broadcast", shape=shape, T=tensor.dtype)

    def _gather(self, message: bytes) -> list[bytes]:
        sizes = self._sum(tf.one_hot(self.rank, self.size, len(message), dtype=tf.int64), "sizes").numpy()
        padded = message.ljust(8 << (int(sizes.max()) // 8).bit_length(), b"\0")  # Few shapes, so few keys.
        # With the rank, as TensorFlow has its own order of tasks.
        words = tf.constant(np.append(self.rank, np.frombuffer(padded, np.int64))[None])
        rows = self._collective(tf.raw_ops.CollectiveGatherV2, words, "gather", input=words, ordering_token=[])
        by_rank = {row[0]: row[1:].tobytes() for row in rows.numpy()}
        return [by_rank[rank][:size] for rank, size in enumerate(sizes)]
