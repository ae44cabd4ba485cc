"""A job that is told to stop saves, and leaves with a code that makes a scheduler try again."""

import signal
from types import SimpleNamespace

import pytest

from tests.faults.reference import STEPS
from tests.jobs import EAGERLY, Job, two_ranks
from tests.runs import assert_follows, steps_logged, steps_saved
from tests.support import assert_same_weights, read_weights
from tfbert.distributed import LocalCommunicator
from tfbert.distributed.horovod_build import installed_version
from tfbert.training import interruptions
from tfbert.training.callbacks import Reporter


def assert_saved_and_left(job, number):
    outcome = job.outcome()
    assert outcome.code == 128 + number, outcome.err
    assert steps_saved(job.run)[-1] == steps_logged(job.run) < STEPS
    assert outcome.err.count(f"Stopped by {number.name}") == 1, outcome.err
    assert "Traceback" not in outcome.err


def test_ctrl_c_saves_and_the_same_command_goes_on(cli, command, unbroken, tmp_path):
    with Job(["-m", "tests.unruly", "none", *command], tmp_path, EAGERLY) as job:
        job.wait_for_step(2).process.send_signal(signal.SIGINT)
        assert_saved_and_left(job, signal.SIGINT)
    stopped_at = steps_logged(tmp_path)
    assert f"Resuming after step {stopped_at}." in cli(*command, "--output", tmp_path).err
    assert_follows(tmp_path, unbroken)


# Who launches, who gets which signal, and --accumulate.
STOPS = [
    ("tensorflow", 1, signal.SIGINT, 2),
    ("gloo", "launcher", signal.SIGTERM, 1),
    ("horovod", "launcher", signal.SIGTERM, 1),
    ("mpi", "launcher", signal.SIGUSR1, 1),
]
TRANSPORTS = {"tensorflow": "loopback sockets", "gloo": "Gloo", "horovod": "Gloo", "mpi": "MPI"}


@pytest.mark.cluster
def test_a_run_is_stopped_in_every_way_and_goes_on_with_other_launchers(cli, command, unbroken, tmp_path):
    for launcher, victim, number, accumulate in STOPS:
        if launcher == "mpi" and ".mpi." not in installed_version():
            continue
        done = steps_logged(tmp_path)
        with Job(two_ranks(launcher, *command, "--accumulate", accumulate), tmp_path, EAGERLY) as job:
            ranks = job.wait_for_step(done + 2).ranks()
            assert launcher == "mpi" or job.addresses() == {"127.0.0.1"}  # mpirun itself listens on every interface.
            top = ranks[0].parent() if launcher == "mpi" else job.process
            ranks.get(victim, top).send_signal(number)
            assert_saved_and_left(job, number)
            assert not done or f"Resuming after step {done}." in job.text()
            assert f"Devices: 2 x CPU, on 1 host(s). Gradients travel by {TRANSPORTS[launcher]}." in job.text()
    assert cli(*command, "--output", tmp_path).json_lines()[0]["step"] == STEPS
    assert_follows(tmp_path, unbroken)
    assert_same_weights(read_weights(tmp_path), read_weights(unbroken), 1e-4)


@pytest.mark.cluster
def test_ranks_whose_launcher_is_killed_save_and_free_the_run_folder(command, tmp_path):
    with Job(two_ranks("gloo", *command), tmp_path, EAGERLY) as job:
        job.wait_for_step(2).descendants()
        for helper in [*job.children(), job.process]:  # With these gone, nothing signals the ranks.
            helper.kill()
        job.outcome()
    assert steps_saved(tmp_path) == [steps_logged(tmp_path)] != [STEPS]


@pytest.mark.slow
@pytest.mark.parametrize(("minutes", "saved"), [(1, [3, 5, 8, 10, 12]), (30, [5, 8, 10, 12]), (0, [5, 10, 12])])
def test_checkpoints_come_by_time_too_and_before_an_evaluation(cli, command, tmp_path, monkeypatch, minutes, saved):
    class Clock:
        @staticmethod
        def monotonic():
            return 20.0 * len(steps)

    steps, after_step = [], Reporter.after_step
    monkeypatch.setattr(Reporter, "after_step", lambda *given: (after_step(*given), steps.append(given[1])))
    monkeypatch.setattr(interruptions, "time", Clock)
    flags = f"--steps 12 --checkpoint-every 5 --checkpoint-minutes {minutes} --eval-every 9 --keep-checkpoints 9"
    assert cli(*command, *flags.split(), "--output", tmp_path).code == 0
    assert steps_saved(tmp_path) == saved


@pytest.mark.parametrize(("step_seconds", "every"), [(0.001, 8), (0.06, 4), (0.2, 1)])
def test_ranks_exchange_less_often_while_steps_are_short(monkeypatch, step_seconds, every):
    step, exchanges = 0, []
    monkeypatch.setattr(interruptions, "time", SimpleNamespace(monotonic=lambda: step * step_seconds))
    watch = interruptions.Interruptions(SimpleNamespace(rank=0, size=2, hosts_changed=False, total=lambda own: own), 0)
    for step in range(1, 20):
        if not watch.may_wait():
            watch.exchange()
            exchanges.append(step)
    assert exchanges == list(range(1, 20, every))


def test_a_second_ctrl_c_leaves_at_once_and_nohup_is_respected():
    watch, before = interruptions.Interruptions(LocalCommunicator(), 0), signal.signal(signal.SIGHUP, signal.SIG_IGN)
    handler = signal.getsignal(signal.SIGTERM)
    try:
        with watch.deferring_signals():
            signal.raise_signal(signal.SIGHUP)
            assert not any(watch.exchange())
            signal.raise_signal(signal.SIGINT)
            assert watch.exchange().stop == signal.SIGINT
            signal.raise_signal(signal.SIGTERM)  # As --workers passes the same key press on.
            with pytest.raises(KeyboardInterrupt):
                signal.raise_signal(signal.SIGINT)
    finally:
        signal.signal(signal.SIGHUP, before)
    assert signal.getsignal(signal.SIGTERM) is handler
