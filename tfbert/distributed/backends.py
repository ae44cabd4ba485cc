"""Chooses the back end and gives this rank its part of the machine."""

import os

from tfbert.config import BACKENDS
from tfbert.console import log
from tfbert.distributed import launcher
from tfbert.distributed.communicator import Communicator, LocalCommunicator
from tfbert.distributed.devices import settle_devices
from tfbert.errors import UserError
from tfbert.resources import usable_cores, visible_cores


def connect(backend: str = "auto", peer_timeout: float | None = None, compress: bool = False) -> Communicator:
    """Joins the job. Call it before any TensorFlow op runs, because devices and threads are fixed from then on.

    Args:
        backend: "horovod", "tensorflow" or "local"; or "auto", which is Horovod under horovodrun, mpirun or srun,
            "tensorflow" where TF_CONFIG describes several workers, and local otherwise.
        peer_timeout: The seconds after which a wait for other ranks ends this process; None for no limit.
        compress: Whether gradients travel as float16.
    """
    if backend not in BACKENDS:
        raise UserError(f"The back end must be one of {', '.join(BACKENDS)}, not {backend!r}.")
    launched = launcher.launched_as()
    ranks = launched[1] if launched else 1
    if backend == "auto" and launched:
        backend = "horovod"
    elif backend == "auto":
        backend = "tensorflow" if launcher.tf_config_workers() > 1 else "local"
    cluster = launcher.tf_cluster() if backend == "tensorflow" else None
    workers = len(cluster.addresses) if cluster else 1
    if ranks > 1 and backend != "horovod" and workers != ranks:
        remedy = "Leave the flag out" + (", or describe them in TF_CONFIG" if backend == "tensorflow" else "")
        raise UserError(f"With --comm-backend {backend}, each of the {ranks} ranks would train alone. {remedy}.")

    communicator: Communicator = LocalCommunicator()
    if cluster and workers > 1:
        from tfbert.distributed.loopback import LoopbackCommunicator
        from tfbert.distributed.tensorflow import TensorFlowCommunicator

        if addresses := cluster.on_loopback():
            communicator = LoopbackCommunicator(addresses, cluster.rank, peer_timeout, compress)
        else:
            communicator = TensorFlowCommunicator(cluster, peer_timeout, compress)
    elif backend == "horovod":
        from tfbert.distributed.horovod import HorovodCommunicator

        communicator = HorovodCommunicator(peer_timeout, compress)
        if communicator.size != ranks and not communicator.elastic:
            raise UserError(
                f"The launcher started {ranks} ranks, but Horovod sees {communicator.size}. "
                "Start the job with horovodrun, or run `tfbert install-horovod --mpi` if you use mpirun."
            )
    claim_devices(communicator)
    communicator.start()
    if not communicator.elastic:  # Those ranks join at any time, so a run checks them whenever they have regrouped.
        settle_devices(communicator)
    return communicator


def claim_devices(communicator: Communicator) -> None:
    """Gives this rank one GPU, whose memory grows as needed, or without GPUs an equal share of the host's cores."""
    import tensorflow as tf

    gpus = tf.config.list_physical_devices("GPU")
    # A scheduler that gives each rank its own CUDA_VISIBLE_DEVICES leaves one GPU in view, and Slurm may leave a few.
    if 1 < len(gpus) < communicator.local_size and "SLURMD_TRES_BIND" not in os.environ:
        raise UserError(f"This host runs {communicator.local_size} ranks on {len(gpus)} GPUs. Start one for each GPU.")
    try:
        if gpus:
            gpu = gpus[communicator.local_rank % len(gpus)]
            tf.config.set_visible_devices(gpu, "GPU")
            tf.config.experimental.set_memory_growth(gpu, True)
        elif "TF_NUM_INTRAOP_THREADS" not in os.environ:
            threads = usable_cores(communicator.local_size)
            if threads < visible_cores():
                tf.config.threading.set_intra_op_parallelism_threads(threads)
        if communicator.size > 1 and visible_cores() == 1 and "TF_NUM_INTEROP_THREADS" not in os.environ:
            tf.config.threading.set_inter_op_parallelism_threads(2)  # One sends buckets off while the other computes.
    except RuntimeError:
        log.warning("TensorFlow was in use before connect(), so this rank keeps the devices and threads that it had.")
