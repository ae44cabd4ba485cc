"""The build itself runs in scripts/setup, and the tests on real ranks use what it built."""

import signal
import subprocess
import sysconfig

import psutil
import pytest

from tests.support import horovodrun
from tfbert.distributed import horovod_build


@pytest.fixture
def commands(monkeypatch, tmp_path):
    """A machine without Horovod, on which the commands that would run are only noted."""
    seen = []
    monkeypatch.setenv("TFBERT_CACHE", str(tmp_path))
    monkeypatch.setattr(horovod_build, "installed_version", lambda: None)
    monkeypatch.setattr(horovod_build, "_run", lambda _, command, *__: seen.append(command))
    return seen


def test_without_a_compiler_it_says_what_to_install(cli, commands, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    cli("install-horovod").assert_refused("a C++ compiler and make", "apt-get install g++", "one process")
    cli("install-horovod", "--mpi").assert_refused("libopenmpi-dev")
    assert commands == []


def test_mpi_without_its_headers_is_not_found(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    for status in (0, 1):
        for name in ("mpicxx", "mpirun"):
            (tmp_path / name).write_text(f"#!/bin/sh\nexit {status}\n")
            (tmp_path / name).chmod(0o755)
        assert horovod_build.mpi_found() == (status == 0)


def test_a_source_with_another_checksum_is_never_unpacked(cli, commands, monkeypatch, tmp_path):
    monkeypatch.setattr(horovod_build, "missing_build_tools", list)
    (tmp_path / "horovod.tar.gz").write_text("something else")
    cli("install-horovod", "--source", tmp_path / "horovod.tar.gz").assert_refused(horovod_build.SHA256)
    assert commands == []


def test_a_cached_wheel_serves_only_its_own_python_and_tensorflow(cli, commands, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    wheel = tmp_path / "horovod" / f"{sysconfig.get_config_var('SOABI')}-{horovod_build.build_label(False)}" / "a.whl"
    wheel.parent.mkdir(parents=True)
    wheel.touch()
    assert cli("install-horovod").code == 0
    assert commands[1][-1] == str(wheel)
    monkeypatch.setattr("importlib.metadata.version", lambda _: "2.99.0")
    cli("install-horovod").assert_refused("compiler")


def test_nccl_needs_a_toolkit_only_to_be_built(cli, commands, monkeypatch, tmp_path):
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    cli("install-horovod", "--nccl").assert_refused("no nvcc", "CUDA_HOME")
    built = f"{horovod_build.VERSION}+{horovod_build.build_label(False).replace('.r', '.nccl.cuda12.r')}"
    monkeypatch.setattr(horovod_build, "installed_version", lambda: built)
    assert (built in cli("install-horovod", "--no-mpi").err, commands) == (True, [])


@pytest.mark.parametrize(("on_sigterm", "code"), [("exit 143", 143), ("", -signal.SIGKILL)])
def test_horovodrun_keeps_the_exit_code_of_a_rank_that_it_stops(monkeypatch, on_sigterm, code):
    """The thread that stops the rank runs to its end before the one that waits for it, as on a busy machine."""
    horovodrun()
    from horovod.runner.common.util.safe_shell_exec import terminate_executor_shell_and_children

    monkeypatch.setenv("TFBERT_GRACE_SECONDS", "60" if on_sigterm else "0.1")
    rank = f"""sh -c 'trap "{on_sigterm}" TERM; echo; while :; do sleep 0.05; done'"""
    with subprocess.Popen(f"{rank}\nexit $?", shell=True, stdout=subprocess.PIPE) as shell:
        shell.stdout.readline()
        terminate_executor_shell_and_children(shell.pid)
        assert shell.wait() == code


@pytest.mark.slow
def test_a_signal_to_horovodrun_ends_the_ranks_of_mpi():
    command = [*horovodrun("mpi"), "-c", "import time; print(flush=True); time.sleep(600)"]
    with subprocess.Popen([*map(str, command)], stdout=subprocess.PIPE, stdin=subprocess.DEVNULL) as job:
        job.stdout.readline()
        started = psutil.Process(job.pid).children(recursive=True)
        job.terminate()
        job.wait()
        _, left = psutil.wait_procs(started, timeout=30)
        running = [process for process in left if process.status() != psutil.STATUS_ZOMBIE]
        for process in running:
            process.kill()
    assert (len(started) >= 2, running) == (True, [])


def test_doctor_says_what_works(cli):
    horovodrun()
    outcome = cli("doctor")
    statuses = {line.split()[1]: line.split()[0] for line in outcome.out.splitlines()}
    assert (outcome.code, {statuses[name] for name in ("TensorFlow", "tensorflow-text", "Horovod")}) == (0, {"ok"})


def test_doctor_says_what_is_missing_or_broken(cli, commands, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr("tfbert.commands.doctor._TENSORFLOW", "found = dict(tensorflow='2', keras='3', gpus=0)")
    monkeypatch.setattr("tfbert.commands.doctor._TEXT", "raise ImportError('undefined symbol')")
    outcome = cli("doctor")
    assert outcome.code == 1
    for words in ("broken  tensorflow-text  ImportError: undefined symbol", "missing Horovod", "missing Build tools"):
        assert words in outcome.out
