"""Keeps what XLA compiles on disk, so that a run's next start need not compile it again."""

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

from google.protobuf import empty_pb2, message

from tfbert import files, resources, urls
from tfbert.config import TrainSettings
from tfbert.distributed import launcher

_FLAG = "--tf_xla_persistent_cache_directory"
_KEPT_FOR = 30 * 24 * 3600  # Seconds.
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
        _tidy(root, folder)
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


def _tidy(root: Path, folder: Path) -> None:
    """Removes old entries, and any that a loss of power has cut short, on which TensorFlow would fail."""
    stamp, now = folder / "checked", time.time()
    checked = stamp.stat().st_mtime if stamp.exists() else 0
    for entry in root.glob("*/*.pb"):
        with contextlib.suppress(FileNotFoundError):  # Another rank has been quicker.
            written = entry.stat().st_mtime
            if now - written > _KEPT_FOR or (entry.parent == folder and written >= checked and not _is_whole(entry)):
                entry.unlink()
    stamp.touch()


def _is_whole(entry: Path) -> bool:
    try:
        return empty_pb2.Empty().ParseFromString(entry.read_bytes()) > 0
    except message.DecodeError:
        return False
