"""A training run of any task: resolve, prepare, plan, train, save. The same call again resumes it."""

import collections
import contextlib
import gc
from typing import Any

import tensorflow as tf

from tfbert import files
from tfbert.config import TrainSettings
from tfbert.console import log, show_messages, showing_details
from tfbert.distributed import Communicator, connect
from tfbert.distributed.devices import require_sound_devices
from tfbert.errors import HostsChanged, PeerLost, TfbertError, UserError
from tfbert.remote_run import run_to_write
from tfbert.run_folder import RunFolder
from tfbert.tasks import Task
from tfbert.tf_internals import deterministic_ops, fix_arithmetic
from tfbert.workflows import describing, trained_rows
from tfbert.workflows.fitting import fit, memory_advice
from tfbert.workflows.leakage import LISTS_ALL_ROWS, Trained, find_trained, without_trained_rows
from tfbert.workflows.lengthening import lengthen_if_asked
from tfbert.workflows.planning import plan_run
from tfbert.workflows.preflight import check_urls
from tfbert.workflows.prepare import prepare_on_ranks
from tfbert.workflows.probing import check_folders
from tfbert.workflows.resolving import resolve
from tfbert.workflows.saving import final_scores, save

_FAILURES_WITHOUT_PROGRESS = 5  # After so many, the cause is no passing one, and an elastic job ends.


def train(task: Task, settings: TrainSettings, ranks: Communicator | None = None) -> dict[str, Any] | None:
    """Trains, or goes on training. Returns the final scores, where there is held-out data.

    Settings that were not given take the task's defaults. Without `ranks`, it joins the job that a launcher has
    started, if any. Afterwards, `task.head` is that of the model.
    """
    settings.require_start()
    check_urls(settings)
    if settings.compute.deterministic:
        fix_arithmetic()
    if ranks is None:
        job = settings.compute
        ranks = connect(job.comm_backend, job.peer_timeout, job.compress_allreduce)
        if job.workers not in (None, ranks.size):
            raise UserError(f"Only the commands start workers. Start this script with `horovodrun -np {job.workers}`.")
    settings = settings._replace(data=settings.data.for_run(settings.run.output))
    folder, failures = run_to_write(settings.run.output), collections.Counter[tuple[int, ...]]()
    lock_seconds = 0.0
    while True:
        try:
            with showing_details(settings.run.verbose):
                return _attempt(task, settings, ranks, folder, lock_seconds)
        except HostsChanged:
            pass
        except PeerLost as error:
            failures[saved := folder.saved_steps()] += 1
            if not ranks.elastic or failures[saved] >= _FAILURES_WITHOUT_PROGRESS:
                raise
            log.warning(error)
        # An elastic job resumes as any other would, only without ending its processes.
        before, was_first = ranks.size, ranks.rank == 0
        gc.collect()  # The next trainer needs the last one's memory.
        ranks.regroup()
        lock_seconds = settings.compute.peer_timeout  # A file server takes time to free a lost rank's lock.
        if was_first != (ranks.rank == 0):
            show_messages(ranks.rank == 0)
        log.info(f"The job had {before} worker(s), and now has {ranks.size}.")


def _attempt(
    task: Task, settings: TrainSettings, ranks: Communicator, folder: RunFolder, lock_seconds: float
) -> dict[str, Any] | None:
    """Every rank goes through every stage, and rank 0 alone touches the run folder."""
    try:
        if ranks.elastic:
            require_sound_devices(ranks)
        ranks.on_rank_zero(lambda: folder.claim(lock_seconds), patient=True)
        check_folders(ranks, folder.path, files.cache_folder(settings.data.cache_dir))
        request = resolve(task, settings, ranks, folder)
        data = prepare_on_ranks(request, ranks)
        with ranks.together(patient=True):
            trained = find_trained(request, data, folder) if ranks.rank == 0 else Trained()
        data = without_trained_rows(data, trained, ranks)
        run, tuned = plan_run(request, data, ranks), dict[str, Any]()
        details = describing.run_details(run.data, run.settings, ranks.size, run.steps)
        details |= {"task_defaults": request.defaults, "starting_commit": request.start.commit}
        details[LISTS_ALL_ROWS] = trained.is_complete
        ranks.on_rank_zero(lambda: lengthen_if_asked(run, folder), patient=True)
        if ranks.on_rank_zero(
            lambda: folder.begin(run.identity, details, trained_rows.as_file(trained.hashes)), patient=True
        ):
            log.info(f"This run has finished. Its model is in {folder.model}")
        else:
            with deterministic_ops() if settings.compute.deterministic else contextlib.nullcontext():
                fitted = fit(run, ranks, folder)
            tuned = ranks.on_rank_zero(lambda: save(run, fitted, folder), patient=True)
        of_this_run = ("settings", "fresh_weights", "begun_store", "rules")
        learnt = {name: value for name, value in vars(data.task).items() if name not in of_this_run}
        vars(task).update(learnt, head=data.task.head | tuned)  # For the caller, who may go on to use the task.
        return ranks.on_rank_zero(lambda: final_scores(data, folder))
    except tf.errors.ResourceExhaustedError as error:
        raise TfbertError(f"A micro-batch does not fit in memory. {memory_advice(settings)}") from error
    finally:
        folder.release()
