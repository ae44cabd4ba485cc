"""A model to use from Python."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tfbert import files, urls
from tfbert.api import search
from tfbert.api.calls import like_a_command, without_job
from tfbert.api.tables import as_files, json_lines
from tfbert.commands import flags
from tfbert.distributed import LocalCommunicator
from tfbert.errors import UserError
from tfbert.readers.lines import Line
from tfbert.remote_run import fetch_history
from tfbert.run.overwriting import Inputs
from tfbert.run_folder import RunFolder, checkpoint_folders
from tfbert.storage import on_disk
from tfbert.storage.paths import lasting_name
from tfbert.tasks import TASKS

if TYPE_CHECKING:
    from tfbert.commands.predict import Answered

_NO_PROMPT = {"prompt": "", "prompt_name": None}


def load(model: str | os.PathLike[str], cased: bool | None = None) -> "Model":
    """Opens a run folder, a model folder or a Hugging Face name. `cased` overrules the model's casing."""
    if not isinstance(model, str | os.PathLike):
        raise UserError(f"The model must be a name or a path, not {type(model).__name__}.")
    with like_a_command():
        from tfbert.modeling.folder import find_model

        name = os.fspath(model)
        folder = find_model(name)
        folder.vocabulary(cased), folder.weight_files  # What is missing is told now, and not at the first use.
    return Model(lasting_name(name), cased)


class Model:
    """A trained model. Each method takes the flags of its command as keywords, and works in this process alone.

    Attributes:
        name: The model's folder, or its Hugging Face name.
    """

    def __init__(self, name: str, cased: bool | None = None) -> None:
        self.name = name
        self._cased = cased
        self._predictors: dict[bool, tuple[object, Any]] = {}  # The last for answers, and for embeddings.
        self._reranker: tuple[object, Any] = None, None

    def __repr__(self) -> str:
        return f"tfbert.load({self.name!r})"

    def __fspath__(self) -> str:
        """The model's path, so that it can be another run's `init_from`."""
        return self.name

    @property
    def scores(self) -> dict[str, Any] | None:
        """The scores with which the model's run ended, if that had held-out data."""
        with like_a_command():
            path = (fetch_history(self.name) if urls.is_url(self.name) else RunFolder(self.name)).scores
        return files.read_json(path) if path.is_file() else None

    def predict(self, inputs: Any, **keywords: Any) -> list[dict[str, Any]]:
        """For strings, dicts, a table's rows or the `Path` of a file, the dicts that `tfbert predict` prints."""
        return [found.as_json() for found in self._answers(inputs, keywords)]

    def _answers(self, inputs: Any, keywords: Mapping[str, Any]) -> "list[Answered]":
        with like_a_command():
            given = self._given("predict", keywords, without=("input", "output"))
            flags.check_values("predict", self.name, given)
            source = on_disk(inputs) if isinstance(inputs, Path) else _lines(inputs)
            from tfbert.commands.predict import open_predictor, predict

            embeds = given.get("embed", False)
            key = {name: value for name, value in given.items() if name != "batch_size"}, self._written_at()
            if embeds not in self._predictors or self._predictors[embeds][0] != key:
                self._predictors[embeds] = key, open_predictor(self.name, given)
            _, predictor = self._predictors[embeds]
            predictor.counts.clear()
            return list(predict(self.name, predictor, source, given, LocalCommunicator()))

    def _written_at(self) -> int | None:
        """When the model last changed, as a run may go on while it is open. One in a bucket is not looked at again."""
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
            given = self._given("evaluate", with_paths)
            flags.check_evaluate(self.name, given)
            from tfbert.commands.evaluate import evaluate

            return evaluate(self.name, given, LocalCommunicator())

    def compare(self, new: str | os.PathLike[str], data: Any, **keywords: Any) -> dict[str, Any]:
        """What `tfbert compare` prints for this model as the old one. `is_worse` stands for its exit code."""
        with like_a_command(), as_files(keywords | {"eval": data}) as with_paths:
            given = self._given("compare", with_paths)
            flags.check_compare(self.name, os.fspath(new), given)
            from tfbert.commands.compare import compare

            return compare(self.name, os.fspath(new), given, LocalCommunicator())

    def select(self, inputs: Any, count: int | None = None, **keywords: Any) -> list[dict[str, Any]]:
        """The rows most worth labelling next, of such inputs as `predict` takes."""
        with like_a_command():
            given = self._given("select", keywords | {"count": count}, without=("input",))
            flags.check_selection(given.get("output"))
            flags.check_values("select", self.name, given)
            source = on_disk(inputs) if isinstance(inputs, Path) else _lines(inputs)
            if "output" in given:
                Inputs([]).check_output("--output", given["output"])
            from tfbert.commands.select import select

            return select(self.name, source, given, LocalCommunicator())

    def mine(self, data: Any, output: str | os.PathLike[str], **keywords: Any) -> Path | str:
        """Writes pairs, from files or a table in memory, with hard negatives to the file `output`, and returns that."""
        return search.mine(self.name, data, output, **{"cased": self._cased, **keywords})

    def index(self, corpus: Any, output: str | os.PathLike[str], **keywords: Any) -> dict[str, int]:
        """Indexes documents, from files or a table in memory, for `tfbert.search`. Returns what the command prints."""
        with like_a_command(), as_files(keywords | {"corpus": corpus, "output": output}) as with_paths:
            given = flags.from_keywords(without_job(flags.index_flags()), with_paths)
            flags.check_index(self.name, given)
            from tfbert.commands.search.index import index

            return index(self.name, given, LocalCommunicator())

    def rank(self, query: str, documents: Iterable[str], max_length: int | None = None) -> list[dict[str, Any]]:
        """A reranker's `score` for each of the documents, with its `index` among them. The best comes first."""
        texts = [] if isinstance(documents, str) or not isinstance(documents, Iterable) else [query, *documents]
        if not (texts and all(isinstance(text, str) for text in texts)):
            raise UserError("rank takes a string for the query, and a list of strings for the documents.")
        with like_a_command():
            given = self._given("predict", {"max_length": max_length})
            flags.check_values("predict", self.name, given)
            from tfbert.modeling.folder import find_model
            from tfbert.tasks.rerank.task import Reranker

            key = given, self._written_at()
            if self._reranker[0] != key:
                folder = find_model(self.name)
                folder.cased = self._cased
                self._reranker = key, Reranker(folder, given.get("max_length"))
            return self._reranker[1].rank(query, texts[1:])

    def export(self, output: str | os.PathLike[str], **keywords: Any) -> Path | str:
        """Adds a version of the SavedModel to the folder `output`, and returns that version's folder, or its URL."""
        with like_a_command(), as_files(keywords | {"output": output}) as with_paths:
            given = self._given("export", with_paths)
            flags.check_export(self.name, given)
            import tensorflow as tf

            from tfbert.commands.export import export

            with tf.device("CPU:0"):  # The check compares with another process, which has no GPU.
                return export(self.name, given)

    def _given(self, command: str, keywords: Mapping[str, Any], without: tuple[str, ...] = ()) -> dict[str, Any]:
        known = without_job(flags.model_flags(command, TASKS), without)
        return flags.from_keywords(known, {"cased": self._cased, **keywords})


def _lines(inputs: Any) -> list[Line]:
    rows = json_lines([inputs] if isinstance(inputs, str) or type(inputs) is dict else inputs, "inputs")
    return [Line("inputs", number, row, "row") for number, row in enumerate(rows, 1)]
