"""Seconds from launch to the end of the first step: tfbert cold, warm and resumed, and eager transformers.

Run it with nothing else running. The method is in docs/performance.md.

    python benchmarks/startup.py --corpus wikipedia/ --output startup.json
"""

import argparse
import math
import shutil
import statistics
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import commands
import numpy as np
import rivals
from cases import CASES, COMPILE_CACHE, PRECISIONS, Workload, result_key, write_text
from turns import Contender, exit_on_sigterm, spread

from tfbert.data.examples import Features
from tfbert.run_folder import RunFolder, checkpoint_folders, step_of

PEER = rivals.PEERS["transformers"]
REPEATS = {"mini": 2, "base": 1}
_LIKE_SIZE = 0.1  # Batches whose tokens differ by less share one start of the peer.

Line = dict[str, Any]  # Of metrics.jsonl, with its `seconds`.


def batch_of(workload: Workload, tokens: int) -> Features:
    """Sequences of like lengths, which together come nearest to so many tokens."""
    examples, size = workload.examples, workload.case.batch
    lengths = examples.lengths(np.arange(len(examples.store)))
    order = np.argsort(lengths)
    totals = np.convolve(lengths[order], np.ones(size, int), "valid")
    ids = order[np.abs(totals - tokens).argmin() :][:size]
    return examples.load(ids, int(lengths[ids].max()), 0)


def start_peer(workload: Workload, work: Path, tokens: int) -> Line:
    with PEER.start(work, workload, [batch_of(workload, tokens)] * 2) as peer:
        return peer.lines[0]


def first_steps(workload: Workload, work: Path) -> dict[str, tuple[Line, Line]]:
    """For each way to start tfbert, its first step, and the peer's on a batch of like size."""
    shutil.rmtree(COMPILE_CACHE, ignore_errors=True)
    first, second = work / "first", work / "second"
    with Contender(workload.command(first), first) as cold:
        cold.stop()
    saved = step_of(checkpoint_folders(RunFolder(first).checkpoints)[-1])
    peer = later_peer = start_peer(workload, work, cold.lines[0]["tokens"])
    with Contender(workload.command(second), second) as warm:
        warm.advance(saved)  # The cache then also holds the shape of the step with which the first run resumes.
    with Contender(workload.command(first), first) as resumed:
        later = resumed.lines[0]
    if later["step"] != saved + 1:
        raise SystemExit(f"The run was saved after step {saved}, but went on with step {later['step']}.")
    if not math.isclose(later["tokens"], peer["tokens"], rel_tol=_LIKE_SIZE):
        later_peer = start_peer(workload, work, later["tokens"])
    return {"cold": (cold.lines[0], peer), "warm": (warm.lines[0], peer), "resumed": (later, later_peer)}


def _summary(lines: Sequence[Line]) -> dict[str, Any]:
    tokens = statistics.median_low(line["tokens"] for line in lines)
    return {"seconds": spread([line["seconds"] for line in lines]), "tokens": tokens}


def measure(workload: Workload, repeats: int) -> dict[str, Any]:
    rounds = []
    for _ in range(repeats):
        with tempfile.TemporaryDirectory(dir=commands.WORK) as work:
            rounds.append(first_steps(workload, Path(work)))
        for way, pair in rounds[-1].items():
            ours, theirs = (f"{line['seconds']:.1f} s ({line['tokens']:,} tokens)" for line in pair)
            print(f"{workload.case.model}, {way}: {ours}, against {theirs}", flush=True)
    result = {
        "case": workload.case._asdict() | {"precision": workload.precision, "repeats": repeats},
        "compile_cache_mb": round(sum(path.stat().st_size for path in COMPILE_CACHE.rglob("*")) / 1e6, 1),
    }
    for way in rounds[0]:
        pairs = [found[way] for found in rounds]
        result[way] = {
            "tfbert": _summary([ours for ours, _ in pairs]),
            PEER.name: _summary([theirs for _, theirs in pairs]),
            "times_the_peers": spread([ours["seconds"] / theirs["seconds"] for ours, theirs in pairs], 2),
        }
    return result


def read_libraries() -> None:
    """So that no contender waits for the disk, or for Python to compile its modules."""
    commands.run([sys.executable, "-c", "import tfbert.cli.main, tfbert.run.train"])
    commands.run([rivals.python_of(PEER.library), "-c", "from transformers import BertForMaskedLM"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--corpus", nargs="+", required=True, help="Text or JSON Lines, with a paragraph a line.")
    parser.add_argument("--output", type=Path, required=True, help="Cases that it holds and that are not run stay.")
    parser.add_argument("--cases", nargs="+", choices=list(REPEATS), default=list(REPEATS))
    parser.add_argument("--precision", choices=PRECISIONS, default="float32", help="Each has its own keys.")
    parser.add_argument("--repeats", type=int, help="Starts of each contender.  [default: 2 at mini, 1 at base]")
    arguments = parser.parse_args()
    exit_on_sigterm()
    read_libraries()
    for name in arguments.cases:
        case = CASES[name]
        workload = Workload.prepare(case, write_text(case.text, tuple(arguments.corpus)), arguments.precision)
        result = measure(workload, arguments.repeats or REPEATS[name])
        entries = {"machine": commands.machine(), "peer": rivals.REQUIREMENTS[PEER.library], name: result}
        keyed = {result_key(key, arguments.precision): entry for key, entry in entries.items()}
        commands.update_json(arguments.output, keyed)


if __name__ == "__main__":
    main()
