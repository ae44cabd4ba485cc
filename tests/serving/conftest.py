import functools

import pytest
import tensorflow as tf

from tests.support import run_command
from tfbert.serving import replay, saved_model


@pytest.fixture(scope="session")
def models(labelled, trained):
    start = labelled["qa"].command[labelled["qa"].command.index("--init-from") + 1]
    return lambda task: start if task == "fill-mask" else trained(task)


@pytest.fixture
def replaying_here(monkeypatch):
    """An export is reloaded and checked in this process, which spares a new one the import of TensorFlow."""
    monkeypatch.setattr(saved_model, "replay_in_new_process", replay.main)


@pytest.fixture(scope="session")
def exported(models, made_once):
    """Gives the first version of a task's toy model, which is exported when it is first asked for."""

    def export(task, folder):
        with pytest.MonkeyPatch.context() as patch:
            if task != "classify":  # That one is checked as a user's is.
                patch.setattr(saved_model, "replay_in_new_process", replay.main)
            run_command("export", models(task), "--max-characters", 2000, "--output", folder)

    return lambda task: made_once(f"export-{task}", functools.partial(export, task)) / "1"


@pytest.fixture(scope="session")
def loaded(exported):
    """Gives a task's export, which is loaded once."""
    return functools.cache(lambda task: tf.saved_model.load(str(exported(task))))
