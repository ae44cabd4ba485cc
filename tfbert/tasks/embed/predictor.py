"""Embeds records as training and `evaluate` do: a document with its title, and either side with its prompt."""

import collections
import functools
import itertools
from collections.abc import Sequence
from typing import Any

from tfbert.console import log
from tfbert.readers.beir import role_in_file, title_column, titled_text
from tfbert.readers.records import Record
from tfbert.serving import Served
from tfbert.serving.predictor import GraphPredictor, describe_counts


class EmbeddingPredictor:
    """Without `reads_titles`, as where the user names the text's column, a title is a field like any other."""

    task, inputs = "embed", ("text",)

    def __init__(self, served: Served, reads_titles: bool) -> None:
        self._served, self.reads_titles, self.counts = served, reads_titles, collections.Counter[str]()
        self._with_prompt, self._tell_once = functools.cache(self._make), functools.cache(log.info)

    def check(self, record: Record) -> str:
        """Gives the text to embed."""
        self._prompt(record)
        return titled_text(record) if self.reads_titles and self._role(record) else record.text("text")

    def __call__(self, records: Sequence[Record], batch_size: int) -> list[dict[str, Any]]:
        groups = itertools.groupby(records, self._prompt)
        return [answer for prompt, group in groups for answer in self._with_prompt(prompt)([*group], batch_size)]

    def describe(self) -> str:
        return describe_counts(self.counts)

    def _role(self, record: Record) -> str | None:
        is_titled = self.reads_titles and title_column(record)
        return role_in_file(record.line.source) or ("document" if is_titled else None)

    def _prompt(self, record: Record) -> str:
        served, modules = self._served, self._served.modules
        assert modules
        if (role := self._role(record)) and not served.settings.chooses_prompt:
            return modules.as_role(role).default_prompt
        if served.asks_for_prompt and modules.as_role("document").default_prompt:
            raise record.line.refusal(
                f"the model has the prompts {', '.join(map(repr, modules.prompts))}, and nothing says which this text "
                'takes. Give --prompt-name, or --prompt "" for none.'
            )
        if served.asks_for_prompt and modules.has_roles:
            self._tell_once("Embedding as documents, which take no prompt. For queries, give --prompt-name query.")
        return modules.default_prompt

    def _make(self, prompt: str) -> GraphPredictor:
        assert self._served.modules
        served = self._served._replace(modules=self._served.modules._replace(default_prompt=prompt)).embedder()
        predictor = GraphPredictor(served, lambda record: [self.check(record)])
        predictor.counts = self.counts
        return predictor
