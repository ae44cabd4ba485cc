"""Made `spaced/`: an unfinished run of a BPE tagger, from when spans were widened and signs were set apart.

Never run it again for that folder: python -m tests.stored.make_spaced FOLDER
"""

import contextlib
import json
import random
import shutil
import sys
from pathlib import Path

from tests import labelled
from tests.stored.make import COMMON, SHAPE, tfbert
from tests.support import read_metrics

COMMAND = f"finetune tag --model shape.json --vocab tokenizer.json --train spans.jsonl --hold-out 0.25 {COMMON}"
COMMAND += " --no-keep-best --output run"
PREDICT = "predict run/checkpoints/step-00000003 --input spans.jsonl"


def record(draw):
    before = " ".join(labelled.filler(draw, 3)) + draw.choice([" (", "，去", " 😀 ", " x"])
    name, after = draw.choice(["北京", "ba-be", "bi bo"]), draw.choice(["), ga", "了。", "y  go"])
    return {"text": before + name + after, "label": [[len(before), len(before + name), "X"]]}


def main():
    draw = random.Random(0)
    labelled.write_lines(Path("spans.jsonl"), [record(draw) for _ in range(16)])
    Path("shape.json").write_text(json.dumps(SHAPE | {"initializer_range": 0.3}))
    tfbert("vocab --kind bpe --size 280 --train spans.jsonl --output tokenizer.json")
    tfbert(COMMAND)
    expected = {"command": COMMAND, "losses": [line["loss"] for line in read_metrics(Path("run"))]}
    expected["predictions"] = {PREDICT: [*map(json.loads, tfbert(PREDICT).splitlines())]}
    Path("expected.json").write_text(json.dumps(expected) + "\n")
    for folder in ("cache", "run/model", "run/tensorboard", "run/checkpoints/step-00000006"):
        shutil.rmtree(folder)
    for path in [Path("run/eval.json"), *Path().rglob("*.lock")]:
        path.unlink()


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir()
    with contextlib.chdir(sys.argv[1]):
        main()
