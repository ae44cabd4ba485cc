"""A served model as a file for ONNX Runtime, in float32 or with 8-bit weights. It needs the extra `int8`.

The SavedModel has no 8-bit form, because the integer products that TensorFlow Serving links are slower than float32.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from scipy import special

from tfbert.backends import Backend
from tfbert.backends.onnx_graph import Int8, Onnx, translate
from tfbert.backends.onnx_ops import Untranslatable
from tfbert.errors import UserError
from tfbert.modeling.encoder import TOKEN_INPUTS
from tfbert.modeling.segments import LONG
from tfbert.serving.chunks import Tensors
from tfbert.serving.onnx_model import OnnxModel
from tfbert.serving.pipeline import Pipeline
from tfbert.serving.served import Served

_MOST_BYTES = 2 * 10**9  # A file holds 2 GiB.
_OVER_TOKENS = ("start_logits", "end_logits")

Outputs = Mapping[str, np.ndarray]  # Those of one row, without padding.


def outputs_of(served: Served, rows: Tensors) -> Tensors:
    """What the file gives: the logits of `token_ids`, or else the embedding."""
    if served.pipeline.task == "embed":
        return {"embedding": served.pipeline.forward(served.model, rows)}
    return served.pipeline.logits(served.model, rows)


def write_onnx(served: Served, path: Path, quantizes: bool) -> None:
    """Writes the ONNX file. It takes `token_type_ids` only if the exported tokenizer gives them."""
    remedy = f"Leave out {'--quantize' if quantizes else '--onnx'}."
    if sum(np.prod(variable.shape) for variable in served.model.weights) * (1 if quantizes else 4) > _MOST_BYTES:
        raise UserError(f"The model is too large for one ONNX file. {remedy}")
    has_types = served.encoder.config.type_vocab_size > 1 and served.vocabulary.template.second_type > 0
    names = TOKEN_INPUTS if has_types else ("input_ids", "attention_mask")
    inputs = {name: tf.TensorSpec([None, None], tf.int32) for name in names}
    backend = (Int8 if quantizes else Onnx)(LONG)  # So attention has no loop. It takes rows of any length all the same.
    with backend.attached_to(served.model):
        function = tf.function(lambda **rows: outputs_of(served, rows), autograph=False).get_concrete_function(**inputs)
    if isinstance(backend, Int8):
        backend.shrink_table(function, served.encoder.embeddings.words.value)
    try:
        path.write_bytes(translate(function, backend.substitutes).model.SerializeToString())
    except Untranslatable as error:
        raise UserError(f"The model uses {error}, which tfbert cannot write as ONNX. {remedy}") from error


class FromOnnxFile(Backend):
    """A back end that takes a model's logits from its ONNX file, so that the model's own losses score that file."""

    def __init__(self, file: OnnxModel, pipeline: Pipeline) -> None:
        super().__init__()
        self._file = file
        self._pipeline = pipeline

    def forward(self, model: Callable[..., Any], *inputs: Any, **options: Any) -> Any:
        def run(*arrays: np.ndarray) -> list[np.ndarray]:
            return list(self._file(dict(zip(TOKEN_INPUTS, arrays, strict=True))).values())

        batch = inputs[0]
        shapes = self._file.shapes
        tokens = [batch.get(name, tf.zeros_like(batch["input_ids"])) for name in TOKEN_INPUTS]
        found = tf.nest.flatten(tf.numpy_function(run, tokens, [tf.float32] * len(shapes)))
        logits = {name: tf.ensure_shape(x, shapes[name]) for name, x in zip(shapes, found, strict=True)}
        return self._pipeline.from_logits(logits, batch)


def differences(
    pairs: Iterable[tuple[Outputs, Outputs]], thresholds: Sequence[float] | None = None
) -> dict[str, float]:
    """How the int8 outputs differ from the float32 ones, given a pair of them for each row.

    Embeddings are compared by cosine, a regression by difference, and all else by whether the likeliest choices agree.
    With `thresholds`, each label is a choice of its own.
    """
    cosines: list[float] = []
    gaps: list[float] = []
    same: list[bool] = []
    shifts: list[float] = []
    for exact, quantized in pairs:
        for name in exact.keys() - {"distance"}:
            a = exact[name][0].astype(np.float64)
            b = quantized[name][0].astype(np.float64)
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
        return {"mean_cosine": float(np.mean(cosines)), "least_cosine": float(np.min(cosines))}
    if gaps:
        return {"mean_difference": float(np.mean(gaps)), "largest_difference": float(np.max(gaps))}
    return {
        "same_choice_percent": float(100 * np.mean(same)),
        "mean_probability_difference": float(np.mean(shifts)),
        "largest_probability_difference": float(np.max(shifts)),
    }
