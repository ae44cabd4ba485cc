"""From BERT with AdamW to the recipe, one change at a time, each at its own best rate."""

from typing import Any, NamedTuple

from scratch_runs import ScratchRuns
from study import Settings

LEAST_GAIN = 0.02  # About what another seed does.
START: Settings = {
    "tokens": 1_000_000,
    "model": "tiny",
    "init": "bert",
    "optimizer": "adamw",
    "learning_rate": 1e-3,
    "mask_prob": 0.15,
    "schedule": "linear",
    "total_batch_size": 16,
    "muon_momentum": 0.95,
    "dropout": 0,
    "batching": "pack",
    "num_buckets": 2,
    "xla": True,
}
# A rate in a change is where the search for its best one begins.
CLIPPED_LAMB: Settings = {"optimizer": "lamb", "max_trust_ratio": 0.1, "learning_rate": 8e-3}
MUON: Settings = {"optimizer": "muon", "learning_rate": 4e-3}
RUNGS: dict[str, dict[str, Settings]] = {
    "architecture": {"ModernBERT": {"model": "modern-tiny"}},
    "initial weights": {"local": {"init": "local"}},
    "optimizer": {"Muon": MUON, "LAMB, ratio at most 0.1": CLIPPED_LAMB},
    "masks": {
        "30%": {"mask_prob": 0.3},
        "40%": {"mask_prob": 0.4},
        "50%": {"mask_prob": 0.5},
        "50% falling to 15%": {"mask_prob": 0.5, "final_mask_prob": 0.15},
    },
    "schedule": {"cosine": {"schedule": "cosine"}, "wsd": {"schedule": "wsd"}},
    "momentum": {"0.9": {"muon_momentum": 0.9}},
    "batch": {"32": {"total_batch_size": 32}, "8": {"total_batch_size": 8}},
}
OPTIMIZERS = {"LAMB, ratio at most 0.1": CLIPPED_LAMB, "AdamW": {}, "Muon": MUON}


class Climb(NamedTuple):
    rows: list[dict[str, Any]]  # One for each change that was tried.
    recipe: Settings


def climb(runs: ScratchRuns) -> Climb:
    """The best change of a rung is kept, if it pays."""
    kept = runs.at_best_rate(START)
    rows = [{"rung": "start", "change": "BERT, AdamW", "kept": True, **_result(runs, kept)}]
    for rung, changes in RUNGS.items():
        tried = {name: runs.at_best_rate(kept | change) for name, change in changes.items()}
        best = min(tried.values(), key=runs.loss)
        kept = best if runs.loss(best) < runs.loss(kept) - LEAST_GAIN else kept
        rows += [
            {"rung": rung, "change": name, "kept": one is kept, **_result(runs, one)} for name, one in tried.items()
        ]
    return Climb(rows, kept)


def compare_optimizers(runs: ScratchRuns) -> list[dict[str, Any]]:
    """Where LAMB is the default: on BERT, and with large batches."""
    bert = START | {"init": "local", "mask_prob": 0.4}
    cases = {
        "BERT, batch 16": bert,
        "ModernBERT, batch 256": bert | {"model": "modern-tiny", "total_batch_size": 256, "tokens": 2_000_000},
        # It needs more updates than that to leave word frequencies, and so it has shorter sequences.
        "BERT, batch 256": bert | {"total_batch_size": 256, "max_length": 32, "tokens": 4_000_000},
    }
    return [
        {"case": case, "optimizer": name, **_result(runs, runs.at_best_rate(settings | optimizer))}
        for case, settings in cases.items()
        for name, optimizer in OPTIMIZERS.items()
    ]


def _result(runs: ScratchRuns, settings: Settings) -> dict[str, Any]:
    return {"learning_rate": settings["learning_rate"], **runs.curve(settings)}
