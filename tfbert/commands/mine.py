"""Adds hard negatives to pairs: the documents that a model finds nearest, but that are not the answer."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tfbert import writers
from tfbert.backends import Inference
from tfbert.commands.flags import overrides_in
from tfbert.commands.models import choose_precision, open_trained
from tfbert.config import MineSettings
from tfbert.config.tasks import MOST_NEGATIVES
from tfbert.console import log
from tfbert.distributed import Communicator
from tfbert.errors import UserError
from tfbert.formats.beir import Beir, find_corpus
from tfbert.items.pairs import Pair, rows_of_pairs
from tfbert.modeling.layers import computing_in
from tfbert.readers.corpus import read_documents
from tfbert.readers.records import name_key
from tfbert.storage.paths import name_files, watching
from tfbert.tasks.embed.evaluation import Embedder
from tfbert.tasks.embed.search import Collection, from_pairs, text_key
from tfbert.tasks.embed.task import Embed
from tfbert.tasks.stores import Preparation
from tfbert.training import Trainer

_COSINES_AT_ONCE = 2**24
Rows = list[tuple[Mapping[str, Any], list[Pair]]]  # Each row's cells, and its pairs, which share their anchor.


def mine(name: str, given: Mapping[str, Any], ranks: Communicator) -> None:
    """The ranks share the embedding, and rank 0 searches and writes."""
    settings = MineSettings.pick(given)
    overrides = overrides_in("mine", given) | {"max_negatives": MOST_NEGATIVES}  # None of a pair's own is added again.
    with ranks.together(patient=True):
        folder, task, max_length = open_trained(name, overrides, task_type=Embed)
        assert isinstance(task, Embed)
        assert max_length
        paths = task.find_files(settings.train, held_out=False)
        of_beir = [beir.corpus for beir in map(Beir.of, paths) if beir]
        corpus = list(dict.fromkeys([*of_beir, *find_corpus(settings.corpus)]))
        items = task.items([*paths, *corpus], settings.cache_dir)
        items.part = ["mining", len(paths)]
        with watching(items.paths):
            rows = _read(task, paths)
            documents = (text for path in corpus for text in read_documents(path, task.settings, task.reading))
            collection = from_pairs((pair for _, pairs in rows for pair in pairs), documents)
        task.reading.tell_total()
        examples = task.searched(collection, items, Preparation(folder.vocabulary(), max_length, settings.cache_dir))
        log.info(f"Embedding {examples.describe()}")
        model = task.model(folder.config)
        folder.load_whole(model)
    embedder = Embedder(Trainer(model, ranks, scoring=Inference(max_length)), settings.batch_size)
    with computing_in(model.encoder, choose_precision(given, folder.config, ranks)):
        negatives = _negatives(rows, collection, embedder.all(examples.queries), embedder.all(examples), settings)
    ranks.on_rank_zero(lambda: _write(Path(settings.output), rows, negatives, settings), patient=True)


def _read(task: Embed, paths: Sequence[Path]) -> Rows:
    rows: Rows = [(record.fields, pairs) for record, pairs in rows_of_pairs(paths, task.settings, task.reading)]
    if not rows:
        raise UserError(f"There are no examples in {name_files(paths)}.")
    if scored := [pair for _, [pair, *_] in rows if pair.score is not None]:
        raise scored[0].line.refusal("a scored pair takes no negatives. Keep the good pairs, and give --ignore-scores.")
    return rows


def _negatives(
    rows: Rows, collection: Collection, queries: np.ndarray, documents: np.ndarray, settings: MineSettings
) -> Iterator[list[str]]:
    """Each row's negatives. A document that is nearly as close as the positive may be an answer too."""
    texts = list(collection.documents())
    query_of, document_of = ({text_key(text): n for n, text in enumerate(side)} for side in (collection.queries, texts))
    step = max(_COSINES_AT_ONCE // len(documents), 1)
    for some in (rows[start : start + step] for start in range(0, len(rows), step)):
        asked = [query_of[text_key(pairs[0].anchor)] for _, pairs in some]
        for (_, pairs), query, cosines in zip(some, asked, queries[asked] @ documents.T, strict=True):
            positive = min(cosines[document_of[text_key(pair.texts[1])]] for pair in pairs)
            own = [document_of.get(text_key(text)) for text in pairs[0].texts]
            cosines[[*collection.relevant[query], *(number for number in own if number is not None)]] = np.inf
            allowed = np.flatnonzero(cosines <= positive - settings.margin * abs(positive))
            yield [texts[number] for number in allowed[_highest(cosines[allowed], settings.negatives)]]


def _highest(values: np.ndarray, count: int) -> np.ndarray:
    """The places of the highest values, without sorting all. Of equal values the earlier comes first."""
    lowest = np.partition(values, -count)[-count] if len(values) > count else -np.inf
    places = np.flatnonzero(values >= lowest)
    return places[np.argsort(-values[places], kind="stable")[:count]]


def _write(output: Path, rows: Rows, negatives: Iterator[list[str]], settings: MineSettings) -> None:
    taken = {name_key(name) for cells, _ in rows for name in cells}
    usual = itertools.chain(["negative"], (f"negative_{number}" for number in itertools.count(2)))
    names = list(itertools.islice((name for name in usual if name_key(name) not in taken), settings.negatives))
    found = list(negatives)
    if not any(found):
        raise UserError("No document is far enough from any anchor. Lower --margin, or give more with --corpus FILES.")
    added = (dict(itertools.zip_longest(names, texts)) for texts in found)
    writers.write_rows(output, ({**cells, **new} for (cells, _), new in zip(rows, added, strict=True)))
    log.info(f"Wrote {len(rows):,} rows to {output}, with {sum(map(len, found)):,} negatives in {', '.join(names)}.")
    if short := sum(len(texts) < settings.negatives for texts in found):
        log.warning(
            f"{short:,} row(s) have fewer than {settings.negatives}. A lower --margin or a --corpus finds more."
        )
