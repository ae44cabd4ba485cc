"""Which held-out rows a model has been trained on, in its own run or in that of a starting model or a teacher.

A run folder keeps their hashes. A model folder, which gets published, has none.
"""

import zlib
from pathlib import Path

import numpy as np
import safetensors.numpy

from tfbert.data.examples import StoredExamples
from tfbert.errors import reading_errors
from tfbert.modeling import ModelFolder
from tfbert.run_folder import RunFolder
from tfbert.tasks import Task

NONE = np.zeros(0, np.uint64)


def hashes_of(task: Task, examples: StoredExamples) -> np.ndarray:
    """They differ between tasks, as a text's tags do not give its class away."""
    return examples.row_hashes() ^ np.uint64(zlib.crc32(task.name.encode()))


def of_model(model: ModelFolder) -> np.ndarray:
    """Those of the run whose model or checkpoint this is, if any."""
    run = RunFolder.holding(model.path)
    return read(run.trained_rows) if run else NONE


def read(path: Path) -> np.ndarray:
    if not path.exists():
        return NONE
    with reading_errors(str(path)):
        return safetensors.numpy.load_file(path)["hashes"]


def as_file(hashes: np.ndarray) -> bytes:
    """Empty if there are none."""
    return safetensors.numpy.save({"hashes": hashes}) if len(hashes) else b""
