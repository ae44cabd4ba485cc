"""Jobs for Slurm: their settings, and the batch script that requeues them."""

import dataclasses
import re
import shlex
from collections.abc import Sequence

from tfbert.config import Settings, flag, option
from tfbert.errors import UserError

_NAME = (r"\w[-\w.+]*", "a name of letters, digits and . _ + -")
# sbatch reads its directives by rules of its own, so these admit nothing that would need quotes.
_FORMS = {
    "job_name": _NAME,
    "account": (r"\w[-\w.+@:]*", "an account's name"),
    "partition": (rf"{_NAME[0]}(,{_NAME[0]})*", "a partition's name, or several with commas"),
    "mem": (r"0|\d+[KMGT]", "a size such as 64G, or 0 for all"),
    "time": (r"\d+(:\d\d?){,2}|\d+-\d+(:\d\d?){,2}", "minutes, HOURS:MM:SS or DAYS-HH:MM:SS"),
}
_DIRECTIVES = ("job_name", "account", "partition", "time", "nodes", "gpus_per_node", "cpus_per_task", "mem")
_EARLY = 60  # Seconds by which Slurm's signal may come too soon.


@dataclasses.dataclass(frozen=True, kw_only=True)
class BatchScriptSettings(Settings):
    """What a job asks of Slurm, under the names of sbatch's flags."""

    job_name: str | None = option(None, "The job's name.  [default: tfbert- and the run folder's name]", metavar="NAME")
    account: str | None = option(None, "The account to charge.", metavar="NAME")
    partition: str | None = option(None, "Where the job queues.  [default: the cluster's]", metavar="NAME")
    time: str | None = option(None, "The time limit of each attempt.  [default: the partition's]", metavar="HH:MM:SS")
    nodes: int = option(1, "The job's nodes.", minimum=1)
    gpus_per_node: int | None = option(None, "GPUs of a node, each with one rank.", minimum=1)
    ntasks_per_node: int | None = option(None, "Ranks of a node without GPUs.  [default: 1]", minimum=1)
    cpus_per_task: int = option(4, "Cores of a rank.", minimum=1)
    mem: str | None = option(None, "Memory of a node.  [default: the partition's]", metavar="SIZE")
    grace_seconds: int = option(
        300, "The time before the limit in which to finish a step or an evaluation, and save.", minimum=1, maximum=65535
    )
    requeues: int = option(100, "How often the job may requeue itself.", minimum=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        for field, (pattern, form) in _FORMS.items():
            value = getattr(self, field)
            if value is not None and not re.fullmatch(pattern, value, re.ASCII):
                raise UserError(f"{flag(field)} must be {form}, not {value!r}.")
        if self.gpus_per_node and self.ntasks_per_node not in (None, self.gpus_per_node):
            raise UserError("A node with --gpus-per-node runs one rank on each: leave out --ntasks-per-node.")

    @property
    def ranks_per_node(self) -> int:
        return self.gpus_per_node or self.ntasks_per_node or 1


def _seconds(limit: str) -> int:
    """Slurm's forms are M, M:S, H:M:S, D-H, D-H:M and D-H:M:S. With 0, there is no limit."""
    days, _, clock = limit.rpartition("-")
    parts = [int(part) for part in clock.split(":")]
    units = (3600, 60, 1) if days or len(parts) == 3 else (60, 1)
    return int(days or 0) * 86400 + sum(part * unit for part, unit in zip(parts, units, strict=False))


# Slurm's own defaults may end the other tasks when the first one leaves, though rank 0 is still saving.
_SRUN = 'srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit=0 --wait=0'
_REQUEUE = """\
wait $!
code=$?
trap '' TERM

job() { squeue --noheader --states=all --jobs="$SLURM_JOB_ID" --Format="$1:64" | tr -d ' '; }

# Slurm would also requeue a job that has been cancelled, so this one must be running, or have met its limit.
is_interrupted() {
  [ "$(job Reason)" = TimeLimit ] && return
  [[ $(job State) =~ ^(RUNNING|SIGNALING)$ ]] || return
  [ "$code" = 138 ] || [ "$(job PreemptTime)" != N/A ]  # 138 follows SIGUSR1.
}

if [ "$code" != 0 ] && is_interrupted; then
  if [ "${SLURM_RESTART_COUNT:-0}" -lt "$requeues" ]; then
    scontrol requeue "$SLURM_JOB_ID"
  else
    echo "The job has used its $requeues requeues. Submit it again to go on." >&2
  fi
fi
wait  # For ranks that are still saving.
exit "$code"
"""


def batch_script(job: BatchScriptSettings, command: Sequence[str], resumes: bool) -> str:
    """The script that runs `command` as every task. If that `resumes`, it is stopped in time and requeued."""
    stated = {flag(name): getattr(job, name) for name in _DIRECTIVES}
    stated["--ntasks-per-node"] = job.ranks_per_node
    directives = [f"{name}={value}" for name, value in stated.items() if value]
    directives.append("--open-mode=append")
    steps = ["export TFBERT_REQUIRE_GPU=1"] if job.gpus_per_node else []
    srun = f"{_SRUN} \\\n  {shlex.join(map(_for_sbatch, command))}"
    if resumes:
        _check_time(job)
        directives += [f"--signal=USR1@{job.grace_seconds}", "--requeue"]
        steps += [f"requeues={job.requeues}", "trap : TERM  # It only ends the first wait.", f"{srun} &", _REQUEUE]
    else:
        steps += [srun, ""]
    return "\n".join(["#!/bin/bash", *(f"#SBATCH {directive}" for directive in directives), "", *steps])


def _check_time(job: BatchScriptSettings) -> None:
    if job.time and 0 < _seconds(job.time) <= job.grace_seconds + _EARLY:
        raise UserError(
            f"--time {job.time} leaves no time to work, as the job is stopped up to {job.grace_seconds + _EARLY} s "
            "before its limit. Raise it, or lower --grace-seconds."
        )


def _for_sbatch(word: str) -> str:
    if word == ":" or "\r\n" in word:  # srun would begin a second command, and sbatch refuses DOS line breaks.
        raise UserError(f"Slurm cannot pass the argument {word!r}. Put its setting into a --config file.")
    return word
