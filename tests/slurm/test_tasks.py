"""Which processes of a real Slurm are ranks, and how they meet."""

import json
import re
import shlex
import sys

import pytest

from tests.jobs import wait_until
from tests.slurm.cluster import ADDRESSES
from tests.support import horovodrun

pytestmark = pytest.mark.cluster

ASK = shlex.join([sys.executable, "-c", "from tfbert.distributed.launcher import *; print(f'I am {launched_as()}')"])
RANKS = ["(0, 2)", "(1, 2)"]
MEET = """
import json, os, urllib.request
from tests.ranks import import_tensorflow
tf = import_tensorflow()
import horovod.tensorflow as hvd, psutil
from tfbert.distributed import connect

ranks = connect(peer_timeout=600)
assert connect().rank == ranks.rank == int(os.environ["SLURM_PROCID"])
server = os.environ["HOROVOD_GLOO_RENDEZVOUS_ADDR"].partition("/")[0]
direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
answers = set()
for path in ("/global/0", "/wrong:0/global/0"):
    for method in ("PUT", "GET", "HEAD", "DELETE"):
        try:
            answers.add(direct.open(urllib.request.Request(f"http://{server}{path}", method=method)).status)
        except urllib.error.HTTPError as error:
            answers.add(error.code)
total = int(ranks.total(tf.constant(10**ranks.rank, tf.int64)))
addresses = sorted({found.laddr.ip for found in psutil.Process().net_connections()})
place = [os.environ["SLURMD_NODENAME"], ranks.local_rank, ranks.local_size, hvd.cross_rank(), hvd.cross_size()]
everyones = ranks.gather([place, total, addresses, sorted(answers)])
if ranks.rank == 0:
    print(json.dumps(everyones))
"""


def answers(text):
    return sorted(re.findall(r"I am (None|\(.*?\))", text))


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        (f"srun -n 2 {ASK}", RANKS),
        (f"srun -N 2 -n 2 --mpi=pmi2 {ASK}", RANKS),
        (f"srun -n 2 bash -c {shlex.quote(ASK + '; true')}", RANKS),
        (f"salloc -n 4 srun -n 2 --preserve-env {ASK}", RANKS),
        (f"srun -n 1 {ASK}", ["None"]),
        (f"salloc -n 2 {ASK}", ["None"]),
        (f"srun -n 2 env -u SLURM_STEP_NUM_TASKS {ASK}", ["None"] * 2),
        (f"srun -n 2 env HOROVOD_RANK=3 HOROVOD_SIZE=4 {ASK}", ["(3, 4)"] * 2),
    ],
    ids=lambda given: given.replace(ASK, "")[:40] if isinstance(given, str) else "",
)
def test_a_steps_tasks_are_ranks(slurm, command, expected):
    outcome = slurm.run("bash", "-c", command)
    assert answers(outcome.out) == expected, outcome.err


def test_a_batch_script_is_one_rank_also_if_a_task_has_submitted_it(slurm, tmp_path):
    submit = f"sbatch -n 2 --output {tmp_path}/%j.out --wrap {shlex.quote(ASK)}"
    by_task = f"bash -c {shlex.quote(f'[ $SLURM_PROCID = 1 ] || {submit}')}"
    slurm.run("bash", "-c", f"{submit}; srun -N 1 -n 2 {by_task}; srun -N 2 -n 2 {by_task}")
    wait_until(lambda: not slurm.run("squeue", "--noheader").out, pause=0.2)
    assert [answers(path.read_text()) for path in tmp_path.iterdir()] == [["None"]] * 3


def test_a_command_that_is_typed_into_a_task_is_alone_and_its_srun_starts_ranks(slurm):
    typed = f"{ASK}\nsrun --overlap -n 2 {ASK} < /dev/null\nexit\n"
    in_terminal = "import pty, sys; pty.spawn(sys.argv[1:])"
    shell = ["srun", "-n", "2", "--kill-on-bad-exit=0", "--pty", "bash", "--norc", "-i", "-c", typed]
    outcome = slurm.run(sys.executable, "-c", in_terminal, *shell)
    assert answers(outcome.out) == [*RANKS, "None"], outcome.out


def test_mpirun_starts_ranks_of_its_own_in_an_allocation(slurm):
    horovodrun("mpi")
    outcome = slurm.run("bash", "-c", f"salloc -N 2 -n 3 mpirun --allow-run-as-root --oversubscribe -np 3 {ASK}")
    assert answers(outcome.out) == ["(0, 3)", "(1, 3)", "(2, 3)"], outcome.err


def test_a_scripts_tasks_meet_across_nodes_at_a_rendezvous_that_answers_nobody_else(slurm):
    horovodrun()
    outcome = slurm.run("srun", "-N", 2, "-n", 3, "--distribution=cyclic", sys.executable, "-c", MEET)
    assert outcome.code == 0, outcome.err
    places = [["a", 0, 2, 0, 2], ["b", 0, 1, 1, 2], ["a", 1, 2, 0, 1]]
    assert json.loads(outcome.out) == [[place, 111, [ADDRESSES[place[0]]], [403]] for place in places]
    folder = slurm.home / ".cache/tfbert-slurm"
    assert (folder.stat().st_mode & 0o777, list(folder.iterdir())) == (0o700, [])


def test_a_node_names_its_interfaces_if_the_chosen_one_is_not_there(slurm):
    horovodrun()
    meet = "from tfbert.distributed.slurm import meeting_of_tasks; meeting_of_tasks().__enter__()"
    outcome = slurm.run("srun", "-N", 2, "--kill-on-bad-exit=0", sys.executable, "-c", meet, TFBERT_INTERFACE="ib0")
    assert outcome.err.count("Set TFBERT_INTERFACE to one of its interfaces: lo, eth0.") == 2
