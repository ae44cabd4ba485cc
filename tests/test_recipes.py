"""Each script runs with a stand-in for horovodrun that notes its command, which then runs here at a tiny size."""

import json
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest

from tests import labelled
from tests.support import ROOT
from tfbert.commands.flags import recipes

SMALL = ["--steps", "1", "--total-batch-size", "4", "--max-length", "32"]
SCRIPTS = {
    "pretrain-base-phase1": "pretrain-two-phase base {vocab} {corpus} {run}",
    "pretrain-large-phase1": "pretrain-two-phase large {vocab} {corpus} {run}",
    "continue-pretraining": "continue-pretraining {corpus} {run} --init-from {start}",
    "squad1": "finetune-squad 1 {qa} {qa} {run} --init-from {start}",
    "squad2": "finetune-squad 2 {qa} {qa} {run} --init-from {start}",
    "glue": "finetune-glue {glue} {run} --init-from {start}",
}


def test_every_recipe_has_a_script(cli):
    listed = {line.split()[0] for line in cli("recipes").out.splitlines()}
    assert listed == set(recipes()) == {*SCRIPTS, "pretrain-phase2", "small-from-scratch"}


@pytest.mark.slow
@pytest.mark.usefixtures("eagerly")
@pytest.mark.parametrize("recipe", SCRIPTS)
def test_the_script_and_its_recipe_run(cli, shallow, shallow_model, tmp_path, recipe):
    (tmp_path / "horovodrun").write_text(f"#!{sys.executable}\nimport json, sys\nprint(json.dumps(sys.argv[1:]))\n")
    (tmp_path / "horovodrun").chmod(0o755)
    glue = tmp_path / "STS-B"
    glue.mkdir()
    for name in ("train.tsv", "dev.tsv"):
        (glue / name).write_text("sentence1\tsentence2\tscore\nba\tbe\t0.5\nbi\tbi\t4.5\n")
    draw = random.Random(0)
    places = {
        "vocab": shallow.vocab,
        "corpus": shallow.train,
        "start": shallow_model,
        "qa": labelled.write_lines(tmp_path / "questions.jsonl", [labelled.qa(draw) for _ in range(8)]),
        "glue": glue,
        "run": tmp_path / "a run",
    }
    script, *arguments = (word.format(**places) for word in SCRIPTS[recipe].split())
    # With tfbert on PATH, the script does not put .venv's real horovodrun ahead of the stand-in.
    path = [tmp_path, Path(sys.executable).parent, os.environ["PATH"]]
    environment = os.environ | {"NP": "2", "MICRO_BATCH": "1", "PATH": os.pathsep.join(map(str, path))}
    noted = subprocess.check_output([ROOT / "scripts" / script, *arguments, *SMALL], env=environment, timeout=60)
    commands = [json.loads(line) for line in noted.splitlines()]
    assert recipe in commands[0]
    for command in commands:
        assert command[:3] == ["-np", "2", "tfbert"]
        assert command[command.index("--accumulate") + 1] == "2"
        outcome = cli(*command[3:], *(["--model", shallow.config] if "--vocab" in command else []))
        assert outcome.code == 0, outcome.err
        assert (Path(command[command.index("--output") + 1]) / "model").is_dir()
