import contextlib
import functools

import pytest

import tfbert


@pytest.fixture(scope="package")
def served(exported, models):
    """Gives the URL of a task's toy model, under the name `toy`. Most are exports, and two are run folders."""
    with contextlib.ExitStack() as stack:

        @functools.cache
        def start(task, **flags):
            model = models(task) if task in ("embed", "rerank") else exported(task).parent
            return stack.enter_context(tfbert.serve(model, port=0, name="toy", poll_seconds=3600, **flags))

        yield start
