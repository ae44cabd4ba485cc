"""What an export must pass before a server may see it."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf import saved_model_pb2
from tensorflow_serving.apis import predict_pb2

from tfbert.errors import TfbertError, UserError
from tfbert.serving import replay
from tfbert.serving.signatures import Request, Signatures

TOLERANCE = 1e-4  # As a share of an output's largest value, or of 1.
_PYTHON_OPS = {"PyFunc", "PyFuncStateless", "EagerPyFunc"}


def ops_in(folder: Path) -> set[str]:
    [meta_graph] = saved_model_pb2.SavedModel.FromString((folder / "saved_model.pb").read_bytes()).meta_graphs
    functions = meta_graph.graph_def.library.function
    nodes = [*meta_graph.graph_def.node, *(node for function in functions for node in function.node_def)]
    return {node.op for node in nodes} - {function.signature.name for function in functions}


def check_ops(folder: Path) -> None:
    """Every server links TensorFlow's own ops. The stock one has some of tensorflow-text's too, which we do without."""
    if missing := {op for op in ops_in(folder) if op in _PYTHON_OPS or not hasattr(tf.raw_ops, op)}:
        raise TfbertError(
            f"The graph needs {', '.join(sorted(missing))}, which a server may lack. Nothing was exported."
        )


def check_reload(folder: Path, signatures: Signatures, requests: Sequence[Request]) -> float:
    """Compares a fresh process's answers to the warm-up `requests` with the model's. Returns the largest difference."""
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch) / "responses"
        # -P keeps the script's neighbours from being taken for libraries.
        command = [sys.executable, "-P", replay.__file__, str(folder), str(path)]
        on_cpu = os.environ | {"CUDA_VISIBLE_DEVICES": ""}  # This process may hold a GPU's memory.
        child = subprocess.run(command, input="", capture_output=True, text=True, errors="replace", env=on_cpu)
        if child.returncode:
            reason = " ".join(child.stderr.strip().splitlines()[-3:]) or f"exit code {child.returncode}"
            raise TfbertError(f"The SavedModel does not run in a fresh process ({reason}). Nothing was exported.")
        responses = [predict_pb2.PredictResponse.FromString(record) for record in replay.read_records(path)]

    largest = 0.0
    for request, response in zip(requests, responses, strict=True):
        outputs = signatures[request.signature](**{name: tf.constant(x) for name, x in request.inputs.items()})
        for name, expected in outputs.items():
            difference = _difference(tf.make_ndarray(response.outputs[name]), expected.numpy())
            if np.isnan(difference):
                raise UserError(f"The model's {name} is not finite, so its weights are unsound. Nothing was exported.")
            if difference > TOLERANCE:
                raise TfbertError(
                    f"Reloaded, {request.signature} gives another {name} than the model. Nothing was exported."
                )
            largest = max(largest, difference)
    return largest


def _difference(found: np.ndarray, expected: np.ndarray) -> float:
    if found.shape != expected.shape or expected.dtype.kind != "f":
        return float(not np.array_equal(found, expected))
    if not np.isfinite(expected).all():
        return np.nan
    return float(np.abs(found - expected).max(initial=0) / np.abs(expected).max(initial=1))
