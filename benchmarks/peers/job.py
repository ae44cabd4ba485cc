"""What both peers are given, and how they report. They run in environments without tfbert."""

import itertools
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np


class Job:
    """The folder's job.json holds the settings, and its batch-N.npz the batches: the largest, and then a cycle."""

    def __init__(self) -> None:
        self.folder = Path(sys.argv[1])
        self.settings: dict[str, Any] = json.loads((self.folder / "job.json").read_text())
        self.batches = [dict(np.load(path)) for path in sorted(self.folder.glob("batch-*.npz"))]
        self._reported = self.order()

    def order(self) -> Iterator[int]:
        return itertools.chain([0], itertools.cycle(range(1, len(self.batches))))

    def report(self, loss: float) -> None:
        """After each step."""
        tokens = int(self.batches[next(self._reported)]["attention_mask"].sum())
        with (self.folder / "metrics.jsonl").open("a") as file:
            file.write(json.dumps({"tokens": tokens, "loss": loss}) + "\n")
