"""Tasks: each brings its examples, its head with the loss terms, its scores and its predictions."""

from tfbert.tasks.base import Evaluation, Task
from tfbert.tasks.classify import Classify
from tfbert.tasks.embed import Embed
from tfbert.tasks.finetuning.model import HeadModel
from tfbert.tasks.finetuning.rows import ListedExamples, framed
from tfbert.tasks.finetuning.task import Finetuning
from tfbert.tasks.pretraining import Pretraining
from tfbert.tasks.qa import QuestionAnswering
from tfbert.tasks.tag import Tag

TASKS: dict[str, type[Task]] = {task.name: task for task in (QuestionAnswering, Classify, Tag, Pretraining, Embed)}

__all__ = [
    "TASKS",
    "Classify",
    "Embed",
    "Evaluation",
    "Finetuning",
    "HeadModel",
    "ListedExamples",
    "Pretraining",
    "QuestionAnswering",
    "Tag",
    "Task",
    "framed",
]
