"""Writes a SavedModel with its warm-up requests, checks it, and only then gives it a version number."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import tensorflow as tf
from tensorflow_serving.apis import prediction_log_pb2

from tfbert import files, urls
from tfbert.console import log
from tfbert.errors import TfbertError
from tfbert.modeling.folder import save_tokenizer
from tfbert.serving import checks, versions
from tfbert.serving.replay import WARM_UP
from tfbert.serving.served import Served
from tfbert.serving.signatures import Request, Signatures, input_names, make_signatures, sample_requests
from tfbert.version import __version__

FORMAT_VERSION = 1


def export_model(
    served: Served, output: str | Path, add: Callable[[Path], Mapping[str, Any]] = lambda folder: {}
) -> Path | str:
    """Adds a version to the folder `output`, and returns that version's folder, or its URL.

    `add` may write more files into it once the SavedModel has passed its checks, and gives their part of tfbert.json.
    """
    versions.check_base(output)
    signatures = make_signatures(served)
    requests = list(sample_requests(signatures, served.vocabulary, served.max_length))
    with versions.unnumbered(output) as folder:
        try:
            _write(folder, served, signatures, requests)
        except tf.errors.OpError as error:
            raise TfbertError(f"Cannot write in {output}: {error.message}") from error
        checks.check_ops(folder)
        difference = checks.check_reload(folder, signatures, requests)
        files.write_json((folder / WARM_UP).with_name("tfbert.json"), {**_description(served), **add(folder)})
        version = versions.upload(folder, output) if urls.is_url(output) else versions.publish(folder)
    for name, signature in signatures.items():
        log.info(f"{name}: {', '.join(input_names(signature))} -> {', '.join(sorted(signature.structured_outputs))}")
    log.info(
        "Checked: it has only ops that TensorFlow Serving links, and in a process without tfbert it answers as the "
        f"model does (largest difference {difference:.1g})."
    )
    return version


def _description(served: Served) -> dict[str, Any]:
    description = {"format_version": FORMAT_VERSION, "tfbert": __version__, "task": served.pipeline.task}
    description |= {"max_length": served.max_length, **dataclasses.asdict(served.settings)}
    return {**description, **served.embedder().pipeline.details, **served.pipeline.details}


def _write(folder: Path, served: Served, signatures: Signatures, requests: Iterable[Request]) -> None:
    root = tf.Module()
    root.weights = [variable.value for variable in served.model.weights]  # Keras's layers stay out of the file.
    tf.saved_model.save(root, str(folder), signatures, tf.saved_model.SaveOptions(experimental_custom_gradients=False))

    extra = (folder / WARM_UP).parent
    save_tokenizer(
        extra, served.vocabulary, served.encoder.config, served.max_length
    )  # For clients of the token-id signatures.
    with tf.io.TFRecordWriter(str(folder / WARM_UP)) as writer:
        for request in requests:
            record = prediction_log_pb2.PredictionLog()
            record.predict_log.request.model_spec.signature_name = request.signature
            for name, values in request.inputs.items():
                record.predict_log.request.inputs[name].CopyFrom(tf.make_tensor_proto(values))
            writer.write(record.SerializeToString(deterministic=True))
