import functools
import gc
import os
import shutil
import signal
from pathlib import Path

import filelock
import hypothesis
import pytest

from tests.ranks import trace_quickly
from tfbert.commands.process import prepare_for_tensorflow

prepare_for_tensorflow()
# Optimising a toy's machine code takes far longer than all its steps. The demo's test compiles as users do.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true")
os.environ.setdefault("HOROVOD_CYCLE_TIME", "15")  # At the usual 3 ms, a rank that waits takes a seventh of a core.
pytest.register_assert_rewrite("tests.runs", "tests.support")
signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell hides it from background jobs, and so from theirs.
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
hypothesis.settings.load_profile("seeded")

NEED_ALL = ("slow", "peer", "cluster")
LONGEST = (
    "test_demo",
    "test_every_family",
    "test_contract",
    "test_answers",
    "test_elastic",
    "test_any_layout",
    "test_pods",
    "test_batch_script",
    "test_peers",
    "test_docs_commands",
    "test_train",
)


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="Also run the slow, peer and cluster tests.")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--all"):
        heavy = [item for item in items if any(map(item.get_closest_marker, NEED_ALL))]
        config.hook.pytest_deselected(items=heavy)
        items[:] = [item for item in items if item not in heavy]
    items.sort(key=lambda item: item.path.stem not in LONGEST)  # So that no process is left with one at the end.


@pytest.fixture(scope="session", autouse=True)
def _quick_tracing():
    trace_quickly()


@pytest.fixture(scope="module", autouse=True)
def _short_collections():
    """Tracing a graph sets off many collections, and each would go through all that has been imported or cached."""
    gc.collect()
    gc.freeze()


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
def shallow(tmp_path_factory):
    """The toy with one layer, whose step is traced in two thirds of the time."""
    from tests.support import Toy

    return Toy.write(tmp_path_factory.mktemp("shallow"), layers=1)


@pytest.fixture(scope="session")
def shallow_model(shallow, made_once):
    """A model folder with one layer, to fine-tune from."""
    from tests.support import run_command, without_graphs

    def train(run):
        with without_graphs():
            run_command("pretrain", *shallow.flags(), "--steps", 1, "--num-buckets", 1, "--output", run)

    return made_once("shallow", train) / "model"


@pytest.fixture(scope="session")
def labelled(tmp_path_factory):
    from tests.labelled import write_tasks

    return write_tasks(tmp_path_factory.mktemp("labelled"))


@pytest.fixture(scope="session")
def made_once(request, tmp_path_factory):
    """Gives the folder of a name, which `fill` fills for whichever of pytest's processes asks first."""
    from tests.support import with_graphs

    own = tmp_path_factory.getbasetemp()
    shared = (own.parent if hasattr(request.config, "workerinput") else own) / "shared"
    shared.mkdir(exist_ok=True)

    def make(name, fill):
        folder, done = shared / name, shared / f"{name}.done"
        with filelock.FileLock(shared / f"{name}.lock"):
            if not done.exists():
                shutil.rmtree(folder, ignore_errors=True)
                folder.mkdir()
                with with_graphs():  # Even if the test that asks first runs eagerly.
                    fill(folder)
                done.touch()
        return folder

    return make


@pytest.fixture(scope="session")
def trained(labelled, made_once):
    """Gives a task's run, which is trained when it is first asked for."""
    from tests.labelled import LEARN
    from tests.support import run_command

    return lambda task: made_once(task, lambda run: run_command(*labelled[task].command, *LEARN, "--output", run))


@pytest.fixture(scope="session")
def models(labelled, trained):
    start = labelled["qa"].command[labelled["qa"].command.index("--init-from") + 1]
    return lambda task: start if task == "fill-mask" else trained(task)


@pytest.fixture
def replaying_here(monkeypatch):
    """An export is reloaded and checked in this process, which spares a new one the import of TensorFlow."""
    from tfbert.serving import replay, saved_model

    monkeypatch.setattr(saved_model, "replay_in_new_process", replay.main)


@pytest.fixture(scope="session")
def exported(models, made_once):
    """Gives the first version of a task's toy model, which is exported when it is first asked for."""
    from tests.support import run_command
    from tfbert.serving import replay, saved_model

    def export(task, folder):
        with pytest.MonkeyPatch.context() as patch:
            if task != "classify":  # That one is checked as a user's is.
                patch.setattr(saved_model, "replay_in_new_process", replay.main)
            run_command("export", models(task), "--max-characters", 2000, "--onnx", "--output", folder)

    return lambda task: made_once(f"export-{task}", functools.partial(export, task)) / "1"


@pytest.fixture(scope="session")
def s3_endpoint(tmp_path_factory):
    from tests.storage.server import s3_server

    if not shutil.which("weed"):
        pytest.skip("needs SeaweedFS's weed on PATH: .ci/run installs it")
    with s3_server(tmp_path_factory.mktemp("s3")) as endpoint:
        yield endpoint


@pytest.fixture
def small_parts(monkeypatch):
    """A toy corpus then has many parts, shards and windows."""
    from tests.corpora import shrink_parts

    shrink_parts(monkeypatch)


@pytest.fixture
def eagerly():
    from tests.support import without_graphs

    with without_graphs():
        yield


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
