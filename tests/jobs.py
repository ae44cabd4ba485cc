"""Jobs that run in the background while a test does something to them."""

import contextlib
import functools
import os
import tempfile
import time
from pathlib import Path

import psutil

from tests.forking import Forked, detach
from tests.ranks import rank_of
from tests.runs import steps_logged
from tests.support import ROOT, Outcome, horovodrun

PATIENCE = 900  # Seconds after which a job counts as hung.
EAGERLY = {"EAGERLY": "1"}  # For jobs of a few steps, as `without_graphs` is for this process.
NO_RESTART = {"GLIBC_TUNABLES": ""}  # A restart for huge pages would import TensorFlow again.
IMPORT_PATH = {"PYTHONPATH": str(ROOT)}  # For the ranks of horovodrun, wherever the job is started.


def two_ranks(launcher, *command, fault="none"):
    """The arguments for a Job. `launcher` is a controller of horovodrun's, or a back end for --workers."""
    program = ["-m", "tests.unruly", fault, *command]
    if launcher in ("gloo", "mpi"):
        return [*horovodrun(launcher), *program]
    if launcher == "horovod":
        horovodrun()
    return [*program, "--workers", 2, "--comm-backend", launcher]


def run_job(arguments, run=None, environment=None):
    with Job(arguments, run, environment) as job:
        return job.outcome()


class Job(contextlib.AbstractContextManager):
    """Takes arguments for Python, and a folder for --output. On leaving, whatever is left of the job is killed."""

    def __init__(self, arguments, run=None, environment=None):
        self.run, self._seen, self._forks_its_ranks = run, set(), "--workers" in arguments
        self._folder = tempfile.TemporaryDirectory()
        self._out, self._err = (Path(self._folder.name, name) for name in ("out", "err"))
        self._out.touch()
        self._err.touch()
        self.process = Forked(
            [*arguments, "--output", run] if run else arguments,
            os.environ | NO_RESTART | IMPORT_PATH | (environment or {}),
            functools.partial(detach, self._out, self._err),
        )
        self._top = psutil.Process(self.process.pid)

    def __exit__(self, *_):
        for process in (processes := [*self.descendants(), self._top]):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        wait_until(lambda: not any(map(is_alive, processes)))
        self._folder.cleanup()

    def children(self):
        return sorted(self._top.children(), key=_age)

    def descendants(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            self._seen.update(self._top.children(recursive=True))
        return sorted(filter(is_alive, self._seen), key=_age)

    def ranks(self):
        """The live ranks, by the rank that they were started as, or in an elastic job by their host."""
        found, descendants = {}, self.descendants()
        if self._forks_its_ranks:  # The system shows a forked process with its parent's variables.
            return dict(enumerate(self.children()))
        for process in descendants:
            with contextlib.suppress(psutil.NoSuchProcess):
                variables = process.environ()
                if (rank := rank_of(variables)) is not None:
                    found[variables["HOROVOD_HOSTNAME"] if "HOROVOD_ELASTIC" in variables else rank] = process
        return found

    def addresses(self):
        """Of this job's sockets: those on which its processes listen, and their ends of connections."""
        sockets = []
        for process in (self._top, *self.descendants()):
            with contextlib.suppress(psutil.NoSuchProcess):
                sockets += process.net_connections()
        return {found.laddr.ip for found in sockets}

    def text(self):
        return self._err.read_text(errors="replace")

    def wait_for(self, condition, pause=0.02):
        def holds():
            running, found = self.process.poll() is None, condition()
            assert found or running, self.text()
            return found

        wait_until(holds, self.text, pause)
        return self

    def wait_for_step(self, step):
        return self.wait_for(lambda: steps_logged(self.run) >= step)

    def outcome(self):
        def has_ended():
            return not self.descendants() and self.process.poll() is not None  # No rank is left behind.

        wait_until(has_ended, self.text, pause=0.1)
        return Outcome(self.process.poll(), self._out.read_text(errors="replace"), self.text())


def _age(process):
    return process.create_time(), process.pid


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def wait_until(condition, explain=str, pause=0.02):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, f"It hangs.\n{explain()}"
        time.sleep(pause)
