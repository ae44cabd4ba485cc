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
    return tensorflow
