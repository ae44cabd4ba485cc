"""The texts of --unlabelled."""

import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from tfbert import files
from tfbert.config import InputSettings
from tfbert.console import log
from tfbert.data.hold_out import hash_of
from tfbert.errors import UserError
from tfbert.items.labelled import LabelledText
from tfbert.readers.corpus import is_plain_text, plain_records
from tfbert.readers.inputs import InputColumns, read_inputs
from tfbert.storage.paths import name_files
from tfbert.tasks.classify.finishing import most_rows
from tfbert.tasks.rows import RowExamples
from tfbert.tasks.stores import Items, Preparation, row_examples

if TYPE_CHECKING:
    from tfbert.tasks.classify.task import Classify


def unlabelled_examples(task: "Classify", labelled: np.ndarray, preparation: Preparation) -> RowExamples:
    """The distinct texts whose hashes are not among the `labelled` ones. Of very many, those with the lowest hashes."""
    paths = task.find_files(task.settings.unlabelled, held_out=False)
    items = Items(paths, lambda: _read(task, paths), task.reading, preparation.cache)
    hashes = np.fromiter((hash_of(task.texts_of(item)) for item in items.keep()), np.uint64)
    distinct, places = np.unique(hashes, return_index=True)
    places = places[~np.isin(distinct, labelled)]
    if not len(places):
        raise UserError(f"{name_files(paths)} has no text that is not trained on or held out. Leave out --unlabelled.")
    taken = places[: most_rows(len(task.head.labels))]
    sampled = f", of which {len(taken):,} are used" if len(taken) < len(places) else ""
    log.info(f"Unlabelled data: {len(places):,} new text(s){sampled}.")
    some = items.only(np.isin(np.arange(len(hashes)), taken), ["unlabelled", files.digest(taken.tolist())])
    return row_examples(task, some, preparation._replace(begun_store=None), is_held_out=True)


def _read(task: "Classify", paths: Sequence[Path]) -> Iterator[LabelledText]:
    """Tables are read as `predict` reads them, so any labels are passed over. Plain text has a text a line."""
    inputs = task.pipeline().inputs
    settings = InputSettings.pick(task.settings.values())
    trained = settings.columns
    if not any(map(str.isdecimal, trained)):  # These files may have the usual names instead.
        settings = dataclasses.replace(settings, text_column=None, text_pair_column=None)
    for path in paths:
        columns = InputColumns(inputs, settings, trained)
        if len(inputs) == 1 and is_plain_text(path, task.reading, columns.header().is_known):
            columns = InputColumns(inputs)
            records = plain_records(path, task.reading)
        else:
            records = read_inputs(path, columns, task.reading)
        for record in (record for record in records if not record.line.flaw):
            texts = [str(record.get(column) or "") for column in columns.of(record, task.reading).values()]
            if "".join(texts).strip():
                yield LabelledText(record.line, texts[0], texts[1] if texts[1:] else None)
