"""Predictions for a task that frames and decodes in Python."""

import collections
from collections.abc import Sequence
from typing import Any

import numpy as np

from tfbert.modeling import ModelFolder
from tfbert.modeling.encoder import TOKEN_INPUTS
from tfbert.readers.records import Record
from tfbert.serving.predictor import describe_counts
from tfbert.serving.served import traced_for_inference
from tfbert.tasks.finetuning.rows import Counts, to_features, to_shard
from tfbert.text import Tokenizer


class RowPredictor:
    def __init__(self, task: Any, folder: ModelFolder, max_length: int | None) -> None:
        self._task, self._tokenizer, self.counts = task, Tokenizer(folder.vocabulary()), Counts()
        model, self._max_length = task.loaded(folder, max_length)
        self._logits = traced_for_inference(model, model)

    def check(self, record: Record) -> object:
        return self._task.parse(record)

    def __call__(self, records: Sequence[Record], batch_size: int) -> list[dict[str, Any]]:
        items = [self._task.parse(record) for record in records]
        by_item = self._task.encode(items, self._tokenizer, self._max_length, self.counts)
        arrays = to_shard([row for rows in by_item for row in rows], {}).arrays
        condensed: dict[int, Any] = {}
        order = np.argsort(arrays["lengths"], kind="stable")  # Like lengths together, so that little is padding.
        for indices in np.split(order, range(batch_size, len(order), batch_size)):
            batch = to_features(arrays, indices, arrays["lengths"][indices].max())
            logits = self._logits({name: batch[name] for name in TOKEN_INPUTS}).numpy()
            condensed |= dict(zip(indices, self._task.condense_batch(batch, logits), strict=True))
        in_order = collections.deque(condensed[index] for index in range(len(order)))
        return [
            self._task.decode(item, [in_order.popleft() for _ in rows])
            for item, rows in zip(items, by_item, strict=True)
        ]

    def describe(self) -> str:
        return describe_counts(self.counts)
