"""Trains a reranker on SciFact with tfbert and with `CrossEncoderTrainer`, and scores both over BM25's candidates.

    python benchmarks/rerank_race.py --data DATA MODEL --negatives 7 --candidates 30 --max-length 256 \\
        --learning-rate 3e-4 --epochs 1 --total-batch-size 32 --dropout 0.1

Both learn from one file, with the negatives that `finetune rerank` would mine, and keep their last step.
"""

import argparse
import json
import tempfile
from pathlib import Path

import search_race
from commands import machine, run, tfbert, update_json
from rivals import python_of

from tfbert import files
from tfbert.config import PairSettings
from tfbert.config.search import CANDIDATES
from tfbert.items.pairs import read_pairs
from tfbert.readers.documents import read_collection
from tfbert.readers.reading import Reading
from tfbert.tasks.rerank.lists import judged_lists, with_negatives

RESULTS = Path(__file__).parent / "results/rerank_race.json"
PEER = Path(__file__).parent / "peers/rerank_with_sentence_transformers.py"


def write_pairs(path: Path, scifact: Path, negatives: int) -> Path:
    settings, reading = PairSettings(), Reading(quiet=True)
    lists = with_negatives(
        judged_lists(read_pairs([scifact / "qrels/train.tsv"], settings, reading)),
        lambda: (one.titled for one in read_collection([*scifact.glob("corpus.*")], settings, reading)),
        lambda collection: collection.by_bm25(CANDIDATES),
        negatives,
    )
    rows = (
        {"query": own.query, "passage": text, "label": float(label)}
        for own in lists
        for text, label in zip(own.documents, own.labels, strict=True)
    )
    files.write_pieces(path, (json.dumps(row) + "\n" for row in rows))
    return path


def with_tfbert(flags: list[object], folder: Path, extra: list[str]) -> dict[str, float]:
    return search_race.with_tfbert(flags, folder, ["--no-keep-best", *extra], "rerank")


def with_sentence_transformers(flags: list[object], folder: Path, extra: list[str]) -> dict[str, float]:
    command = [python_of("setfit"), PEER, *flags, "--output", folder / "model", *extra]
    output, found = search_race.measured(command, search_race.TUNED)
    return found | json.loads(output)


def main() -> None:
    trainers = {"tfbert": with_tfbert, "sentence-transformers": with_sentence_transformers}
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("--data", type=Path, required=True, help="A folder as for TFBERT_TEST_DATA.")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--trainers", nargs="+", default=list(trainers))
    parser.add_argument("--flags", default="", help="More, for the one trainer that is named.")
    parser.add_argument("--with-start", action="store_true", help="Also score the model, which must be a reranker.")
    parser.add_argument("--output", type=Path, default=RESULTS)
    for name in ("--negatives", "--candidates", "--max-length"):
        parser.add_argument(name, type=int, required=True)
    options, shared = parser.parse_known_args()  # Any other flags go to both.
    scifact, length = options.data / "scifact", ["--max-length", options.max_length]
    extra = options.flags.split()
    scoring = [*length, "--candidates", options.candidates]

    def record(words: list[object], model: object, found: dict[str, float]) -> None:
        scores = json.loads(run(tfbert("evaluate", model, "--eval", scifact, *scoring)))
        found |= {name: scores[name] for name in ("ndcg_at_10", "mrr_at_10", "retriever_ndcg_at_10")}
        key = " ".join(map(str, [options.model, *words, *scoring]))
        print(key, found, flush=True)
        update_json(options.output, {"machine": machine(), key: {part: round(x, 2) for part, x in found.items()}})

    if options.with_start:
        record(["untrained"], options.model, {})
    for seed in options.seeds:
        for name in options.trainers:
            with tempfile.TemporaryDirectory() as folder:
                pairs = write_pairs(Path(folder, "pairs.jsonl"), scifact, options.negatives)
                flags = ["--init-from", options.model, "--train", pairs, *length, *shared, "--seed", seed]
                words = [name, *shared, *extra, "--negatives", options.negatives, "seed", seed]
                record(words, f"{folder}/model", trainers[name](flags, Path(folder), extra))


if __name__ == "__main__":
    main()
