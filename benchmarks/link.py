"""Runs a command as two Horovod ranks on a core each, in two network namespaces that a veth pair joins.

It needs root, and is started by `linked`, in a namespace of its own: the machine's network stays as it is.
"""

import os
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from pathlib import Path

import commands

DEVICE = "link0"
ADDRESSES = ("10.0.0.1", "10.0.0.2")


def linked(command: Sequence[object]) -> list[object]:
    return ["unshare", "--net", sys.executable, Path(__file__).resolve(), *command]


def shape(ranks: Sequence[int], bytes_a_second: float) -> None:
    """Limits what each of these processes' namespaces sends."""
    limit = ["tbf", "rate", f"{8 * bytes_a_second:.0f}bit", "burst", "256kb", "latency", "50ms"]
    for rank in ranks:
        commands.run([*_beside(rank), "tc", "qdisc", "replace", "dev", DEVICE, "root", *limit])


def _beside(process: int) -> list[str]:
    return ["nsenter", "--target", str(process), "--net"]


def main(command: list[str]) -> None:
    from horovod.runner import gloo_run
    from horovod.runner.common.util import hosts
    from horovod.runner.http.http_server import RendezvousHandler, RendezvousHTTPServer

    holder = subprocess.Popen(["unshare", "--net", "sleep", "infinity"])
    while os.readlink(f"/proc/{holder.pid}/ns/net") == os.readlink("/proc/self/ns/net"):
        time.sleep(0.01)
    ends = os.getpid(), holder.pid
    commands.run(["ip", "link", "add", DEVICE, "type", "veth", "peer", "name", DEVICE, "netns", holder.pid])
    for end, address in zip(ends, ADDRESSES, strict=True):
        for words in (f"address add {address}/24 dev {DEVICE}", f"link set {DEVICE} mtu 9000 up", "link set lo up"):
            commands.run([*_beside(end), "ip", *words.split()])

    slots = hosts.get_host_assignments(hosts.parse_hosts(",".join(f"{address}:1" for address in ADDRESSES)), 2)
    server = RendezvousHTTPServer((ADDRESSES[0], 0), RendezvousHandler, verbose=False)
    server.init(slots)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    shared = os.environ | gloo_run.create_run_env_vars(ADDRESSES[0], [DEVICE], str(server.server_port))
    ranks = [
        subprocess.Popen(
            [*_beside(end), "taskset", "--cpu-list", str(core), *command],
            env=shared | gloo_run.create_slot_env_vars(slot),
        )
        for end, core, slot in zip(ends, commands.CORES, slots, strict=False)
    ]
    code = max(abs(rank.wait()) for rank in ranks)
    holder.kill()
    sys.exit(code)


if __name__ == "__main__":
    main(sys.argv[1:])
