"""Writes a SavedModel with its warm-up requests, checks it, and only then gives it a version number."""

import contextlib
import dataclasses
import itertools
import os
import subprocess
import sys
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow_serving.apis import predict_pb2, prediction_log_pb2

from tfbert import files, urls
from tfbert.console import log
from tfbert.errors import TfbertError, UserError
from tfbert.modeling.writer import save_tokenizer
from tfbert.serving import replay
from tfbert.serving.replay import WARM_UP
from tfbert.serving.served import Served
from tfbert.serving.signatures import Signatures, WarmUpRequest, input_names, make_signatures, sample_requests
from tfbert.storage import Bucket, uploads
from tfbert.storage.bucket import in_parallel
from tfbert.tf_internals import saved_graph
from tfbert.version import __version__

FORMAT_VERSION = 1
TOLERANCE = 1e-4  # As a share of an output's largest value, or of 1.
_PYTHON_OPS = {"PyFunc", "PyFuncStateless", "EagerPyFunc"}
UNNUMBERED = "version"
_GRAPH = "saved_model.pb"


def export_model(
    served: Served, output: str | Path, add: Callable[[Path], Mapping[str, Any]] = lambda folder: {}
) -> Path | str:
    """Adds a version to the folder `output`, and returns that version's folder, or its URL.

    `add` may write more files into it once the SavedModel has passed its checks, and gives their part of tfbert.json.
    """
    check_base(output)
    signatures = make_signatures(served)
    requests = list(sample_requests(signatures, served.vocabulary, served.max_length))
    with unnumbered(output) as folder:
        try:
            _write(folder, served, signatures, requests)
        except tf.errors.OpError as error:
            raise TfbertError(f"Cannot write in {output}: {error.message}") from error
        check_ops(folder)
        largest = check_reload(folder, signatures, requests)
        files.write_json((folder / WARM_UP).with_name("tfbert.json"), {**describe(served), **add(folder)})
        version = upload(folder, output) if urls.is_url(output) else publish(folder)
    for name, signature in signatures.items():
        log.info(f"{name}: {', '.join(input_names(signature))} -> {', '.join(sorted(signature.structured_outputs))}")
    log.info(
        "Checked: it has only ops that TensorFlow Serving links, and in a process without tfbert it answers as the "
        f"model does (largest difference {largest:.1g})."
    )
    return version


def describe(served: Served) -> dict[str, Any]:
    """The content of tfbert.json, which tells a client what the model is."""
    description = {"format_version": FORMAT_VERSION, "tfbert": __version__, "task": served.pipeline.task}
    description |= {"max_length": served.max_length, **dataclasses.asdict(served.settings)}
    return {**description, **served.embedder().pipeline.details, **served.pipeline.details}


def _write(folder: Path, served: Served, signatures: Signatures, requests: Iterable[WarmUpRequest]) -> None:
    root = tf.Module()
    root.weights = [variable.value for variable in served.model.weights]  # Keras's layers stay out of the file.
    tf.saved_model.save(root, str(folder), signatures, tf.saved_model.SaveOptions(experimental_custom_gradients=False))

    extra = (folder / WARM_UP).parent
    # For clients of the token-id signatures.
    save_tokenizer(extra, served.vocabulary, served.encoder.config, served.max_length)
    with tf.io.TFRecordWriter(str(folder / WARM_UP)) as writer:
        for request in requests:
            record = prediction_log_pb2.PredictionLog()
            record.predict_log.request.model_spec.signature_name = request.signature
            for name, values in request.inputs.items():
                record.predict_log.request.inputs[name].CopyFrom(tf.make_tensor_proto(values))
            writer.write(record.SerializeToString(deterministic=True))


def ops_in(folder: Path) -> set[str]:
    """The types of the ops in a SavedModel."""
    graph = saved_graph((folder / _GRAPH).read_bytes())
    functions = graph.library.function
    nodes = [*graph.node, *(node for function in functions for node in function.node_def)]
    return {node.op for node in nodes} - {function.signature.name for function in functions}


def check_ops(folder: Path) -> None:
    """Refuses a graph with other ops than TensorFlow's own, which alone are sure to be in every server."""
    if missing := {op for op in ops_in(folder) if op in _PYTHON_OPS or not hasattr(tf.raw_ops, op)}:
        raise TfbertError(
            f"The graph needs {', '.join(sorted(missing))}, which a server may lack. Nothing was exported."
        )


def check_reload(folder: Path, signatures: Signatures, requests: Sequence[WarmUpRequest]) -> float:
    """Compares a fresh process's answers to the warm-up `requests` with the model's. Returns the largest difference."""
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch) / "responses"
        replay_in_new_process(str(folder), str(path))
        responses = [predict_pb2.PredictResponse.FromString(record) for record in replay.read_records(path)]
    largest = 0.0
    for request, response in zip(requests, responses, strict=True):
        outputs = signatures[request.signature](**{name: tf.constant(x) for name, x in request.inputs.items()})
        for name, expected in outputs.items():
            gap = difference(tf.make_ndarray(response.outputs[name]), expected.numpy())
            if np.isnan(gap):
                raise UserError(f"The model's {name} is not finite, so its weights are unsound. Nothing was exported.")
            if gap > TOLERANCE:
                raise TfbertError(
                    f"Reloaded, {request.signature} gives another {name} than the model. Nothing was exported."
                )
            largest = max(largest, gap)
    return largest


def replay_in_new_process(folder: str, responses: str) -> None:
    """Runs `replay.main` in an interpreter that cannot import tfbert."""
    command = [sys.executable, "-P", replay.__file__, folder, responses]  # -P hides the script's neighbours from it.
    on_cpu = os.environ | {"CUDA_VISIBLE_DEVICES": ""}  # This process may hold a GPU's memory.
    child = subprocess.run(command, input="", capture_output=True, text=True, errors="replace", env=on_cpu)
    if child.returncode:
        reason = " ".join(child.stderr.strip().splitlines()[-3:]) or f"exit code {child.returncode}"
        raise TfbertError(f"The SavedModel does not run in a fresh process ({reason}). Nothing was exported.")


def difference(found: np.ndarray, expected: np.ndarray) -> float:
    """The largest one, to be held against `TOLERANCE`."""
    if found.shape != expected.shape or expected.dtype.kind != "f":
        return float(not np.array_equal(found, expected))
    if not np.isfinite(expected).all():
        return np.nan
    return float(np.abs(found - expected).max(initial=0) / np.abs(expected).max(initial=1))


def check_base(output: str | Path) -> None:
    """Refuses an --output that cannot hold versions."""
    if urls.is_url(output):
        is_file = Bucket(output).entry() is not None
        is_model = Bucket(output).entry(_GRAPH) is not None
    else:
        folder = files.free_of_wildcards(Path(output).expanduser())
        is_file = folder.is_file()
        is_model = (folder / _GRAPH).exists()
    if is_file:
        raise UserError(f"--output must be a folder, and {output} is a file.")
    if is_model:
        raise UserError(f"{output} is itself a SavedModel. Give --output the folder that holds the versions.")
    uploads.check_target(output, is_folder=True)


@contextlib.contextmanager
def unnumbered(output: str | Path) -> Iterator[Path]:
    """A hidden folder on a disk, for a new version."""
    base = files.free_of_wildcards(urls.copies_folder() if urls.is_url(output) else Path(output).expanduser())
    base.mkdir(parents=True, exist_ok=True)
    files.remove_abandoned(base, UNNUMBERED)
    with files.hidden_folder(base / UNNUMBERED) as folder:
        yield folder


def publish(folder: Path) -> Path:
    """Renames a finished folder to the number after the highest beside it."""
    newest = max((int(path.name) for path in folder.parent.iterdir() if path.name.isdecimal()), default=0)
    versions = (folder.with_name(str(number)) for number in itertools.count(newest + 1))
    return next(version for version in versions if files.publish_once(folder, version))


def upload(folder: Path, output: str | Path) -> str:
    """Gives a finished folder the next number in a bucket, and returns its URL.

    A bucket cannot rename. So the files go to a hidden name, and are copied within the store, the graph last.
    """
    bucket = Bucket(output)
    names = uploads.names_in(folder)
    hidden = f".{UNNUMBERED}.{uuid.uuid4().hex[:8]}{files.PARTIAL_SUFFIX}"

    def place(name: str, target: str) -> None:
        if bucket.can_copy:
            bucket.copy(f"{hidden}/{name}", target)
        else:
            bucket.upload(folder / name, target)

    try:
        in_parallel(lambda name: bucket.upload(folder / name, f"{hidden}/{name}"), names if bucket.can_copy else ())
        newest = max((int(name) for name in bucket.children() if name.isdecimal()), default=0)
        claim = hidden.encode()
        number = next(n for n in itertools.count(newest + 1) if bucket.create(f".claims/{n}", claim) == claim)
        _fill_version(bucket, str(number), names, place)
    finally:
        with contextlib.suppress(TfbertError):
            uploads.delete_folder(Bucket(urls.join(output, hidden)))
    return urls.join(output, str(number))


def _fill_version(bucket: Bucket, version: str, names: list[str], place: Callable[[str, str], None]) -> None:
    """Places a version's files. A server loads it once the graph is there, so that comes last and goes first."""
    try:
        for group in ([name for name in names if name != _GRAPH], [_GRAPH]):
            in_parallel(lambda name: place(name, f"{version}/{name}"), group)
    except BaseException:
        with contextlib.suppress(TfbertError):
            bucket.delete(f"{version}/{_GRAPH}")
            uploads.delete_folder(Bucket(urls.join(bucket.url, version)))
        raise
