"""Made `corpus/`: a run on a store of version 2, with several windows of tiny shards, that was killed after step 3.

Never run it again for that folder: python -m tests.stored.make_corpus FOLDER
"""

import contextlib
import json
import shutil
import sys
from pathlib import Path

import pytest

from tests.corpora import shrink_parts
from tests.stored.make import SHAPE
from tests.support import VOCABULARY, read_metrics, run_command, toy_text, without_graphs

COMMAND = (
    "pretrain --model shape.json --vocab vocab.txt --train text.txt --hold-out 0.05 --max-length 24 --steps 6 "
    "--total-batch-size 128 --batching pad --learning-rate 1e-2 --log-every 1 --checkpoint-every 3 --precision float32 "
    "--cache-dir cache --output run"
)


def main():
    Path("text.txt").write_text(toy_text(400) + "\n" + toy_text(20))
    VOCABULARY.save_tokens(Path("vocab.txt"))
    Path("shape.json").write_text(json.dumps(SHAPE | {"max_position_embeddings": 24, "initializer_range": 0.3}))
    with pytest.MonkeyPatch.context() as patch, without_graphs():
        shrink_parts(patch)
        run_command(*COMMAND.split())
    expected = {"command": COMMAND, "losses": [line["loss"] for line in read_metrics(Path("run"))]}
    Path("expected.json").write_text(json.dumps(expected, indent=1) + "\n")
    [shelf] = Path("cache/stores").iterdir()
    of_this_disk = [shelf / name for name in ("locks", "names", "parts", "selections")]
    for folder in (*of_this_disk, "cache/xla", "run/model", "run/tensorboard", "run/checkpoints/step-00000006"):
        shutil.rmtree(folder, ignore_errors=True)
    for name in ("run/.lock", "run/eval.json"):
        Path(name).unlink(missing_ok=True)


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir()
    with contextlib.chdir(sys.argv[1]):
        main()
