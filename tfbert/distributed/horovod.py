"""The Horovod back end. It uses the collectives alone: Horovod's optimizer and callbacks break on Keras 3."""

import math
import os
from types import ModuleType

import numpy as np
import tensorflow as tf

from tfbert.distributed.collectives import START_SECONDS, Collectives
from tfbert.distributed.devices import count_gpus
from tfbert.distributed.launcher import is_elastic, launched_rank
from tfbert.distributed.slurm import meeting_of_tasks
from tfbert.errors import UserError

_MARGIN = 10  # Seconds.


def load_horovod() -> ModuleType:
    try:
        import horovod.tensorflow as hvd
    except Exception as error:  # Besides ImportError: Horovod's version mismatch, and TensorFlow's for a bad symbol.
        cause = "is not installed" if isinstance(error, ModuleNotFoundError) else f"does not load ({error})"
        raise UserError(f"Horovod {cause}. Run `tfbert install-horovod`.") from error
    return hvd


class HorovodCommunicator(Collectives):
    """A rank that horovodrun, mpirun, srun or --workers has started. It joins the others as it is made."""

    name = "horovod"

    def __init__(self, peer_timeout: float | None = None, compress: bool = False) -> None:
        self._hvd = load_horovod()
        super().__init__(launched_rank(), peer_timeout, compress)
        self.elastic = is_elastic()
        # Gloo has one limit for meeting and for all later messages. It comes after the watchdog's, which explains more,
        # except in an elastic job: that can go on after Gloo's error, and not after the watchdog.
        limit = math.ceil(max(peer_timeout or 0, START_SECONDS)) + (0 if self.elastic else _MARGIN)
        limit = int(os.environ.setdefault("HOROVOD_GLOO_TIMEOUT_SECONDS", str(limit)))
        if self.elastic:
            self.watchdog.seconds = max(self.watchdog.seconds, limit + _MARGIN)
        # Horovod's threads poll each other once a cycle. At its default of 1 ms they take time from training on a CPU.
        os.environ.setdefault("HOROVOD_CYCLE_TIME", "1" if count_gpus() else "3")
        # It would fuse the buckets that happen to be ready together, and the rounding would differ from run to run.
        os.environ["HOROVOD_FUSION_THRESHOLD"] = "0"
        if self.elastic:
            del os.environ["HOROVOD_CYCLE_TIME"]  # With both given, Horovod crashes when it is started a second time.
            from horovod.common.elastic import notification_manager

            notification_manager.register_listener(self)
            notification_manager.init()
        with self._waiting(START_SECONDS), meeting_of_tasks():
            self._join()

    @property
    def transport(self) -> str:
        if self._hvd.nccl_built() and tf.config.get_visible_devices("GPU"):
            return "NCCL"
        return "Gloo" if self._hvd.gloo_enabled() else "MPI"

    def start(self) -> None:
        self._zero = tf.Variable(0, trainable=False, dtype=tf.int64)

    def _join(self) -> None:
        hvd = self._hvd
        hvd.init()
        self.rank = hvd.rank()
        self.size = hvd.size()
        self.local_rank = hvd.local_rank()
        self.local_size = hvd.local_size()
        self.watchdog.rank = self.rank

    def on_hosts_updated(self, *_: object) -> None:
        """Called by Horovod, on a thread of its own, when the discovery script lists other hosts."""
        self.hosts_changed = True

    def regroup(self) -> None:
        self.hosts_changed = False
        with self._waiting():
            self._hvd.shutdown()
        self._join()  # It may wait for enough hosts, as long as horovodrun's --elastic-timeout allows.
        os.environ["HOROVOD_RANK"] = str(self.rank)

    def _sum(self, tensor: tf.Tensor, name: str) -> tf.Tensor:
        if self.overlaps and not tf.executing_eagerly():
            # Horovod's op claims to be pure. On a rank whose bucket is all zeros, TensorFlow would run it while it
            # optimizes the graph, or merge it with another. It cannot see through a variable, and nothing is copied.
            tensor = tf.ensure_shape(tensor[self._zero.read_value() :], tensor.shape)
        return self._hvd.allreduce(tensor, op=self._hvd.Sum, name=name)

    def _broadcast(self, tensor: tf.Tensor, name: str) -> tf.Tensor:
        return self._hvd.broadcast(tensor, root_rank=0, name=name)

    def _gather(self, message: bytes) -> list[bytes]:
        with tf.device("CPU:0"):  # Not by NCCL, so that ranks can tell each other what is wrong with their GPUs.
            sizes = self._hvd.allgather(tf.constant([len(message)], tf.int64), name="sizes").numpy()
            joined = self._hvd.allgather(tf.constant(np.frombuffer(message, np.uint8)), name="gather").numpy()
        return [part.tobytes() for part in np.split(joined, np.cumsum(sizes)[:-1])]
