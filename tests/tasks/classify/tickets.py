"""Toy tickets, each mostly in the words of its topic, and a random sentence model, to which they are bags of words."""

import dataclasses
import random
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.numpy

from tests.labelled import write_lines
from tests.support import CONFIG, VOCABULARY, WORDS
from tfbert.modeling import save_model, sentence_modules
from tfbert.tasks.pretraining.model import PretrainingModel

TOPICS = {"card": WORDS[:4], "loan": WORDS[4:8], "app": WORDS[8:12], "fee": WORDS[12:16]}
STRANGE = WORDS[16:]  # No ticket has these.


def ticket(draw, topic, clarity=0.6):
    everyday = WORDS[:16]
    words = [draw.choice(TOPICS[topic] if draw.random() < clarity else everyday) for _ in range(draw.randint(6, 12))]
    return {"text": " ".join(words), "label": topic}


def draw_tickets(count, seed, topics=tuple(TOPICS), **keywords):
    draw = random.Random(seed)
    return [ticket(draw, topics[number % len(topics)], **keywords) for number in range(count)]


def write_sentence_model(folder, pooling="mean", width=32):
    config = dataclasses.replace(CONFIG, num_hidden_layers=1, hidden_size=width)
    save_model(folder, PretrainingModel(config), config, VOCABULARY)
    weights = safetensors.numpy.load_file(folder / "model.safetensors")
    for name in weights:
        if "position_embeddings" in name or "token_type" in name:
            weights[name] = np.float32(0.1) * weights[name]
    safetensors.numpy.save_file(weights, folder / "model.safetensors", {"format": "pt"})
    sentence_modules.write_modules(folder, sentence_modules.SentenceModules(poolings=(pooling,)), config.hidden_size)


class Tickets(NamedTuple):
    folder: Path

    def __getattr__(self, name):
        """The file of that name."""
        return self.folder / f"{name}.jsonl"

    def write(self):
        write_sentence_model(self.folder / "start")
        for seed, (name, count) in enumerate({"few": 24, "dev": 600, "test": 800}.items()):
            write_lines(getattr(self, name), draw_tickets(count, seed))
        write_lines(self.pool, [{"id": n, "text": row["text"]} for n, row in enumerate(draw_tickets(500, 3))])

    @property
    def command(self):
        flags = ["--init-from", self.folder / "start", "--train", self.few, "--num-buckets", 1]
        return ["finetune", "classify", *flags]

    @property
    def abstaining_command(self):
        flags = ["--eval", self.dev, "--unlabelled", self.pool, "--max-error", 0.1, "--total-batch-size", 12]
        return [*self.command, *flags, "--steps", 4, "--checkpoint-every", 1, "--keep-checkpoints", 9, "--log-every", 1]
