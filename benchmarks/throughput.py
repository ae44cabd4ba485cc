"""Real tokens a second of tfbert and its peers, on the same text, model, precision, dropout and sequences a step.

Run it with nothing else running. The method is in docs/performance.md.

    python benchmarks/throughput.py --corpus wikipedia/ --squad train-v1.1.json --output throughput.json
"""

import argparse
import contextlib
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import commands
import numpy as np
import rivals
from cases import CASES, COMPILE_CACHE, PRECISIONS, Workload, result_key, write_text
from flops import useful_flops
from rivals import PEERS
from turns import Contender, exit_on_sigterm, spread

from tfbert.cli.main import HUGE_PAGES


class Race(NamedTuple):
    timed: Sequence[str]  # The peers that may be the fastest.
    weighed: Sequence[str]  # Others that may be the leanest. Only their memory is measured.
    cycle: int = 4  # Batches that stand for a peer's epoch. A turn has as many steps.
    steps: int = 8  # Of tfbert's turn. Its batches come in no order, so it needs more.
    one_by_one: bool = False  # Only one peer fits in memory beside tfbert.
    repeats: int = 3
    batchings: Sequence[str] = ()  # Further contenders, beside tfbert as it comes.


_TORCH = ("transformers", "transformers-no-sdpa")
_LEAN = ("transformers-untuned", "transformers-compiled")
RACES = {
    "mini": Race(("keras-hub-xla", *_TORCH), (*_LEAN, "keras-hub")),
    "base": Race(("keras-hub-xla", *_TORCH), _LEAN, cycle=2, steps=2, one_by_one=True),
    "mini_512": Race(("keras-hub-xla", *_TORCH), (*_LEAN, "keras-hub", "keras-hub-untuned")),
    "mini_squad": Race(("keras-hub-xla", *_TORCH), _LEAN),
    "modernbert_128": Race(_TORCH, ("transformers-untuned",), cycle=2, steps=2),
    "modernbert_2048": Race(("transformers",), ("transformers-untuned",), cycle=1, steps=1),
}


def flops_a_token(workload: Workload) -> float:
    examples, read = workload.examples, 1.0
    if masked_lm := workload.task == "pretrain":
        ids = np.random.default_rng(0).choice(len(examples.store), 2**19 // workload.case.max_length)
        sample = examples.load(ids, workload.case.max_length, 0)
        read = float(sample["masked_lm_weights"].sum() / sample["attention_mask"].sum())
    return useful_flops(workload.config, examples.histogram, read, masked_lm)


def _padding_of(lines: list[dict[str, Any]]) -> float:
    tokens = np.array([line["tokens"] for line in lines])
    return 1 - tokens.sum() / (tokens / [1 - line["padding_fraction"] for line in lines]).sum()


def weigh(workload: Workload, race: Race, work: Path) -> dict[str, int]:
    return {PEERS[name].name: PEERS[name].weigh(work, workload) for name in race.weighed if name not in race.timed}


def take_turns(workload: Workload, race: Race, work: Path) -> tuple[dict[str, Any], dict[str, Any], list[float]]:
    """The summaries of tfbert's contenders and of the peers, and the FLOP/s of a large product after each round."""
    ours, peers = {}, {}
    with contextlib.ExitStack() as stack:
        matmul = [sys.executable, Path(__file__).with_name("matmul.py"), work / "matmul", workload.precision]
        product = stack.enter_context(Contender(matmul, work / "matmul", {"GLIBC_TUNABLES": HUGE_PAGES}))
        ways = {"tfbert": []} | {f"tfbert, {way}": ["--batching", *way.split()] for way in race.batchings}
        for name, flags in ways.items():
            ours[name] = stack.enter_context(Contender(workload.command(work / name, *flags), work / name))
        for heat in [[name] for name in race.timed] if race.one_by_one else [race.timed]:
            with contextlib.ExitStack() as running:
                theirs = {}
                for peer in (PEERS[name] for name in heat):
                    contender = peer.start(work, workload, peer.batches(workload, race.cycle))
                    theirs[peer.name] = running.enter_context(contender)
                    contender.advance(race.cycle if peer.compiled else 1)  # Untimed: it compiles each shape.
                for _ in range(race.repeats):
                    rates = {name: run.turn(race.steps) for name, run in ours.items()}
                    product.turn(1)
                    rates |= {name: run.turn(race.cycle) for name, run in theirs.items()}
                    print("; ".join(f"{name}: {rate:,.0f}" for name, rate in rates.items()), flush=True)
                for name, run in theirs.items():
                    ratios = np.divide(ours["tfbert"].rates[-race.repeats :], run.rates).tolist()
                    peers[name] = run.summary() | {"tfbert_is_faster_by": spread(ratios, 2)}
        summaries = {
            name: run.summary() | {"padding_fraction": round(_padding_of(run.lines), 3)} for name, run in ours.items()
        }
    return summaries, peers, product.rates


def measure(workload: Workload, race: Race, work: Path) -> dict[str, Any]:
    weighed = weigh(workload, race, work)
    shutil.rmtree(COMPILE_CACHE, ignore_errors=True)  # Compiling takes memory, and the peers have to do it too.
    ours, peers, products = take_turns(workload, race, work)
    flops, contenders = flops_a_token(workload), ours | peers
    for result in contenders.values():
        share = result["tokens_per_second"]["median"] * flops / statistics.median(products)
        result["share_of_matmul"] = round(share, 3)
    memory = weighed | {name: result["peak_memory_mb"] for name, result in peers.items()}
    fastest = min(peers, key=lambda name: peers[name]["tfbert_is_faster_by"]["median"])
    leanest = min(memory, key=memory.__getitem__)
    return {
        "case": workload.case._asdict() | {"precision": workload.precision} | race._asdict(),
        "ratio_to_fastest_peer": peers[fastest]["tfbert_is_faster_by"]["median"],
        "fastest_peer": fastest,
        "memory_to_leanest_peer": round(ours["tfbert"]["peak_memory_mb"] / memory[leanest], 2),
        "leanest_peer": leanest,
        f"{workload.precision}_matmul_gflops": spread([rate / 1e9 for rate in products]),
        "useful_mflops_a_token": round(flops / 1e6, 2),
        "mean_length": round(workload.mean_length(), 1),
        "contenders": contenders,
        "peak_memory_mb_of_untimed_peers": weighed,
    }


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--corpus", nargs="+", required=True, help="Text or JSON Lines, with a paragraph a line.")
    parser.add_argument("--squad", type=Path, help="SQuAD's JSON. Without it, that case is left out.")
    parser.add_argument("--output", type=Path, required=True, help="Cases that it holds and that are not run stay.")
    parser.add_argument("--cases", nargs="+", choices=list(RACES), default=list(RACES))
    parser.add_argument("--precision", choices=PRECISIONS, default="float32", help="Each has its own keys.")
    parser.add_argument("--repeats", type=int, help="Turns of each contender.  [default: 3]")
    parser.add_argument("--timed", nargs="+", choices=list(PEERS), help="Peers to time, in place of a case's own.")
    parser.add_argument("--weighed", nargs="*", choices=list(PEERS), help="Peers of which only memory is measured.")
    parser.add_argument("--batchings", nargs="+", help="Also time tfbert with each of these, such as pack and bucket.")
    parser.add_argument(
        "--stop-after",
        choices=("data", "memory"),
        help="Only do what needs no quiet machine, and is kept: prepare the data, or also weigh the untimed peers.",
    )
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    exit_on_sigterm()
    for library in rivals.REQUIREMENTS:
        rivals.python_of(library)
    chosen = {name: value for name, value in vars(arguments).items() if name in Race._fields and value is not None}
    for name in arguments.cases:
        case, race, began = CASES[name], RACES[name]._replace(**chosen), time.perf_counter()
        train = arguments.squad if case.text == "questions" else write_text(case.text, tuple(arguments.corpus))
        if not train:
            continue
        workload = Workload.prepare(case, train, arguments.precision)
        with tempfile.TemporaryDirectory(dir=commands.WORK) as work:
            if arguments.stop_after == "memory":
                print(f"{name}: {weigh(workload, race, Path(work))}", flush=True)
            if arguments.stop_after:
                continue
            result = measure(workload, race, Path(work))
        entries = {"machine": commands.machine(), "peers": rivals.REQUIREMENTS, name: result}
        keyed = {result_key(key, arguments.precision): entry for key, entry in entries.items()}
        commands.update_json(arguments.output, keyed)
        print(
            f"{name}: {result['ratio_to_fastest_peer']} times the speed of {result['fastest_peer']}, and "
            f"{result['memory_to_leanest_peer']} times the memory of {result['leanest_peer']} "
            f"({time.perf_counter() - began:.0f} s)",
            flush=True,
        )


if __name__ == "__main__":
    main()
