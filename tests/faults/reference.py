"""The run that faults are caused in, and that a job must end up with all the same."""

import os

from tests.support import horovodrun, python

KILLS = int(os.environ.get("TFBERT_SOAK_KILLS", 4))
# Powers of two, as a graph and an eager step round other divisions differently. Each kill needs a few steps.
WARMUP, DECAY = 4, 64 if KILLS <= 12 else 256
STEPS = WARMUP + DECAY
ONE_THREAD = {"TF_NUM_INTRAOP_THREADS": "1"}  # For jobs that must agree to the bit, however they are launched.


def command_for(toy):
    """Dropout, masking and buckets are on. AdamW's step is traced sooner than LAMB's."""
    flags = f"--steps {STEPS} --total-batch-size 10 --num-buckets 2 --log-every 1 --no-xla"
    flags += f" --optimizer adamw --learning-rate 2e-3 --warmup-ratio {WARMUP / STEPS}"
    return ["pretrain", *toy.flags(), "--eval", toy.held_out, *flags.split()]


def train_unbroken(toy, run):
    """On two Horovod ranks that are started as a user's are, with nothing forked."""
    horovodrun()
    outcome = python("-m", "tfbert", *command_for(toy), "--workers", 2, "--output", run, environment=ONE_THREAD)
    assert outcome.json_lines()[0]["step"] == STEPS
    assert outcome.err.count("2 horovod worker") == 1
