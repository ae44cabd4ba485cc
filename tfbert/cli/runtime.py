"""Starts TensorFlow quietly, joins the job, and prints results."""

import json
import logging
import os
import sys
from collections.abc import Sequence
from typing import Any

import click

from tfbert import console, resources
from tfbert.cli.quiet_import import hush_tensorflow
from tfbert.config import JobSettings
from tfbert.distributed import Communicator, connect, launcher
from tfbert.errors import UserError

HUGE_PAGES = "glibc.malloc.hugetlb=1"
# Keras imports those that it finds, which doubles the time of the import. No command gives it their objects.
OPTIONAL_FOR_KERAS = ("matplotlib", "pandas", "scipy", "sklearn")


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
    if os.environ["TF_CPP_MIN_LOG_LEVEL"] == "3":  # Also in ranks, which have it from the process that started them.
        hush_tensorflow(hidden)


def restart_with_huge_pages() -> None:
    """Replaces this process with the same command, in which malloc asks Linux for huge pages.

    XLA's products take scratch memory from malloc in every step, and would pay for it page by page. glibc reads its
    settings only as a process starts. Setting GLIBC_TUNABLES yourself, even to nothing, leaves the process as it is.
    """
    main = sys.modules["__main__"]
    is_ours = os.path.basename(sys.argv[0]) == "tfbert" or getattr(main.__spec__, "name", "") == "tfbert.__main__"
    settings = {"GLIBC_TUNABLES": HUGE_PAGES, "TFBERT_RESTARTED": "1"}  # glibc hides its own from a privileged Python.
    if sys.platform == "linux" and is_ours and not settings.keys() & os.environ.keys():
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | settings)


def start_workers(job: JobSettings) -> None:
    """With --workers, this process only runs the same command as each rank, and ends when they have."""
    if (exit_code := run_as_workers(job, click.get_current_context().obj)) is not None:
        raise SystemExit(exit_code)


def run_as_workers(job: JobSettings, arguments: Sequence[str]) -> int | None:
    """The exit code of the ranks that --workers calls for. None if this process is to do the work."""
    launched = launcher.launched_as()
    count = launched[1] if launched else launcher.tf_config_workers()
    if job.workers and count and job.workers != count:
        raise UserError(f"--workers is {job.workers}, but {count} ranks have been launched already. Leave it out.")
    if count or not job.workers or job.workers == 1:
        return None
    from tfbert.distributed.workers import run_workers

    return run_workers([sys.executable, "-m", "tfbert", *arguments], job.workers, job.comm_backend)


def join_job(job: JobSettings) -> Communicator:
    start_workers(job)
    ranks = connect(job.comm_backend, job.peer_timeout, job.compress_allreduce)
    if ranks.size == 1:  # It was told to work alone, so it speaks for itself.
        os.environ.pop("TF_CONFIG", None)
    console.show_messages(ranks.rank == 0)
    return ranks


def print_json(result: Any) -> None:
    """One line on standard output. Text stays readable where the stream can carry it."""
    readable = json.dumps(result, ensure_ascii=False)
    fits = readable.encode(sys.stdout.encoding or "ascii", "replace") == readable.encode("utf-8", "surrogatepass")
    print(readable if fits and not console.CONTROL_CODES.search(readable) else json.dumps(result), flush=True)
