"""Loads TensorFlow in half the time, for the ranks that horovodrun starts as new interpreters."""

import gc
import sys

from tfbert.cli.runtime import prepare_for_tensorflow

OPTIONAL_FOR_KERAS = {"matplotlib", "pandas", "scipy", "sklearn"}  # It imports those that it finds.


def import_tensorflow():
    prepare_for_tensorflow()
    hidden = OPTIONAL_FOR_KERAS - sys.modules.keys()
    sys.modules.update(dict.fromkeys(hidden))
    gc.disable()
    import tensorflow  # noqa: F401

    gc.freeze()
    gc.enable()
    for name in hidden:
        del sys.modules[name]
