"""Runs an export's ONNX file."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from tfbert.resources import usable_cores

_CHUNK_POSITIONS = 2**11  # More are no faster on a CPU, as the activations leave its cache.


class OnnxModel:
    """An ONNX file in a session of ONNX Runtime."""

    def __init__(self, path: Path) -> None:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4  # Its errors are raised.
        options.intra_op_num_threads = usable_cores()  # It would count the host's, whatever a container may use.
        options.add_session_config_entry("session.force_spinning_stop", "1")  # Between calls, others need the cores.
        self._session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        self._inputs = [taken.name for taken in self._session.get_inputs()]
        self.shapes = {
            output.name: [size if isinstance(size, int) else None for size in output.shape]
            for output in self._session.get_outputs()
        }

    def __call__(self, rows: Mapping[str, Any]) -> dict[str, np.ndarray]:
        inputs = {name: np.asarray(rows[name], np.int64) for name in self._inputs}
        return dict(zip(self.shapes, self._session.run(None, inputs), strict=True))

    def in_chunks(self, rows: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """The same outputs in bounded memory. Those of padding mean nothing."""
        count, width = rows["attention_mask"].shape
        if count * width <= _CHUNK_POSITIONS:
            return self(rows)
        lengths = rows["attention_mask"].sum(1)
        outputs = {
            name: np.zeros([count, *(size or width for size in shape[1:])], np.float32)
            for name, shape in self.shapes.items()
        }
        for chosen in _chunks(lengths):
            found = self({name: rows[name][chosen, : lengths[chosen[0]]] for name in self._inputs})
            for name, values in found.items():
                place: Any = (chosen, *map(slice, values.shape[1:]))
                outputs[name][place] = values
        return outputs


def _chunks(lengths: np.ndarray) -> Iterator[np.ndarray]:
    """The rows, longest first. Only attention computes their padding."""
    order = np.argsort(-lengths, kind="stable")
    while len(order):
        count = max(_CHUNK_POSITIONS // lengths[order[0]], 1)
        yield order[:count]
        order = order[count:]
