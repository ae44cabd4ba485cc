"""Streams records through a model or its tokenizer: one result for each, in the order of the input."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tfbert import files, urls
from tfbert.console import log
from tfbert.distributed import Communicator
from tfbert.errors import BadRecord, UserError
from tfbert.modeling.folder import find_model
from tfbert.readers.inputs import InputColumns, Source, read_inputs, skipped
from tfbert.readers.reading import Reading
from tfbert.readers.records import Record
from tfbert.serving.predictor import Predictor
from tfbert.storage import on_disk
from tfbert.storage.paths import named_checkpoint, watching
from tfbert.streams import in_groups
from tfbert.text import Tokenizer, as_tensor, read_vocabulary
from tfbert.workflows.answers import Answered

_BATCHES_A_GROUP = 16  # A rank sorts so many by length at a time.
_LONG_LINE = 2**12  # Characters.


class _Input(NamedTuple):
    record: Record
    columns: Mapping[str, str]  # The record's own name for each of the model's inputs.

    def for_model(self) -> Record:
        """A null, as Parquet and pandas have for an empty cell, is an empty text."""
        cells = {name: self.record.get(column) for name, column in self.columns.items()}
        texts = {name: "" if cell is None else self.record.text(self.columns[name]) for name, cell in cells.items()}
        return self.record._replace(fields=self.record.fields | texts)

    def weight(self) -> int:
        """A long text takes the place of several short ones."""
        cells = (len(cell) for cell in self.record.fields.values() if isinstance(cell, str))
        return 1 + max(len(self.record.line.text), sum(cells)) // _LONG_LINE


def predict(
    predictor: Predictor,
    source: Source,
    batch_size: int,
    ranks: Communicator,
    reading: Reading,
    columns: InputColumns,
    top_k: int | None,
) -> Iterator[Answered]:
    """Rank 0 reads, each rank predicts a group of records, and all get all answers.

    `top_k` cuts a classifier's probabilities down to the highest.
    """
    size = batch_size * _BATCHES_A_GROUP * ranks.size
    groups = _read(source, size, predictor.check, reading, columns)
    while inputs := ranks.on_rank_zero(lambda: next(groups, []), patient=True):
        with ranks.together(patient=True):
            mine = _answer(inputs[ranks.rank :: ranks.size], lambda sound: predictor(sound, batch_size))
        shares = ranks.gather(mine)
        with ranks.together(patient=True):  # Whoever reads rank 0's results may take their time.
            for index, (record, read) in enumerate(inputs):
                answer = shares[index % ranks.size][index // ranks.size]
                found = Answered(record, [*read.values()], answer)
                yield found.with_likeliest(top_k) if top_k else found
    for rank, counts in enumerate(ranks.gather(predictor.describe())):
        if counts:
            log.info(f"Rank {rank} read {counts}" if ranks.size > 1 else f"Read {counts}")


def tokenize(model: str, path: Path | None, cased: bool | None, reading: Reading) -> Iterator[dict[str, Any]]:
    """`model` may also be a vocabulary file."""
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
    """A bad record that is not skipped is raised only when those before it have been taken."""

    def checked(record: Record) -> _Input:
        if record.line.flaw:
            return _Input(record, {})
        try:
            check((found := _Input(record, columns.of(record, reading))).for_model())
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
