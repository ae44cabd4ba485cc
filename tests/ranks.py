"""What a test's program needs in order to start as a rank."""

import gc
import json

from tfbert.commands.process import OPTIONAL_FOR_KERAS, prepare_for_tensorflow


def rank_of(environment):
    """The rank that a process was started as, if any."""
    if "TF_CONFIG" in environment:
        return json.loads(environment["TF_CONFIG"])["task"]["index"]
    rank = environment.get("HOROVOD_RANK") or environment.get("OMPI_COMM_WORLD_RANK")
    return rank and int(rank)


def import_tensorflow():
    """In half the usual time."""
    prepare_for_tensorflow(OPTIONAL_FOR_KERAS)
    gc.disable()
    import tensorflow

    gc.freeze()
    gc.enable()
    trace_quickly()
    return tensorflow


def trace_quickly():
    """Most of the tests' time goes into making ops. Each passes a wrapper, copies Python's stack and leaves objects.

    The graphs stay the same, but an error in one no longer names the line that made its op.
    """
    import tensorflow as tf

    tf.debugging.disable_traceback_filtering()
    tf.__internal__.create_c_op.__wrapped__.__defaults__ = (None, False)  # The second is `extract_traceback`.
    gc.set_threshold(50_000, 20, 100)
