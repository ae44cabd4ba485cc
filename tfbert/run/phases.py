"""A run's phases one after another: where each begins, and where it finds the data and the learning rate.

A run without `phases:` has one.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from tfbert.config import flag
from tfbert.config.phases import PHASE_SETTINGS
from tfbert.console import log
from tfbert.data.mixture import Mixture
from tfbert.distributed import Communicator
from tfbert.errors import UserError
from tfbert.run.plan import Run, Span, epochs_of, plan_run
from tfbert.run.prepare import PreparedData, prepare_on_ranks
from tfbert.run.resolve import Resolved, require_same_run
from tfbert.run.trained_rows import TrainedRows, find_trained_rows, without_trained_rows
from tfbert.run_folder import RunFolder

_OF_A_PHASE = (*map(flag, PHASE_SETTINGS), "training data")  # The keys of an identity in which phases can differ.


def plan_phases(phases: Sequence[Resolved], ranks: Communicator, folder: RunFolder) -> tuple[list[Run], TrainedRows]:
    """Prepares and plans all phases, so that none fails late. The last one's identity stands for the whole run."""
    prepared = []
    ends = [0]
    epochs_done = 0.0
    passes: dict[str, float] = {}  # Over each source so far.
    for phase in phases:
        if phase.phase:
            log.info(f"The data of phase {phase.phase}:")
        data = prepare_on_ranks(phase, ranks, passes)
        with ranks.together(patient=True):
            trained = TrainedRows() if ranks.rank else find_trained_rows(data, phase.start.folder, phase.record, folder)
            steps = _steps_of(phase, data, ends[-1], epochs_done)
        data = without_trained_rows(data, trained, ranks)
        with ranks.together(patient=True):
            task = data.task.scored_on(data.held_out, data.is_training_score, phase.settings.run.best_metric)
        prepared.append(data._replace(task=task))
        ends.append(ends[-1] + steps)
        epochs = steps / data.buckets.steps_per_epoch
        epochs_done += epochs
        if isinstance(data.train, Mixture):
            passes = passes | data.train.passes_after(_sequences_in(steps, data))

    spans = _spans(ends, [phase.begins_schedule for phase in phases])
    runs = [plan_run(*parts, ranks) for parts in zip(phases, prepared, spans, strict=True)]
    runs[-1].identity.update(_identity_of_phases(phases, runs))
    require_same_run(ranks, {name: value for name, value in runs[-1].identity.items() if "phase" in name})
    _introduce(runs, passes)
    return runs, trained


def _steps_of(phase: Resolved, data: PreparedData, steps_done: int, epochs_done: float) -> int:
    if phase.has_own_length:
        steps_done = epochs_done = 0
    if asked := phase.settings.run.steps:
        steps = asked - steps_done
    else:
        steps = math.ceil(round((epochs_of(phase, data) - epochs_done) * data.buckets.steps_per_epoch, 6))
    if steps < 1 and steps_done:
        raise UserError(
            f"The phases before the last take {steps_done:,} steps, which leaves it none. "
            "Give it its own steps, or make the run longer with --steps."
        )
    return max(steps, 1)


def _sequences_in(steps: int, data: PreparedData) -> float:
    """How many sequences so many updates take, on average if the buckets' batches differ in size."""
    buckets = data.buckets
    updates = sum(count / size for count, size in zip(buckets.counts, buckets.batch_sizes, strict=True))
    return steps * sum(buckets.counts) / updates


def _spans(ends: Sequence[int], begin_schedules: Sequence[bool]) -> list[Span]:
    edges = [*itertools.compress(ends, begin_schedules), ends[-1]]  # Of the schedules.
    spans = []
    for number, (start, end) in enumerate(itertools.pairwise(ends), 1):
        schedule_start = max(edge for edge in edges if edge <= start)
        schedule_end = min(edge for edge in edges if edge >= end)
        spans.append(Span(number, start, end, schedule_start, schedule_end, ends[-1]))
    return spans


def _identity_of_phases(phases: Sequence[Resolved], runs: Sequence[Run]) -> dict[str, Any]:
    """Its keys are worded for the message that tells what has changed."""
    outline = [[phase.begins_schedule, phase.has_own_length] for phase in phases]
    identity: dict[str, Any] = {"list of phases": outline if len(phases) > 1 else None}
    for run in runs[:-1]:
        own = {name: value for name, value in run.identity.items() if name in _OF_A_PHASE}
        identity |= {f"{name} of phase {run.span.phase}": value for name, value in own.items()}
    return identity


def describe_phase(run: Run, runs: Sequence[Run]) -> str:
    """A phase's steps, and its values of the flags in which the phases differ."""
    names = [name for name in map(flag, PHASE_SETTINGS) if name not in ("--steps", "--epochs")]
    differing = [name for name in names if any(other.identity.get(name) != run.identity.get(name) for other in runs)]
    flags = [f"{name} {run.identity[name]}" for name in differing if run.identity[name] is not None]
    told = f"steps {run.span.start + 1:,} to {run.span.end:,}"
    if run.span.start and run.span.start == run.span.schedule_start:
        told += ", on a new schedule"
    return f"{told}, with {' '.join(flags)}" if flags else told


def _introduce(runs: Sequence[Run], passes: dict[str, float]) -> None:
    if len(runs) > 1:
        for run in runs:
            log.info(f"Phase {run.span.phase}: {describe_phase(run, runs)}")
    for name, times in passes.items():
        log.info(f"The run goes through {name} {times:,.3g} times.")
