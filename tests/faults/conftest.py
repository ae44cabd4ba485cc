import pytest

from tests.faults.reference import command_for, train_unbroken


@pytest.fixture(scope="session")
def command(shallow):
    return command_for(shallow)


@pytest.fixture(scope="session")
def unbroken(shallow, made_once):
    return made_once("unbroken", lambda run: train_unbroken(shallow, run))


@pytest.fixture
def brake(tmp_path_factory, monkeypatch):
    """Jobs with the fault `steps-slowly` do so until this file is deleted."""
    (path := tmp_path_factory.mktemp("brake") / "on").touch()
    monkeypatch.setenv("BRAKE", str(path))
    return path
