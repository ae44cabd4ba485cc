"""Answers a SavedModel's warm-up requests as TensorFlow Serving would: in a session, and without tfbert.

Run as a script, in a process of its own: replay.py SAVED_MODEL RESPONSES
"""

import sys
from collections.abc import Mapping
from pathlib import Path

if __name__ == "__main__":  # Any import of these then fails. A server has neither, and TensorFlow loads twice as fast.
    sys.modules["tfbert"] = sys.modules["keras"] = None  # type: ignore[assignment]

import numpy as np
import tensorflow as tf
from tensorflow_serving.apis import predict_pb2, prediction_log_pb2

WARM_UP = "assets.extra/tf_serving_warmup_requests"


def read_records(path: Path) -> list[bytes]:
    return list(tf.data.TFRecordDataset(str(path)).as_numpy_iterator())


class Server:
    """A SavedModel in a session, as TensorFlow Serving holds it."""

    def __init__(self, folder: Path, config: tf.compat.v1.ConfigProto | None = None) -> None:
        self._session = tf.compat.v1.Session(graph=tf.Graph(), config=config)
        with self._session.graph.as_default():
            self.signatures = tf.compat.v1.saved_model.load(self._session, ["serve"], str(folder)).signature_def

    def run(self, signature_name: str, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        signature = self.signatures[signature_name]
        feeds = {signature.inputs[name].name: values for name, values in inputs.items()}
        return self._session.run({name: output.name for name, output in signature.outputs.items()}, feeds)

    def predict(self, request: predict_pb2.PredictRequest) -> predict_pb2.PredictResponse:
        inputs = {name: tf.make_ndarray(values) for name, values in request.inputs.items()}
        found = self.run(request.model_spec.signature_name or "serving_default", inputs)
        return predict_pb2.PredictResponse(outputs={name: tf.make_tensor_proto(found[name]) for name in found})


def main(folder: str, responses: str) -> None:
    server = Server(Path(folder))
    with tf.io.TFRecordWriter(responses) as writer:
        for record in read_records(Path(folder) / WARM_UP):
            request = prediction_log_pb2.PredictionLog.FromString(record).predict_log.request
            writer.write(server.predict(request).SerializeToString())


if __name__ == "__main__":
    main(*sys.argv[1:])
