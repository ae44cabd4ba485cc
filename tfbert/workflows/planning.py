"""The third stage of a run: its batches, its steps and its evaluations."""

import math
from typing import Any, NamedTuple

import tensorflow as tf

from tfbert.backends import for_cpu
from tfbert.config import TrainSettings, flag
from tfbert.config.finetuning_defaults import MANY_EPOCHS
from tfbert.config.run import MAX_STEPS
from tfbert.data import Buckets, Plan
from tfbert.data.dataset import held_out_dataset
from tfbert.data.groups import GroupedExamples
from tfbert.data.layout import Layout
from tfbert.distributed import Communicator
from tfbert.errors import UserError
from tfbert.modeling import Card
from tfbert.modeling.starting_point import StartingPoint
from tfbert.run_folder import first_total_steps
from tfbert.tasks.base import RULES
from tfbert.workflows.costs import Costs
from tfbert.workflows.describing import model_card
from tfbert.workflows.phases import Phases
from tfbert.workflows.prepare import PreparedData
from tfbert.workflows.resolving import Request, require_same_run


class Evaluations(NamedTuple):
    dataset: tf.data.Dataset
    interval: int  # In steps; 0 for the end only.
    metric: str  # It decides what is best.
    rescores: bool  # The run began under other defaults or rules, so its best score may have been measured otherwise.


class Run(NamedTuple):
    settings: TrainSettings
    start: StartingPoint
    data: PreparedData
    plan: Plan
    layout: Layout
    steps: int
    evaluations: Evaluations | None  # None without held-out data.
    card: Card
    identity: dict[str, Any]  # All that decides the result.
    xla: bool
    costs: Costs

    @property
    def before_decay(self) -> int | None:
        """The step whose checkpoint stays, so that the run can be made longer from there."""
        return self.phases.hold_end if self.settings.optimizer.schedule == "wsd" else None

    @property
    def phases(self) -> Phases:
        return Phases.of(self.settings.optimizer, self.steps)


def plan_run(request: Request, data: PreparedData, ranks: Communicator) -> Run:
    run, costs = request.settings.run, Costs(request.start.config, getattr(data.task.settings, "mask_prob", 0))
    with ranks.together(patient=True):
        epochs = run.epochs or data.task.epochs_for(request.defaults, data.buckets.steps_per_epoch)
        steps = run.steps or max(math.ceil(round(epochs * data.buckets.steps_per_epoch, 6)), 1)
        request = _with_first_warmup(request, steps)
        phases = Phases.of(request.settings.optimizer, steps)  # It refuses a warm-up that is longer than the run.
        if getattr(data.task.settings, "final_mask_prob", None) and phases.hold_end == steps:
            raise UserError("--final-mask-prob is reached while the rate decays, and this run has no decay.")
        # Under wsd, a run that is made longer must have had the batches of a long one.
        horizon = MAX_STEPS if request.settings.optimizer.schedule == "wsd" else steps
        if request.chooses_batching and costs.packing_pays(data.train, data.buckets, horizon):
            request, data = _packed(request, data)
        settings, chooses_xla = request.settings, run.xla is None and for_cpu()
        encoded = data.train.text_buckets(data.buckets) if isinstance(data.train, GroupedExamples) else data.buckets
        xla = costs.xla_pays(encoded, steps) if chooses_xla else run.xla is not False
        layout = data.layout(settings.batch, ranks.size, costs.shape_price(steps) if chooses_xla and xla else 0)
        card = model_card(data, settings, steps, request.start)
    # Evaluating takes no more memory than training. Ranks may differ in --accumulate, but must follow one plan.
    positions = max(layout.longest_rows * data.buckets.keys[-1], settings.batch.micro_batch_tokens)
    rows = min(ranks.gather(max(min(layout.longest_rows, positions // data.longest), 1)))
    with ranks.together(patient=True):
        evaluations = _evaluations(request, data, rows, 1 if run.steps or run.epochs else epochs, ranks)
    train, held_out = data.train.store.fingerprint, data.held_out.store.fingerprint if data.held_out else None
    require_same_run(ranks, {"training data": train, "held-out data": held_out})
    choice = [held_out, evaluations.interval] if evaluations and run.chooses_by_score else None
    identity = {"held-out data or --eval-every, which choose the model,": choice, "training data": train}
    plan = Plan(data.train.lengths, data.buckets, run.seed)
    return Run(
        settings, request.start, data, plan, layout, steps, evaluations, card, request.identity | identity, xla, costs
    )


def _with_first_warmup(request: Request, steps: int) -> Request:
    """A run that is made longer keeps the warm-up steps that it began with."""
    first_steps, optimizer = first_total_steps(request.record, steps), request.settings.optimizer
    if first_steps >= steps:
        return request
    optimizer = optimizer.with_values(warmup_steps=Phases.of(optimizer, first_steps).warmup_end)
    return request._replace(settings=request.settings._replace(optimizer=optimizer))


def _packed(request: Request, data: PreparedData) -> tuple[Request, PreparedData]:
    """As if `--batching pack` had been given. An epoch has as many steps as before."""
    batch = request.settings.batch.with_values(batching="pack")
    buckets = Buckets.for_lengths(data.train.histogram, batch, request.settings.data.max_length)
    identity = request.identity | {flag("batching"): batch.batching}
    request = request._replace(settings=request.settings._replace(batch=batch), identity=identity)
    return request, data._replace(buckets=buckets)


def _evaluations(
    request: Request, data: PreparedData, rows: int, own_epochs: float, ranks: Communicator
) -> Evaluations | None:
    """`own_epochs` are those that the run has chosen for itself. Of very many, only some end with an evaluation."""
    run = request.settings.run
    if not data.held_out:
        if run.patience or run.best_metric:
            raise UserError("--patience and --best-metric need --eval FILES or --hold-out.")
        return None
    names = [*data.task.scores_of(data.held_out), "loss"]
    if (metric := run.best_metric or data.task.judged_by(data.held_out) or names[0]) not in names:
        raise UserError(f"--best-metric must be one of {', '.join(names)}, not {metric!r}.")
    usual_interval = data.buckets.steps_per_epoch * math.ceil(own_epochs / MANY_EPOCHS) if run.chooses_by_score else 0
    dataset = held_out_dataset(data.held_out, rows, request.settings.data.max_length, ranks)
    interval = usual_interval if run.eval_every is None else run.eval_every
    has_other_defaults = any(request.defaults.get(name) != value for name, value in request.task.defaults.items())
    return Evaluations(
        dataset, interval, metric, rescores=run.keep_best and (has_other_defaults or data.task.rules < RULES)
    )
