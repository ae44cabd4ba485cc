"""The share of a step that Muon takes: steps on synthetic data with Muon, in turns with the same steps with AdamW."""

import contextlib
import tempfile
from pathlib import Path
from typing import Any

import commands
from study import Corpus, as_flags
from turns import Contender, spread

STEPS_A_TURN = {"modern-tiny": 20, "modern-mini": 6}
ROUNDS = 9


def measure(corpus: Corpus) -> dict[str, Any]:
    shares = {model: spread(_shares(model, corpus.vocab), 3) for model in STEPS_A_TURN}
    return {"machine": commands.machine(), "share": shares}


def _shares(model: str, vocab: Path) -> list[float]:
    with tempfile.TemporaryDirectory() as work, contextlib.ExitStack() as stack:
        runs = []
        for optimizer in ("adamw", "muon"):
            folder = Path(work, optimizer)
            settings = {"model": model, "vocab": vocab, "optimizer": optimizer, "steps": 100_000, "log_every": 1}
            command = commands.tfbert("pretrain", "--synthetic-data", *as_flags(settings), "--output", folder)
            runs.append(stack.enter_context(Contender(command, folder)))
        adamw, muon = runs
        return [1 - muon.turn(STEPS_A_TURN[model]) / adamw.turn(STEPS_A_TURN[model]) for _ in range(ROUNDS)]
