"""Streams records through a model or its tokenizer, and gives each answer beside its record, in their order."""

import functools
import heapq
import itertools
import json
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tfbert import files, urls, writers
from tfbert.commands.flags import overrides_in
from tfbert.commands.models import choose_precision, gives_embeddings, open_served, open_trained
from tfbert.config import ExportSettings, InputSettings, PredictSettings, ReadingSettings, flag
from tfbert.console import log
from tfbert.distributed import Communicator
from tfbert.errors import BadRecord, UserError
from tfbert.modeling.folder import find_model
from tfbert.readers import lines
from tfbert.readers.inputs import InputColumns, Source, read_inputs, skipped
from tfbert.readers.reading import Reading
from tfbert.readers.records import Record, name_key
from tfbert.run_folder import RunFolder
from tfbert.serving.predictor import EmbeddingPredictor, Predictor, describe_counts
from tfbert.storage import on_disk
from tfbert.storage.paths import named_checkpoint, watching
from tfbert.streams import Spool, in_groups
from tfbert.text import Tokenizer, as_tensor, read_vocabulary

# A JSON line's own field of such a name is never passed on, lest a program take it for the model's.
_OF_ANSWERS = {"label", "labels", "score", "value", "answer", "start", "end", "error"}
_OF_INPUTS = {"text", "text_pair", "question", "context"}
_BATCHES_A_GROUP = 16  # A rank sorts so many by length at a time.
_LONG_LINE = 2**12  # Characters.
_FEW_TEXTS = 16  # For fewer, casting the weights to bfloat16 takes about as long as it saves.


class Answered(NamedTuple):
    record: Record
    read: Collection[str]  # The record's fields that the model has read.
    answer: dict[str, Any]

    def with_likeliest(self, count: int) -> "Answered":
        """A classifier's answer with so many `probabilities`, the highest first."""
        if "probabilities" not in self.answer:
            return self
        likeliest = heapq.nlargest(count, self.answer["probabilities"].items(), key=lambda pair: pair[1])
        return self._replace(answer=self.answer | {"probabilities": dict(likeliest)})

    def as_json(self) -> dict[str, Any]:
        """The answer as a JSON object.

        A table's row keeps all its cells. A JSON object keeps its `id`, and the plain values beside its texts.
        """
        fields = self.record.fields
        if self.record.is_row:
            cells = as_plain_json(fields)
            return cells | _beside(self.answer, {*map(name_key, fields)})
        left_out = {*_OF_ANSWERS, *self.answer, *self.read, *_OF_INPUTS}
        plain = {name for name, value in fields.items() if not isinstance(value, list | dict)} - left_out
        return files.json_safe({name: fields[name] for name in fields if name == "id" or name in plain}) | self.answer

    def cells(self, ranks: int) -> dict[str, Any]:
        """The answer for a table, where a classifier gives its `ranks` likeliest labels in place of all."""
        cells = dict(self.answer)
        if "embedding" in cells:
            cells["embedding"] = np.array(cells["embedding"], np.float32)
        probabilities = cells.pop("probabilities", {})
        runners_up = itertools.islice(probabilities.items(), 1 if "label" in cells else 0, ranks)
        for rank, (label, score) in enumerate(runners_up, 2 if "label" in cells else 1):
            cells |= {f"label_{rank}": label, f"score_{rank}": score}
        return cells


def as_plain_json(fields: Mapping[str, Any]) -> dict[str, Any]:
    """A row's cells as JSON can hold them. Parquet has dates, for one."""
    return json.loads(json.dumps(files.json_safe(fields), default=str))


def write_answers(path: Path, answers: Iterable[Answered], source: Source, top_k: int | None) -> None:
    """Writes the kind of file that the path's suffix asks for. `top_k` is the flag, if it was given."""
    if writers.is_array(path):
        writers.write_rows(path, (found.answer for found in answers))
    elif writers.is_table(path):
        answers = writers.fitting(path, answers, lambda found: found.record.fields)
        writers.write_rows(path, _rows(answers, top_k or 0), arrow_types(source))
    else:
        writers.write_rows(path, (found.as_json() for found in answers))


def _rows(answers: Iterable[Answered], ranks: int) -> Iterator[dict[str, Any]]:
    """A table's rows. JSON objects may differ in their fields, so the free names are known only at the end."""
    names: dict[str, None] = {}
    spool = Spool()
    for found in answers:
        names |= dict.fromkeys(found.record.fields)
        spool.keep((found.record.fields, found.cells(ranks)))
    taken = {*map(name_key, names)}
    for fields, cells in spool:
        yield names | fields | _beside(cells, taken)


def _beside(answer: Mapping[str, Any], taken: Collection[str]) -> dict[str, Any]:
    def free(name: str) -> str:
        return free(f"predicted_{name}") if name_key(name) in taken else name

    return {free(name): value for name, value in answer.items()}


def arrow_types(source: Source) -> dict[str, Any]:
    import pyarrow.parquet

    is_parquet = isinstance(source, Path) and source.is_file() and lines.is_parquet(source)
    return {field.name: field.type for field in pyarrow.parquet.read_schema(source)} if is_parquet else {}


class _Input(NamedTuple):
    record: Record
    columns: Mapping[str, str]  # The record's own name for each of the model's inputs.

    def for_model(self) -> Record:
        """The record as the model takes it. A null, as Parquet and pandas have for an empty cell, is an empty text."""
        cells = {name: self.record.get(column) for name, column in self.columns.items()}
        texts = {name: "" if cell is None else self.record.text(self.columns[name]) for name, cell in cells.items()}
        return self.record._replace(fields=self.record.fields | texts)

    def weight(self) -> int:
        """How much of a group the record fills. A long text takes the place of several short ones."""
        cells = (len(cell) for cell in self.record.fields.values() if isinstance(cell, str))
        return 1 + max(len(self.record.line.text), sum(cells)) // _LONG_LINE


def open_predictor(name: str, given: Mapping[str, Any]) -> Predictor:
    settings = ExportSettings.pick(given)
    overrides = overrides_in("predict", given)
    folder = find_model(name)
    if gives_embeddings(folder, settings):
        return EmbeddingPredictor(open_served(name, overrides, settings, folder), "text_column" not in given)
    if for_embeddings := sorted(given.keys() & {"normalize", "prompt", "prompt_name", "dimensions"}):
        raise UserError(f"{flag(for_embeddings[0])} is for embeddings: add --embed.")
    _, task, max_length = open_trained(name, overrides, folder)
    served = task.served(folder, max_length or folder.config.max_length, settings)
    return Predictor(served, lambda record: task.texts_in(record, served.pipeline.inputs))


def _input_columns(name: str, predictor: Predictor, given: Mapping[str, Any]) -> InputColumns:
    settings = InputSettings.pick(given)
    inputs = predictor.served.pipeline.inputs
    task = predictor.served.pipeline.task
    if settings.text_pair_column and len(inputs) == 1 and task != "classify":
        raise UserError(f"--text-pair-column does not apply: {name} takes one text to {task}.")
    if "top_k" in given and task in ("qa", "tag", "embed", "rerank"):
        log.warning(f"--top-k does nothing for {task}." + (" --n-best lists several answers." if task == "qa" else ""))
    run = RunFolder(name)
    begun = run.read_record()["settings"] if run.is_run else {}
    trained = [begun[key] for key in ("text_column", "text_pair_column") if begun.get(key)]
    if any(map(str.isdecimal, trained)):  # A number says nothing of where another file has its text.
        trained = []
    reads_titles = isinstance(predictor, EmbeddingPredictor) and predictor.reads_titles
    return InputColumns(inputs, settings, trained[: len(inputs)], reads_titles)


def predict(
    name: str, predictor: Predictor, source: Source, given: Mapping[str, Any], ranks: Communicator
) -> Iterator[Answered]:
    """The answers of the model `name`, in order. Rank 0 reads, each rank predicts a share, and all get all answers."""
    with ranks.together(patient=True):
        if source is None and ranks.size > 1:
            raise UserError("On several ranks, give --input FILE.")
        columns = _input_columns(name, predictor, given)
    reading = Reading(ReadingSettings.pick(given))
    batch_size = PredictSettings.pick(given).batch_size
    top_k = given.get("top_k")  # If it is given, a classifier's probabilities are cut down to the highest.
    size = batch_size * _BATCHES_A_GROUP * ranks.size
    groups = _read(source, size, predictor.texts_in, reading, columns)
    answer_all = None
    while inputs := ranks.on_rank_zero(lambda: next(groups, []), patient=True):
        if not answer_all:  # The first group decides, so that all answers of a call have one precision.
            is_short = sum(map(_Input.weight, inputs)) < _FEW_TEXTS
            precision = choose_precision(given, predictor.served.encoder.config, ranks, is_short)
            answer_all = functools.partial(predictor, batch_size=batch_size, precision=precision)
        with ranks.together(patient=True):
            mine = _answer(inputs[ranks.rank :: ranks.size], answer_all)
        shares = ranks.gather(mine)
        with ranks.together(patient=True):  # Whoever reads rank 0's results may take their time.
            for index, (record, read) in enumerate(inputs):
                answer = shares[index % ranks.size][index // ranks.size]
                found = Answered(record, [*read.values()], answer)
                yield found.with_likeliest(top_k) if top_k else found
    for rank, counts in enumerate(ranks.gather(describe_counts(predictor.counts))):
        if counts:
            log.info(f"Rank {rank} read {counts}" if ranks.size > 1 else f"Read {counts}")


def tokenize(model: str, path: Path | None, cased: bool | None, reading: Reading) -> Iterator[dict[str, Any]]:
    """Each record's ids, tokens and offsets. `model` may also be a vocabulary file."""
    is_remote_file = urls.is_url(model) and model.endswith((".txt", ".json"))
    if is_remote_file or (Path(model).is_file() and not named_checkpoint(Path(model))):
        vocabulary = read_vocabulary(on_disk(model), cased)
    else:
        vocabulary = find_model(model, with_weights=False).vocabulary(cased)
    tokenizer = Tokenizer(vocabulary)

    def answer(records: Sequence[Record]) -> Iterator[dict[str, Any]]:
        found = tokenizer.tokenize_with_offsets(as_tensor(record.text("text") for record in records))
        for ids, starts, ends in zip(*(part.to_list() for part in found), strict=True):
            tokens = [vocabulary.tokens[index] for index in ids]
            yield {"ids": ids, "tokens": tokens, "offsets": list(zip(starts, ends, strict=True))}

    for inputs in _read(path, 256, lambda record: record.text("text"), reading, InputColumns(["text"])):
        yield from _answer(inputs, answer)


def _read(
    source: Source, size: int, check: Callable[[Record], object], reading: Reading, columns: InputColumns
) -> Iterator[list[_Input]]:
    """The inputs in groups. A bad record that is not skipped is raised only when those before it have been taken."""

    def checked(record: Record) -> _Input:
        if record.line.flaw:
            return _Input(record, {})
        try:
            found = _Input(record, columns.of(record, reading))
            check(found.for_model())
        except BadRecord as error:
            reading.skip(error)
            return _Input(skipped(record, error), {})
        return found

    typed = source is None and sys.stdin.isatty()  # Someone at a keyboard wants each answer at once.
    failures: list[UserError] = []

    def up_to_a_failure() -> Iterator[_Input]:
        try:
            yield from map(checked, read_inputs(source, columns, reading))
        except UserError as error:
            failures.append(error)

    with watching([] if isinstance(source, list) else [source or files.stream_path(sys.stdin)]) as check_unchanged:
        for group in in_groups(up_to_a_failure(), 1 if typed else size, _Input.weight):
            check_unchanged()
            yield group
        if failures:
            raise failures[0]
    reading.tell_total()


def _answer(
    inputs: Sequence[_Input], answer: Callable[[Sequence[Record]], Iterable[dict[str, Any]]]
) -> list[dict[str, Any]]:
    sound = [found.for_model() for found in inputs if not found.record.line.flaw]
    answers = iter(answer(sound) if sound else ())
    return [{"error": record.line.flaw} if record.line.flaw else next(answers) for record, _ in inputs]
