"""What the studies of convergence share: their text, their memory of runs, and their search for good settings."""

import json
import os
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import commands
import filelock

from tfbert import files
from tfbert.storage.paths import find_files

VOCABULARY_SIZE, HELD_OUT_CHARACTERS = 4096, 150_000
Settings = dict[str, Any]  # By the flags' names, with underscores.


class Corpus:
    """A corpus whose last documents are held out, and a vocabulary that is learnt from the others."""

    def __init__(self, names: Sequence[str], work: Path) -> None:
        paths = find_files(names)
        self.folder = work / files.digest([*map(files.file_digest, paths)])[:12]
        self.train, self.held_out = self.folder / "train.jsonl", self.folder / "held-out.jsonl"
        self.vocab = self.folder / "vocab.txt"
        if self.vocab.exists():
            return
        texts, last = commands.documents(paths), []
        while sum(map(len, last)) < HELD_OUT_CHARACTERS:
            last.append(texts.pop()[: HELD_OUT_CHARACTERS // 50])  # So that no few documents decide the loss.
        commands.write_documents(self.train, texts)
        commands.write_documents(self.held_out, last)
        commands.run(commands.tfbert("vocab", "--train", self.train, "--size", VOCABULARY_SIZE, "--output", self.vocab))


class Results:
    """A JSON file of runs and of what was concluded from them. Several processes may add to it."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = filelock.FileLock(commands.WORK / "results.lock")

    def read(self) -> dict[str, Any]:
        return files.read_json(self._path) if self._path.exists() else {"runs": {}}

    def update(self, **entries: Any) -> None:
        with self._lock:
            content = self.read()
            content |= entries | {"runs": content["runs"] | entries.get("runs", {})}
            runs = ",\n".join(f"  {json.dumps(name)}: {json.dumps(run)}" for name, run in content.pop("runs").items())
            others = [f"{json.dumps(name)}: {json.dumps(value, indent=2)}" for name, value in content.items()]
            files.write_text(self._path, "{\n" + ",\n".join([*others, f'"runs": {{\n{runs}\n}}']) + "\n}\n")

    def of_run(self, name: str, run: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        """It runs only if the file does not hold it yet."""
        if name not in self.read()["runs"]:
            self.update(runs={name: (found := run())})
            print(name, found, sep="\n    ", flush=True)
        return self.read()["runs"][name]


def timed(command: Sequence[object]) -> tuple[str, float]:
    """Its standard output, and its seconds."""
    began = time.perf_counter()
    return commands.run(command), round(time.perf_counter() - began, 1)


def with_cpu_seconds(command: Sequence[object]) -> tuple[dict[str, Any], float]:
    """The object that it prints last, and its seconds of CPU, which other work on the machine barely changes."""
    before = os.times()
    printed = commands.run(command).splitlines()
    after = os.times()
    seconds = after.children_user + after.children_system - before.children_user - before.children_system
    return json.loads(printed[-1]) if printed else {}, round(seconds, 1)


def as_flags(settings: Settings) -> list[str]:
    flags = []
    for name, value in sorted(settings.items()):
        name = name.replace("_", "-")
        flags += [f"--{'' if value else 'no-'}{name}"] if isinstance(value, bool) else [f"--{name}", str(value)]
    return flags


def tune(loss_of: Callable[[Settings], float], start: Settings, grids: Mapping[str, Sequence[Any]]) -> Settings:
    """Takes one setting after another, and moves it along its grid for as long as the loss falls."""
    best = dict(start)
    for name, grid in grids.items():
        for direction in (1, -1):
            first = place = grid.index(best[name])
            while 0 <= place + direction < len(grid):
                if loss_of(best) <= loss_of(tried := best | {name: grid[place + direction]}):
                    break
                best, place = tried, place + direction
            if place != first:
                break
    return best
