"""What the training benchmarks train on: each case's model, text and batch, and the command that runs it."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Self

import commands
import numpy as np

from tfbert.config import PRESET_SHAPES, DataSettings, ModelSettings, PretrainSettings
from tfbert.data.examples import StoredExamples
from tfbert.modeling.architecture import EncoderConfig
from tfbert.modeling.starting_point import StartingPoint
from tfbert.storage.paths import find_files
from tfbert.tasks import TASKS
from tfbert.tasks.stores import Preparation

PRECISIONS = ("float32", "bfloat16")
COMPILE_CACHE = commands.WORK / "xla"
_MODERNBERT = "answerdotai/ModernBERT-base"


class Case(NamedTuple):
    model: str  # One of tfbert's sizes, or the Hugging Face name of a model whose shape and tokenizer are taken.
    text: str  # paragraphs, documents, stream (all documents as one, which fills every sequence) or questions
    max_length: int
    batch: int


CASES = {
    "mini": Case("mini", "paragraphs", 128, 32),
    "base": Case("base", "paragraphs", 128, 32),
    "mini_512": Case("mini", "documents", 512, 8),
    "mini_squad": Case("mini", "questions", 384, 16),
    "modernbert_128": Case(_MODERNBERT, "paragraphs", 128, 16),
    "modernbert_2048": Case(_MODERNBERT, "stream", 2048, 1),
}


class Workload(NamedTuple):
    """A case whose data has been prepared."""

    case: Case
    precision: str
    task: str
    config: EncoderConfig
    examples: StoredExamples
    arguments: list[object]  # Of tfbert, but for the run's folder.

    @classmethod
    def prepare(cls, case: Case, train: Path, precision: str) -> Self:
        model, vocab = _model_and_vocabulary(case.model)
        start = StartingPoint.resolve(ModelSettings(model=model, vocab=vocab), DataSettings(max_length=case.max_length))
        if case.text == "questions":
            task, arguments = TASKS["qa"](), ["finetune", "qa"]
        else:
            arguments = ["pretrain", "--no-nsp", "--learning-rate", 1e-3]
            arguments += commands.AS_BERT if model in PRESET_SHAPES else []
            task = TASKS["pretrain"](PretrainSettings(nsp=False))
        if case.text == "questions":
            task, _ = task.survey([train], start, Preparation(start.vocabulary, case.max_length, str(commands.WORK)))
        examples = task.examples(train, start.vocabulary, case.max_length, 0, str(commands.WORK))
        arguments += ["--model", model, "--vocab", vocab, "--train", train, "--cache-dir", commands.WORK]
        arguments += ["--max-length", case.max_length, "--total-batch-size", case.batch, "--precision", precision]
        arguments += ["--steps", 100_000, "--log-every", 1]
        arguments += ["--checkpoint-every", 0, "--checkpoint-minutes", 0]  # No peer saves.
        return cls(case, precision, task.name, start.config, examples, arguments)

    def command(self, output: Path, *flags: object) -> list[str]:
        return commands.tfbert(*self.arguments, *flags, "--output", output)

    def mean_length(self) -> float:
        histogram = self.examples.histogram
        return float(histogram @ np.arange(len(histogram)) / histogram.sum())


def _model_and_vocabulary(model: str) -> tuple[str, str]:
    """As --model and --vocab take them."""
    import huggingface_hub

    if model in PRESET_SHAPES:
        return model, str(commands.bert_vocabulary())
    if not (folder := Path(model)).is_dir():
        folder = Path(huggingface_hub.snapshot_download(model, allow_patterns=["config.json", "*token*.json"]))
    return str(folder / "config.json"), str(folder)


@functools.cache
def write_text(kind: str, corpus: Sequence[str]) -> Path:
    """The corpus, divided as a case's `text` says."""
    path, found = commands.WORK / f"{kind}.jsonl", find_files(corpus)
    if kind == "paragraphs":
        return commands.write_paragraphs(path, found)
    documents = commands.documents(found)
    return commands.write_documents(path, ["\n".join(documents)] if kind == "stream" else documents)


def result_key(name: str, precision: str) -> str:
    return name if precision == "float32" else f"{name}_{precision}"
