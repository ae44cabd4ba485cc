import functools
import os
import signal
from pathlib import Path

import hypothesis
import pytest

from tfbert.cli.runtime import prepare_for_tensorflow

prepare_for_tensorflow()
signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell hides it from background jobs, and so from theirs.
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="Also run the slow, peer and cluster tests.")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--all"):
        heavy = [item for item in items if any(map(item.get_closest_marker, ("slow", "peer", "cluster")))]
        config.hook.pytest_deselected(items=heavy)
        items[:] = [item for item in items if item not in heavy]


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TFBERT_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("TFBERT_TEST_DATA"):
        pytest.skip("needs real data: set TFBERT_TEST_DATA (see docs/development.md)")
    return Path(os.environ["TFBERT_TEST_DATA"]).resolve()


@pytest.fixture(scope="session")
def toy(tmp_path_factory):
    from tests.support import Toy

    return Toy.write(tmp_path_factory.mktemp("toy"))


@pytest.fixture(scope="session")
def labelled(tmp_path_factory):
    from tests.labelled import write_tasks

    return write_tasks(tmp_path_factory.mktemp("labelled"))


@pytest.fixture(scope="session")
def trained(labelled, tmp_path_factory):
    """Gives a task's run, which is trained when it is first asked for."""
    from tests.labelled import LEARN
    from tests.support import run_command

    @functools.cache
    def train(task):
        run = tmp_path_factory.mktemp(task)
        run_command(*labelled[task].command, *LEARN, "--output", run)
        return run

    return train


@pytest.fixture
def cli(capfd):
    """Runs a command in this process, which spares each test the import of TensorFlow."""
    from tests.support import Outcome
    from tfbert.cli.main import main

    def run(*arguments):
        capfd.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        return Outcome(stop.value.code, *capfd.readouterr())

    return run
