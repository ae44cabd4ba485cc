"""What the benchmarks share: running tfbert's real command, and saying what they ran on."""

import importlib.metadata
import json
import os
import platform
import re
import subprocess
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from tfbert import files, resources

WORK = files.cache_folder() / "benchmarks"
CORES = sorted(os.sched_getaffinity(0))
# In place of a preset's own recipe: what the peers have.
AS_BERT = ["--init", "bert", "--dropout", 0.1, "--mask-prob", 0.15, "--schedule", "linear"]
VOCABULARY_OF = "google-bert/bert-base-uncased"


def tfbert(*arguments: object, cores: Sequence[int] = ()) -> list[str]:
    pinned = ["taskset", "--cpu-list", ",".join(map(str, cores))] if cores else []
    return [*pinned, sys.executable, "-m", "tfbert", *map(str, arguments)]


def run(command: Sequence[object]) -> str:
    """Returns the standard output."""
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, stdin=subprocess.DEVNULL)
    if done.returncode:
        raise SystemExit(f"{' '.join(map(str, command))} failed:\n{done.stderr[-3000:]}")
    return done.stdout


def read_lines(path: Path) -> list[dict[str, Any]]:
    """The whole lines of a JSON Lines file that may still be growing."""
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def bert_vocabulary() -> Path:
    import huggingface_hub

    return Path(huggingface_hub.hf_hub_download(VOCABULARY_OF, "vocab.txt"))


def documents(corpus: Iterable[Path]) -> list[str]:
    from tfbert.readers.corpus import read_corpus

    found: list[list[str]] = []
    for passage in read_corpus(corpus):
        if passage.opens_document:
            found.append([])
        found[-1].append(passage.text)
    return ["\n".join(passages) for passages in found]


def write_documents(path: Path, texts: Iterable[str]) -> Path:
    files.write_pieces(path, (json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in texts))
    return path


def write_paragraphs(path: Path, corpus: Iterable[Path]) -> Path:
    """A corpus in which each paragraph is a document."""
    return write_documents(path, (line for text in documents(corpus) for line in text.split("\n") if line.strip()))


def machine() -> dict[str, Any]:
    described = Path("/proc/cpuinfo").read_text()
    name = re.search(r"model name\s*: (.*)", described)
    return {
        "processor": name[1] if name else platform.machine(),
        "vectors": next((flag for flag in ("avx512f", "avx2", "sve", "asimd") if f" {flag} " in described), None),
        "avx512_bf16": "avx512_bf16" in described,
        "held_to_avx2": "avx2_only" in os.environ.get("LD_PRELOAD", ""),
        "cores": len(CORES),
        "memory_gb": round(resources.usable_memory() / 1e9),
        "python": platform.python_version(),
        **{name: importlib.metadata.version(name) for name in ("tensorflow", "keras")},
    }


def update_json(path: Path, entries: dict[str, Any]) -> None:
    """Entries that were not measured this time stay."""
    files.write_json(path, (files.read_json(path) if path.exists() else {}) | entries)
