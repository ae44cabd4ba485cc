"""Tasks: each brings its files' reader, its head with the loss, its way from texts to answers, and its scores.

Importing this package loads no task, and so no TensorFlow.
"""

import importlib.metadata
import pkgutil
from collections.abc import Iterator, MutableMapping
from typing import TYPE_CHECKING, Any

from tfbert.config import ReadingSettings

if TYPE_CHECKING:
    from tfbert.tasks.base import Task

# Each task that ships, with its settings. A line here makes it a command, and a task of `tfbert.finetune`. A model
# folder that does not name its task is tried for each head in this order.
BUILT_IN = {
    "qa": ("tfbert.tasks.qa.task:QuestionAnswering", "tfbert.config:QASettings"),
    "rerank": ("tfbert.tasks.rerank.task:Rerank", "tfbert.config:RerankSettings"),
    "classify": ("tfbert.tasks.classify.task:Classify", "tfbert.config:ClassifySettings"),
    "tag": ("tfbert.tasks.tag.task:Tag", "tfbert.config:TagSettings"),
    "pretrain": ("tfbert.tasks.pretraining.task:Pretraining", "tfbert.config:PretrainSettings"),
    "embed": ("tfbert.tasks.embed.task:Embed", "tfbert.config:EmbedSettings"),
}
_ENTRY_POINTS = "tfbert.tasks"


class Registry(MutableMapping[str, "type[Task]"]):
    """The tasks by name: those that ship, those of installed packages' entry points, and any that a program adds."""

    def __init__(self) -> None:
        self._added: dict[str, type[Task]] = {}

    def __getitem__(self, name: str) -> "type[Task]":
        if name in self._added:
            return self._added[name]
        if name in BUILT_IN:
            return pkgutil.resolve_name(BUILT_IN[name][0])
        return importlib.metadata.entry_points(group=_ENTRY_POINTS)[name].load()

    def __setitem__(self, name: str, task: "type[Task]") -> None:
        self._added[name] = task

    def __delitem__(self, name: str) -> None:
        del self._added[name]

    def __contains__(self, name: object) -> bool:
        return name in BUILT_IN or name in list(self)

    def __iter__(self) -> Iterator[str]:
        installed = sorted(importlib.metadata.entry_points(group=_ENTRY_POINTS).names)
        return iter(dict.fromkeys([*BUILT_IN, *installed, *self._added]))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def settings_type(self, name: str) -> type[ReadingSettings]:
        """The class of a task's own settings. For a task that ships, this loads no TensorFlow."""
        if name in BUILT_IN and name not in self._added:
            return pkgutil.resolve_name(BUILT_IN[name][1])
        return self[name].settings_type


TASKS = Registry()

_HOMES = {
    "Evaluation": "tfbert.tasks.base:Evaluation",
    "Head": "tfbert.tasks.head:Head",
    "HeadModel": "tfbert.tasks.head:HeadModel",
    "ListedExamples": "tfbert.tasks.rows:ListedExamples",
    "Pipeline": "tfbert.serving.pipeline:Pipeline",
    "Task": "tfbert.tasks.base:Task",
    "framed": "tfbert.tasks.rows:framed",
    **{location.partition(":")[2]: location for location, _ in BUILT_IN.values()},
}
__all__ = ["TASKS"]
__all__ += list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return pkgutil.resolve_name(_HOMES[name])
