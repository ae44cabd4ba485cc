"""Builds Horovod's last release for the installed TensorFlow, and caches the wheel."""

import collections
import importlib.metadata
import importlib.util
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path

from filelock import FileLock

from tfbert import files, urls
from tfbert.console import Progress, log
from tfbert.distributed.horovod_edits import REVISION, edit_source
from tfbert.errors import TfbertError, UserError
from tfbert.resources import usable_cores

VERSION = "0.28.1"
SHA256 = "92a43f5a94c43907a56805bad15f19700c62ffc83b7ca483f9e104e229f67ef0"

_PIP = [sys.executable, "-m", "pip"]
_REQUIREMENTS = ["cloudpickle", "psutil", "pyyaml", "packaging"]
COMPILER_HINT = "`apt-get install g++ make` on Debian or Ubuntu, `dnf install gcc-c++ make` on Fedora or RHEL"
_MPI_HINT = "`apt-get install libopenmpi-dev openmpi-bin` on Debian or Ubuntu"


def installed_version() -> str | None:
    try:
        return importlib.metadata.version("horovod")
    except importlib.metadata.PackageNotFoundError:
        return None


def mpi_found() -> bool:
    if not (shutil.which("mpicxx") and shutil.which("mpirun")):
        return False
    # Debian's openmpi-bin has both commands, but not the headers.
    trial = subprocess.run(["mpicxx", "-E", "-x", "c++", "-"], input=b"#include <mpi.h>\n", capture_output=True)
    return trial.returncode == 0


def missing_build_tools() -> list[str]:
    compiler = os.environ.get("CXX", "c++").split() or ["c++"]
    tools = {"a C++ compiler": compiler[0], "make": "make"}
    return [name for name, command in tools.items() if not shutil.which(command)]


def build_label(mpi: bool, nccl: bool = False) -> str:
    """The wheel's local version, which records what it was built for."""
    gpus = f".nccl.cuda{cuda_major()}" if nccl else ""
    return f"tf{importlib.metadata.version('tensorflow')}.{'mpi' if mpi else 'gloo'}{gpus}.r{REVISION}"


def install(mpi: bool | None = None, source: Path | None = None, force: bool = False, nccl: bool | None = None) -> str:
    """Installs Horovod into this environment and returns its version.

    Args:
        mpi: Whether to build MPI support besides Gloo. None builds it where MPI is found.
        source: A copy of the source distribution, for machines that reach no package index.
        force: Build again even if a wheel is cached or installed.
        nccl: Whether GPUs communicate through NCCL. None does as the installed build does.
    """
    if mpi and not mpi_found():
        raise UserError(f"--mpi needs mpicxx, mpirun and mpi.h. Install MPI ({_MPI_HINT}), or leave --mpi out.")
    mpi = mpi_found() if mpi is None else mpi
    installed = installed_version() or ""
    # Unless NCCL is asked for, a build with it will do, also where the CUDA toolkit is gone by now.
    compared = re.sub(r"\.nccl\.cuda\d+", "", installed) if nccl is None else installed
    if compared == f"{VERSION}+{build_label(mpi, bool(nccl))}" and not force:
        log.info("Horovod is already installed.")
        return installed
    nccl = ".nccl." in installed if nccl is None else nccl
    label = build_label(mpi, nccl)
    if importlib.util.find_spec("pip") is None:
        raise UserError(f"This environment has no pip. Run `{sys.executable} -m ensurepip` and try again.")

    folder = urls.local_cache() / "horovod" / f"{sysconfig.get_config_var('SOABI')}-{label}"
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if force or not any(folder.glob("*.whl")):
            files.remove_partials(folder.parent, folder.name)
            _build(folder, mpi, nccl, source)
        wheel = next(folder.glob("*.whl"))
        log.info(f"Installing {wheel}")
        _pip("install Horovod's requirements", "install", *_REQUIREMENTS)
        _pip("install Horovod", "install", "--force-reinstall", "--no-deps", str(wheel))
    try:
        command = [sys.executable, "-c", "import horovod.tensorflow"]
        _run("load the Horovod that was built", command, os.environ | {"LD_BIND_NOW": "1"})  # Resolves every symbol.
    except TfbertError:
        subprocess.run([*_PIP, "uninstall", "-qy", "horovod"])  # Lest it count as installed.
        raise
    return f"{VERSION}+{label}"


def verify(archive: Path) -> None:
    """Refuses any archive but the published source distribution."""
    found = files.file_digest(archive)
    if found != SHA256:
        raise UserError(
            f"{archive} is not the published horovod-{VERSION}.tar.gz: its SHA-256 is {found}, not {SHA256}."
        )


def _build(folder: Path, mpi: bool, nccl: bool, source: Path | None) -> None:
    if missing := missing_build_tools():
        raise UserError(
            f"Building Horovod needs {' and '.join(missing)} ({COMPILER_HINT}). "
            "Until then, tfbert runs in one process, or in several with --workers."
        )
    if source:
        verify(source)
    with tempfile.TemporaryDirectory(prefix="tfbert-horovod-") as scratch:
        environment = _build_environment(mpi) | {"HOROVOD_LOCAL_VERSION": build_label(mpi, nccl)}
        if nccl:
            environment |= nccl_environment(Path(scratch))
            # Horovod asks the first nvcc on the PATH which GPUs to compile for, even if it compiles with another.
            environment["PATH"] = f"{find_nvcc().parent}{os.pathsep}{environment['PATH']}"
        parts = " and ".join(name for name, is_built in (("Gloo", True), ("MPI", mpi), ("NCCL", nccl)) if is_built)
        log.info(f"Building Horovod {VERSION} with {parts}. This takes a few minutes, once.")
        tools = ["setuptools>=70.1", *([] if shutil.which("cmake") else ["cmake"])]
        _pip("install the build tools", "install", *tools, *_REQUIREMENTS)
        with tarfile.open(source or _download(Path(scratch))) as archive:
            archive.extraction_filter = getattr(tarfile, "data_filter", None)  # Absent before Python 3.11.4.
            archive.extractall(scratch)
        root = Path(scratch) / f"horovod-{VERSION}"
        edit_source(root)
        with files.publishing(folder) as partial, Progress("Compiling", 100, interval=20) as progress:

            def show(line: str) -> None:
                if percent := re.match(r"\s*\[\s*(\d+)%\]", line):
                    progress.update(int(percent[1]))

            command = [*_PIP, "wheel", "-v", "--no-deps", "--no-build-isolation", "-w", str(partial), str(root)]
            _run("compile Horovod", command, environment, show)


def _download(folder: Path) -> Path:
    """Fetches through pip, which knows the user's index and checks the hash before it runs any of the code."""
    requirement = folder / "requirement.txt"
    requirement.write_text(f"horovod=={VERSION} --hash=sha256:{SHA256}\n")
    options = ["--no-deps", "--no-binary", "horovod", "--no-build-isolation", "--require-hashes"]
    _pip("download Horovod (--source takes a copy)", "download", *options, "-r", str(requirement), "-d", str(folder))
    archive = folder / f"horovod-{VERSION}.tar.gz"
    verify(archive)
    return archive


def _build_environment(mpi: bool) -> dict[str, str]:
    ours_to_set = ("HOROVOD_WITH", "HOROVOD_GPU")  # The wheel's label would not tell of other choices.
    environment = {name: value for name, value in os.environ.items() if not name.startswith(ours_to_set)}
    environment.setdefault("MAKEFLAGS", f"-j{min(usable_cores(), 16)}")
    return environment | {
        "HOROVOD_WITH_TENSORFLOW": "1",
        "HOROVOD_WITHOUT_PYTORCH": "1",
        "HOROVOD_WITHOUT_MXNET": "1",
        "HOROVOD_WITH_GLOO": "1",
        "HOROVOD_WITH_MPI" if mpi else "HOROVOD_WITHOUT_MPI": "1",
        "CMAKE_POLICY_VERSION_MINIMUM": "3.5",  # CMake 4 refuses the minimum that Gloo declares.
        # From gcc 13 on, other standard headers no longer pull these in.
        "CXXFLAGS": f"{os.environ.get('CXXFLAGS', '')} -include stdexcept -include string -include cstdint",
        "PATH": os.pathsep.join([os.environ.get("PATH", ""), sysconfig.get_path("scripts")]),  # For pip's CMake.
    }


def _pip(purpose: str, *arguments: str) -> None:
    _run(purpose, [*_PIP, *arguments])


def _run(
    purpose: str,
    command: list[str],
    environment: Mapping[str, str] | None = None,
    on_line: Callable[[str], None] | None = None,
) -> None:
    """Runs a command with its output in a transcript, whose last lines are the message if it fails."""
    transcript = urls.local_cache() / "horovod" / "last-command.log"
    tail: collections.deque[str] = collections.deque(maxlen=15)
    with (
        transcript.open("w") as file,
        subprocess.Popen(
            command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
        ) as process,
    ):
        for line in process.stdout or ():
            file.write(line)
            if not (tail and re.match(r"\s*g?make.*\*\*\*", tail[-1])):  # After make's first error comes only noise.
                tail.append(line[:300].rstrip())
            if on_line:
                on_line(line)
    if process.returncode:
        raise TfbertError(
            f"Could not {purpose}. The whole output is in {transcript}, and includes:\n" + "\n".join(tail)
        )


def find_nvcc() -> Path:
    homes = [os.environ.get(name) for name in ("HOROVOD_CUDA_HOME", "CUDA_HOME")]
    stated = next((f"{home}/bin" for home in homes if home), None)
    nvcc = shutil.which("nvcc", path=stated or f"{os.environ.get('PATH', '')}:/usr/local/cuda/bin")
    if not nvcc:
        raise UserError(
            f"--nccl needs the CUDA toolkit, and there is no nvcc {f'in {stated}' if stated else 'on the PATH'}. "
            "Install CUDA 12, and set CUDA_HOME to its folder."
        )
    return Path(nvcc).resolve()


def cuda_major() -> str:
    printed = subprocess.run([find_nvcc(), "--version"], capture_output=True, text=True).stdout
    release = re.search(r"release (\d+)\.", printed)
    if not release:
        raise UserError(f"{find_nvcc()} does not tell its version. Is the CUDA toolkit complete?")
    return release[1]


def nccl_environment(scratch: Path) -> dict[str, str]:
    """The variables for a build with NCCL: that of HOROVOD_NCCL_HOME, or TensorFlow's wheel, or the system's."""
    home = find_nvcc().parents[1]
    environment = {"HOROVOD_GPU_OPERATIONS": "NCCL", "HOROVOD_NCCL_LINK": "SHARED", "HOROVOD_CUDA_HOME": str(home)}
    if any(f"HOROVOD_NCCL_{name}" in os.environ for name in ("HOME", "INCLUDE", "LIB")):
        return environment
    spec = importlib.util.find_spec("nvidia")
    for folder in (Path(parent) / "nccl" for parent in (spec and spec.submodule_search_locations) or ()):
        library = folder / "lib/libnccl.so.2"
        if library.is_file():
            (scratch / "libnccl.so").symlink_to(library)  # The wheel lacks the name that a linker looks for.
            return environment | {"HOROVOD_NCCL_INCLUDE": str(folder / "include"), "HOROVOD_NCCL_LIB": str(scratch)}
    if not any((Path(prefix) / "include/nccl.h").is_file() for prefix in (home, "/usr", "/usr/local")):
        raise UserError("--nccl needs NCCL. `pip install 'tensorflow[and-cuda]'` brings it; or set HOROVOD_NCCL_HOME.")
    return environment
