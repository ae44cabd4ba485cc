"""Readies a process for a command: a quick and quiet import of TensorFlow, XLA's cache on disk, and its job."""

import atexit
import contextlib
import gc
import glob
import importlib.metadata
import logging
import os
import platform
import re
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from google.protobuf import empty_pb2, message, unknown_fields

from tfbert import files, resources, urls
from tfbert.config import ComputeSettings, JobSettings, TrainSettings
from tfbert.distributed import Communicator, connect, launcher
from tfbert.errors import UserError

# Keras and TensorFlow import those that they find, which doubles the time. No command gives them their objects.
OPTIONAL_FOR_KERAS = ("IPython", "PIL", "h5py", "huggingface_hub", "jax", "matplotlib", "pandas", "scipy", "sklearn")
_CHATTER = re.compile(rb"I0000 |WARNING: All log messages before absl::InitializeLog")
_FLAG = "--tf_xla_persistent_cache_directory"
_VECTOR_WIDTH = "--xla_cpu_prefer_vector_width"
_KEPT_FOR = 30 * 24 * 3600  # Seconds.
_MACHINE_CODE = 3  # The number of an entry's last field.
_HARDWARE = ("/proc/cpuinfo", "/proc/driver/nvidia/version", "/proc/driver/nvidia/gpus/*/information")
_DECISIVE_LINES = re.compile(r"^(?:model name|flags|Features|Model|NVRM version)\s*:.*", re.MULTILINE)
_DECISIVE_VARIABLES = (
    "XLA_FLAGS",
    "TF_NUM_INTRAOP_THREADS",
    "HOROVOD_LOCAL_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "SLURM_CPUS_PER_TASK",
    "SLURM_STEP_TASKS_PER_NODE",
)


def prepare_for_tensorflow(hidden: Sequence[str] = ()) -> None:
    """Quiets TensorFlow, so call it before the import.

    Setting TF_CPP_MIN_LOG_LEVEL yourself brings its messages back.
    """
    os.environ["KERAS_BACKEND"] = "tensorflow"
    tune_tensorflow()
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    if "TF_CPP_MIN_LOG_LEVEL" not in os.environ:
        os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
        for name in ("tensorflow", "absl"):
            logging.getLogger(name).addFilter(lambda record: record.levelno >= logging.ERROR)
    # Ranks have the level from the process that started them.
    wrap_tensorflow_import(hidden, quiet=os.environ["TF_CPP_MIN_LOG_LEVEL"] == "3")


def tune_tensorflow() -> None:
    """Says how TensorFlow takes memory, and how XLA compiles. They read this when the first op runs."""
    # malloc hands each step's large buffers back to the kernel, and the next step pays for their pages again.
    # TensorFlow's pooling allocator keeps them, but would stop at 64 GB unless told what the machine has.
    os.environ.setdefault("TF_CPU_ALLOCATOR_USE_BFC", "true")
    os.environ.setdefault("TF_CPU_BFC_MEM_LIMIT_IN_MB", str(resources.usable_memory() // 2**20))
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")  # Else it takes nearly all of every GPU at once.
    flags = os.environ.get("XLA_FLAGS", "")
    if _VECTOR_WIDTH not in flags:  # Or else it leaves half of AVX-512's registers empty.
        os.environ["XLA_FLAGS"] = f"{flags} {_VECTOR_WIDTH}=512".strip()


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


@contextlib.contextmanager
def compile_cache(settings: TrainSettings) -> Iterator[None]:
    """Has XLA keep its compiled programs on disk for the rest of the process, if TensorFlow starts within it.

    It does nothing where the cache cannot be written, or has been set already. Processes that are started later do
    not inherit the folder, which suits only this one's threads.
    """
    flags = os.environ.get("TF_XLA_FLAGS", "")
    folder = None if _FLAG in flags or _has_tensorflow_started() else _cache_folder(settings)
    if not folder:
        yield
        return
    quoted = re.sub(r'["\\]', r"\\\g<0>", str(folder))
    os.environ["TF_XLA_FLAGS"] = f'{flags} {_FLAG}="{quoted}"'.strip()
    try:
        yield
    finally:
        os.environ["TF_XLA_FLAGS"] = flags


def _has_tensorflow_started() -> bool:
    if "tensorflow" not in sys.modules:
        return False
    from tfbert.tf_internals import has_started

    return has_started()


def _cache_folder(settings: TrainSettings) -> Path | None:
    """The folder for this machine, cleared of old and damaged entries, or None if it cannot be written."""
    cache = files.cache_folder(settings.data.cache_dir)
    root = (urls.local_cache() if urls.url_of(cache) else cache).absolute() / "xla"
    folder = root / files.digest([*_machine(), settings.compute.deterministic])[:16]
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        _remove_old(root)
        _remove_damaged(folder)
        atexit.register(_note_checksums, folder)
        return folder
    return None


def _machine() -> list[object]:
    """All that decides the machine code, besides the graph. XLA itself would load that of another processor."""
    described = (Path(path).read_text() for pattern in _HARDWARE for path in glob.glob(pattern))
    hardware = sorted({line for text in described for line in _DECISIVE_LINES.findall(text)})
    ranks = (launcher.launched_as() or (0, launcher.tf_config_workers()))[1]
    threads = [resources.visible_cores(), resources.cpu_quota(), ranks]
    library = importlib.metadata.version("tensorflow")
    return [platform.machine(), hardware, threads, library, *map(os.environ.get, _DECISIVE_VARIABLES)]


def _remove_old(root: Path) -> None:
    for path in root.glob("*/*"):
        with contextlib.suppress(FileNotFoundError):  # Another rank has been quicker.
            if time.time() - path.stat().st_mtime > _KEPT_FOR:
                path.unlink()


def _remove_damaged(folder: Path) -> None:
    """Deletes the cache's damaged entries, which TensorFlow would fail on, or run.

    One that is missing is compiled again.
    """
    _note_checksums(folder)  # A process that was killed has left its entries without.
    for entry in folder.glob("*.pb"):
        if not _is_sound(entry):
            entry.unlink(missing_ok=True)
            _checksum_of(entry).unlink(missing_ok=True)


def _checksum_of(entry: Path) -> Path:
    return entry.with_suffix(".sha256")


def _is_sound(entry: Path) -> bool:
    try:
        return _checksum_of(entry).read_bytes() == files.file_digest(entry).encode()
    except OSError:
        return False


def _note_checksums(folder: Path) -> None:
    """Records the checksums of the entries that have none yet, unless a loss of power has cut them short."""
    for entry in folder.glob("*.pb"):
        with contextlib.suppress(OSError, message.DecodeError):
            if not _checksum_of(entry).exists():
                fields = unknown_fields.UnknownFieldSet(empty_pb2.Empty.FromString(entry.read_bytes()))
                if any(field.field_number == _MACHINE_CODE for field in fields):
                    files.write_text(_checksum_of(entry), files.file_digest(entry))
