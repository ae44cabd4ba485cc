"""The steps before and after an ONNX file, as a SavedModel without weights. With them a server runs it from raw text.

For a signature NAME, `frame_NAME` makes the rows. `finish_RUNTIME_NAME` takes the texts, all that `frame_NAME` gave,
and the file's outputs with `OF_FILE` before their names.
"""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tensorflow as tf

from tfbert.serving.chunks import Tensors
from tfbert.serving.pipeline import Pipeline
from tfbert.serving.served import Served
from tfbert.serving.signatures import DEFAULT, as_outputs, text_inputs, text_signatures, texts_in, traced

FOLDER = "assets.extra/stages"
OF_FILE = "file_"
Shapes = Mapping[str, list[int | None]]


def write_stages(served: Served, version: Path, shapes: Shapes, pipelines: Mapping[str, Pipeline]) -> list[str]:
    """Writes the stages of the signatures that the files can serve, and returns their names.

    Args:
        served: The model.
        version: The export's folder.
        shapes: Those of a file's outputs.
        pipelines: For each file's runtime, the pipeline that decodes it. An 8-bit file has a cut-off of its own.
    """
    if served.pipeline.task == "fill-mask":  # The file gives logits for every token, where one is wanted.
        return []
    stages = {}
    names = []
    for name, own in text_signatures(served).items():
        if own.pipeline.task != served.pipeline.task:
            continue
        frame = traced(functools.partial(_frame, own), text_inputs(own))
        if "unpooled" in frame.structured_outputs:  # The file would pool the prompt too.
            continue
        finishes = {
            runtime: _finish(own._replace(pipeline=pipeline) if own is served else own, frame, shapes)
            for runtime, pipeline in pipelines.items()
        }
        for alias in dict.fromkeys([name, DEFAULT if name == served.pipeline.task else name]):
            names.append(alias)
            stages[f"frame_{alias}"] = frame
            stages |= {f"finish_{runtime}_{alias}": finish for runtime, finish in finishes.items()}
    if stages:
        tf.saved_model.save(tf.Module(), str(version / FOLDER), stages)
    return names


def _frame(served: Served, /, **strings: tf.Tensor) -> Tensors:
    rows, truncated = served.frame(*texts_in(served, strings))
    return rows | {"truncated": truncated}


def _finish(served: Served, frame: Any, shapes: Shapes) -> Any:
    framed = {name: tf.TensorSpec(x.shape, x.dtype, name) for name, x in frame.structured_outputs.items()}
    of_file = {OF_FILE + name: tf.TensorSpec(shape, tf.float32, OF_FILE + name) for name, shape in shapes.items()}
    pipeline = served.pipeline

    def finish(**inputs: tf.Tensor) -> Tensors:
        rows = {name: inputs[name] for name in framed if name != "truncated"}
        outputs = pipeline.from_logits({name: inputs[OF_FILE + name] for name in shapes}, rows)
        texts = texts_in(served, inputs)
        return as_outputs(
            served, served.finish(pipeline.reduce(rows, outputs), rows["item"], inputs["truncated"], *texts)
        )

    return traced(finish, text_inputs(served) | framed | of_file)
