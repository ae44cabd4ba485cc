"""Python processes that are forked with TensorFlow loaded, which spares each some ten seconds of importing.

They are processes like any other, with their own signals, files and TensorFlow runtime. Tests of what happens while
tfbert starts need a new interpreter instead: `tests.support.python`.
"""

import atexit
import contextlib
import gc
import multiprocessing
import os
import runpy
import signal
import sys
import traceback

from tests.ranks import trace_quickly

OURS = ["tfbert.cli.root", "tfbert.run.train", "tfbert.tasks.pretraining.task"]
multiprocessing.set_forkserver_preload(["tensorflow", "tensorflow_text", "chardet", *OURS])


class Forked:
    """Runs `python ARGUMENTS`, for a script or for `-m` and a module, and has the methods of a `subprocess.Popen`.

    Args:
        arguments: Those for Python.
        environment: All of the process's variables.
        first: Is called in the new process.
        method: "forkserver"; or "fork", in a process that has imported TensorFlow and has not used it.
    """

    def __init__(self, arguments, environment, first, method="forkserver"):
        given = [*map(str, arguments)], dict(environment), first
        self._process = multiprocessing.get_context(method).Process(target=_run, args=given)
        self._process.start()
        self.pid = self._process.pid

    def poll(self):
        return self._process.exitcode

    def wait(self):
        self._process.join()
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def detach(out, err):
    """Gives this process a process group, and files for its output."""
    os.setsid()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for descriptor, path in ((1, out), (2, err)):
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND), descriptor)


def _run(arguments, environment, first):
    gc.freeze()  # Each collection would go through all of TensorFlow, and so copy its pages.
    trace_quickly()
    keeps_its_allocator = environment.get("LD_PRELOAD", "") == os.environ.get("LD_PRELOAD", "")
    os.environ.clear()
    os.environ.update(environment)
    first()
    if not keeps_its_allocator:
        os.execv(sys.executable, [sys.executable, *arguments])
    try:
        if arguments[0] == "-m":
            sys.argv = arguments[1:]
            runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
        else:
            sys.argv = arguments
            runpy.run_path(arguments[0], run_name="__main__")
    except Exception:
        traceback.print_exc()  # Before the exit handlers, as Python has it.
        sys.exit(1)
    finally:
        atexit._run_exitfuncs()  # multiprocessing leaves them out, and Horovod shuts down in one.
