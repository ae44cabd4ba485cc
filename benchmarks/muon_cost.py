"""The share of a step that Muon takes: steps on synthetic data with Muon, against the same steps with AdamW."""

import statistics
import tempfile
from pathlib import Path
from typing import Any

import commands
from study import Corpus, Settings, as_flags

CASES: dict[str, Settings] = {
    "modern-tiny": {"model": "modern-tiny", "steps": 150},
    "modern-tiny, batch 64": {"model": "modern-tiny", "steps": 60, "total_batch_size": 64},
    "modern-mini": {"model": "modern-mini", "steps": 24},
    "modern-small": {"model": "modern-small", "steps": 6},
}


def measure(corpus: Corpus) -> dict[str, Any]:
    rows = []
    for case, settings in CASES.items():
        for workers in (1, len(commands.CORES)):
            own = settings | {"vocab": corpus.vocab, "workers": workers}
            adamw, muon = (_step_seconds(own | {"optimizer": name}) for name in ("adamw", "muon"))
            share = round(1 - adamw / muon, 3)
            rows.append({"case": case, "workers": workers, "adamw": adamw, "muon": muon, "share": share})
    return {"machine": commands.machine(), "step_seconds": rows}


def _step_seconds(settings: Settings) -> float:
    with tempfile.TemporaryDirectory() as run:
        flags = as_flags(settings | {"xla": True, "log_every": 1, "output": run})
        commands.run(commands.tfbert("pretrain", "--synthetic-data", *flags))
        lines = commands.read_lines(Path(run, "metrics.jsonl"))
    return round(statistics.median(line["step_seconds"] for line in lines if not line["new_shapes"]), 4)
