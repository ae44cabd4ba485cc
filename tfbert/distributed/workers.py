"""Starts a command as several ranks on this host, and sees to it that they end together. Needs no TensorFlow."""

import contextlib
import ctypes
import json
import os
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Iterator, Sequence

from tfbert.distributed.horovod_build import installed_version
from tfbert.distributed.launcher import LOOPBACK, handling_signals
from tfbert.errors import PeerLost, UserError

_AFTER_A_FAILURE = 20  # Seconds in which the other ranks may save and leave by themselves.
_PR_SET_PDEATHSIG = 1


def run_workers(command: Sequence[str], count: int, backend: str) -> int:
    """Runs the command as `count` ranks, and returns 0 or the exit code that says best why the job failed."""
    if backend == "local":
        raise UserError(f"With --comm-backend local, each of the {count} ranks would train alone. Leave the flag out.")
    if backend == "horovod" and not installed_version():
        raise UserError("Horovod is not installed. Run `tfbert install-horovod`, or leave --comm-backend out.")
    rendezvous = _horovod_ranks if backend != "tensorflow" and installed_version() else _tensorflow_ranks
    with rendezvous(count) as environments:
        prctl = ctypes.CDLL(None).prctl  # Lest ranks outlive this process and keep the run folder locked.
        ranks = [
            subprocess.Popen(command, env=os.environ | own, preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGKILL))
            for own in environments
        ]
        try:
            with _forwarding_signals(ranks):
                return _wait(ranks)
        finally:
            for rank in ranks:
                rank.kill()
                rank.wait()


def _wait(ranks: Sequence[subprocess.Popen[bytes]]) -> int:
    failures: dict[int, int] = {}  # Exit codes by process, in the order in which they came.
    deadline = float("inf")
    while True:
        codes = {rank.pid: rank.poll() for rank in ranks}
        failures |= {pid: code if code > 0 else 128 - code for pid, code in codes.items() if code}
        if failures:
            deadline = min(deadline, time.monotonic() + _AFTER_A_FAILURE)
        if None not in codes.values() or time.monotonic() > deadline:
            # Having lost a peer is an effect, so another rank's code tells the cause.
            return min(failures.values(), key=lambda code: code == PeerLost.exit_code, default=0)
        time.sleep(0.05)


def _forwarding_signals(ranks: Sequence[subprocess.Popen[bytes]]) -> contextlib.AbstractContextManager[None]:
    def forward(number: int, _: object) -> None:
        for rank in ranks:
            # A terminal sends its Ctrl-C to the ranks too, and they would take a second one for "leave at once".
            rank.send_signal(signal.SIGTERM if number == signal.SIGINT else number)

    return handling_signals(forward)


@contextlib.contextmanager
def _horovod_ranks(count: int) -> Iterator[list[dict[str, str]]]:
    """Each rank's variables as `horovodrun --gloo` would set them, without its probing and its tagged output."""
    from horovod.runner import gloo_run
    from horovod.runner.common.util import hosts
    from horovod.runner.http.http_server import RendezvousHandler, RendezvousHTTPServer

    slots = hosts.get_host_assignments(hosts.parse_hosts(f"localhost:{count}"), count)
    with RendezvousHTTPServer((LOOPBACK, 0), RendezvousHandler, verbose=False) as server:
        server.daemon_threads = True
        server.init(slots)
        shared = gloo_run.create_run_env_vars(LOOPBACK, ["lo"], str(server.server_port))
        threading.Thread(target=server.serve_forever, name="rendezvous", daemon=True).start()
        try:
            yield [shared | gloo_run.create_slot_env_vars(slot) for slot in slots]
        finally:
            server.shutdown()


@contextlib.contextmanager
def _tensorflow_ranks(count: int) -> Iterator[list[dict[str, str]]]:
    """Each rank's TF_CONFIG, with a free port on the loopback."""
    with contextlib.ExitStack() as stack:
        ports = [stack.enter_context(socket.create_server((LOOPBACK, 0))).getsockname()[1] for _ in range(count)]
    cluster = {"worker": [f"{LOOPBACK}:{port}" for port in ports]}
    yield [
        {"TF_CONFIG": json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})}
        for index in range(count)
    ]
