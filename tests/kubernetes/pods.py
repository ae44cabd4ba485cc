"""Runs an MPIJob's pods in Linux namespaces: this machine's programs, with the image's files and settings.

Each pod has its own network, processes and root folder, so the machine's /etc, users and ssh are never touched.
scripts/check-image sets TFBERT_TEST_IMAGE to the files of a real image, and the pods then have nothing else.
"""

import contextlib
import ctypes
import os
import re
import shutil
import signal
import subprocess
import sys
import uuid
from pathlib import Path

import psutil
import pytest

from tests.jobs import PATIENCE, wait_until
from tests.kubernetes.manifests import as_started, container, need, pod_spec
from tests.support import ROOT

DOCKERFILE = (ROOT / "k8s/Dockerfile").read_text()
RUNTIME = re.search(r"AS runtime\n(.*?)\nFROM", DOCKERFILE, re.S)[1]
USER = int(re.search(r"useradd --uid (\d+)", RUNTIME)[1])
ENVIRONMENT = dict(pair.split("=") for pair in re.search("^ENV (.*)", RUNTIME, re.M)[1].split()) | {
    "HOME": "/home/tfbert",
    "PYTHONPATH": "/opt/source",  # This checkout, whichever one the environment has installed.
}
IMAGE = os.environ.get("TFBERT_TEST_IMAGE")
SYSTEM = [Path("/", name) for name in ("usr", "bin", "sbin", "lib", "lib64", "etc/alternatives")]
_SWITCH = "192.0.2.254"
PYTHON = sorted({Path(sys.base_prefix), Path(sys.prefix), ROOT / "scripts"})


def _enter_network(namespace):
    assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0


def ip(command):
    subprocess.run(["ip", *command.split()], check=True, capture_output=True)


class Pod:
    def __init__(self, command, log):
        self._log = log
        with log.open("w") as output:
            self._process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, umask=0o022, start_new_session=True
            )

    @property
    def log(self):
        return self._log.read_text(errors="replace")

    @property
    def running(self):
        return self._process.poll() is None

    def processes(self):
        """The pod's process 1 first."""
        return psutil.Process(self._process.pid).children(recursive=True)

    def runs(self, program):
        """Zombies count."""
        names = set()
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                names.add(process.name())
        return program in names

    def command_lines(self):
        """What `ps` shows."""
        lines = []
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                lines.append(" ".join(process.cmdline()))
        return "\n".join(lines)

    def signal(self, number):
        """Signals process 1 alone, as the kubelet does. When that ends, the kernel kills all the others."""
        self.processes()[0].send_signal(number)

    def wait(self):
        return self._process.wait(PATIENCE)

    def wait_until(self, condition):
        wait_until(lambda: not self.running or condition())
        assert condition(), self.log

    def remove(self):
        if self.running:
            try:
                self.signal(signal.SIGKILL)
            except (IndexError, psutil.Error):  # It has no process 1 yet, or no longer.
                self._process.kill()
            self._process.wait()


class Cluster:
    """A launcher's host and two workers' on one switch, with a shared volume unless the job has none."""

    def __init__(self, folder, stack):
        need("hostname", "ip", "nsenter", "unshare", "setpriv", "tini", "/usr/sbin/sshd", "ssh", "ssh-keygen")
        if os.geteuid() != 0:
            pytest.skip("needs root, to make namespaces")
        self._folder, self._stack, self._started = folder, stack, 0
        self.secrets = {}  # The variables of each Secret.
        self._prefix = f"tfbert-{uuid.uuid4().hex[:8]}"
        try:
            subprocess.run(["unshare", "--pid", "--fork", "--mount-proc", "true"], check=True, capture_output=True)
            self._add_network("switch")
        except subprocess.CalledProcessError as error:
            pytest.skip(f"needs the right to make namespaces: {error.stderr.decode().strip()}")
        ip(f"-n {self._prefix}-switch link add name bridge up type bridge")
        self._addresses = {"launcher": "192.0.2.1", "worker-0": "192.0.2.10", "worker-1": "192.0.2.11"}
        for host, address in self._addresses.items():
            own = self._add_network(host)
            ip(f"-n {self._prefix}-switch link add name {host} type veth peer name eth0 netns {own}")
            ip(f"-n {self._prefix}-switch link set dev {host} master bridge up")
            for step in (f"address add {address}/24 dev eth0", "link set eth0 up", "link set lo up"):
                ip(f"-n {own} {step}")
        self.volume = folder / "volume"
        self.volume.mkdir()
        os.chown(self.volume, USER, USER)
        self._root = Path(IMAGE or self._make_image(folder / "image"))
        self._etc = self._root / "etc"
        (self._etc / "mpi").mkdir(exist_ok=True)

    def _add_network(self, host):
        name = f"{self._prefix}-{host}"
        ip(f"netns add {name}")
        self._stack.callback(ip, f"netns delete {name}")
        return name

    @staticmethod
    def _make_image(root):
        for name in ("etc", "home/tfbert", "opt", "proc", "tmp"):
            (root / name).mkdir(parents=True)
        (root / "tmp").chmod(0o1777)
        os.chown(root / "home/tfbert", USER, USER)
        (root / "opt/venv").symlink_to(sys.prefix)
        (root / "etc/passwd").write_text(f"tfbert:*:{USER}:{USER}::/home/tfbert:/bin/bash\n")
        (root / "etc/group").write_text(f"tfbert:*:{USER}:\n")
        (root / "etc/nsswitch.conf").write_text("passwd: files\ngroup: files\nhosts: files\n")
        shutil.copy("/etc/ld.so.cache", root / "etc")
        for mode, sources, target in re.findall(r"^COPY --chmod=(\d+) (.*) /(\S+)", RUNTIME, re.M):
            (root / target).mkdir(exist_ok=True)
            for source in sources.split():
                Path(shutil.copy(ROOT / source, root / target)).chmod(int(mode, 8))
        return root

    def submit(self, job):
        """Makes what the operator makes for a job: the keys and the hostfile. No worker's name resolves yet."""
        self._job, name = job, job["metadata"]["name"]
        self.hosts = {host: f"{name}-{host}.{name}.default.svc" for host in ("worker-0", "worker-1")}
        slots = job["spec"]["slotsPerWorker"]
        (self._etc / "mpi/hostfile").write_text("".join(f"{host} slots={slots}\n" for host in self.hosts.values()))
        self.publish()
        # As a Secret is mounted: everything is root's, the folder is open to all, and all may read the key.
        keys = self._folder / "keys"
        if not keys.exists():
            keys.mkdir()
            keygen = ["ssh-keygen", "-q", "-t", "ecdsa", "-b", "521", "-m", "PEM", "-N", "", "-f", keys / "id_rsa"]
            subprocess.run(keygen, check=True)
            shutil.copy(keys / "id_rsa.pub", keys / "authorized_keys")
            (keys / "id_rsa").chmod(0o644)
            keys.chmod(0o1777)

    def publish(self, *workers):
        """Lets the names of these workers resolve, and lists them for an elastic job."""
        # A pod can always resolve its own host name, and Gloo needs that.
        names = "".join(f"{address} {host}\n" for host, address in self._addresses.items())
        names += "".join(f"{self._addresses[worker]} {self.hosts[worker]}\n" for worker in workers)
        listing = "".join(f"echo {self.hosts[worker]}\n" for worker in workers)
        for name, text in (
            ("hosts", f"127.0.0.1 localhost\n{names}"),
            ("mpi/discover_hosts.sh", f"#!/bin/sh\n{listing}"),
        ):
            (self._etc / "new").write_text(text)
            (self._etc / "new").chmod(0o555)
            (self._etc / "new").replace(self._etc / name)

    def start(self, host, command=None):
        """Starts a host's container as the job describes it, or another command in its place."""
        role = "Launcher" if host == "launcher" else "Worker"
        described = container(self._job, role)
        arguments, variables = as_started(described)
        for source in described.get("envFrom", []):
            variables = self.secrets[source["secretRef"]["name"]] | variables
        mounts = [("rw", "/dev", "/dev"), ("ro", "/sys", "/sys")]
        if "emptyDir" in pod_spec(self._job, role)["volumes"][0]:
            mounts += [("rw", self._empty_folder(host, path), f"/{path}") for path in ("data", "home/tfbert", "tmp")]
        else:
            mounts += [("rw", self.volume, described["volumeMounts"][0]["mountPath"])]
        mounts += [("ro", self._folder / "keys", self._job["spec"]["sshAuthMountPath"])]
        if not IMAGE:
            mounts += [("ro", ROOT / "tfbert", "/opt/source/tfbert")]
            # Python's come last, as the checkout may lie in /tmp or /data.
            mounts += [("ro", path, path) for path in (*SYSTEM, *PYTHON) if path.exists()]
        user = pod_spec(self._job, role)["securityContext"]["runAsUser"]
        words = [
            *("nsenter", f"--net=/run/netns/{self._prefix}-{host}"),
            *("unshare", "--pid", "--mount", "--uts", "--kill-child"),
            *(Path(__file__).with_name("enter-pod"), host, self._root, user, described["workingDir"]),
            *(word for mount in mounts for word in mount),
            *("--", "env", "-i", *(f"{name}={value}" for name, value in (ENVIRONMENT | variables).items())),
            *(command or arguments),
        ]
        self._started += 1
        pod = Pod([str(word) for word in words], self._folder / f"{self._started}-{host}.log")
        self._stack.callback(pod.remove)
        if probe := described.get("startupProbe"):
            pod.wait_until(lambda: f"listening on 0.0.0.0 port {probe['tcpSocket']['port']}" in pod.log)
        return pod

    def disk_of(self, host):
        return self._folder / "disks" / host

    def _empty_folder(self, host, name):
        shutil.rmtree(folder := self.disk_of(host) / name, ignore_errors=True)
        folder.mkdir(parents=True)
        os.chown(folder, USER, USER)
        return folder

    def serve(self, make):
        """Calls `make` with an address that the pods reach. The sockets that it opens are on their switch."""
        ip(f"-n {self._prefix}-switch address add {_SWITCH}/24 dev bridge")
        with open(f"/run/netns/{self._prefix}-switch") as switch, open("/proc/thread-self/ns/net") as own:
            _enter_network(switch)
            try:
                return make(_SWITCH)
            finally:
                _enter_network(own)

    def start_workers(self):
        workers = [self.start(host) for host in self.hosts]
        self.publish(*self.hosts)
        return workers
