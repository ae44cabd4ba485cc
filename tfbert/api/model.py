"""A model to use from Python."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click
import numpy as np

from tfbert import files, urls
from tfbert.api.keywords import as_arguments, like_a_command, stated_in
from tfbert.api.tables import as_files, json_lines
from tfbert.cli import inference as commands
from tfbert.config import JobSettings, ReadingSettings
from tfbert.errors import UserError
from tfbert.readers.lines import Line
from tfbert.readers.reading import Reading
from tfbert.remote_run import fetch_history
from tfbert.run_folder import RunFolder, checkpoint_folders
from tfbert.storage import on_disk
from tfbert.workflows.answers import Answered

_BATCH_SIZE = 32
_NO_PROMPT = {"prompt": "", "prompt_name": None}


def load(model: str | os.PathLike[str], cased: bool | None = None) -> "Model":
    """Opens a run folder, a model folder or a Hugging Face name. `cased` overrules the model's casing."""
    if not isinstance(model, str | os.PathLike):
        raise UserError(f"The model must be a name or a path, not {type(model).__name__}.")
    with like_a_command():
        from tfbert.modeling.folder import find_model

        folder = find_model(name := os.fspath(model))
        folder.vocabulary(cased), folder.weight_files  # What is missing is told now, and not at the first use.
    if urls.is_url(name):
        return Model(urls.join(name), cased)
    return Model(os.path.abspath(os.path.expanduser(name)) if Path(name).expanduser().exists() else name, cased)


class Model:
    """Each method takes the flags of its command as keywords, and works in this process alone.

    Attributes:
        name: The model's folder, or its Hugging Face name.
    """

    def __init__(self, name: str, cased: bool | None = None) -> None:
        self.name, self._cased = name, cased
        self._predictors: dict[bool, tuple[object, Any]] = {}  # The last for answers, and for embeddings.

    def __repr__(self) -> str:
        return f"tfbert.load({self.name!r})"

    def __fspath__(self) -> str:
        """So that a model can be another run's `init_from`."""
        return self.name

    @property
    def scores(self) -> dict[str, Any] | None:
        """Those with which its run ended, if that had held-out data."""
        with like_a_command():
            path = (fetch_history(self.name) if urls.is_url(self.name) else RunFolder(self.name)).scores
        return files.read_json(path) if path.is_file() else None

    def predict(self, inputs: Any, **keywords: Any) -> list[dict[str, Any]]:
        """For strings, dicts, a table's rows or the `Path` of a file, the dicts that `tfbert predict` prints."""
        return [found.as_json() for found in self._answers(inputs, keywords)]

    def _answers(self, inputs: Any, keywords: Mapping[str, Any]) -> list[Answered]:
        with like_a_command():
            stated = self._stated(commands.predict, keywords, without=("path", "output"))
            batch_size, kind = stated.pop("batch_size", _BATCH_SIZE), stated.get("embed", False)
            source = on_disk(inputs) if isinstance(inputs, Path) else _lines(inputs)
            from tfbert.distributed import LocalCommunicator
            from tfbert.workflows.models import input_columns, open_predictor
            from tfbert.workflows.predict import predict

            key = stated, self._written_at()
            if kind not in self._predictors or self._predictors[kind][0] != key:
                self._predictors[kind] = key, open_predictor(self.name, stated)
            predictor, reading = self._predictors[kind][1], Reading(ReadingSettings.pick(stated))
            predictor.counts.clear()
            columns = input_columns(self.name, predictor, stated)
            answers = predict(predictor, source, batch_size, LocalCommunicator(), reading, columns, stated.get("top_k"))
            return list(answers)

    def _written_at(self) -> int | None:
        """A run may go on, or be made again, while its model is open. One in a bucket is not looked at again."""
        if urls.is_url(self.name):
            return None
        run = RunFolder(self.name)
        configs = [folder / "config.json" for folder in (run.path, run.model, *checkpoint_folders(run.checkpoints))]
        return max((config.stat().st_mtime_ns for config in configs if config.is_file()), default=None)

    def embed(self, texts: Any, **keywords: Any) -> np.ndarray:
        """A float32 vector for each text, whatever the model's head."""
        if keywords.get("skip_bad_records"):
            raise UserError("An array has no place for a skipped text. `predict(texts, embed=True)` has.")
        vectors = [found.answer["embedding"] for found in self._answers(texts, keywords | {"embed": True})]
        return np.array(vectors, np.float32) if vectors else self.embed([""], **keywords | _NO_PROMPT)[:0]

    def evaluate(self, data: Any, **keywords: Any) -> dict[str, Any]:
        """The scores on held-out data: files, or a table in memory."""
        with like_a_command(), as_files(keywords | {"eval": data}) as with_paths:
            stated = self._stated(commands.evaluate, with_paths)
            batch_size, predictions = stated.pop("batch_size", _BATCH_SIZE), stated.pop("predictions", None)
            mistakes = stated.pop("mistakes", None)
            commands.check_evaluation(stated, predictions, mistakes)
            from tfbert.distributed import LocalCommunicator
            from tfbert.workflows.evaluate import evaluate

            return evaluate(self.name, stated, batch_size, predictions, LocalCommunicator(), mistakes)

    def mine(self, data: Any, output: str | os.PathLike[str], **keywords: Any) -> Path | str:
        """Writes pairs, from files or a table in memory, with hard negatives to the file `output`, and returns that."""
        with like_a_command(), as_files(keywords | {"train": data, "output": output}) as with_paths:
            stated = self._stated(commands.mine, with_paths)
            batch_size, path = stated.pop("batch_size", _BATCH_SIZE), stated.pop("output")
            commands.check_mining(stated, path)
            from tfbert.distributed import LocalCommunicator
            from tfbert.workflows.mining import mine

            mine(self.name, stated, path, batch_size, LocalCommunicator())
            return urls.join(path) if urls.is_url(path) else path

    def export(self, output: str | os.PathLike[str], **keywords: Any) -> Path | str:
        """Adds a version of the SavedModel to the folder `output`, and returns that version's folder, or its URL."""
        with like_a_command(), as_files(keywords | {"output": output}) as with_paths:
            stated = self._stated(commands.export, with_paths)
            commands.check_export(stated, stated["output"])
            import tensorflow as tf

            from tfbert.workflows.export import export

            with tf.device("CPU:0"):  # The check compares with another process, which has no GPU.
                return export(self.name, stated.pop("output"), stated)

    def _stated(self, command: click.Command, keywords: Mapping[str, Any], without: tuple[str, ...] = ()) -> Any:
        arguments = as_arguments(command, {"cased": self._cased, **keywords}, (*without, *JobSettings.names()))
        stated = stated_in(command, [*arguments, "--", self.name])
        del stated["model"]
        return stated


def _lines(inputs: Any) -> list[Line]:
    rows = json_lines([inputs] if isinstance(inputs, str) or type(inputs) is dict else inputs, "inputs")
    return [Line("inputs", number, row, "row") for number, row in enumerate(rows, 1)]
