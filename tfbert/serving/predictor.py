"""Answers records in this process, from the graph that an export has too."""

import collections
import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfbert.console import log
from tfbert.errors import UserError
from tfbert.formats.beir import role_in_file
from tfbert.readers.records import Record, title_column, titled_text
from tfbert.serving.embedding import Embedding
from tfbert.serving.pipeline import Pipeline, by_item
from tfbert.serving.served import Served
from tfbert.serving.texts import Texts
from tfbert.streams import in_groups
from tfbert.text import Tokenizer, as_tensor

_GROUP_CHARACTERS = 2**20  # That are tokenized at once.


class Predictor:
    """Answers records by a served model's pipeline.

    Attributes:
        texts_in: Gives a record's texts in the order of the pipeline's inputs, or raises BadRecord.
        counts: What has been read and clipped so far.
    """

    def __init__(self, served: Served, texts_in: Callable[[Record], Sequence[str]]) -> None:
        self.served = served
        self.texts_in = texts_in
        self.counts = collections.Counter[str]()
        self._tokenizer = Tokenizer(served.vocabulary)
        self._graph = functools.cache(self._trace)

    def __call__(self, records: Sequence[Record], batch_size: int, precision: str = "float32") -> list[dict[str, Any]]:
        """An answer for each record."""
        return self._answer(records, self.served.pipeline, batch_size, precision)

    def _answer(
        self, records: Iterable[Record], pipeline: Pipeline, batch_size: int, precision: str
    ) -> list[dict[str, Any]]:
        shown = []
        for request in in_requests([self.texts_in(record) for record in records]):
            columns = [as_tensor(column) for column in zip(*request, strict=True)]
            answers = self._graph(pipeline, len(columns), batch_size, precision)(*columns)
            arrays = {name: values.numpy() for name, values in answers.items()}
            if any(values.dtype.kind == "f" and np.isnan(values).any() for values in arrays.values()):
                raise UserError("The model's outputs are not numbers. It is damaged, or its training has diverged.")
            self.counts.update(pipeline.count(self.served.max_length, len(columns), arrays))
            shown += [pipeline.show(answer) | {"truncated": answer["truncated"]} for answer in by_item(answers)]
        return shown

    def _trace(self, pipeline: Pipeline, texts: int, batch_size: int, precision: str) -> Any:
        served = self.served._replace(pipeline=pipeline, precision=precision)

        def answer(*columns: tf.Tensor) -> Any:
            found = served.answer(*(Texts(column, self._tokenizer) for column in columns), batch_size=batch_size)
            return {name: values for name, values in found.items() if name not in pipeline.unshown + pipeline.extras}

        return tf.function(answer, input_signature=[tf.TensorSpec([None], tf.string)] * texts, autograph=False)


class EmbeddingPredictor(Predictor):
    """Embeds records as training and `evaluate` do: a document with its title, and either side with its prompt.

    Without `reads_titles`, as where the user names the text's column, a title is a field like any other.
    """

    def __init__(self, served: Served, reads_titles: bool) -> None:
        super().__init__(served.embedder(), self._text_in)
        assert served.modules
        modules = served.modules
        self.reads_titles = reads_titles
        self._modules = modules
        self._with_prompt = functools.cache(lambda prompt: Embedding(modules._replace(default_prompt=prompt)))
        self._tell_once = functools.cache(log.info)

    def __call__(self, records: Sequence[Record], batch_size: int, precision: str = "float32") -> list[dict[str, Any]]:
        answers = []
        for prompt, group in itertools.groupby(records, self._prompt):
            answers += self._answer(group, self._with_prompt(prompt), batch_size, precision)
        return answers

    def _text_in(self, record: Record) -> list[str]:
        self._prompt(record)  # It refuses a text whose prompt is unclear.
        return [titled_text(record) if self.reads_titles and self._role(record) else record.text("text")]

    def _role(self, record: Record) -> str | None:
        is_titled = self.reads_titles and title_column(record)
        return role_in_file(record.line.source) or ("document" if is_titled else None)

    def _prompt(self, record: Record) -> str:
        modules = self._modules
        role = self._role(record)
        if role and not self.served.settings.chooses_prompt:
            return modules.as_role(role).default_prompt
        if self.served.asks_for_prompt and modules.as_role("document").default_prompt:
            raise record.line.refusal(
                f"the model has the prompts {', '.join(map(repr, modules.prompts))}, and nothing says which this text "
                'takes. Give --prompt-name, or --prompt "" for none.'
            )
        if self.served.asks_for_prompt and modules.has_roles:
            self._tell_once("Embedding as documents, which take no prompt. For queries, give --prompt-name query.")
        return modules.default_prompt


def outputs_of_texts(served: Served) -> Callable[[Sequence[Sequence[str]]], np.ndarray]:
    """A function from items' texts to the logits or the vector of each."""
    tokenizer = Tokenizer(served.vocabulary)
    signature = [tf.TensorSpec([None], tf.string)]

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
