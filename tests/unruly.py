"""tfbert with a fault, as a job's process. Takes the fault's name or further flags for rank 1, and then the command."""

import itertools
import os
import signal
import subprocess
import sys
import time
import warnings

from tests.forking import Forked
from tests.ranks import import_tensorflow, rank_of
from tfbert.cli.main import main
from tfbert.distributed import workers


def fork_ranks(fault):
    """Has --workers fork this program where it would start `python -m tfbert`."""

    class Popen(subprocess.Popen):
        def __new__(cls, command, *_, env=None, preexec_fn=None, **__):
            if list(command[:3]) != [sys.executable, "-m", "tfbert"]:
                return super().__new__(cls)
            return Forked(["-m", "tests.unruly", fault, *command[3:]], env, preexec_fn, method="fork")

    subprocess.Popen = Popen
    if fault == "freezes":  # That rank will never leave by itself.
        workers._AFTER_A_FAILURE = 1


def before(owner, name, action):
    original = getattr(owner, name)

    def changed(*arguments, **more):
        action()
        return original(*arguments, **more)

    setattr(owner, name, changed)


def before_each_step(action):
    """Calls `action` with the number of the step, counted from the start of the run."""
    import keras

    from tfbert.training import Trainer

    fit = Trainer.fit

    def fit_with_action(trainer, *arguments, callbacks, **more):
        steps = itertools.count(int(trainer.optimizer.iterations.numpy()) + 1)
        callback = keras.callbacks.LambdaCallback(on_train_batch_begin=lambda batch, logs: action(next(steps)))
        return fit(trainer, *arguments, callbacks=[callback, *callbacks], **more)

    Trainer.fit = fit_with_action


def cause(fault, rank):
    from tfbert.distributed import backends, buckets, launcher
    from tfbert.tasks import Pretraining
    from tfbert.training import Trainer

    buckets._SMALLEST = 0  # The toy would fit in one.
    calls = itertools.count(1)
    match fault, rank:
        case "steps-slowly", _:  # Until the file is gone, so that the run outlasts what a test does to it.
            before_each_step(lambda _: os.path.exists(os.environ["BRAKE"]) and time.sleep(0.5))
        case "writes-slowly", _:
            before(os, "fsync", lambda: time.sleep(0.2))
        case "waits-after-step-3", _:  # Until the file is gone.
            before_each_step(lambda step: step > 3 and wait_until(lambda: not os.path.exists(os.environ["BRAKE"])))
        case "waits-for-a-signal-at-step-2", _ if "SLURM_RESTART_COUNT" not in os.environ:
            wait_for_a_signal_at_step(2)
        case "stalls-after-step-9", _:
            before_each_step(lambda step: step > 9 and time.sleep(10**6))
        case "waits-once-connected", _:  # Until the file is gone.
            before(backends, "settle_devices", wait_once_connected)
        case "is-on-several-hosts", _:
            launcher.Cluster.on_loopback = lambda _: None
        case "raises", 1:
            before_each_step(lambda step: step == 6 and 1 / 0)
        case "hangs", 1:
            before_each_step(lambda step: step == 6 and time.sleep(10**6))
        case "freezes", 1:
            before_each_step(lambda step: step == 6 and signal.raise_signal(signal.SIGSTOP))
        case "hangs" | "freezes", 0:
            lose_patience_at_step(6)
        case "drifts", 1:
            drift_at_steps({2: 1e-7, 4: 0.1})
        case "dies-in-its-second-evaluation", 1:
            before(Trainer, "evaluate", lambda: next(calls) == 2 and signal.raise_signal(signal.SIGKILL))
        case "prepares-slowly", 1:
            before(Pretraining, "prepare", prepare_slowly)


def drift_at_steps(amounts):
    """Adds to one weight: a little, as another kind of processor might, or much, as a faulty one might."""
    from tfbert.training import Trainer

    trainers, synchronize = [], Trainer.synchronize
    Trainer.synchronize = lambda trainer: (trainers.append(trainer), synchronize(trainer))

    def change(amount):
        values = (variable := trainers[-1].objective.trainable_weights[0]).numpy()
        values.flat[0] += amount
        variable.assign(values)

    before_each_step(lambda step: step in amounts and change(amounts[step]))


def lose_patience_at_step(fatal_step):
    """From that step on, a wait may last a thousandth of --peer-timeout. Until then, a busy machine has time."""
    from tfbert.distributed.collectives import Watchdog

    steps = [0]
    begin = Watchdog.begin

    def begin_impatiently(watchdog, at_least=0):
        if steps[-1] == fatal_step:
            watchdog.seconds /= 1000
            steps.append(None)
        begin(watchdog, at_least)

    Watchdog.begin = begin_impatiently
    before_each_step(steps.append)


def wait_until(condition):
    while not condition():
        time.sleep(0.05)


def wait_for_a_signal_at_step(awaited):
    from tfbert.training import interruptions

    signals = []
    before(interruptions.Interruptions, "_note", lambda: signals.append(1))
    interruptions._MOST_PASSED = 0

    def wait():
        print("Waiting for a signal.", file=sys.stderr, flush=True)
        wait_until(lambda: signals)

    before_each_step(lambda step: step == awaited and wait())


def wait_once_connected():
    print("A rank is connected.", file=sys.stderr, flush=True)
    wait_until(lambda: not os.path.exists(os.environ["BRAKE"]))


def prepare_slowly():
    print("Rank 1 prepares slowly.", file=sys.stderr, flush=True)
    time.sleep(10)


if __name__ == "__main__":
    fault, *command = sys.argv[1:]
    rank = rank_of(os.environ)
    import_tensorflow().config.run_functions_eagerly("EAGERLY" in os.environ)
    warnings.filterwarnings("ignore", ".*run_functions_eagerly")
    if rank is None and "--workers" in command:
        fork_ranks(fault)
    elif not fault.startswith("--"):
        cause(fault, rank)
    else:
        cause("none", rank)
        command += fault.split() if rank == 1 else []
    main(command)
