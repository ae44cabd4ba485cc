"""Made `abstaining/`: a probed classifier that abstains, and its run as a kill midway leaves it.

Never run it again for that folder: python -m tests.stored.make_abstaining FOLDER
"""

import contextlib
import json
import shutil
import sys
from pathlib import Path

from tests.labelled import write_lines
from tests.stored.make import tfbert
from tests.tasks.classify.tickets import STRANGE, draw_tickets, write_sentence_model

COMMAND = "finetune classify --init-from start --train few.jsonl --eval dev.jsonl --unlabelled pool.jsonl"
COMMAND += " --max-error 0.3 --steps 4 --checkpoint-every 2 --no-keep-best --no-xla --num-buckets 1"
COMMAND += " --cache-dir cache --output run"


def main():
    write_sentence_model(Path("start"), width=8)
    for seed, (name, count) in enumerate({"few": 12, "dev": 60, "pool": 30}.items()):
        write_lines(Path(f"{name}.jsonl"), draw_tickets(count, seed, ("card", "fee"), clarity=0.8))
    write_lines(Path("asked.jsonl"), [*draw_tickets(4, 3), *({"text": f"{word} " * 5} for word in STRANGE[:4])])
    tfbert(COMMAND)
    answers = [*map(json.loads, tfbert("predict run --input asked.jsonl").splitlines())]
    shutil.move("run/model", "model")
    for folder in ("run/tensorboard", "run/checkpoints/step-00000004", "cache"):
        shutil.rmtree(folder)
    for file in (".lock", "eval.json", "mistakes.csv"):
        Path("run", file).unlink(missing_ok=True)
    Path("expected.json").write_text(json.dumps({"command": COMMAND, "answers": answers}, indent=1) + "\n")


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir()
    with contextlib.chdir(sys.argv[1]):
        main()
