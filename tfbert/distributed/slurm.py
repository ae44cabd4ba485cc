"""Lets the tasks of a Slurm step meet as Horovod's ranks, with no launcher.

Rank 0 serves Gloo's rendezvous, at a secret path. The others learn of it from a file that only their user can read.
"""

import contextlib
import hmac
import itertools
import os
import secrets
import socket
import threading
import time
from collections.abc import Iterator
from http import HTTPStatus
from pathlib import Path

from tfbert import console, files
from tfbert.distributed.launcher import LOOPBACK, SlurmTask, slurm_task
from tfbert.errors import UserError

_FOLDER = "TFBERT_RENDEZVOUS"
_INTERFACE = "TFBERT_INTERFACE"
_REMEDY = f"All nodes must share that folder, and {_FOLDER} names another."
# Job numbers recur on another cluster with the same home folder, and after a requeue.
_STEP = ("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT", "SLURM_LAUNCH_NODE_IPADDR", "SLURM_SRUN_COMM_PORT")
_PAUSE = 0.25  # Seconds between two looks for the file.
_PAUSES_BEFORE_A_HINT = 240


@contextlib.contextmanager
def meeting_of_tasks() -> Iterator[None]:
    """Goes around Horovod's start. In a task of srun, it sets the variables that horovodrun would."""
    task = slurm_task()
    if not task:
        yield
        return
    interface, address = _own_interface() if len(task.tasks_of_nodes) > 1 else ("lo", LOOPBACK)
    folder = Path(os.environ.get(_FOLDER) or Path.home() / ".cache/tfbert-slurm")
    note = folder / "-".join(os.environ.get(name, "0") for name in _STEP)
    with _serving(address, note) if task.rank == 0 else contextlib.nullcontext():
        os.environ.update(_horovod_variables(task, interface, _wait_for(note, task)))
        if cores := os.environ.get("SLURM_CPUS_PER_TASK"):  # Not every cluster binds a task to its cores.
            os.environ.setdefault("TF_NUM_INTRAOP_THREADS", cores)
        yield


def _own_interface() -> tuple[str, str]:
    """The name and address of the chosen network interface, or else of the one by which this node reaches srun."""
    import psutil

    interfaces = psutil.net_if_addrs().items()
    own = [
        (name, found.address) for name, all_found in interfaces for found in all_found if found.family == socket.AF_INET
    ]
    if chosen := os.environ.get(_INTERFACE):
        usable = [(name, address) for name, address in own if name == chosen]
        cause = f"has no interface {chosen!r} with an IPv4 address"
    else:
        source = _address_towards(os.environ["SLURM_LAUNCH_NODE_IPADDR"])
        usable = [(name, address) for name, address in own if address == source and name != "lo"]
        cause = "cannot tell by which interface it reaches the other nodes"
    if not usable:
        names = ", ".join(dict(own))
        raise UserError(f"{socket.gethostname()} {cause}. Set {_INTERFACE} to one of its interfaces: {names}.")
    return usable[0]


def _address_towards(host: str) -> str | None:
    with contextlib.suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((host, 9))  # This only looks up a route, and sends nothing.
        return probe.getsockname()[0]
    return None


@contextlib.contextmanager
def _serving(address: str, note: Path) -> Iterator[None]:
    """Starts the rendezvous, and names it in the `note` for the length of a block."""
    from horovod.runner.http.http_server import RendezvousHandler, RendezvousHTTPServer

    secret = secrets.token_hex()

    class Handler(RendezvousHandler):
        path: str

        def parse_request(self) -> bool:
            if not super().parse_request():
                return False
            given, _, rest = self.path.partition(":")
            if not hmac.compare_digest(given.encode(), f"/{secret}".encode()):
                self.send_status_code(HTTPStatus.FORBIDDEN)
                return False
            self.path = rest  # The port, and then Horovod's own path.
            return True

    server = RendezvousHTTPServer((address, 0), Handler, verbose=False)
    server.daemon_threads = True
    # It outlasts the block, as other ranks may still be meeting each other when rank 0 has met them all.
    threading.Thread(target=server.serve_forever, name="rendezvous", daemon=True).start()
    try:
        note.parent.mkdir(0o700, parents=True, exist_ok=True)
        with files.replacing(note) as partial:
            partial.touch(0o600, exist_ok=False)
            partial.write_text(f"{address}:{server.server_port}/{secret}")
    except OSError as error:
        raise UserError(f"Cannot write to {note.parent}: {error.strerror}. {_REMEDY}") from error
    try:
        yield
    finally:
        note.unlink(missing_ok=True)


def _wait_for(note: Path, task: SlurmTask) -> str:
    """What rank 0 has written. The watchdog limits the wait."""
    for pauses in itertools.count():
        # NFS remembers for a minute that a name was absent, unless the folder is read.
        with contextlib.suppress(FileNotFoundError):
            if note.name in os.listdir(note.parent) and note.stat().st_uid == os.getuid():
                break
        if pauses == _PAUSES_BEFORE_A_HINT and task.local_rank == 0:
            console.tell(f"Rank {task.rank} is waiting for rank 0's file in {note.parent}. {_REMEDY}")
        time.sleep(_PAUSE)
    return note.read_text()


def _horovod_variables(task: SlurmTask, interface: str, rendezvous: str) -> dict[str, str]:
    from horovod.runner import gloo_run
    from horovod.runner.common.util.hosts import SlotInfo

    has_peer = [count > task.local_rank for count in task.tasks_of_nodes]  # A task of the same local rank.
    slot = SlotInfo(
        hostname=f"node{task.node}",
        rank=task.rank,
        size=task.size,
        local_rank=task.local_rank,
        local_size=task.tasks_of_nodes[task.node],
        cross_rank=sum(has_peer[: task.node]),
        cross_size=sum(has_peer),
    )
    # Horovod asks for http://ADDRESS:PORT/SCOPE/KEY. This address has its port and the secret, so PORT is idle.
    shared = gloo_run.create_run_env_vars(rendezvous, [interface], "0")
    shared["NCCL_SOCKET_IFNAME"] = os.environ.get("NCCL_SOCKET_IFNAME", interface)  # Many clusters set it.
    return shared | gloo_run.create_slot_env_vars(slot)
