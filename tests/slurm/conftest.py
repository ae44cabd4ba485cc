import contextlib

import pytest

from tests.jobs import wait_until
from tests.slurm.cluster import Slurm


@pytest.fixture(scope="session")
def _cluster(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        yield Slurm(tmp_path_factory.mktemp("slurm"), stack)


@pytest.fixture
def slurm(_cluster):
    yield _cluster
    _cluster.run("scancel", "--user=root")
    wait_until(lambda: not _cluster.run("squeue", "--noheader").out, pause=0.2)
