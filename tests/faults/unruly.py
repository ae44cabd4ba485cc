"""tfbert with a fault on rank 1. Takes the fault's name, and then the command."""

import signal
import sys
import time

from tfbert.cli.main import main
from tfbert.cli.runtime import prepare_for_tensorflow
from tfbert.distributed.launcher import launched_rank


def before(owner, name, action):
    original = getattr(owner, name)
    setattr(owner, name, lambda *arguments, **more: action(*arguments) or original(*arguments, **more))


if __name__ == "__main__":
    prepare_for_tensorflow()
    fault, *command = sys.argv[1:]
    from tfbert.tasks import Pretraining
    from tfbert.training.callbacks import StopOnDivergence
    from tfbert.workflows.judging import Judge

    if fault == "takes-its-time":  # On every rank, so that the run outlasts the second between looks for hosts.
        before(StopOnDivergence, "after_step", lambda _, step, __: step < 150 and time.sleep(0.05))
    elif launched_rank() == 1:
        if fault == "raises":
            before(StopOnDivergence, "after_step", lambda _, step, __: step == 5 and 1 / 0)
        elif fault == "hangs":
            before(StopOnDivergence, "on_train_batch_begin", lambda _, batch: batch == 5 and time.sleep(10**6))
        elif fault == "dies-evaluating":
            before(Judge, "evaluate", lambda _, step, __: step == 20 and signal.raise_signal(signal.SIGKILL))
        elif fault == "prepares-slowly":
            before(Pretraining, "survey", lambda *_: time.sleep(20))
        else:  # Further flags.
            command += fault.split()
    main(command)
