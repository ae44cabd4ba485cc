"""How this process was started, as its environment tells, and the signals that stop it. Needs no TensorFlow."""

import contextlib
import json
import os
import re
import signal
import threading
from collections.abc import Callable, Iterator
from typing import NamedTuple

from tfbert.errors import UserError

# (rank, size) as set by horovodrun with Gloo, by Open MPI, and by MPICH or Intel MPI.
_RANK_VARIABLES = (
    ("HOROVOD_RANK", "HOROVOD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
)
LOOPBACK = "127.0.0.1"
SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1)  # Each tells a job to stop.
_EXAMPLE = '{"cluster": {"worker": ["a:2222", "b:2222"]}, "task": {"type": "worker", "index": 0}}'


class Cluster(NamedTuple):
    """The training processes of TF_CONFIG: the chief if there is one, and then the workers."""

    addresses: list[str]
    rank: int

    def local_place(self) -> tuple[int, int]:
        """This process's rank among those of its host, and their number."""
        hosts = [address.rpartition(":")[0] for address in self.addresses]
        return hosts[: self.rank].count(hosts[self.rank]), hosts.count(hosts[self.rank])

    def on_loopback(self) -> list[tuple[str, int]] | None:
        """Each process's loopback address and port, if all are on one host."""
        places = [(host, int(port)) for host, _, port in (address.rpartition(":") for address in self.addresses)]
        if all(re.fullmatch(r"localhost|127(\.\d+){3}", host) for host, _ in places):
            return places
        if len({host for host, _ in places}) == 1:
            return [(LOOPBACK, port) for _, port in places]
        return None


class SlurmTask(NamedTuple):
    """One of the tasks that `srun` has started."""

    rank: int
    local_rank: int
    node: int
    tasks_of_nodes: list[int]

    @property
    def size(self) -> int:
        return sum(self.tasks_of_nodes)


def launched_as() -> tuple[int, int] | None:
    """(rank, number of ranks) under horovodrun, mpirun or srun, else None."""
    for rank, size in _RANK_VARIABLES:
        if rank in os.environ and size in os.environ:
            return int(os.environ[rank]), int(os.environ[size])
    task = slurm_task()
    return (task.rank, task.size) if task else None


def slurm_task() -> SlurmTask | None:
    """This process as one of a step's several tasks, unless a launcher within the step has given it another rank."""
    variables = os.environ
    size = variables.get("SLURM_STEP_NUM_TASKS", "1")  # SLURM_NTASKS is also set where no step runs.
    is_launched = "HOROVOD_RANK" in variables or "OMPI_COMM_WORLD_RANK" in variables or tf_config_workers() > 1
    if size == "1" or is_launched or variables.get("PMI_SIZE", size) != size:  # srun --mpi=pmi2 sets that one itself.
        return None
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", variables["SLURM_STEP_TASKS_PER_NODE"])  # Such as 8(x3),4.
    counts = [int(count) for count, nodes in groups for _ in range(int(nodes or 1))]
    task = SlurmTask(
        int(variables["SLURM_PROCID"]), int(variables["SLURM_LOCALID"]), int(variables["SLURM_NODEID"]), counts
    )
    # A batch script inherits the variables of a step from which it was submitted. They do not fit its own.
    tasks_here = len(variables["SLURM_GTIDS"].split(","))
    fits = len(counts) <= int(variables["SLURM_NNODES"]) and counts[task.node] == tasks_here
    return task if fits and not _is_typed_into_a_task() else None


def _is_typed_into_a_task() -> bool:
    """Under `srun --pty bash` one task has a terminal, and its shell gives each command a process group."""
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY))
    except OSError:
        return False
    return os.getpgrp() != int(os.environ["SLURM_TASK_PID"])


def is_elastic() -> bool:
    return os.environ.get("HOROVOD_ELASTIC") == "1"


def launched_rank() -> int:
    """This process's rank before it has connected: 0 if it is alone, or if TF_CONFIG is not usable."""
    if launched := launched_as():
        return launched[0]
    with contextlib.suppress(UserError):
        if cluster := tf_cluster():
            return cluster.rank
    return 0


def launched_size() -> int:
    launched = launched_as()
    return launched[1] if launched else max(tf_config_workers(), 1)


def tf_cluster() -> Cluster | None:
    """The cluster that TF_CONFIG describes, if any."""
    try:
        content = json.loads(os.environ.get("TF_CONFIG") or "{}")
        jobs = content.get("cluster")
        if not jobs:
            return None
        if others := sorted(jobs.keys() - {"chief", "worker"}):
            raise UserError(f"it has {others[0]!r} tasks, and tfbert uses only a chief and workers")
        tasks = [(job, index) for job in ("chief", "worker") for index in range(len(jobs.get(job, [])))]
        addresses = [jobs[job][index] for job, index in tasks]
        if len(set(addresses)) < len(tasks) or not all(re.fullmatch(r".+:\d+", address) for address in addresses):
            raise UserError("each task needs a host:port of its own")
        task = content.get("task", {})
        own = (task.get("type"), int(task.get("index", 0)))
        if own not in tasks:
            raise UserError("its task is not in its cluster")
        return Cluster(addresses, tasks.index(own))
    except (ValueError, TypeError, AttributeError, KeyError) as error:
        raise UserError(f"TF_CONFIG is not usable: {error}. It should look like {_EXAMPLE}") from error


def tf_config_workers() -> int:
    """How many training processes TF_CONFIG describes."""
    try:
        cluster = json.loads(os.environ.get("TF_CONFIG") or "{}").get("cluster", {})
        return len(cluster.get("worker", [])) + len(cluster.get("chief", []))
    except (ValueError, AttributeError, TypeError):
        return 0


@contextlib.contextmanager
def handling_signals(handler: Callable[[int, object], None]) -> Iterator[None]:
    """Sends the `SIGNALS` to a handler for the length of a block.

    Those that are ignored, as under nohup, stay so. Off the main thread, where Python allows no handler, it sets none.
    """
    ours = SIGNALS if threading.current_thread() is threading.main_thread() else ()
    before = {n: signal.signal(n, handler) for n in ours if signal.getsignal(n) not in (signal.SIG_IGN, None)}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous)
