"""Starts TensorFlow quietly, joins the job, and prints results."""

import json
import logging
import os
import sys
from collections.abc import Sequence
from typing import Any

import click

from tfbert import console, resources
from tfbert.cli.quiet_import import wrap_tensorflow_import
from tfbert.config import ComputeSettings, JobSettings
from tfbert.distributed import Communicator, connect, launcher
from tfbert.errors import UserError

# Keras and TensorFlow import those that they find, which doubles the time. No command gives them their objects.
OPTIONAL_FOR_KERAS = ("IPython", "PIL", "h5py", "huggingface_hub", "jax", "matplotlib", "pandas", "scipy", "sklearn")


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


def connect_for(job: JobSettings) -> Communicator:
    if isinstance(job, ComputeSettings) and job.deterministic:
        from tfbert.tf_internals import fix_arithmetic

        fix_arithmetic()
    return connect(job.comm_backend, job.peer_timeout, job.compress_allreduce)


def join_job(job: JobSettings) -> Communicator:
    start_workers(job)
    ranks = connect_for(job)
    if ranks.size == 1:  # It was told to work alone, so it speaks for itself.
        os.environ.pop("TF_CONFIG", None)
    console.show_messages(ranks.rank == 0)
    return ranks


def print_json(result: Any) -> None:
    """One line on standard output. Text stays readable where the stream can carry it."""
    readable = json.dumps(result, ensure_ascii=False)
    fits = readable.encode(sys.stdout.encoding or "ascii", "replace") == readable.encode("utf-8", "surrogatepass")
    print(readable if fits and not console.CONTROL_CODES.search(readable) else json.dumps(result), flush=True)
