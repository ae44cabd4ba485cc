"""Replays tfbert's written steps through JAX, checks them against float32, and races them against transformers.

    python -m benchmarks.gpu.race build/gpu-steps/*.json.gz --output gpu.json

It exits with 1 if a check fails or a contender has no result.
"""

import argparse
import contextlib
import json
import statistics
import time
from pathlib import Path
from typing import Any

from benchmarks.gpu import check
from benchmarks.gpu.contenders import COMPILED, EAGER, TFBERT, Contender
from benchmarks.gpu.step import Step

PEAK_TFLOPS = {"NVIDIA H100 80GB HBM3": 989, "NVIDIA H200": 989}  # NVIDIA's figures for dense bfloat16, SXM cards.
_ROUNDS = 3
_FOR_TURNS = 0.1  # The share of a file's time that compiling may not take.


def verdict(replayed: tuple[check.Outcome, float], reference: tuple[check.Outcome, check.Outcome]) -> dict[str, Any]:
    (found, update_error), (expected, under_autocast) = replayed, reference
    errors = check.gradient_errors(found, expected) | {"worst_update": update_error}
    return {
        "exceeded": check.exceeded(errors),
        "float32_loss": expected.loss,
        "errors": errors,
        "limits": check.LIMITS,
        "errors_of_transformers_under_autocast": check.gradient_errors(under_autocast, expected),
    }


def past_limits(checked: dict[str, Any]) -> list[str]:
    return [f"The error in {name} is past its limit." for name in checked["exceeded"]]


def only_check(path: Path) -> dict[str, Any]:
    """Compiles and checks a step in this process, and runs the timed program once."""
    from benchmarks.gpu.with_jax import Tfbert
    from benchmarks.gpu.with_transformers import reference

    step = Step.load(path)
    trainer = Tfbert(step)
    facts = {"rows": step.rows, "length": step.length, "last_loss": trainer.train(1), **trainer.describe()}
    checked = verdict(trainer.first_step, reference(step))
    return facts | {"problems": past_limits(checked), "check": checked}


def summary(contender: Contender, step: Step, peak_tflops: float | None) -> dict[str, Any]:
    if contender.problem:
        return {"problem": contender.problem}
    rates = [step.rows * step.length / seconds for seconds in contender.seconds]
    tflops = statistics.median(rates) * step.flops_a_token / 1e12
    peak = peak_tflops or PEAK_TFLOPS.get(contender.facts["device"])
    return {
        "tokens_per_second": {"median": statistics.median(rates), "min": min(rates), "max": max(rates)},
        "useful_tflops": tflops,
        "share_of_peak": tflops / peak if peak else None,
        **contender.facts,
    }


def race(path: Path, seconds: float, options: argparse.Namespace) -> dict[str, Any]:
    step, deadline = Step.load(path), time.monotonic() + seconds
    with contextlib.ExitStack() as stack:
        contenders = {
            name: stack.enter_context(contextlib.closing(Contender(name, path, options.compiler)))
            for name in (TFBERT, EAGER, COMPILED)
        }
        ready = {name: contender.receive(deadline - _FOR_TURNS * seconds) for name, contender in contenders.items()}
        for _ in range(_ROUNDS):
            for contender in contenders.values():
                contender.turn(options.steps, deadline)
    results = {name: summary(contender, step, options.peak_tflops) for name, contender in contenders.items()}
    checked = verdict(ready[TFBERT], ready[EAGER]) if ready[TFBERT] and ready[EAGER] else None
    problems = [f"{name}: {contender.problem}" for name, contender in contenders.items() if contender.problem]
    problems += past_limits(checked) if checked else []
    if len(devices := {result["device"] for result in results.values() if "device" in result}) > 1:
        problems.append(f"The contenders ran on different devices: {', '.join(sorted(devices))}.")
    for name in (EAGER, COMPILED):
        if not (contenders[TFBERT].problem or contenders[name].problem):
            pairs = zip(contenders[TFBERT].seconds, contenders[name].seconds, strict=True)
            results[name]["tfbert_is_faster_by"] = statistics.median(theirs / ours for ours, theirs in pairs)
    shape = {"rows": step.rows, "length": step.length, "compiler": options.compiler}
    return shape | {"problems": problems, "check": checked, "contenders": results}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="+", type=Path, help="Those of write_steps.")
    parser.add_argument("--output", type=Path, required=True, help="JSON, written anew after each file.")
    parser.add_argument("--seconds", type=float, default=560, help="For all files together.  [default: %(default)s]")
    parser.add_argument("--steps", type=int, default=20, help="In a turn.  [default: %(default)s]")
    parser.add_argument("--peak-tflops", type=float, help="In bfloat16.  [default: known for the H100 and H200]")
    parser.add_argument("--compiler", default="inductor", help="The backend of torch.compile.  [default: %(default)s]")
    parser.add_argument("--check-only", action="store_true", help="Time nothing. It is meant for a CPU.")
    options = parser.parse_args()
    if missing := [path for path in options.files if not path.is_file()]:
        parser.error(f"There is no file {missing[0]}.")
    results, end = {}, time.monotonic() + options.seconds
    for done, path in enumerate(options.files):
        name = path.name.removesuffix(".json.gz")
        seconds = (end - time.monotonic()) / (len(options.files) - done)
        results[name] = only_check(path) if options.check_only else race(path, seconds, options)
        options.output.write_text(json.dumps(results, indent=2) + "\n")
        print(json.dumps({name: results[name]}), flush=True)
    raise SystemExit(int(any(result["problems"] for result in results.values())))


if __name__ == "__main__":
    main()
