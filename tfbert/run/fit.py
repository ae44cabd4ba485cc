"""The fourth stage of a run: training, from the newest checkpoint to the last step."""

import contextlib
import gc
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tfbert import files
from tfbert.backends import Inference
from tfbert.config import TrainSettings
from tfbert.console import Progress, clock, log
from tfbert.data import Cursor
from tfbert.data.dataset import explaining_loads, laid_out
from tfbert.data.mixture import Mixture
from tfbert.distributed import Communicator, devices
from tfbert.errors import Diverged, TfbertError
from tfbert.modeling import Card
from tfbert.modeling.families import family_of
from tfbert.modeling.layers import keras_policy
from tfbert.modeling.weights import count_parameters
from tfbert.modeling.writer import describe_model
from tfbert.run.callbacks import Checkpointer, SourceLog, StallWatch
from tfbert.run.evaluator import Evaluator
from tfbert.run.optimizer import make_optimizer
from tfbert.run.plan import Run
from tfbert.run.resolve import all_settings
from tfbert.run_folder import RunFolder, checkpoint_folders, step_of
from tfbert.tasks.evaluation import Evaluation
from tfbert.tasks.pretraining.examples import MaskedExamples, blind_loss
from tfbert.training import Objective, Trainer
from tfbert.training.callbacks import MetricsLog, Periodic, Profiler, Reporter
from tfbert.training.checkpoints import BestScore, Checkpoints, Position
from tfbert.training.divergence import StopOnDivergence, check_weights


class Fitted(NamedTuple):
    model: Objective  # On rank 0, the one to keep.
    step: int
    evaluation: Evaluation | None = None


def fit(phases: Sequence[Run], card: Card, ranks: Communicator, folder: RunFolder) -> Fitted:
    """Each phase has its own trainer, which takes over from the checkpoint with which the phase before has ended."""
    *earlier, last = phases
    saved = ranks.on_rank_zero(folder.newest_sound_step, patient=True) if earlier else 0
    settings: dict[str, Any] | None = all_settings(last.data.task, last.settings)
    for phase in earlier:
        if phase.span.end > saved:
            _fit_phase(phase, card, ranks, folder, settings)
            settings = None
            gc.collect()  # The next trainer needs this one's memory.
    return _fit_phase(last, card, ranks, folder, settings)


def _fit_phase(run: Run, card: Card, ranks: Communicator, folder: RunFolder, settings: dict[str, Any] | None) -> Fitted:
    """The run's `settings` are given for the phase in which the command starts, to be noted with that start."""
    with ranks.together():
        trainer = _make_trainer(run, ranks)

    def describe(path: Path) -> None:
        noted = card._replace(note="This is a checkpoint, which may be from any step of its run.")
        describe_model(path, trainer.objective, run.start.config, run.start.vocabulary, noted)

    # Under wsd that checkpoint stays, so that the run can be made longer from there.
    before_decay = run.schedule.hold_end if run.settings.optimizer.schedule == "wsd" else None
    checkpoints = Checkpoints(
        folder.checkpoints, trainer, describe, run.settings.run.keep_checkpoints, before_decay, folder.send
    )
    done, cursor, best, losses = ranks.on_rank_zero(checkpoints.restore)
    if done < run.span.start:
        raise TfbertError(f"The checkpoint of step {run.span.start:,} is damaged. Run the command again.")
    if done == run.span.start:  # Those of the phase before are of other batches.
        cursor = None
        losses = ()
    _introduce(run, trainer)
    if done and settings:
        log.info(f"Resuming after step {done:,}.")
    has_steps_left = done < run.span.end and not best.has_run_out_of(run.settings.run.patience)
    if has_steps_left:
        ranks.on_rank_zero(lambda: _rehearse_saving(checkpoints, folder), patient=True)
    if settings:
        ranks.on_rank_zero(lambda: folder.note_start(done, ranks.size, settings))
    evaluator = Evaluator(run, trainer, best) if run.evaluations else None
    divergence = StopOnDivergence(losses, done, run.settings.batch.total_batch_size)
    try:
        if evaluator:
            evaluator.resume(checkpoints, done)
        task = run.data.task
        of_start = None
        if evaluator and task.scores_its_start and run.settings.model.init_from:
            of_start = evaluator.score_start(folder, done)
        is_warm = not done and task.warm_start(trainer, run.data.train)
        is_fair = not run.data.is_training_score and run.data.seen_rows is not None
        if evaluator and (is_warm or (of_start and is_fair and task.may_keep_its_start)):
            evaluator.enter_start(checkpoints, None if is_warm else of_start)
        if has_steps_left:
            sources = SourceLog(run)
            dataset = _rehearsed_dataset(run, trainer, done, cursor, sources)
            _run_steps(run, trainer, dataset, evaluator, divergence, sources, checkpoints, folder)
        fitted = Fitted(trainer.objective, run.span.end)
        if run.span.end == run.steps:
            fitted = _conclude(run, trainer, evaluator, checkpoints, divergence.losses)
        ranks.on_rank_zero(lambda: check_weights(fitted.model, fitted.step))
    except Diverged as error:
        good = [path for path in checkpoint_folders(folder.checkpoints) if step_of(path) <= divergence.proven]
        last_good = f" The last good checkpoint is {good[-1]}." if good else ""
        raise Diverged(f"{error}{last_good}", on_all_ranks=True) from error
    return fitted


def _conclude(
    run: Run, trainer: Trainer, evaluator: Evaluator | None, checkpoints: Checkpoints, losses: Sequence[float]
) -> Fitted:
    step, found = evaluator.choose(checkpoints) if evaluator else (run.span.end, None)
    found = run.data.task.conclude(trainer, run.data.train, run.data.held_out, found)
    return Fitted(trainer.objective, step, evaluator.with_verdict(found, losses) if evaluator and found else None)


def memory_advice(settings: TrainSettings) -> str:
    advice = "Lower --micro-batch-tokens" if settings.batch.accumulate == "auto" else "Raise --accumulate"
    return f"{advice}{'' if settings.run.recompute else ', or add --recompute'}; the result stays as it is."


def _make_trainer(run: Run, ranks: Communicator) -> Trainer:
    settings = run.settings
    task = run.data.task
    config = run.start.config
    precision = settings.compute.precision
    model = task.model(config, settings.run.seed, keras_policy(precision))
    task.initialize(model, run.start)
    model.encoder.recompute = settings.run.recompute
    longest = run.data.longest
    trainer = Trainer(
        model, ranks, settings.optimizer.max_grad_norm, settings.run.seed, run.xla, longest, Inference(longest)
    )
    layers = config.num_hidden_layers
    schedule = run.schedule
    optimizer = make_optimizer(settings.optimizer, schedule.end, layers, family_of(config), precision, schedule.start)
    trainer.compile(optimizer)
    return trainer


def _rehearse_saving(checkpoints: Checkpoints, folder: RunFolder) -> None:
    """A save that cannot work fails before any training. Nothing is kept, as a checkpoint would fix the settings."""
    with files.hidden_folder(folder.model) as trial, files.publishing(trial / folder.model.name) as partial:
        checkpoints.rehearse(partial)


def _rehearsed_dataset(
    run: Run, trainer: Trainer, done: int, cursor: Cursor | None, sources: SourceLog
) -> tf.data.Dataset:
    """The remaining batches. Unless the largest plainly fits, it runs once now, so that it fails at no late step."""
    rank = trainer.communicator.rank
    dataset = laid_out(run.layout, run.plan, rank, done, run.span.end, cursor, run.schedule.decayed, sources.note)
    largest = run.layout.largest()
    parameters = count_parameters(trainer.objective)
    neighbours = trainer.communicator.local_size
    fits = trainer.is_staged and all(run.costs.plainly_fits(blank, parameters, neighbours) for blank in largest)
    if not fits:
        log.info(f"Running the largest shape first. If memory runs out: {memory_advice(run.settings)}")
    rehearsals = 0 if fits or run.layout.shapes == 1 else len(largest)  # A lone shape runs first anyway.
    for index in range(max(trainer.communicator.gather(rehearsals))):  # Ranks may differ in --accumulate.
        trainer.rehearse(largest[index % len(largest)], dataset.element_spec)
    return dataset


def _run_steps(
    run: Run,
    trainer: Trainer,
    dataset: tf.data.Dataset,
    evaluator: Evaluator | None,
    divergence: StopOnDivergence,
    sources: SourceLog,
    checkpoints: Checkpoints,
    folder: RunFolder,
) -> None:
    settings = run.settings.run
    ranks = trainer.communicator
    end = run.span.end
    done = end - len(dataset)
    callbacks: list[keras.callbacks.Callback] = [divergence, sources]
    if evaluator:
        callbacks.append(Periodic(evaluator.interval, end, evaluator.evaluate))
    metrics = reporter = None

    def save(step: int) -> None:
        assert metrics
        metrics.sync()  # First, so that no checkpoint is ahead of the log.
        best = evaluator.best if evaluator else BestScore()
        checkpoints.save(Position(step, run.plan.cursor(step), best, divergence.losses))

    with contextlib.ExitStack() as stack:
        if ranks.rank == 0:
            stack.enter_context(files.naming(folder.path))
            metrics = stack.enter_context(contextlib.closing(MetricsLog(folder, done)))
            folder.send()  # From now on the logs follow by themselves.
            progress = stack.enter_context(Progress("Training", run.steps, done))
            reporter = Reporter(metrics, progress, settings.log_every, run.steps)
            callbacks.append(reporter)
            if isinstance(run.data.train, MaskedExamples | Mixture) and not run.settings.data.synthetic_data:
                callbacks.append(StallWatch(blind_loss(np.array(run.data.train.store.totals["token_counts"])), run))
            if settings.profile:
                callbacks.append(stack.enter_context(contextlib.closing(Profiler(folder.tensorboard, end))))
        checkpointer = Checkpointer(
            ranks, settings, end, save, evaluator, checkpoints.writer, divergence, folder, checkpoints.pinned
        )
        with checkpointer.guarding(), explaining_loads():
            trainer.fit(dataset, callbacks=[*callbacks, checkpointer], verbose=0)
    if reporter:
        speed = reporter.tokens / reporter.seconds
        log.info(f"Trained on {reporter.tokens:,} tokens in {clock(reporter.seconds)}: {speed:,.0f} tokens/s.")


def _introduce(run: Run, trainer: Trainer) -> None:
    """Logs what the run will do, and on what. Every rank must call it."""
    batch = run.settings.batch
    ranks = trainer.communicator
    micro_batches = run.layout.micro_batches
    steps = run.span.end - run.span.start
    if steps < run.steps:
        log.info(f"Phase {run.span.phase}:")
    table, _, summary = run.layout.describe().rpartition("\n")
    if table:
        log.debug(table)
    log.info(summary)
    log.info(
        f"{count_parameters(trainer.objective):,} parameters, {'cased' if run.start.vocabulary.cased else 'uncased'}, "
        f"{run.settings.compute.precision}, {'XLA' if trainer.xla else 'no XLA'}, {trainer.optimizer.name}. "
        f"{steps:,} steps ({steps / run.data.buckets.steps_per_epoch:.2f} epochs) of "
        f"{batch.total_batch_size:,} {run.data.task.example_name}: "
        f"{ranks.size} {ranks.name} worker(s) x {micro_batches} micro-batch(es)."
    )
    _name_devices(run.settings.compute.precision, ranks)
    if batch.accumulate != "auto" and ranks.size * micro_batches > batch.total_batch_size:
        log.warning("There are more micro-batches than sequences, so some only pad. Lower --accumulate.")


def _name_devices(precision: str, ranks: Communicator) -> None:
    found = ranks.gather(devices.own_device())
    on_gpus = any(device.gpu for device in found)
    rounds = on_gpus and precision == "float32" and tf.config.experimental.tensor_float_32_execution_enabled()
    log.info(devices.describe(found, ranks.transport) + (" Products use TF32 where the GPU has it." if rounds else ""))
    for warning in devices.warnings(found, ranks.transport):
        log.warning(warning)
