"""Prepares toy corpora, and shows what their stores hold."""

import collections
import json

import numpy as np

from tests.support import VOCABULARY
from tfbert.config import PretrainSettings
from tfbert.storage import copies, find_files
from tfbert.tasks import Pretraining
from tfbert.tasks.base import DataFiles
from tfbert.tasks.stores import Preparation


def shrink_parts(monkeypatch):
    """`stored/corpus/` was made with these sizes, so they never change."""
    sizes = {
        "readers.parts.PART_BYTES": 2**12,
        "readers.parts.LONGEST_DOCUMENT": 2**10,
        "readers.parts._SMALL_BYTES": 2**9,
        "readers.parts._HEAD_BYTES": 2**7,
        "tasks.pretraining.task._HEAD_BYTES": 2**7,
        "tasks.pretraining.cutting.SHARD_TOKENS": 1500,
        "data.streamed_store.WINDOW_SHARDS": 3,
    }
    for name, size in sizes.items():
        monkeypatch.setattr(f"tfbert.{name}", size)


def write_documents(path, texts):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def prepare(train, cache, held_out=None, hold_out=None, begun=None, max_length=32, **settings):
    """The examples to train on, and those that are held out."""
    data = DataFiles(find_files(train, fetch=False), find_files(held_out or (), fetch=False), hold_out)
    preparation = Preparation(VOCABULARY, max_length, str(cache), 0, begun)
    return Pretraining(PretrainSettings(**settings)).prepare(data, None, preparation)[1:]


def examples_of(train, cache, max_length=32, **settings):
    return prepare(train, cache, max_length=max_length, **settings)[0]


def documents_in(examples):
    """The tokens of each, in the order of the corpus."""
    found = []
    for shard in examples.store.shards():
        starts = sorted(shard["starts"][shard["documents"] == number].min() for number in set(shard["documents"]))
        found += [tuple(tokens.tolist()) for tokens in np.split(shard["tokens"], starts[1:])]
    return found


def spy_on_reads(monkeypatch):
    """The bytes that are read of each file from now on."""
    found, read_range = collections.Counter(), copies.read_range

    def counted(path, start, stop):
        found[path] += stop - start
        return read_range(path, start, stop)

    monkeypatch.setattr(copies, "read_range", counted)
    return found
