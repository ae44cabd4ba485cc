"""scripts/multi-host with a stand-in for horovodrun. test_pods.py runs it over ssh."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.jobs import wait_until
from tests.support import ROOT, Outcome

# Notes its arguments, and exits with the next of CODES. Without one, it waits for SIGTERM.
STAND_IN = f"""#!{sys.executable}
import json, os, pathlib, signal, sys
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
calls = pathlib.Path(sys.argv[0]).with_name("calls")
with calls.open("a") as file:
    print(json.dumps(sys.argv[1:]), file=file)
if codes := os.environ["CODES"].split():
    sys.exit(int(codes[calls.read_text().count("\\n") - 1]))
signal.sigwait([signal.SIGTERM])
print("saved")
"""


@pytest.fixture
def start(tmp_path):
    (tmp_path / "horovodrun").write_text(STAND_IN)
    (tmp_path / "horovodrun").chmod(0o755)
    path = os.pathsep.join([str(tmp_path), str(Path(sys.executable).parent), os.environ["PATH"]])

    def run(*arguments, **variables):
        environment = os.environ | {"PATH": path, "CODES": "0", "RETRY_SECONDS": "0"} | variables
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen([ROOT / "scripts/multi-host", *arguments], cwd=tmp_path, env=environment, **pipes)

    return run


def finish(process):
    out, err = process.communicate(timeout=60)
    return Outcome(process.returncode, out, err)


def calls(folder):
    return [json.loads(line) for line in (folder / "calls").read_text().splitlines()]


@pytest.mark.parametrize("hosts", ["a:8,b-1.test:4", "hostfile"])
def test_a_rank_starts_on_every_slot(start, tmp_path, hosts):
    (tmp_path / "hostfile").write_text("# Ours\na slots=8  # New\n\n b-1.test\tslots=4\r\n")
    assert finish(start(hosts, "tfbert", "pretrain", HOROVOD_ARGS="-p 2222")).code == 0
    (call,) = calls(tmp_path)
    assert "-np 12 -H a:8,b-1.test:4 -p 2222" in " ".join(call)
    assert call[-3:] == ["--", "tfbert", "pretrain"]


@pytest.mark.parametrize(
    ("codes", "code", "attempts"), [("75 2 143 0", 0, 4), ("1 1 1 255", 255, 4), ("2", 2, 1), ("127", 127, 1)]
)
def test_failures_are_retried_but_mistakes_are_not(start, tmp_path, codes, code, attempts):
    assert finish(start("a:1", "pretrain", CODES=codes)).code == code
    assert len(calls(tmp_path)) == attempts


def test_a_signal_reaches_the_job_and_ends_the_retries(start, tmp_path):
    process = start("a:1", "pretrain", CODES="")
    wait_until((tmp_path / "calls").exists)
    process.send_signal(signal.SIGTERM)
    assert finish(process)[:2] == (143, "saved\n")
    assert len(calls(tmp_path)) == 1


@pytest.mark.parametrize("hosts", ["a", "a:0", "a:8,", "missing.txt", ""])
def test_hosts_without_slots_are_refused(start, hosts):
    finish(start(hosts, "pretrain")).assert_refused("a:8,b:8")
