"""Opens a version of an export. Its ONNX file answers what it can, and its SavedModel the rest."""

import functools
import importlib.util
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from tfbert import files
from tfbert.backends import for_cpu
from tfbert.config.serving import RUNTIMES
from tfbert.console import log
from tfbert.errors import UserError
from tfbert.server.model import Arrays, Signature, Version
from tfbert.serving import stages
from tfbert.serving.replay import Server
from tfbert.serving.saved_model import FORMAT_VERSION

_LONGEST_FOR_ONNX = 2048  # Tokens. There attention's memory grows with the square of the length.
_FLAGS = {"int8": "--quantize int8", "onnx": "--onnx"}
# A tokenizer's ops are many and small, so handing them to other threads would take longer than they do.
_IN_THE_CALLERS_THREAD = tf.compat.v1.ConfigProto(inter_op_parallelism_threads=-1)


class Export(Version):
    def __init__(self, folder: Path, number: int, runtime: str) -> None:
        path = folder / "assets.extra/tfbert.json"
        if not path.is_file():
            raise UserError(f"It has no {path.relative_to(folder)}, which `tfbert export` writes.")
        description = files.read_json(path)
        files.check_format(path, description.get("format_version"), FORMAT_VERSION)
        runtime = _choose_runtime(description, runtime)
        saved_model = Server(
            folder
        )  # Also beside an ONNX file: it may be broken, or gone by the time that it is needed.
        definitions = {
            name: found for name, found in sorted(saved_model.signatures.items()) if not name.startswith("__")
        }
        staged = None if runtime == "tensorflow" else _Staged(folder, runtime, description[runtime], saved_model)

        def open_signature(name: str) -> Signature:
            if staged and name in description["staged_signatures"]:
                return Signature(
                    definitions[name], functools.partial(staged.run, name, list(definitions[name].outputs))
                )
            return Signature(definitions[name], functools.partial(saved_model.run, name))

        super().__init__(
            number, description, runtime, {name: functools.partial(open_signature, name) for name in definitions}
        )
        self._definitions = definitions

    def _definition(self, name: str) -> Any:
        return self._definitions[name]


def _choose_runtime(description: Mapping[str, Any], wanted: str) -> str:
    own = [name for name in RUNTIMES if name in description and description.get("staged_signatures")]
    if wanted in _FLAGS and wanted not in own:
        remedy = "Leave out --runtime" if wanted in description else f"Export the model with {_FLAGS[wanted]}"
        raise UserError(f"It has no {wanted} file that runs from text. {remedy}.")
    fastest = own[0] if own and for_cpu() else "tensorflow"
    chosen = fastest if wanted == "auto" else wanted
    if chosen != "tensorflow" and not importlib.util.find_spec("onnxruntime"):
        raise UserError("Its ONNX file needs `pip install onnxruntime`. --runtime tensorflow does without.")
    if "int8" in description and "staged_signatures" not in description:
        log.info("Its 8-bit file takes only token ids. Export the model again to have that file served.")
    return chosen


class _Staged:
    """An ONNX file between its stages."""

    def __init__(self, folder: Path, runtime: str, entry: Mapping[str, Any], saved_model: Server) -> None:
        from tfbert.serving.onnx_model import OnnxModel

        path = folder / "assets.extra" / entry["file"]
        if files.file_digest(path) != entry["sha256"]:
            raise UserError(f"{path.name} is not the file that was exported.")
        self._model = OnnxModel(path)
        self._stages = Server(folder / stages.FOLDER, _IN_THE_CALLERS_THREAD)
        self._runtime = runtime
        self._saved_model = saved_model

    def run(self, name: str, outputs: list[str], texts: Arrays) -> Arrays:
        rows = self._stages.run(f"frame_{name}", texts)
        if rows["attention_mask"].shape[1] > _LONGEST_FOR_ONNX:
            return self._with_long_ones(name, outputs, texts, rows)
        of_file = {stages.OF_FILE + key: values for key, values in self._model.in_chunks(rows).items()}
        answers = self._stages.run(f"finish_{self._runtime}_{name}", {**texts, **rows, **of_file})
        return {key: answers[key] for key in outputs}

    def _with_long_ones(self, name: str, outputs: list[str], texts: Arrays, rows: Arrays) -> Arrays:
        """The SavedModel answers only those, so that no text's answer depends on the others."""
        is_long = np.zeros_like(rows["truncated"])
        is_long[rows["item"][rows["attention_mask"].sum(1) > _LONGEST_FOR_ONNX]] = True
        parts: list[Arrays] = [self._saved_model.run(name, {key: values[is_long] for key, values in texts.items()})]
        if not is_long.all():
            parts.append(self.run(name, outputs, {key: values[~is_long] for key, values in texts.items()}))
        places = np.argsort(np.argsort(~is_long, kind="stable"))
        return {key: np.concatenate([part[key] for part in parts])[places] for key in outputs}
