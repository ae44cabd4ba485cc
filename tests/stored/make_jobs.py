"""Made `jobs/`: runs of an embedding model, a classifier with several labels and its student, each killed midway.

Never run it again for that folder: python -m tests.stored.make_jobs FOLDER
"""

import contextlib
import json
import random
import shutil
import sys
from pathlib import Path

from tests import labelled
from tests.stored.make import SHAPE, tfbert
from tests.support import VOCABULARY, read_metrics

COMMON = "--model shape.json --vocab vocab.txt --max-length 24 --total-batch-size 4 --steps 4 --no-xla --num-buckets 1"
COMMON += " --log-every 1 --checkpoint-every 2 --cache-dir cache"
RUNS = {
    "embed": "finetune embed --train pairs.jsonl --query-prompt ba --matryoshka 4 --pooling max",
    "several": "finetune classify --train several.jsonl --eval several.jsonl --no-keep-best",
    "student": "finetune classify --train several.jsonl --teacher teacher --temperature 3 --seed 1",
}


def main():
    draw, expected = random.Random(0), {}
    VOCABULARY.save_tokens(Path("vocab.txt"))
    Path("shape.json").write_text(json.dumps(SHAPE | {"max_position_embeddings": 24, "initializer_range": 0.3}))
    for name, make in (("pairs", labelled.embed), ("several", labelled.several)):
        labelled.write_lines(Path(f"{name}.jsonl"), [make(draw) for _ in range(10)])
    for name, words in RUNS.items():
        tfbert(command := f"{words} {COMMON} --output {name}")
        answers = tfbert(f"predict {name} --input several.jsonl --top-k 2").splitlines()[:2]
        losses = [line["loss"] for line in read_metrics(Path(name))]
        expected[name] = {"command": command, "losses": losses, "answers": [*map(json.loads, answers)]}
        if name == "several":
            shutil.copytree("several/model", "teacher")
        for folder in ("model", "tensorboard", "checkpoints/step-00000004"):
            shutil.rmtree(f"{name}/{folder}")
        for file in (".lock", "eval.json", "mistakes.csv"):
            Path(name, file).unlink(missing_ok=True)
    shutil.rmtree("cache")
    Path("expected.json").write_text(json.dumps(expected, indent=1) + "\n")


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir()
    with contextlib.chdir(sys.argv[1]):
        main()
