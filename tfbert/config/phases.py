"""A config's `phases:`, each of which changes some of a run's settings for a part of its steps."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tfbert.config.options import flag
from tfbert.errors import UserError

Values = Mapping[str, Any]

_LENGTH = ("steps", "epochs")
_SCHEDULE = ("learning_rate", "schedule", "warmup_ratio", "warmup_steps", "decay_ratio", "decay_power")
PHASE_SETTINGS = (
    *_LENGTH,
    *("train", "mix", "max_length", "short_seq_prob", "global_rope_theta"),
    *("mask_prob", "final_mask_prob", "max_predictions"),
    *("total_batch_size", "batching", "num_buckets", "bucket_ratio", "accumulate", "micro_batch_tokens", "recompute"),
    *_SCHEDULE,
    *("weight_decay", "max_grad_norm", "log_every", "eval_every", "checkpoint_every"),
)
# A phase that gives the first of these leaves the second behind.
_OUTDATES = (("warmup_steps", "warmup_ratio"), ("warmup_ratio", "warmup_steps"), ("train", "mix"))


class Phase(NamedTuple):
    given: Values  # All the user's settings that hold in it.
    begins_schedule: bool = True  # Otherwise the learning rate goes on along the schedule of the phase before.
    has_own_length: bool = False  # Otherwise its --steps or --epochs are the whole run's, and it takes what is left.


def make_phases(of_run: Values, listed: Sequence[Values]) -> list[Phase]:
    """What a phase leaves out is as the whole run has it, or else as in the phase before.

    Its length is its own, and a schedule lasts until a phase names one of its settings.
    """
    _refuse_unfit(of_run, listed)
    phases: list[Phase] = []
    for own in listed:
        before = phases[-1].given if phases else {}
        given = _over(of_run, {name: value for name, value in before.items() if name not in _LENGTH})
        begins_schedule = not phases or bool(own.keys() & _SCHEDULE)
        if not begins_schedule:
            given = _over({name: before[name] for name in _SCHEDULE if name in before}, given)
        given = _over(own, given)
        if given.get("schedule", "wsd") != "wsd" and "decay_ratio" not in own:
            given.pop("decay_ratio", None)
        has_own_length = bool(own.keys() & _LENGTH)
        if has_own_length:
            given = {name: value for name, value in given.items() if name in own or name not in _LENGTH}
        phases.append(Phase(given, begins_schedule, has_own_length))
    return phases


def _over(values: Values, others: Values) -> dict[str, Any]:
    outdated = {second for first, second in _OUTDATES if values.get(first, others.get(first)) != others.get(first)}
    return {name: value for name, value in others.items() if name not in outdated} | dict(values)


def _refuse_unfit(of_run: Values, listed: Sequence[Values]) -> None:
    for number, own in enumerate(listed[:-1], 1):
        if not own.keys() & _LENGTH:
            raise UserError(f"Give phase {number} its steps or epochs. Only the last can take what is left of the run.")
    for name in of_run:
        overruling = _LENGTH if name in _LENGTH else (name,)
        if all(own.keys() & overruling for own in listed):
            remedy = "take the length out of the last phase" if name in _LENGTH else "take it out of a phase"
            raise UserError(f"{flag(name)} would do nothing, as every phase has its own. Leave it out, or {remedy}.")
    if choosing := [name for name in ("keep_best", "patience") if of_run.get(name)]:
        raise UserError(f"The scores of different phases cannot be compared. Leave out {flag(choosing[0])}.")
