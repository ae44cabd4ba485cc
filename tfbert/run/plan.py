"""The third stage of a run: its batches, its steps and its evaluations, chosen by estimates of their cost."""

import dataclasses
import math
from typing import Any, NamedTuple

import tensorflow as tf

from tfbert import resources
from tfbert.backends import for_cpu
from tfbert.config import RunSettings, TrainSettings
from tfbert.config.defaults import MANY_EPOCHS
from tfbert.config.run import MAX_STEPS
from tfbert.data import Buckets, Plan
from tfbert.data.dataset import held_out_dataset
from tfbert.data.examples import StoredExamples
from tfbert.data.groups import GroupedExamples
from tfbert.data.layout import Layout
from tfbert.data.mixture import Mixture, parts
from tfbert.data.plan import StreamPlan, TurnPlan
from tfbert.distributed import Communicator
from tfbert.distributed.devices import gpu_memory
from tfbert.errors import UserError
from tfbert.modeling.starting_point import StartingPoint
from tfbert.run.costs import Costs
from tfbert.run.optimizer import Schedule
from tfbert.run.prepare import PreparedData
from tfbert.run.resolve import Resolved, require_same_run
from tfbert.run_folder import first_total_steps
from tfbert.tasks.base import Task

_FORWARD_SHARE = 0.25  # Of the time of a micro-batch that runs twice.
# A key of a run's identity, worded for the message "the ... changed".
_CHOICE_OF_MODEL = "held-out data or --eval-every, which choose the model,"


class Evaluations(NamedTuple):
    datasets: list[tf.data.Dataset]  # One for each source of the held-out data.
    interval: int  # In steps; 0 for the end only.
    metric: str  # The score that decides which model is best.


class Span(NamedTuple):
    """Where a phase lies in its run. All but the first are numbers of finished updates."""

    phase: int  # From 1.
    start: int
    end: int
    schedule_start: int  # A schedule may last for several phases.
    schedule_end: int
    run_end: int


class Run(NamedTuple):
    """All that has been decided before the first step, for a run or for one of its phases."""

    settings: TrainSettings
    given: frozenset[str]  # The names of the settings that came from the user.
    start: StartingPoint
    data: PreparedData
    plan: Plan
    layout: Layout
    span: Span
    schedule: Schedule
    evaluations: Evaluations | None  # None without held-out data.
    identity: dict[str, Any]  # All that decides the result.
    xla: bool
    costs: Costs

    @property
    def steps(self) -> int:
        """Of the whole run."""
        return self.span.run_end


def epochs_of(resolved: Resolved, data: PreparedData) -> float:
    """The length of a run that is given no --steps."""
    return resolved.settings.run.epochs or data.task.epochs(resolved.defaults, data.buckets.steps_per_epoch)


def plan_run(resolved: Resolved, data: PreparedData, span: Span, ranks: Communicator) -> Run:
    settings = resolved.settings
    run = settings.run
    identity = dict(resolved.identity)
    costs = Costs(resolved.start.config, getattr(data.task.settings, "mask_prob", 0))
    if (memory := gpu_memory(ranks)) and "micro_batch_tokens" not in resolved.given:
        budget = costs.positions_within(memory, data.buckets.keys[-1])
        settings = settings._replace(batch=dataclasses.replace(settings.batch, micro_batch_tokens=budget))
    with ranks.together(patient=True):
        steps = span.end - span.start
        settings = _with_first_warmup(settings, first_total_steps(resolved.record, span.run_end), span)
        schedule = Schedule.of(settings.optimizer, span.schedule_end, span.schedule_start)
        if getattr(data.task.settings, "final_mask_prob", None) and schedule.hold_end == schedule.end:
            raise UserError("--final-mask-prob is reached while the rate decays, and this run has no decay.")

        # Under wsd, a run that is made longer must have had the batches of a long one.
        horizon = MAX_STEPS if settings.optimizer.schedule == "wsd" else steps
        if resolved.may_pack and costs.packing_pays(data.train, data.buckets, horizon):
            # From here on it is as if `--batching pack` had been given. An epoch has as many steps as before.
            settings = settings._replace(batch=dataclasses.replace(settings.batch, batching="pack"))
            data = data._replace(
                buckets=Buckets.for_lengths(data.train.histogram, settings.batch, settings.data.max_length)
            )
            identity["--batching"] = "pack"

        xla = run.xla is not False
        shape_price = 0.0
        if run.xla is None and for_cpu():
            of_texts = (
                data.train.text_buckets(data.buckets) if isinstance(data.train, GroupedExamples) else data.buckets
            )
            if settings.compute.precision == "bfloat16":
                costs = costs.in_bfloat16()
            xla = costs.xla_pays(of_texts, steps)
            shape_price = costs.shape_price(steps) if xla else 0
        layout = data.layout(settings.batch, ranks.size, shape_price)

    # Evaluating keeps nothing for a backward pass, so it can use the whole budget where training uses a part of it.
    positions = max(layout.longest_rows * data.buckets.keys[-1], settings.batch.micro_batch_tokens)
    rows = min(ranks.gather(max(positions // data.longest, 1)))  # Ranks may differ in it, but must follow one plan.
    if all(ranks.gather(_runs_unsplit(resolved, data, layout, costs, ranks.local_size))):
        settings = settings._replace(batch=dataclasses.replace(settings.batch, accumulate=1))
        layout = data.layout(settings.batch, ranks.size, shape_price)
    evaluations = None
    with ranks.together(patient=True):
        if data.held_out:
            datasets = [held_out_dataset(own, rows, settings.data.max_length, ranks) for own in parts(data.held_out)]
            interval = _evaluation_interval(run, data.buckets.steps_per_epoch, epochs_of(resolved, data))
            evaluations = Evaluations(datasets, interval, _best_metric(run, data.task, data.held_out))

    held_out = data.held_out.store.fingerprint if data.held_out else None
    require_same_run(ranks, {"training data": data.train.store.fingerprint, "held-out data": held_out})
    choice = [held_out, evaluations.interval] if evaluations and run.chooses_by_score else None
    identity[_CHOICE_OF_MODEL] = choice
    identity["training data"] = data.train.store.fingerprint
    plan = _plan(data, settings, span.start)
    start = data.task.starting_point(resolved.start)
    return Run(settings, resolved.given, start, data, plan, layout, span, schedule, evaluations, identity, xla, costs)


def _runs_unsplit(resolved: Resolved, data: PreparedData, layout: Layout, costs: Costs, ranks_on_host: int) -> bool:
    """Whether a CPU takes its share as one micro-batch, for a loss that would run all but one of them twice.

    A new run does so if that needs half of the free memory at most. A resumed one does as it began, if it can.
    """
    settings = resolved.settings
    is_open = settings.batch.accumulate == "auto" and "micro_batch_tokens" not in resolved.given
    if not (isinstance(data.train, GroupedExamples) and is_open and layout.micro_batches > 1 and for_cpu()):
        return False
    if resolved.record and resolved.record["settings"]["accumulate"] != 1:
        return False
    groups = sum(data.buckets.counts)
    filler = -groups % min(data.buckets.batch_sizes[0], groups) / groups  # An epoch's last batch is padded to the full.
    if filler > _FORWARD_SHARE * (1 - 1 / layout.micro_batches):
        return False
    memory = resources.usable_memory() if resolved.record else resources.free_memory() / 2
    length = data.buckets.keys[-1]
    positions = layout.micro_batches * (layout.longest_rows + 1) * length
    return positions <= costs.most_positions(memory / ranks_on_host, length)


def _plan(data: PreparedData, settings: TrainSettings, start: int) -> Plan:
    seed = settings.run.seed
    if isinstance(data.train, Mixture):
        return StreamPlan(data.train.lengths, data.buckets, start)
    if settings.data.mix:
        return TurnPlan(
            data.train.lengths, data.buckets, seed, data.train.source_sizes().tolist(), settings.data.weights
        )
    return Plan(data.train.lengths, data.buckets, seed, data.train.shuffled)


def _with_first_warmup(settings: TrainSettings, first_steps: int, span: Span) -> TrainSettings:
    """A run that is made longer keeps the warm-up steps that it began with."""
    if first_steps >= span.schedule_end:
        return settings
    first = Schedule.of(settings.optimizer, first_steps, span.schedule_start)
    warmup = first.warmup_end - first.start
    return settings._replace(optimizer=dataclasses.replace(settings.optimizer, warmup_steps=warmup))


def _evaluation_interval(run: RunSettings, steps_per_epoch: int, epochs: float) -> int:
    """The steps between evaluations: an epoch, or several if the run has chosen very many for itself."""
    if run.eval_every is not None:
        return run.eval_every
    if not run.chooses_by_score:
        return 0
    return steps_per_epoch * (1 if run.steps or run.epochs else math.ceil(epochs / MANY_EPOCHS))


def _best_metric(run: RunSettings, task: Task, held_out: StoredExamples) -> str:
    names = [*task.score_names(held_out), "loss"]
    metric = run.best_metric or task.choosing_score(held_out)
    if metric not in names:
        raise UserError(f"--best-metric must be one of {', '.join(names)}, not {metric!r}.")
    return metric
