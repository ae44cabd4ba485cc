"""Made `muon/`: a run of Muon under wsd that has finished, has been made longer, and has been killed since.

Never run it again for that folder: python -m tests.stored.make_muon FOLDER
"""

import contextlib
import json
import shutil
import sys
from pathlib import Path

from tests.stored.make import SHAPE, tfbert
from tests.support import VOCABULARY, read_metrics, toy_text

COMMAND = (
    "pretrain --model shape.json --vocab vocab.txt --train text.txt --max-length 16 --total-batch-size 4 --no-xla "
    "--optimizer muon --learning-rate 1e-2 --schedule wsd --warmup-ratio 0.25 --decay-ratio 0.5 --init local "
    "--mask-prob 0.5 --final-mask-prob 0.2 --log-every 1 --keep-checkpoints 1 --cache-dir cache --output run"
)


def main():
    Path("text.txt").write_text(toy_text(12))
    VOCABULARY.save_tokens(Path("vocab.txt"))
    Path("shape.json").write_text(json.dumps(SHAPE | {"model_type": "modernbert"}))
    tfbert(f"{COMMAND} --steps 4")
    shutil.copytree("run/model", "shorter")
    tfbert(command := f"{COMMAND} --steps 8")
    expected = {"command": command, "losses": [line["loss"] for line in read_metrics(Path("run"))]}
    Path("expected.json").write_text(json.dumps(expected, indent=1) + "\n")
    for folder in ("cache", "run/model", "run/tensorboard", "run/checkpoints/step-00000008"):
        shutil.rmtree(folder)
    Path("shorter").rename("run/model")
    record = json.loads(Path("run/run.json").read_text()) | {"model_is_of_shorter_run": True}
    Path("run/run.json").write_text(json.dumps(record, indent=2) + "\n")
    Path("run/.lock").unlink(missing_ok=True)


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir()
    with contextlib.chdir(sys.argv[1]):
        main()
