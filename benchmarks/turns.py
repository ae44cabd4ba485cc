"""Lets training processes take turns, so that a machine whose speed drifts treats all alike.

A process stays alive between its turns, stopped by a signal, and so compiles only once. It is timed from outside, by
the lines that appear in its metrics.jsonl: all that it does between two lines counts.
"""

import contextlib
import os
import re
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import commands


class Contender:
    """A command that logs to `folder`, after any lines that are there already. Entering it runs its first step."""

    def __init__(self, command: Sequence[object], folder: Path, environment: Mapping[str, str] = {}) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._metrics, self._log = folder / "metrics.jsonl", folder / "output.txt"
        self.lines: list[dict[str, Any]] = []  # Each with its `seconds`.
        self.rates: list[float] = []  # Of each turn, in tokens a second.
        self._tokens_a_step: list[float] = []
        self._earlier = len(commands.read_lines(self._metrics))
        self._size = 0
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                [*map(str, command)], env=os.environ | environment, stdout=log, stderr=log, start_new_session=True
            )

    def __enter__(self) -> Self:
        try:
            self.advance(1)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def advance(self, steps: int) -> list[dict[str, Any]]:
        before, clock = len(self.lines), time.perf_counter()
        os.killpg(self._process.pid, signal.SIGCONT)
        while len(self.lines) < before + steps:
            if self._process.poll() is not None:
                raise SystemExit(f"{self._process.args} ended:\n{self._log.read_text()[-3000:]}")
            time.sleep(0.004)
            if self._metrics.exists() and (size := self._metrics.stat().st_size) > self._size:
                self._size = size
                for line in commands.read_lines(self._metrics)[self._earlier + len(self.lines) :]:
                    then, clock = clock, time.perf_counter()
                    self.lines.append(line | {"seconds": clock - then})
        os.killpg(self._process.pid, signal.SIGSTOP)
        return self.lines[before:]

    def turn(self, steps: int) -> float:
        """Times so many steps, not counting those in which a new shape is compiled."""
        timed: list[dict[str, Any]] = []
        while len(timed) < steps:
            timed += [line for line in self.advance(steps - len(timed)) if not line.get("new_shapes")]
        self.rates.append(sum(line["tokens"] for line in timed) / sum(line["seconds"] for line in timed))
        self._tokens_a_step.append(statistics.fmean(line["tokens"] for line in timed))
        return self.rates[-1]

    def stop(self) -> None:
        """Asks it to end, as a scheduler would, and waits until it has."""
        self._process.terminate()
        os.killpg(self._process.pid, signal.SIGCONT)
        self._process.wait()

    def go_on(self) -> None:
        """Lets it run to its end."""
        os.killpg(self._process.pid, signal.SIGCONT)

    def is_running(self) -> bool:
        return self._process.poll() is None

    def usage(self) -> dict[str, float]:
        """Its seconds of CPU so far, and how many shards of a corpus it has mapped."""
        proc = Path(f"/proc/{self._process.pid}")
        ticks = (proc / "stat").read_text().rpartition(")")[2].split()[11:13]
        seconds = sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")
        return {"cpu_seconds": round(seconds, 1), "shards_mapped": (proc / "maps").read_text().count("/shards/")}

    def children(self) -> list[int]:
        return [*map(int, commands.run(["pgrep", "--parent", self._process.pid]).split())]

    def peak_memory_mb(self) -> int:
        """The most that was ever resident."""
        found = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{self._process.pid}/status").read_text())
        assert found
        return round(int(found[1]) * 1024 / 1e6)

    def summary(self) -> dict[str, Any]:
        return {
            "tokens_per_second": spread(self.rates),
            "peak_memory_mb": self.peak_memory_mb(),
            "tokens_a_step": round(statistics.median_low(self._tokens_a_step)),
        }


def exit_on_sigterm() -> None:
    """Contenders have their own sessions, and would outlive a benchmark that ended without unwinding."""
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))


def spread(values: Sequence[float], digits: int = 1) -> dict[str, float]:
    found = {"median": statistics.median(values), "min": min(values), "max": max(values)}
    return {name: round(value, digits) for name, value in found.items()}
