"""A training run of any task, from its settings to its saved model. The same call again resumes it."""

import collections
import contextlib
import functools
import gc
from typing import Any

import tensorflow as tf

from tfbert import files, writers
from tfbert.config import TrainSettings
from tfbert.console import log, show_messages, showing_details
from tfbert.distributed import Communicator, connect
from tfbert.distributed.devices import settle_devices
from tfbert.errors import HostsChanged, PeerLost, TfbertError, UserError
from tfbert.modeling import Card, save_model
from tfbert.remote_run import run_to_write
from tfbert.run.file_systems import check_folders
from tfbert.run.fit import Fitted, fit, memory_advice
from tfbert.run.phases import plan_phases
from tfbert.run.plan import Run
from tfbert.run.record import begin, model_card
from tfbert.run.request import Request, check_urls
from tfbert.run.resolve import resolve
from tfbert.run.verdict import UNSCORED
from tfbert.run_folder import RunFolder, is_score
from tfbert.tasks.base import Task
from tfbert.tf_internals import deterministic_ops, fix_arithmetic
from tfbert.tracking import tracking

_FAILURES_WITHOUT_PROGRESS = 5  # After so many, the cause is no passing one, and an elastic job ends.


def train(task: Task, settings: TrainSettings, ranks: Communicator | None = None) -> dict[str, Any] | None:
    """Trains, or goes on training. Returns the final scores, where there is held-out data.

    Settings that were not given take the task's defaults. Without `ranks`, it joins the job that a launcher has
    started, if any.
    """
    given = {name: value for group in (*settings, task.settings) for name, value in group.given.items()}
    request = Request({name: value for name, value in given.items() if value is not None})
    check_urls(request.settings())
    job = settings.compute
    if job.deterministic:
        fix_arithmetic()
    if ranks is None:
        ranks = connect(job.comm_backend, job.peer_timeout, job.compress_allreduce)
        if job.workers not in (None, ranks.size):
            raise UserError(f"Only the commands start workers. Start this script with `horovodrun -np {job.workers}`.")
    return train_on_ranks(task, request, ranks)


def train_on_ranks(task: Task, request: Request, ranks: Communicator) -> dict[str, Any] | None:
    """Runs the stages, and in an elastic job runs them again whenever its hosts have changed."""
    settings = request.settings()
    folder = run_to_write(settings.run.output)
    failures = collections.Counter[tuple[int, ...]]()  # By the checkpoints that the run had then.
    lock_seconds = 0.0
    while True:
        try:
            if ranks.elastic:
                settle_devices(ranks)
            with showing_details(settings.run.verbose), contextlib.ExitStack() as stack:
                stack.callback(folder.release)
                ranks.on_rank_zero(functools.partial(folder.claim, lock_seconds), patient=True)
                check_folders(ranks, folder.path, files.cache_folder(settings.data.cache_dir))
                return _run_stages(task, request, ranks, folder, stack)
        except HostsChanged:
            pass
        except PeerLost as error:
            saved = folder.saved_steps()
            failures[saved] += 1
            if not ranks.elastic or failures[saved] >= _FAILURES_WITHOUT_PROGRESS:
                raise
            log.warning(error)
        _regroup(ranks)
        lock_seconds = settings.compute.peer_timeout  # A file server takes time to free a lost rank's lock.


def _regroup(ranks: Communicator) -> None:
    size_before = ranks.size
    was_first = ranks.rank == 0
    gc.collect()  # The next trainer needs the last one's memory.
    ranks.regroup()
    if was_first != (ranks.rank == 0):
        show_messages(ranks.rank == 0)
    log.info(f"The job had {size_before} worker(s), and now has {ranks.size}.")


def _run_stages(
    task: Task, request: Request, ranks: Communicator, folder: RunFolder, stack: contextlib.ExitStack
) -> dict[str, Any] | None:
    """A run from start to end. Every rank goes through every stage, and rank 0 alone touches the run folder."""
    resolved = resolve(task, request, ranks, folder)
    phases, trained = plan_phases(resolved, ranks, folder)
    run = phases[-1]
    with ranks.together(patient=True):
        card = model_card(phases)
    defaults = resolved[-1].defaults
    has_finished = ranks.on_rank_zero(lambda: begin(phases, defaults, trained, ranks.size, folder), patient=True)
    stack.enter_context(tracking(run.settings.run, ranks, folder))
    if has_finished:
        log.info(f"This run has finished. Its model is in {folder.model}")
    else:
        try:
            with deterministic_ops() if run.settings.compute.deterministic else contextlib.nullcontext():
                fitted = fit(phases, card, ranks, folder)
        except tf.errors.ResourceExhaustedError as error:
            raise TfbertError(f"A micro-batch does not fit in memory. {memory_advice(run.settings)}") from error
        ranks.on_rank_zero(lambda: _save(run, card, fitted, folder), patient=True)
    return ranks.on_rank_zero(lambda: _final_scores(run, folder))


def _save(run: Run, card: Card, fitted: Fitted, folder: RunFolder) -> None:
    """The last stage: the scores are written, and then the model, which marks the run as finished."""
    folder.require_claim()
    model, step, evaluation = fitted
    card = card._replace(verdict=UNSCORED)
    if evaluation:
        scores = {name: score for name, score in files.json_safe(evaluation.scores).items() if is_score(name)}
        note = f"This is the model after step {step:,}."
        card = card._replace(scores=scores, note=note, verdict=evaluation.scores["verdict"])
    head = run.data.task.finish(model, evaluation.tuned if evaluation else {})
    with files.publishing(folder.model) as partial:
        save_model(partial, model, run.start.config, run.start.vocabulary, card, head.to_config())
        _write_scores(run, fitted, folder)  # Only now, as a shorter run's model may still be the one that answers.
    folder.note_new_model()
    log.info(f"The model is in {folder.model}")
    log.info(card.verdict)


def _write_scores(run: Run, fitted: Fitted, folder: RunFolder) -> None:
    evaluation = fitted.evaluation
    if not (evaluation and run.data.held_out):
        for path in (folder.scores, folder.predictions, folder.mistakes):  # Any would be those of a shorter run.
            path.unlink(missing_ok=True)
        return
    if evaluation.predictions is not None:
        files.write_json(folder.predictions, evaluation.predictions)
    if evaluation.mistakes is not None:
        writers.write_rows(folder.mistakes, evaluation.mistakes)
    scores = {"step": fitted.step, **files.json_safe(evaluation.scores)}
    files.write_json(
        folder.scores, {**scores, "data_fingerprint": run.data.held_out.store.fingerprint, **evaluation.details}
    )


def _final_scores(run: Run, folder: RunFolder) -> dict[str, Any] | None:
    """The content of eval.json, if it is of the held-out data that was given this time."""
    if run.data.held_out is None:
        return None
    scores = files.read_json(folder.scores) if folder.scores.exists() else {}
    if scores.get("data_fingerprint") == run.data.held_out.store.fingerprint:
        return scores
    log.warning(f"The run was not scored on these --eval files. `tfbert evaluate {folder.path}` does that.")
    return None
