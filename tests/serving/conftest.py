import functools

import pytest

from tests.support import run_command


@pytest.fixture(scope="session")
def models(labelled, trained):
    start = labelled["qa"].command[labelled["qa"].command.index("--init-from") + 1]
    return lambda task: start if task == "fill-mask" else trained(task)


@pytest.fixture(scope="session")
def exported(models, tmp_path_factory):
    """Gives the first version of a task's toy model, which is exported when it is first asked for."""

    @functools.cache
    def export(task):
        folder = tmp_path_factory.mktemp("export")
        run_command("export", models(task), "--output", folder, "--max-characters", 2000)
        return folder / "1"

    return export
