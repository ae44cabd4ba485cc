"""A real Slurm of two nodes, a and b. Each has its own processes and network, which reaches only the other's."""

import os
import socket
import subprocess
import uuid

import pytest

from tests.jobs import IMPORT_PATH, NO_RESTART, PATIENCE, wait_until
from tests.kubernetes.manifests import need
from tests.kubernetes.pods import Pod, ip
from tests.support import Outcome

ADDRESSES = {"a": "192.0.2.1", "b": "192.0.2.2"}
_ENDED = ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "PREEMPTED", "NODE_FAIL")
CONFIG = """
ClusterName=tests
SlurmctldHost={host}({a})
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
SlurmdLogFile={folder}/slurmd-%n.log
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
MessageTimeout=60
KillWait=120
KillOnBadExit=1
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
GresTypes=gpu
NodeName=a NodeAddr={a} CPUs=4 Gres=gpu:2
NodeName=b NodeAddr={b} CPUs=4
PartitionName=patient Nodes=a,b Default=YES GraceTime=600
PartitionName=sudden Nodes=a,b
PartitionName=urgent Nodes=a,b PriorityTier=2 PreemptMode=OFF
"""


class Slurm:
    def __init__(self, folder, stack):
        need("ip", "ss", "nsenter", "unshare", "tini", "munged", "mungekey", "slurmctld", "slurmd", "sbatch")
        if os.geteuid() != 0:
            pytest.skip("needs root, to make namespaces")
        self._folder, self._stack = folder, stack
        self._networks = {node: f"tfbert-{uuid.uuid4().hex[:8]}-{node}" for node in ADDRESSES}
        try:
            self._make_networks()
        except subprocess.CalledProcessError as error:
            pytest.skip(f"needs the right to make namespaces: {error.stderr.decode().strip()}")
        self.home = folder / "home"
        self._own = {"SLURM_CONF": str(folder / "slurm.conf"), "HOME": str(self.home)}
        host = socket.gethostname().partition(".")[0]
        (folder / "slurm.conf").write_text(CONFIG.format(folder=folder, host=host, **ADDRESSES))
        (folder / "gres.conf").write_text("NodeName=a Name=gpu File=/dev/full,/dev/zero\n")  # Stand-ins.
        self._start_daemons()

    def _make_networks(self):
        for name in self._networks.values():
            ip(f"netns add {name}")
            self._stack.callback(ip, f"netns delete {name}")
        ip("-n {a} link add name eth0 type veth peer name eth0 netns {b}".format(**self._networks))
        for node, name in self._networks.items():
            for step in (f"address add {ADDRESSES[node]}/24 dev eth0", "link set eth0 up", "link set lo up"):
                ip(f"-n {name} {step}")

    def _start_daemons(self):
        folder = self._folder
        subprocess.run(["mungekey", "--keyfile", folder / "munge.key"], check=True)
        paths = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed")]
        self._start("a", "munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *paths)
        wait_until((folder / "munge.socket").exists)
        daemons = [self._start("a", "slurmctld", "-D")]
        daemons += [self._start(node, "slurmd", "-D", "-N", node) for node in ADDRESSES]

        def is_up():
            assert all(daemon.running for daemon in daemons), "".join(daemon.log for daemon in daemons)
            return set(self.run("sinfo", "--noheader", "--format=%t").out.split()) == {"idle"}

        wait_until(is_up, pause=0.2)

    def _start(self, node, *command):
        alone = ["unshare", "--pid", "--mount-proc", "--kill-child", "tini", "--"]
        log = self._folder / f"{command[0]}-{node}.out"
        daemon = Pod([*self._on(node), *alone, *command], log)
        self._stack.callback(daemon.remove)
        return daemon

    def _on(self, node):
        variables = (f"{name}={value}" for name, value in (self._own | IMPORT_PATH | NO_RESTART).items())
        return ["nsenter", f"--net=/run/netns/{self._networks[node]}", "env", *variables]

    def run(self, *command, given="", **variables):
        """Runs a command on node a, outside any job of a Slurm that the tests themselves may run under."""
        outer = {name: value for name, value in os.environ.items() if not name.startswith(("SLURM", "SBATCH"))}
        done = subprocess.run(
            [*self._on("a"), *map(str, command)],
            input=os.fsencode(given),
            env=outer | variables,
            capture_output=True,
            timeout=PATIENCE,
        )
        return Outcome(done.returncode, os.fsdecode(done.stdout), os.fsdecode(done.stderr))

    def submit(self, script, folder, *flags, **variables):
        outcome = self.run("sbatch", "--parsable", "--chdir", folder, *flags, given=script, **variables)
        assert outcome.code == 0, outcome.err
        return BatchJob(self, outcome.out.strip(), folder)


class BatchJob:
    def __init__(self, slurm, number, folder):
        self._slurm, self.number, self._log = slurm, number, folder / f"slurm-{number}.out"

    @property
    def log(self):
        return self._log.read_text(errors="replace") if self._log.exists() else ""

    def field(self, name):
        return self._slurm.run("squeue", "-h", "-t", "all", "-j", self.number, "-O", f"{name}:200").out.strip()

    def update(self, setting):
        outcome = self._slurm.run("scontrol", "update", f"JobId={self.number}", setting)
        assert outcome.code == 0, outcome.err

    def wait_for(self, text, count=1):
        wait_until(lambda: self.log.count(text) >= count or self._has_ended(), lambda: self.log, pause=0.2)
        assert self.log.count(text) >= count, self.log
        return self

    def _has_ended(self):
        return self.field("State") in _ENDED

    def settled(self):
        """Its state once this attempt is over, which is PENDING after a requeue."""
        states = []

        def is_over():
            states.append(self.field("State"))
            return states[-1] in ("PENDING", *_ENDED)

        wait_until(is_over, lambda: self.log, pause=0.2)
        return states[-1]

    def start_again(self):
        """Slurm would wait for two minutes. A start within a second of the last attempt would be refused."""
        self.update("StartTime=now+2")
