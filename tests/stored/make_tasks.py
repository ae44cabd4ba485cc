"""Makes `tasks/`: unfinished runs of the other tasks, with what the release that made them goes on to compute.

It needs a clone of that release, which it runs in place of this code: python -m tests.stored.make_tasks CLONE FOLDER
"""

import contextlib
import json
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

from tests import labelled
from tests.stored.make import COMMON
from tests.support import read_metrics

FLAGS = f"--init-from ../v1/model --eval-every 3 {COMMON}"
RUNS = {
    task: f"finetune {task} --train {task}.jsonl --eval {task}.jsonl --output {task} {FLAGS}" for task in ("tag", "qa")
}
SCRIPT = """import tfbert
from tfbert.config import TrainSettings
tfbert.train(tfbert.tasks.Classify(), TrainSettings.of(init_from="../v1/model", train="../v1/a.jsonl", output="script",
    steps=6, total_batch_size=4, max_length=24, num_buckets=2, log_every=1, checkpoint_every=3, cache_dir="cache"))
"""
SIGNATURES = """import json, sys, tensorflow as tf
found = tf.saved_model.load(sys.argv[1]).signatures
specs = {name: {**one.structured_input_signature[1], "": one.structured_outputs} for name, one in found.items()}
print(json.dumps(tf.nest.map_structure(lambda spec: f"{spec.dtype.name}{spec.shape}", specs)))
"""


def main(clone):
    def python(*words):
        return subprocess.check_output([sys.executable, *words], text=True, env=os.environ | {"PYTHONPATH": clone})

    draw, expected = (
        random.Random(0),
        {"script": SCRIPT, "runs": RUNS, "losses": {}, "predictions": {}, "signatures": {}},
    )
    awkward = {"tokens": ["ba,be", "\u200b", "bi"], "tags": ["B-NAME", "O", "O"], "text": "ba,be bi"}
    labelled.write_lines(Path("tag.jsonl"), [*(labelled.tag(draw) for _ in range(6)), awkward])
    labelled.write_lines(Path("qa.jsonl"), [labelled.qa(draw) for _ in range(6)])
    python("-c", SCRIPT)
    shutil.copy("script/model/model.safetensors", "script.safetensors")
    for name, command in RUNS.items():
        python("-m", "tfbert", *command.split())
        command = f"predict {name}/checkpoints/step-00000003 --input {name}.jsonl" + " --n-best 3" * (name == "qa")
        expected["predictions"][command] = [*map(json.loads, python("-m", "tfbert", *command.split()).splitlines())]
    for model in ("../v1/model", "../v1/classifier", *(f"{name}/checkpoints/step-00000003" for name in RUNS)):
        version = python("-m", "tfbert", "export", model, "--output", "export").strip()
        expected["signatures"][model] = json.loads(python("-c", SIGNATURES, version))
    shutil.rmtree("export")
    for name in (*RUNS, "script"):
        expected["losses"][name] = [line["loss"] for line in read_metrics(Path(name))]
        for part in ("model", "checkpoints/step-00000006", "tensorboard"):
            shutil.rmtree(Path(name, part))
    for path in [*Path().rglob("*.lock"), *Path().glob("*/eval.json"), *Path().glob("*/predictions.json")]:
        path.unlink()
    Path("expected.json").write_text(json.dumps(expected, indent=1) + "\n")


if __name__ == "__main__":
    Path(sys.argv[2]).mkdir()
    with contextlib.chdir(sys.argv[2]):
        main(sys.argv[1])
