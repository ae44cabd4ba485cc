import pytest

from tests.support import run_command


@pytest.fixture(scope="session")
def models(labelled, trained):
    start = labelled["qa"].command[labelled["qa"].command.index("--init-from") + 1]
    return lambda task: start if task == "fill-mask" else trained(task)


@pytest.fixture(scope="session")
def exported(models, made_once):
    """Gives the first version of a task's toy model, which is exported when it is first asked for."""

    def export(task):
        command = ["export", models(task), "--max-characters", 2000, "--output"]
        return made_once(f"export-{task}", lambda folder: run_command(*command, folder)) / "1"

    return export
