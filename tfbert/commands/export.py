"""Writes a model as a SavedModel, and perhaps as files for ONNX Runtime, which it compares with the model."""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from tfbert import files
from tfbert.commands.evaluate import HeldOut, open_held_out
from tfbert.commands.flags import overrides_in
from tfbert.commands.models import TrainedModel, open_served, open_trained
from tfbert.commands.python_prose import python_prose
from tfbert.config import ExportSettings, ExportTarget
from tfbert.console import log
from tfbert.distributed import LocalCommunicator
from tfbert.errors import TfbertError, UserError
from tfbert.modeling.encoder import TOKEN_INPUTS
from tfbert.run_folder import is_score
from tfbert.scoring.abstention import NEVER
from tfbert.serving import Served
from tfbert.serving.chunks import Tensors
from tfbert.serving.saved_model import TOLERANCE, difference, export_model
from tfbert.serving.served import traced_for_inference
from tfbert.serving.stages import write_stages
from tfbert.serving.texts import Texts
from tfbert.tasks.classify.one_class import reserved_rows
from tfbert.tasks.rows import RowExamples
from tfbert.text import Tokenizer, as_tensor

_FILES = {"onnx": "model.onnx", "int8": "model_int8.onnx"}
# So many rows are compared.
_HELD_OUT_ROWS = 256
_PROSE_ROWS = 48
_ROWS_AT_ONCE = 4  # The file of a masked LM gives logits for every token.


def export(name: str, given: Mapping[str, Any]) -> Path | str:
    """Adds a version of the SavedModel to --output, and returns its folder or its URL."""
    target = ExportTarget.pick(given)
    overrides = overrides_in("export", given)
    served = open_served(name, overrides, ExportSettings.pick(given))
    _require_answers(name, served.pipeline.details)
    if not (target.quantize or target.onnx):
        return export_model(served, target.output)
    if served.pipeline.task == "embed" and target.eval:
        raise UserError("--eval scores a model's head, and this export gives embeddings. Leave it out.")
    if served.pipeline.task == "embed" and served.has_prompt:
        if served.modules and not served.modules.include_prompt:
            raise UserError(f"{name} does not pool its prompts, and an ONNX file would. Export the SavedModel alone.")
        log.info("`tfbert serve` adds the model's prompts. Other users of an ONNX file must put them before the texts.")
    held_out: HeldOut | None
    if target.quantize and "abstention" in served.pipeline.details:
        held_out = _rows_for_cut_off(open_trained(name, overrides), target)
    elif target.eval:
        held_out = open_held_out(open_trained(name, overrides), target.eval)
    else:
        held_out = None
    return export_model(served, target.output, functools.partial(add_onnx_files, served, target, held_out))


def _require_answers(name: str, details: Mapping[str, Any]) -> None:
    if details.get("abstention", {}).get("least_probability") == NEVER:
        raise UserError(f"{name} abstains on every text. It needs more held-out rows, or a higher --max-error.")


def _rows_for_cut_off(model: TrainedModel, target: ExportTarget) -> HeldOut:
    """The 8-bit model's mistakes are its own, so its bound needs held-out rows too."""
    if not target.eval:
        raise UserError("The model abstains, and its 8-bit file needs a cut-off of its own. Give --eval FILES.")
    held_out = open_held_out(model, target.eval)
    held_out = held_out.without(held_out.seen_by(model.folder))
    assert isinstance(held_out.examples, RowExamples)
    reserved_rows(held_out.examples.items, model.task.head.abstention["max_error"])
    return held_out


def add_onnx_files(served: Served, target: ExportTarget, held_out: HeldOut | None, folder: Path) -> dict[str, Any]:
    """Writes the files and their stages into a version's folder, and returns what tfbert.json says of them."""
    from tfbert.serving.onnx_file import outputs_of, write_onnx  # These need ONNX.
    from tfbert.serving.onnx_model import OnnxModel

    rows = list(_held_out_rows(held_out) if held_out else _prose_rows(served))
    exact = traced_for_inference(served.model, lambda row: outputs_of(served, row))
    reports: dict[str, Any] = {}
    pipelines = {}
    for runtime in [name for name, is_wanted in (("onnx", target.onnx), ("int8", target.quantize)) if is_wanted]:
        path = folder / "assets.extra" / _FILES[runtime]
        write_onnx(served, path, quantizes=runtime == "int8")
        log.info(f"{path.relative_to(folder)}: {path.stat().st_size / 1e6:,.1f} MB, for ONNX Runtime.")
        model = OnnxModel(path)
        pairs = ((tf.nest.map_structure(np.asarray, exact(row)), model(row)) for row in rows)
        report = (
            _compare_int8(served, held_out, model, pairs, len(rows)) if runtime == "int8" else _check_float32(pairs)
        )
        reports[runtime] = {"file": path.name, "sha256": files.file_digest(path), "compared_rows": len(rows), **report}
        pipelines[runtime] = served.pipeline
        if held_out and "abstention" in report:
            task = held_out.task
            pipelines[runtime] = task.with_head(task.head.replace(abstention=report["abstention"])).pipeline()
    return reports | {"staged_signatures": write_stages(served, folder, model.shapes, pipelines)}


def _check_float32(pairs: Iterable[Any]) -> dict[str, float]:
    largest = float(np.max([difference(found[name], exact[name]) for exact, found in pairs for name in exact]))
    if not largest <= TOLERANCE:
        raise TfbertError(f"The ONNX file differs from the model by {largest:.1g}. Nothing was exported.")
    return {"largest_difference": largest}


def _compare_int8(
    served: Served, held_out: HeldOut | None, model: Any, pairs: Iterable[Any], rows: int
) -> dict[str, Any]:
    from tfbert.serving.onnx_file import FromOnnxFile, differences

    found = differences(pairs, served.pipeline.details.get("thresholds"))
    if not all(map(math.isfinite, found.values())):
        raise UserError("The int8 model's outputs are not finite. Nothing was exported. Leave out --quantize.")
    source = "held-out rows" if held_out else "rows of Python's manual (--eval gives your own, and scores)"
    log.info(f"int8 against float32, on {rows} {source}: {_listed(found)}")
    report: dict[str, Any] = dict(found)
    if held_out:
        score = functools.partial(held_out.score, served.model, _ROWS_AT_ONCE, LocalCommunicator())
        report["float32_scores"] = _numbers("float32", score().scores)
        abstains = "abstention" in served.pipeline.details
        quantized = score(FromOnnxFile(model, served.pipeline), tune=abstains)
        _require_answers("The 8-bit model", quantized.tuned)
        report |= {"int8_scores": _numbers("int8", quantized.scores), **quantized.tuned}
    return report


def _numbers(precision: str, found: Mapping[str, Any]) -> dict[str, float]:
    scores = {name: x for name, x in found.items() if is_score(name) and isinstance(x, float) and math.isfinite(x)}
    log.info(f"Held out, {precision}: {_listed(scores)}")
    return scores


def _listed(figures: Mapping[str, float]) -> str:
    return "  ".join(f"{name} {value:.4f}" for name, value in figures.items())


def _held_out_rows(held_out: HeldOut) -> Iterator[Tensors]:
    examples = held_out.examples
    count = int(held_out.examples.histogram.sum())
    for ids in np.linspace(0, count - 1, min(count, _HELD_OUT_ROWS)).round().astype(np.int64)[:, None]:
        row = examples.load(ids, int(examples.lengths(ids)[0]), 0)
        yield {name: tf.constant(row.get(name, 0 * row["input_ids"]), tf.int32) for name in TOKEN_INPUTS}


def _prose_rows(served: Served) -> Iterator[Tensors]:
    paragraphs = itertools.chain.from_iterable(map(str.splitlines, python_prose()))
    mask = " [MASK]" if served.pipeline.task == "fill-mask" else ""
    texts = as_tensor(paragraph + mask for paragraph in itertools.islice(paragraphs, _PROSE_ROWS))
    columns = [Texts(texts, Tokenizer(served.vocabulary))] * len(served.pipeline.inputs)
    rows, _ = served.pipeline.frame(served.max_length, *columns)
    for index, length in enumerate(np.sum(rows["attention_mask"], 1)[:_PROSE_ROWS]):
        yield {name: rows[name][index : index + 1, :length] for name in TOKEN_INPUTS}
