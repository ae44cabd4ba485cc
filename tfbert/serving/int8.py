"""A served model with 8-bit weights, for ONNX Runtime. It needs the extra `int8`.

It is a file beside the SavedModel, because the integer products that TensorFlow Serving links are slower than float32.
"""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import tensorflow as tf
from scipy import special

from tfbert.backends.int8 import Int8Kernels, translate
from tfbert.backends.onnx_ops import Untranslatable
from tfbert.errors import UserError
from tfbert.modeling.encoder import TOKEN_INPUTS
from tfbert.modeling.kernels import computing_with
from tfbert.modeling.segments import LONG
from tfbert.serving.chunks import Tensors
from tfbert.serving.served import Served

FILE = "assets.extra/model_int8.onnx"
_MOST_WEIGHTS = 2 * 10**9  # A file holds 2 GiB.


def outputs_of(served: Served, rows: Tensors) -> Tensors:
    """What the file gives: the logits of `token_ids`, or else the embedding."""
    if served.pipeline.task == "embed":
        return {"embedding": served.pipeline.forward(served.model, rows)}
    return served.pipeline.logits(served.model, rows)


def write_int8(served: Served, path: Path) -> None:
    """It takes `token_type_ids` only if the exported tokenizer gives them."""
    encoder, kernels = served.encoder, Int8Kernels()
    if sum(np.prod(variable.shape) for variable in served.model.weights) > _MOST_WEIGHTS:
        raise UserError("The model is too large for one ONNX file. Leave out --quantize.")
    has_types = encoder.config.type_vocab_size > 1 and served.vocabulary.template.second_type > 0
    inputs = {name: tf.TensorSpec([None, None], tf.int32) for name in TOKEN_INPUTS[: 2 + has_types]}
    before, encoder.longest = encoder.longest, LONG  # Attention without a loop, which takes rows of any length too.
    try:
        with computing_with(kernels):
            traced = tf.function(lambda **rows: outputs_of(served, rows), autograph=False)
            function = traced.get_concrete_function(**inputs)
        kernels.shrink_table(function, encoder.embeddings.words.value)
        path.write_bytes(translate(function, kernels.substitutes).model.SerializeToString())
    except Untranslatable as error:
        raise UserError(f"The model uses {error}, which tfbert cannot write as ONNX. Leave out --quantize.") from error
    finally:
        encoder.longest = before


class Int8Model:
    def __init__(self, path: Path) -> None:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 3  # Errors.
        self._session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        self.shapes = {
            output.name: [size if isinstance(size, int) else None for size in output.shape]
            for output in self._session.get_outputs()
        }

    def __call__(self, rows: Mapping[str, Any]) -> dict[str, np.ndarray]:
        inputs = {taken.name: np.asarray(rows[taken.name], np.int64) for taken in self._session.get_inputs()}
        return dict(zip(self.shapes, self._session.run(None, inputs), strict=True))


Outputs = Mapping[str, np.ndarray]  # Of one row, without padding.
_OVER_TOKENS = ("start_logits", "end_logits")


def differences(
    pairs: Iterable[tuple[Outputs, Outputs]], thresholds: Sequence[float] | None = None
) -> dict[str, float]:
    """Cosines for embeddings, differences for a regression, and otherwise how the likeliest choices agree.

    With `thresholds`, each label is a choice of its own.
    """
    cosines, gaps, same, shifts = list[float](), list[float](), list[bool](), list[float]()
    for exact, quantized in pairs:
        for name in exact:
            a, b = exact[name][0].astype(np.float64), quantized[name][0].astype(np.float64)
            if name == "embedding":
                cosines.append(a @ b / max(np.linalg.norm(a) * np.linalg.norm(b), 1e-30))
            elif thresholds:
                a, b = special.expit([a, b])
                same += ((a >= thresholds) == (b >= thresholds)).tolist()
                shifts += np.abs(a - b).tolist()
            elif a.shape == (1,) and name not in _OVER_TOKENS:
                gaps.append(abs(a - b)[0])
            else:
                same += np.ravel(a.argmax(-1) == b.argmax(-1)).tolist()
                shifts += np.ravel(np.abs(special.softmax(a, -1) - special.softmax(b, -1)).max(-1)).tolist()
    if cosines:
        found = {"mean_cosine": np.mean(cosines), "least_cosine": np.min(cosines)}
    elif gaps:
        found = {"mean_difference": np.mean(gaps), "largest_difference": np.max(gaps)}
    else:
        found = {"same_choice_percent": 100 * np.mean(same), "mean_probability_difference": np.mean(shifts)}
        found["largest_probability_difference"] = np.max(shifts)
    return {name: float(value) for name, value in found.items()}
