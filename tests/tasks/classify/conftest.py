import pytest

from tests.support import run_command, without_graphs
from tests.tasks.classify.tickets import Tickets


@pytest.fixture(scope="session")
def tickets(made_once):
    return Tickets(made_once("tickets", lambda folder: Tickets(folder).write()))


@pytest.fixture(scope="session")
def abstaining(tickets, made_once):
    """A run that probes, learns from unlabelled texts, calibrates and abstains."""
    return made_once("abstaining", lambda run: run_command(*tickets.abstaining_command, "--output", run))


@pytest.fixture(scope="session")
def probed(tickets, made_once):
    """A run on 24 labelled texts, with a rate too low to change what the probe has found."""

    def train(run):
        with without_graphs():
            run_command(*tickets.command, "--steps", 1, "--learning-rate", 1e-9, "--output", run)

    return made_once("probed", train)
