import functools

import pytest
import tensorflow as tf


@pytest.fixture(scope="session")
def loaded(exported):
    """Gives a task's export, which is loaded once."""
    return functools.cache(lambda task: tf.saved_model.load(str(exported(task))))
