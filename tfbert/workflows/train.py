"""A training run of any task, from the settings to the model folder. The same call again resumes it."""

import collections
import contextlib
import gc
import math
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from tfbert import config, files
from tfbert.console import Progress, clock, log, show_messages
from tfbert.data import Buckets, Cursor, Plan
from tfbert.data.dataset import laid_out
from tfbert.distributed import Communicator, connect
from tfbert.errors import HostsChanged, PeerLost, TfbertError, UserError
from tfbert.modeling.folder import describe_model, save_model
from tfbert.modeling.weights import count_parameters
from tfbert.readers.finding import refuse_as_input
from tfbert.run_folder import RunFolder, checkpoint_folders, differences, is_score
from tfbert.tasks import Task
from tfbert.training import Trainer
from tfbert.training.callbacks import Every, Profiler, Reporter, StopOnDivergence
from tfbert.training.checkpoints import Checkpoints, Position
from tfbert.training.metrics import MetricsLog
from tfbert.training.best_score import BestScore
from tfbert.workflows import describing
from tfbert.workflows.evaluator import IDENTITY, Evaluator
from tfbert.workflows.models import StartingPoint
from tfbert.workflows.prepare import prepare_data
from tfbert.workflows.checkpointing import Checkpointer
from tfbert.workflows.tuning import make_optimizer, xla_pays

_FAILURES_WITHOUT_PROGRESS = 5  # After so many, the cause is no passing one, and an elastic job ends.


def train(task: Task, settings: config.TrainSettings, ranks: Communicator | None = None) -> dict[str, Any] | None:
    """Trains, or goes on training. Returns the final scores, where there is held-out data.

    Without `ranks`, it joins the job that a launcher has started, if any.
    """
    settings.require_start()
    if ranks is None:
        job = settings.compute
        ranks = connect(job.comm_backend, job.peer_timeout, job.compress_allreduce)
        if job.workers not in (None, ranks.size):
            raise UserError(f"Only the commands start workers. Start this script with `horovodrun -np {job.workers}`.")
    folder, failures = RunFolder(settings.run.output), collections.Counter[tuple[Path, ...]]()
    lock_seconds = 0.0
    while True:
        try:
            return _attempt(task, settings, ranks, folder, lock_seconds)
        except HostsChanged:
            pass
        except PeerLost as error:
            failures[saved := tuple(checkpoint_folders(folder.checkpoints))] += 1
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
    task: Task, settings: config.TrainSettings, ranks: Communicator, folder: RunFolder, lock_seconds: float
) -> dict[str, Any] | None:
    try:
        ranks.on_rank_zero(lambda: folder.claim(lock_seconds), patient=ranks.elastic)
        run = _Run(task, settings, ranks, folder)
        if ranks.on_rank_zero(run.register):
            log.info(f"This run has finished. Its model is in {folder.model}")
        else:
            run.train()
        return ranks.on_rank_zero(run.final_scores)
    except tf.errors.ResourceExhaustedError as error:
        raise TfbertError(f"A micro-batch does not fit in memory. {_memory_advice(settings)}") from error
    finally:
        folder.release()


def _memory_advice(settings: config.TrainSettings) -> str:
    advice = "Lower --micro-batch-tokens" if settings.batch.accumulate == "auto" else "Raise --accumulate"
    return f"{advice}{'' if settings.run.recompute else ', or add --recompute'}; the result stays as it is."


class _Run:
    """Every rank does all of this, except that rank 0 alone touches the run folder."""

    def __init__(self, task: Task, settings: config.TrainSettings, ranks: Communicator, folder: RunFolder) -> None:
        self.task, self.settings, self.ranks, self.folder = task, settings, ranks, folder
        with ranks.together(patient=True):
            self.start = StartingPoint.resolve(settings.model, settings.data)
            ours = {"--output": folder.path, "--vocab": settings.model.vocab, "--cache-dir": settings.data.cache_dir}
            refuse_as_input([*settings.data.train, *settings.data.eval], ours)
            self.identity = self._identity()
            if ranks.rank == 0:  # What can be refused now should not wait until the data is prepared.
                folder.resumes(self.identity)
        # These may change when a run resumes, but they decide when and how the ranks communicate.
        shared = {name: getattr(settings.run, name) for name in ("eval_every", "checkpoint_every")}
        shared["compress_allreduce"] = settings.compute.compress_allreduce
        self._compare_ranks(self.identity | {config.flag(name): value for name, value in shared.items()})
        with ranks.together(patient=True):
            self.data = prepare_data(task, self.start, settings.data, settings.batch, settings.run.seed)
            self.layout = self.data.layout(settings.batch, ranks.size)
            self.steps = _total_steps(settings.run, task, self.data.buckets)
            self.card = describing.model_card(task, settings, self.data, self.steps)
        # Evaluating takes no more memory than training. Ranks may differ in --accumulate, but must follow one plan.
        rows = min(ranks.gather(self.layout.longest_rows))
        with ranks.together(patient=True):
            self.evaluator = Evaluator(task, settings, self.data, rows, ranks) if self.data.held_out else None
            if not self.evaluator and (settings.run.patience or settings.run.best_metric):
                raise UserError("--patience and --best-metric need --eval FILES.")
        self.identity |= self.evaluator.identity() if self.evaluator else {IDENTITY: None}
        self.identity["training data"] = self.data.train.store.fingerprint
        self.plan = Plan(self.data.train.lengths, self.data.buckets, settings.run.seed)
        held_out = self.data.held_out.store.fingerprint if self.data.held_out else None
        self._compare_ranks({"training data": self.identity["training data"], "held-out data": held_out})

    def _compare_ranks(self, own: dict[str, Any]) -> None:
        for rank, theirs in enumerate(everyone := self.ranks.gather(own)):
            if changes := differences(everyone[0], theirs):
                raise UserError(f"Rank {rank} was given another run than rank 0: {changes}.", on_all_ranks=True)

    def _identity(self) -> dict[str, Any]:
        flags = describing.decisive_flags(self.task, self.settings)
        return {"task": self.task.name, **flags, **self.start.identity(self.settings.data.cache_dir)}

    def register(self) -> bool:
        """Ties the folder to this run, and says whether the run has finished already."""
        details = describing.run_details(self.task, self.settings, self.data, self.ranks.size, self.steps)
        self.folder.begin(self.identity, details)
        return self.folder.finished

    def final_scores(self) -> dict[str, Any] | None:
        """eval.json, if it is of the held-out data that was given this time."""
        if self.data.held_out is None:
            return None
        scores = files.read_json(self.folder.scores) if self.folder.scores.exists() else {}
        if scores.get("data_fingerprint") == self.data.held_out.store.fingerprint:
            return scores
        log.warning(f"The run was not scored on these --eval files. `tfbert evaluate {self.folder.path}` does that.")
        return None

    def train(self) -> None:
        run, ranks = self.settings.run, self.ranks
        with ranks.together():
            self.trainer = self._make_trainer()
        checkpoints = Checkpoints(self.folder.checkpoints, self.trainer, self._describe_model, run.keep_checkpoints)
        done, cursor, best = ranks.on_rank_zero(checkpoints.restore)
        self._introduce(done)
        values = describing.all_settings(self.task, self.settings)
        ranks.on_rank_zero(lambda: self.folder.note_start(done, ranks.size, values))
        evaluator = self.evaluator
        if evaluator:
            evaluator.attach(self.trainer, best)
        if done < self.steps and not best.has_run_out_of(run.patience):
            self._fit(self._dataset(done, cursor), checkpoints)
        if evaluator:
            evaluator.conclude(checkpoints, self.folder)
        ranks.on_rank_zero(self._finish)

    def _make_trainer(self) -> Trainer:
        run, optimizer = self.settings.run, self.settings.optimizer
        model = self.start.model(self.task, run.seed, self.settings.compute.precision)
        model.encoder.recompute = run.recompute
        mask_prob = getattr(self.task.settings, "mask_prob", 0)
        xla = xla_pays(self.start.config, self.data.buckets, self.steps, mask_prob) if run.xla is None else run.xla
        trainer = Trainer(model, self.ranks, optimizer.max_grad_norm, run.seed, xla)
        trainer.compile(make_optimizer(optimizer, self.steps, self.start.config.num_hidden_layers))
        return trainer

    def _introduce(self, done: int) -> None:
        settings, ranks, buckets = self.settings, self.ranks, self.data.buckets
        log.info(self.layout.describe())
        casing = "uncased" if self.start.vocabulary.normalization.lowercase else "cased"
        log.info(
            f"{count_parameters(self.trainer.objective):,} parameters, {casing}, {settings.compute.precision}, "
            f"{'XLA' if self.trainer.xla else 'no XLA'}, {self.trainer.optimizer.name}. "
            f"{self.steps:,} steps ({self.steps / buckets.steps_per_epoch:.2f} epochs) of "
            f"{settings.batch.total_batch_size:,} sequences: "
            f"{ranks.size} {ranks.name} worker(s) x {self.layout.micro_batches} micro-batch(es)."
        )
        if (
            settings.batch.accumulate != "auto"
            and ranks.size * self.layout.micro_batches > settings.batch.total_batch_size
        ):
            log.warning("There are more micro-batches than sequences, so some only pad. Lower --accumulate.")
        if done:
            log.info(f"Resuming after step {done:,}.")

    def _dataset(self, done: int, cursor: Cursor | None) -> tf.data.Dataset:
        """Its largest shape has run once, so that a run that cannot fit fails now, and not at some late step."""
        dataset = laid_out(self.layout, self.plan, self.ranks.rank, done, self.steps, cursor)
        log.info(f"Running the largest shape first. If memory runs out: {_memory_advice(self.settings)}")
        largest = self.layout.largest()
        rehearsals = len(largest) if self.layout.shapes > 1 else 0  # A lone shape runs first anyway.
        for index in range(max(self.ranks.gather(rehearsals))):  # Ranks may differ in --accumulate.
            self.trainer.rehearse(largest[index % len(largest)], dataset.element_spec)
        return dataset

    def _fit(self, dataset: tf.data.Dataset, checkpoints: Checkpoints) -> None:
        run, evaluator, done = self.settings.run, self.evaluator, self.steps - len(dataset)
        callbacks: list[keras.callbacks.Callback] = [StopOnDivergence()]
        if evaluator:
            callbacks.append(Every(evaluator.interval, self.steps, evaluator.evaluate))
        metrics = reporter = None

        def save(step: int) -> None:
            assert metrics
            metrics.sync()  # First, so that no checkpoint is ahead of the log.
            position = Position(step, self.plan.cursor(step), evaluator.best if evaluator else BestScore())
            checkpoints.save(position)

        with contextlib.ExitStack() as stack:
            if self.ranks.rank == 0:
                stack.enter_context(files.naming(self.folder.path))
                metrics = stack.enter_context(contextlib.closing(MetricsLog(self.folder, done)))
                progress = stack.enter_context(Progress("Training", self.steps, done))
                callbacks.append(reporter := Reporter(metrics, progress, run.log_every, self.steps))
                if run.profile:
                    profiler = Profiler(self.folder.tensorboard, self.steps)
                    callbacks.append(stack.enter_context(contextlib.closing(profiler)))
            checkpointer = Checkpointer(self.ranks, run, self.steps, save, evaluator, checkpoints.writer)
            with checkpointer.guarding():
                self.trainer.fit(dataset, callbacks=[*callbacks, checkpointer], verbose=0)
        if reporter:
            speed = reporter.tokens / reporter.seconds
            log.info(f"Trained on {reporter.tokens:,} tokens in {clock(reporter.seconds)}: {speed:,.0f} tokens/s.")

    def _describe_model(self, path: Path) -> None:
        card = self.card._replace(note="This is a checkpoint, which may be from any step of its run.")
        describe_model(path, self.trainer.objective, self.start.config, self.start.vocabulary, card)

    def _finish(self) -> None:
        scores = files.read_json(self.folder.scores) if self.evaluator else {}
        card = self.card._replace(scores={name: scores[name] for name in scores if is_score(name)})
        if scores:
            card = card._replace(note=f"This is the model after step {scores['step']:,}.")
        with files.publishing(self.folder.model) as partial:
            save_model(partial, self.trainer.objective, self.start.config, self.start.vocabulary, card)
        log.info(f"The model is in {self.folder.model}")


def _total_steps(run: config.RunSettings, task: Task, buckets: Buckets) -> int:
    return run.steps or max(math.ceil(round((run.epochs or task.default_epochs) * buckets.steps_per_epoch, 6)), 1)
