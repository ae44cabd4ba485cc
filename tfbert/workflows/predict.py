"""Streams records through a model or its tokenizer: one result for each, in the order of the input."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tfbert.console import log
from tfbert.distributed import Communicator
from tfbert.modeling.google import named_checkpoint
from tfbert.readers.sources import Record, parse_records, read_lines
from tfbert.streams import in_groups
from tfbert.tasks.base import Predictor
from tfbert.text import Tokenizer, Vocabulary
from tfbert.workflows.models import TrainedModel, find_model

_BATCHES_A_GROUP = 16  # A rank sorts so many by length at a time.


def predict(
    model: TrainedModel, path: Path | None, batch_size: int, top_k: int, ranks: Communicator
) -> Iterator[dict[str, Any]]:
    with ranks.together(patient=True):
        predictor = model.task.predictor(model.folder, model.max_length, top_k)
    yield from run_predictor(predictor, path, batch_size, ranks)


def run_predictor(
    predictor: Predictor, path: Path | None, batch_size: int, ranks: Communicator
) -> Iterator[dict[str, Any]]:
    """Rank 0 reads, each rank predicts a group of records, and all get all results. A record's `id` is kept."""
    groups = _read(path, batch_size * _BATCHES_A_GROUP * ranks.size)
    while records := ranks.on_rank_zero(lambda: next(groups, []), patient=True):
        with ranks.together(patient=True):
            mine = records[ranks.rank :: ranks.size]
            found = predictor(mine, batch_size) if mine else []
        shares = ranks.gather(found)
        with ranks.together(patient=True):  # Whoever reads rank 0's results may take their time.
            for index, record in enumerate(records):
                kept = {"id": record.fields["id"]} if "id" in record.fields else {}
                yield kept | shares[index % ranks.size][index // ranks.size]
    for rank, counts in enumerate(ranks.gather(predictor.describe())):
        if counts:
            log.info(f"Rank {rank} read {counts}" if ranks.size > 1 else f"Read {counts}")


def tokenize(model: str, path: Path | None, cased: bool | None) -> Iterator[dict[str, Any]]:
    """`model` may also be a vocabulary file."""
    if Path(model).is_file() and not named_checkpoint(Path(model)):
        vocabulary = Vocabulary.from_file(model, cased)
    else:
        vocabulary = find_model(model, with_weights=False).vocabulary(cased)
    tokenizer = Tokenizer(vocabulary)
    for records in _read(path, 256):
        found = tokenizer(record.text("text") for record in records)
        for ids, starts, ends in zip(*(part.to_list() for part in found), strict=True):
            tokens = [vocabulary.tokens[index] for index in ids]
            yield {"ids": ids, "tokens": tokens, "offsets": list(zip(starts, ends, strict=True))}


def _read(path: Path | None, batch_size: int) -> Iterator[list[Record]]:
    typed = path is None and sys.stdin.isatty()  # Someone at a keyboard wants each answer at once.
    return in_groups(parse_records(read_lines(path)), 1 if typed else batch_size)
