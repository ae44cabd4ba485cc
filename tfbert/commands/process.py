"""Readies a process for a command: TensorFlow's import, made quick and quiet, and the job of which it is a rank."""

import contextlib
import gc
import logging
import os
import re
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from tfbert import resources
from tfbert.config import ComputeSettings, JobSettings
from tfbert.distributed import Communicator, connect, launcher
from tfbert.errors import UserError

# Keras and TensorFlow import those that they find, which doubles the time. No command gives them their objects.
OPTIONAL_FOR_KERAS = ("IPython", "PIL", "h5py", "huggingface_hub", "jax", "matplotlib", "pandas", "scipy", "sklearn")
_CHATTER = re.compile(rb"I0000 |WARNING: All log messages before absl::InitializeLog")


def prepare_for_tensorflow(hidden: Sequence[str] = ()) -> None:
    """Call before importing TensorFlow. Setting TF_CPP_MIN_LOG_LEVEL yourself brings its messages back."""
    os.environ["KERAS_BACKEND"] = "tensorflow"
    # malloc hands each step's large buffers back to the kernel, and the next step pays for their pages again.
    # TensorFlow's pooling allocator keeps them, but would stop at 64 GB unless told what the machine has.
    os.environ.setdefault("TF_CPU_ALLOCATOR_USE_BFC", "true")
    os.environ.setdefault("TF_CPU_BFC_MEM_LIMIT_IN_MB", str(resources.usable_memory() // 2**20))
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    if "TF_CPP_MIN_LOG_LEVEL" not in os.environ:
        os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
        for name in ("tensorflow", "absl"):
            logging.getLogger(name).addFilter(lambda record: record.levelno >= logging.ERROR)
    # Ranks have the level from the process that started them.
    wrap_tensorflow_import(hidden, quiet=os.environ["TF_CPP_MIN_LOG_LEVEL"] == "3")


class WorkersEnded(Exception):
    """This process has only started the ranks that --workers calls for, and they have ended."""

    def __init__(self, exit_code: int) -> None:
        self.exit_code = exit_code


def start_workers(job: JobSettings, arguments: Sequence[str]) -> None:
    """With --workers, runs `tfbert ARGUMENTS` as each rank and raises WorkersEnded. A rank itself just goes on."""
    launched = launcher.launched_as()
    count = launched[1] if launched else launcher.tf_config_workers()
    if job.workers and count and job.workers != count:
        raise UserError(f"--workers is {job.workers}, but {count} ranks have been launched already. Leave it out.")
    if count or not job.workers or job.workers == 1:
        return
    from tfbert.distributed.workers import run_workers

    raise WorkersEnded(run_workers([sys.executable, "-m", "tfbert", *arguments], job.workers, job.comm_backend))


def connect_for(job: JobSettings) -> Communicator:
    if isinstance(job, ComputeSettings) and job.deterministic:
        from tfbert.tf_internals import fix_arithmetic

        fix_arithmetic()
    return connect(job.comm_backend, job.peer_timeout, job.compress_allreduce)


def wrap_tensorflow_import(hidden: Sequence[str], quiet: bool) -> None:
    """Changes TensorFlow's import, whenever that comes.

    Its libraries chat as they load, before they read TF_CPP_MIN_LOG_LEVEL. If `quiet`, only warnings and errors show.

    The `hidden` packages cannot be imported meanwhile. With any, garbage collection pauses too.
    """
    if "tensorflow" not in sys.modules:
        sys.meta_path.insert(0, _Finder(hidden, quiet and hasattr(os, "memfd_create") and bool(sys.__stderr__)))


class _Finder:
    def __init__(self, hidden: Sequence[str], quiet: bool) -> None:
        self._hidden = hidden
        self._quiet = quiet

    def find_spec(self, name: str, path: Any = None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name) if name == "tensorflow" else None
        if spec and spec.loader:
            load = _hiding(self._hidden)(spec.loader.exec_module)
            spec.loader.exec_module = _sifting_stderr()(load) if self._quiet else load  # type: ignore[method-assign]
        return spec


@contextlib.contextmanager
def _hiding(packages: Sequence[str]) -> Iterator[None]:
    absent: dict[str, Any] = {name: None for name in packages if name not in sys.modules}
    sys.modules.update(absent)
    pauses = bool(packages) and gc.isenabled()  # Each collection would go through all that has been imported.
    if pauses:
        gc.disable()
    try:
        yield
    finally:
        for name in absent:
            del sys.modules[name]
        if pauses:
            gc.freeze()
            gc.enable()


@contextlib.contextmanager
def _sifting_stderr() -> Iterator[None]:
    with open(os.dup(2), "wb", buffering=0) as real, open(os.memfd_create("stderr"), "w+b") as held:
        os.dup2(held.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(real.fileno(), 2)
            held.seek(0)
            with contextlib.suppress(OSError):
                real.writelines(line for line in held if not _CHATTER.match(line))
