import pytest

from tests.faults.jobs import STEPS, Job, two_ranks


@pytest.fixture(scope="session")
def command(toy):
    """Dropout, masking and buckets are on."""
    flags = f"--steps {STEPS} --total-batch-size 10 --num-buckets 2 --learning-rate 2e-3 --log-every 1 --no-xla"
    return ["pretrain", *toy.flags(), "--eval", toy.held_out, *flags.split()]


@pytest.fixture(scope="session")
def unbroken(command, tmp_path_factory):
    """On two Horovod ranks."""
    with Job(two_ranks("horovod", *command), tmp_path_factory.mktemp("unbroken")) as job:
        outcome = job.outcome()
    assert outcome.json_lines()[0]["step"] == STEPS
    assert outcome.err.count("2 horovod worker") == 1
    return job.run
