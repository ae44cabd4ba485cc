"""Made `families/`: an unfinished run of a ModernBERT tagger with BPE and an added token, whose start is gone.

Never run it again for that folder: python -m tests.stored.make_families FOLDER
"""

import contextlib
import json
import random
import shutil
import sys
from pathlib import Path

from tests import labelled
from tests.stored.make import COMMON, SHAPE, tfbert
from tests.support import read_metrics, toy_text

COMMAND = f"finetune tag --init-from start --add-tokens words.txt --train tag.jsonl --output run {COMMON}"


def main():
    Path("text.txt").write_text(toy_text(12))
    Path("words.txt").write_text("bax\n")
    Path("shape.json").write_text(json.dumps(SHAPE | {"model_type": "modernbert", "initializer_range": 0.3}))
    draw = random.Random(0)
    labelled.write_lines(Path("tag.jsonl"), [labelled.tag(draw) for _ in range(12)])
    tfbert("vocab --kind bpe --size 300 --train text.txt --output tokenizer.json")
    tfbert(f"pretrain --model shape.json --vocab tokenizer.json --train text.txt --output start {COMMON}")
    tfbert(COMMAND)
    expected = {"command": COMMAND, "losses": [line["loss"] for line in read_metrics(Path("run"))]}
    Path("expected.json").write_text(json.dumps(expected, indent=1) + "\n")
    for folder in ("start", "cache", "run/model", "run/tensorboard", "run/checkpoints/step-00000006"):
        shutil.rmtree(folder)
    for path in [*map(Path, ("text.txt", "shape.json", "tokenizer.json")), *Path().rglob("*.lock")]:
        path.unlink()


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir()
    with contextlib.chdir(sys.argv[1]):
        main()
