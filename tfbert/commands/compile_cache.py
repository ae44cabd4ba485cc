"""Keeps what XLA compiles on disk, so that a run's next start need not compile it again."""

import atexit
import contextlib
import glob
import importlib.metadata
import os
import platform
import re
import sys
import tempfile
import time
from pathlib import Path

from google.protobuf import empty_pb2, message, unknown_fields

from tfbert import files, resources, urls
from tfbert.config import TrainSettings
from tfbert.distributed import launcher

_FLAG = "--tf_xla_persistent_cache_directory"
_KEPT_FOR = 30 * 24 * 3600  # Seconds.
_MACHINE_CODE = 3  # The number of an entry's last field.
_HARDWARE = ("/proc/cpuinfo", "/proc/driver/nvidia/version", "/proc/driver/nvidia/gpus/*/information")
_DECISIVE_LINES = re.compile(r"^(?:model name|flags|Features|Model|NVRM version)\s*:.*", re.MULTILINE)
_DECISIVE_VARIABLES = ("XLA_FLAGS", "TF_NUM_INTRAOP_THREADS", "HOROVOD_LOCAL_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE")


def use_compile_cache(settings: TrainSettings) -> None:
    """Call before importing TensorFlow. It does nothing where the cache cannot be written, or has been set already."""
    if "tensorflow" in sys.modules or _FLAG in (flags := os.environ.get("TF_XLA_FLAGS", "")):
        return
    cache = files.cache_folder(settings.data.cache_dir)
    root = (urls.local_cache() if urls.url_of(cache) else cache).absolute() / "xla"
    folder = root / files.digest([*_machine(), settings.compute.deterministic])[:16]
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        _remove_old(root)
        _remove_damaged(folder)
        atexit.register(_note_checksums, folder)
        quoted = re.sub(r'["\\]', r"\\\g<0>", str(folder))
        os.environ["TF_XLA_FLAGS"] = f'{flags} {_FLAG}="{quoted}"'.strip()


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
    """TensorFlow would fail on such an entry, or run it. One that is missing is compiled again."""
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
    """Of the entries that have none yet, unless a loss of power has cut them short."""
    for entry in folder.glob("*.pb"):
        with contextlib.suppress(OSError, message.DecodeError):
            if not _checksum_of(entry).exists():
                fields = unknown_fields.UnknownFieldSet(empty_pb2.Empty.FromString(entry.read_bytes()))
                if any(field.field_number == _MACHINE_CODE for field in fields):
                    files.write_text(_checksum_of(entry), files.file_digest(entry))
