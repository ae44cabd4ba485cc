"""Answers records in this process, from the graph that an export has too."""

import collections
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import tensorflow as tf

from tfbert.errors import UserError
from tfbert.readers.records import Record
from tfbert.serving.pipeline import by_item
from tfbert.serving.served import Served
from tfbert.serving.texts import Texts
from tfbert.streams import in_groups
from tfbert.text import Tokenizer, as_tensor

_GROUP_CHARACTERS = 2**20  # That are tokenized at once.


class Predictor(Protocol):
    def check(self, record: Record) -> object:
        """Raises BadRecord for a record that it could not answer."""

    def __call__(self, records: Sequence[Record], batch_size: int) -> list[dict[str, Any]]:
        """A prediction for each record."""

    def describe(self) -> str:
        """Counts of what was read and clipped so far."""


class GraphPredictor:
    """`check` gives a record's texts, in the order of the pipeline's inputs."""

    def __init__(self, served: Served, check: Callable[[Record], Sequence[str]] | None = None) -> None:
        self.check = check or (lambda record: [record.text("text")])
        self._served, self.counts, tokenizer = served, collections.Counter[str](), Tokenizer(served.vocabulary)

        @functools.cache
        def graph(texts: int, batch_size: int) -> Any:
            def answer(*columns: tf.Tensor) -> Any:
                found = served.answer(*(Texts(column, tokenizer) for column in columns), batch_size=batch_size)
                return {name: values for name, values in found.items() if name not in served.pipeline.unshown}

            return tf.function(answer, input_signature=[tf.TensorSpec([None], tf.string)] * texts, autograph=False)

        self._graph = graph
        self.task, self.inputs = served.pipeline.task, served.pipeline.inputs

    def __call__(self, records: Sequence[Record], batch_size: int) -> list[dict[str, Any]]:
        pipeline, predictions = self._served.pipeline, list[dict[str, Any]]()
        for group in in_requests([*map(self.check, records)]):
            columns = [*map(as_tensor, zip(*group, strict=True))]
            answers = self._graph(len(columns), batch_size)(*columns)
            found = {name: values.numpy() for name, values in answers.items()}
            if any(values.dtype.kind == "f" and np.isnan(values).any() for values in found.values()):
                raise UserError("The model's outputs are not numbers. It is damaged, or its training has diverged.")
            self.counts.update(pipeline.count(self._served.max_length, len(columns), found))
            predictions += (pipeline.show(one) | {"truncated": one["truncated"]} for one in by_item(answers))
        return predictions

    def describe(self) -> str:
        return describe_counts(self.counts)


def outputs_of_texts(served: Served) -> Callable[[Sequence[Sequence[str]]], np.ndarray]:
    """A function from items' texts to the logits or the vector of each."""
    tokenizer, signature = Tokenizer(served.vocabulary), [tf.TensorSpec([None], tf.string)]

    @tf.function(input_signature=signature * len(served.pipeline.inputs), autograph=False)
    def graph(*columns: tf.Tensor) -> tf.Tensor:
        return served.outputs(*(Texts(column, tokenizer) for column in columns))

    def outputs(items: Sequence[Sequence[str]]) -> np.ndarray:
        return np.concatenate([graph(*map(as_tensor, zip(*group, strict=True))) for group in in_requests(items)])

    return outputs


def in_requests(items: Sequence[Sequence[str]]) -> list[list[Sequence[str]]]:
    """Groups of items that have equally many texts, and a bounded number of characters."""
    alike = (group for _, group in itertools.groupby(items, len))
    return [part for group in alike for part in in_groups(group, _GROUP_CHARACTERS, lambda item: sum(map(len, item)))]


def describe_counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {what}" for what, count in counts.items() if count)
