"""Builds an index of 100,000 and of a million passages, and times its lookups against an exact scan.

    python benchmarks/indexing.py MODEL --data DATA

The sample data has under a million sentences, so a passage is 12 words of it, and one begins at every third word.
The queries are SQuAD's questions.
"""

import argparse
import itertools
import json
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from commands import documents, machine, tfbert, update_json, write_documents
from search_race import measured

from tfbert import files
from tfbert.items.questions import read_questions

RESULTS = Path(__file__).parent / "results/indexing.json"
QUERIES = 200


def passages(data: Path) -> Iterator[str]:
    texts = documents([*sorted(data.glob("wikipedia/*")), *data.glob("scifact/corpus.*")])
    texts += dict.fromkeys(one.context for one in read_questions(sorted(data.glob("squad/*.json"))))
    words = " ".join(texts).split()
    return (" ".join(words[start : start + 12]) for start in range(0, len(words), 3))


def milliseconds(search: Callable[[np.ndarray], object], queries: np.ndarray) -> float:
    def timed(query: np.ndarray) -> float:
        began = time.perf_counter()
        search(query)
        return 1000 * (time.perf_counter() - began)

    return statistics.median(map(timed, queries))


def lookups(index: Path, model: str, data: Path) -> dict[str, float]:
    """The exact scan is the faster of reading all lists, and one product with as many vectors in memory."""
    from tfbert import load
    from tfbert.retrieval.vectors import Vectors

    record = files.read_json(index / "index.json")
    vectors = Vectors(index / record["content"] / "vectors", record["probes"])
    asked = [one.question for one in read_questions(sorted(data.glob("squad/*.json"))[:1])]
    queries = load(model).embed(asked[:: len(asked) // QUERIES][:QUERIES], prompt_name="query")
    found, nearest = ([dict(vectors.search(query, 10, exact)) for query in queries] for exact in (False, True))
    flat = np.random.default_rng(0).random((vectors.count, queries.shape[1]), np.float32)
    scans = (lambda query: vectors.search(query, 10, True), lambda query: np.argpartition(flat @ query, -10))
    return {
        "probes": record["probes"],
        "recall_at_10": statistics.fmean(len(a.keys() & b.keys()) / 10 for a, b in zip(found, nearest, strict=True)),
        "lookup_ms": milliseconds(lambda query: vectors.search(query, 10), queries),
        "exact_ms": min(milliseconds(scan, queries[:30]) for scan in scans),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--data", type=Path, required=True, help="A folder as for TFBERT_TEST_DATA.")
    parser.add_argument("--sizes", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--folder", type=Path, help="Keep the indexes here.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder, built = options.folder or Path(scratch), {}
        for size in options.sizes:  # All are built first, as a child's peak memory counts that of its parent.
            corpus = write_documents(folder / f"{size}.jsonl", itertools.islice(passages(options.data), size))
            output, built[size] = measured(
                tfbert("index", options.model, "--corpus", corpus, "--output", folder / str(size))
            )
            built[size] |= json.loads(output)
        for size, found in built.items():
            found |= lookups(folder / str(size), options.model, options.data)
            print(size, found, flush=True)
            update_json(RESULTS, {"machine": machine(), str(size): {name: round(x, 3) for name, x in found.items()}})


if __name__ == "__main__":
    main()
