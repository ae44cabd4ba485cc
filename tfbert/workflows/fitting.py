"""The fourth stage of a run: training, from the newest checkpoint to the last step."""

import contextlib
from pathlib import Path
from typing import NamedTuple

import keras
import tensorflow as tf

from tfbert import files
from tfbert.config import TrainSettings
from tfbert.console import Progress, clock, log
from tfbert.data import Cursor
from tfbert.data.dataset import laid_out
from tfbert.distributed import Communicator
from tfbert.errors import Diverged
from tfbert.modeling.families import family_of
from tfbert.modeling.layers import keras_policy
from tfbert.modeling.weights import count_parameters
from tfbert.modeling.writer import describe_model, save_model
from tfbert.run_folder import RunFolder, checkpoint_folders, step_of
from tfbert.tasks import Evaluation
from tfbert.tasks.pretraining.examples import MaskedExamples
from tfbert.training import Objective, Trainer
from tfbert.training.callbacks import MetricsLog, Periodic, Profiler, Reporter
from tfbert.training.checkpoints import BestScore, Checkpoints, Position
from tfbert.training.divergence import StopOnDivergence, check_weights
from tfbert.workflows.checkpointing import Checkpointer
from tfbert.workflows.describing import all_settings
from tfbert.workflows.evaluator import Evaluator
from tfbert.workflows.opening import introduce
from tfbert.workflows.planning import Run
from tfbert.workflows.stalling import StallWatch
from tfbert.workflows.tuning import make_optimizer


class Fitted(NamedTuple):
    model: Objective  # On rank 0, the one to keep.
    step: int
    evaluation: Evaluation | None = None


def fit(run: Run, ranks: Communicator, folder: RunFolder) -> Fitted:
    with ranks.together():
        trainer = _make_trainer(run, ranks)

    def describe(path: Path) -> None:
        card = run.card._replace(note="This is a checkpoint, which may be from any step of its run.")
        describe_model(path, trainer.objective, run.start.config, run.start.vocabulary, card)

    checkpoints = Checkpoints(
        folder.checkpoints, trainer, describe, run.settings.run.keep_checkpoints, run.before_decay, folder.send
    )
    done, cursor, best, losses = ranks.on_rank_zero(checkpoints.restore)
    introduce(run, trainer, done)
    has_steps_left = done < run.steps and not best.has_run_out_of(run.settings.run.patience)
    if has_steps_left:
        ranks.on_rank_zero(lambda: _rehearse_saving(run, trainer, checkpoints, folder), patient=True)
    ranks.on_rank_zero(lambda: folder.note_start(done, ranks.size, all_settings(run.data.task, run.settings)))
    evaluator = Evaluator(run, trainer, best) if run.evaluations else None
    divergence = StopOnDivergence(losses, done, run.settings.batch.total_batch_size)
    try:
        if evaluator:
            evaluator.resume(checkpoints, done)
        if evaluator and run.data.task.scores_its_start and run.settings.model.init_from:
            evaluator.recall_start(folder, done)
        if has_steps_left:
            dataset = _rehearsed_dataset(run, trainer, done, cursor)
            _run_steps(run, trainer, dataset, evaluator, divergence, checkpoints, folder)
        kept = evaluator.conclude(checkpoints, divergence.losses) if evaluator else (run.steps, None)
        fitted = Fitted(trainer.objective, *kept)
        ranks.on_rank_zero(lambda: check_weights(fitted.model, fitted.step))
    except Diverged as error:
        good = [path for path in checkpoint_folders(folder.checkpoints) if step_of(path) <= divergence.proven]
        named = [f" The last good checkpoint is {path}." for path in good[-1:]]
        raise Diverged("".join([str(error), *named]), on_all_ranks=True) from error
    return fitted


def memory_advice(settings: TrainSettings) -> str:
    advice = "Lower --micro-batch-tokens" if settings.batch.accumulate == "auto" else "Raise --accumulate"
    return f"{advice}{'' if settings.run.recompute else ', or add --recompute'}; the result stays as it is."


def _make_trainer(run: Run, ranks: Communicator) -> Trainer:
    settings, task, config = run.settings, run.data.task, run.start.config
    model = task.model(config, settings.run.seed, keras_policy(settings.compute.precision))
    task.initialize(model, run.start)
    model.encoder.recompute = settings.run.recompute
    trainer = Trainer(model, ranks, settings.optimizer.max_grad_norm, settings.run.seed, run.xla, run.data.longest)
    trainer.compile(make_optimizer(settings.optimizer, run.steps, config.num_hidden_layers, family_of(config)))
    return trainer


def _rehearse_saving(run: Run, trainer: Trainer, checkpoints: Checkpoints, folder: RunFolder) -> None:
    """A save that cannot work fails before any training. Nothing is kept, as a checkpoint would fix the settings."""
    with files.hidden_folder(folder.model) as trial:
        checkpoints.rehearse(trial)
        with files.publishing(trial / folder.model.name) as partial:
            save_model(partial, trainer.objective, run.start.config, run.start.vocabulary, run.card)


def _rehearsed_dataset(run: Run, trainer: Trainer, done: int, cursor: Cursor | None) -> tf.data.Dataset:
    """Unless it plainly fits, its largest shape has run once, so that a run fails now and not at some late step."""
    dataset = laid_out(run.layout, run.plan, trainer.communicator.rank, done, run.steps, cursor, run.phases.decayed)
    largest, parameters, neighbours = (
        run.layout.largest(),
        count_parameters(trainer.objective),
        trainer.communicator.local_size,
    )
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
    checkpoints: Checkpoints,
    folder: RunFolder,
) -> None:
    settings, ranks, done = run.settings.run, trainer.communicator, run.steps - len(dataset)
    callbacks: list[keras.callbacks.Callback] = [divergence]
    if evaluator:
        callbacks.append(Periodic(evaluator.interval, run.steps, evaluator.evaluate))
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
            callbacks.append(reporter := Reporter(metrics, progress, settings.log_every, run.steps))
            if isinstance(run.data.train, MaskedExamples) and not run.settings.data.synthetic_data:
                callbacks.append(StallWatch(run.data.train.blind_loss(), run))
            if settings.profile:
                callbacks.append(stack.enter_context(contextlib.closing(Profiler(folder.tensorboard, run.steps))))
        checkpointer = Checkpointer(
            ranks, settings, run.steps, save, evaluator, checkpoints.writer, divergence, folder, checkpoints.pinned
        )
        with checkpointer.guarding():
            trainer.fit(dataset, callbacks=[*callbacks, checkpointer], verbose=0)
    if reporter:
        speed = reporter.tokens / reporter.seconds
        log.info(f"Trained on {reporter.tokens:,} tokens in {clock(reporter.seconds)}: {speed:,.0f} tokens/s.")
