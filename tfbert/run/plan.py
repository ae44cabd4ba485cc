"""The third stage of a run: its batches, its steps and its evaluations, chosen by estimates of their cost.

The estimates go by the whole run and by constants for a small CPU, so that a resumed run chooses alike.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfbert import resources
from tfbert.backends import for_cpu
from tfbert.config import BatchSettings, RunSettings, TrainSettings
from tfbert.config.defaults import MANY_EPOCHS
from tfbert.config.run import MAX_STEPS
from tfbert.data import Buckets, Plan
from tfbert.data.dataset import held_out_dataset
from tfbert.data.examples import Examples, Features, StoredExamples
from tfbert.data.groups import GroupedExamples
from tfbert.data.layout import Division, Layout, PackedLayout
from tfbert.data.mixture import Mixture, parts
from tfbert.data.plan import StreamPlan, TurnPlan
from tfbert.distributed import Communicator
from tfbert.distributed.devices import gpu_memory
from tfbert.errors import UserError
from tfbert.modeling.architecture import EncoderConfig
from tfbert.modeling.segments import LONG, WIDE
from tfbert.modeling.starting_point import StartingPoint
from tfbert.run.optimizer import Schedule
from tfbert.run.prepare import PreparedData
from tfbert.run.resolve import Resolved, require_same_run
from tfbert.run_folder import first_total_steps
from tfbert.tasks.base import Task

_SHAPE_FLOPS = 4e11  # What a CPU could compute in the time that it takes to compile one shape.
_BFLOAT16_FACTOR = 3  # So many times as many, on the newer processors that train in bfloat16.
_XLA_GAIN = 0.4  # The share of a step's time that compiling saves, for a model so small that the choice is open.
_FEWEST_SHAPES = 3
_LAYERS_A_SHAPE = 4  # Without XLA every layer is traced and optimized, and so many take as long as compiling a shape.
_ATTENTION_SLOWNESS = 2  # Its small products and its softmax take so many times as long for a FLOP.
_ROUNDING = 1.2  # Attention within a sequence pads it to one of a few widths.
_CLEAR_GAIN = 0.98
_COPIES_OF_WEIGHTS = 6  # Themselves, two moments, a micro-batch's gradient, their sum, and that on its way to others.
_LARGEST_TRIAL = 256  # Sequences. Larger batches pack better still.
# A key of a run's identity, worded for the message "the ... changed".
_CHOICE_OF_MODEL = "held-out data or --eval-every, which choose the model,"


class Costs(NamedTuple):
    config: EncoderConfig
    mask_prob: float = 0.0
    shape_flops: float = _SHAPE_FLOPS

    @property
    def of_token(self) -> float:
        """The FLOPs of one token, forward and backward, without attention."""
        config = self.config
        layer = config.hidden_size * (4 * config.hidden_size + 2 * config.intermediate_size)
        return 6 * (config.num_hidden_layers * layer + self.mask_prob * config.vocab_size * config.hidden_size)

    @property
    def of_score(self) -> float:
        """The FLOPs of one attention score, weighted by how much longer they take."""
        return 12 * _ATTENTION_SLOWNESS * self.config.num_hidden_layers * self.config.hidden_size

    def xla_pays(self, buckets: Buckets, steps: int) -> bool:
        """Whether the run is long enough to win back the time of compiling a few shapes."""
        tokens = sum(buckets.tokens) * steps / buckets.steps_per_epoch
        shapes = _FEWEST_SHAPES - self.config.num_hidden_layers // _LAYERS_A_SHAPE
        return _XLA_GAIN * tokens * self.of_token > shapes * self.shape_flops

    def shape_price(self, steps: int) -> float:
        """By how many positions a further shape must cut the mean padding of a rank's step, to earn its compiling."""
        return self.shape_flops / self.of_token / steps

    def packing_pays(self, examples: Examples, buckets: Buckets, steps: int) -> bool:
        """Whether packing is clearly faster than these buckets. It depends on no worker, accumulation or device."""
        width = buckets.keys[-1]
        histogram = examples.histogram
        if width > LONG or not self.xla_pays(buckets, steps):
            return False
        keys = np.array(buckets.keys, float)
        rows = np.multiply(buckets.steps, buckets.batch_sizes)
        padded = rows @ (keys * self.of_token + keys**2 * self.of_score)
        trial = BatchSettings(batching="pack", total_batch_size=min(buckets.batch_sizes[0], _LARGEST_TRIAL))
        whole = Division(ranks=1, accumulate=1, budget=0, shape_price=0)
        padding = PackedLayout(examples, Buckets.for_lengths(histogram, trial, width), whole).padding_fraction()
        positions = sum(buckets.tokens) / (1 - padding)
        lengths = np.arange(len(histogram), dtype=float)
        scores = positions * width if width <= WIDE else _ROUNDING * (histogram @ np.maximum(lengths, 64) ** 2)
        return bool(positions * self.of_token + scores * self.of_score < _CLEAR_GAIN * padded)

    def plainly_fits(self, blank: Features, parameters: int, ranks_on_host: int) -> bool:
        """Whether a step in stages on such a share needs less than half of this rank's part of the free memory."""
        config = self.config
        rows, length = blank["input_ids"].shape[1:]
        positions = blank["packed_tokens"].shape[1] if "packed_tokens" in blank else rows * length
        slots = blank.get("packed_slots", blank.get("masked_lm_positions", np.zeros((1, 0))))
        logits = math.prod(slots.shape[1:]) * config.vocab_size
        activations = positions * self._activations(length)
        floats = activations + 3 * logits + 4 * parameters  # With their gradients, and the optimizer's moments.
        return 4 * floats * ranks_on_host < resources.free_memory() / 2

    def positions_within(self, memory: int, length: int) -> int:
        """The positions of a micro-batch that leave a GPU of so many bytes a quarter to spare, as a power of two."""
        config = self.config
        layer = config.hidden_size * (4 * config.hidden_size + 3 * config.intermediate_size)  # If it is gated.
        parameters = config.num_hidden_layers * layer + config.vocab_size * config.hidden_size
        floats = 0.75 * memory / 4 - _COPIES_OF_WEIGHTS * parameters
        positions = floats / (self._activations(length) + 3 * self.mask_prob * config.vocab_size)
        return 2 ** int(math.log2(max(positions, length)))

    def _activations(self, length: int) -> int:
        """The floats that a position keeps for the backward pass, which also needs a few layers' room to work in."""
        config = self.config
        layer = 8 * config.hidden_size + 2 * config.intermediate_size + config.num_attention_heads * min(length, LONG)
        return (config.num_hidden_layers + 4) * layer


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
                costs = costs._replace(shape_flops=_BFLOAT16_FACTOR * _SHAPE_FLOPS)
            xla = costs.xla_pays(of_texts, steps)
            shape_price = costs.shape_price(steps) if xla else 0
        layout = data.layout(settings.batch, ranks.size, shape_price)

    # Evaluating keeps nothing for a backward pass, so it can use the whole budget where training uses a part of it.
    positions = max(layout.longest_rows * data.buckets.keys[-1], settings.batch.micro_batch_tokens)
    rows = min(ranks.gather(max(positions // data.longest, 1)))  # Ranks may differ in it, but must follow one plan.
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
