"""Each script runs with a stand-in for horovodrun that notes its command, which then runs here at a tiny size."""

import json
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests import labelled
from tests.support import ROOT, read_metrics
from tfbert.commands.configs import recipes

SMALL = ["--steps", "1", "--total-batch-size", "4", "--max-length", "32"]
SCRIPTS = {
    "pretrain-base-phase1": "pretrain-two-phase base {vocab} {corpus} {run}",
    "pretrain-large-phase1": "pretrain-two-phase large {vocab} {corpus} {run}",
    "continue-pretraining": "continue-pretraining {corpus} {run} --init-from {start}",
    "squad1": "finetune-squad 1 {qa} {qa} {run} --init-from {start}",
    "squad2": "finetune-squad 2 {qa} {qa} {run} --init-from {start}",
    "glue": "finetune-glue {glue} {run} --init-from {start}",
}
PHASED = {"pretrain-bert": [128, 512], "pretrain-modernbert": [1024, 8192, 8192]}  # With each phase's length.


def test_every_recipe_is_listed(cli):
    listed = {line.split()[0] for line in cli("recipes").out.splitlines()}
    assert listed == set(recipes()) == {*SCRIPTS, *PHASED, "pretrain-phase2", "small-from-scratch"}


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


@pytest.mark.usefixtures("eagerly")
@pytest.mark.parametrize("recipe", PHASED)
def test_a_printed_recipe_with_phases_runs_once_it_is_made_small(cli, shallow, tmp_path, recipe):
    config = yaml.safe_load(cli("recipes", recipe).out)
    for phase in config["phases"]:
        phase |= {"steps": 2, "total-batch-size": 4}
    (tmp_path / "mine.yaml").write_text(yaml.safe_dump(config))
    model = config["model"].replace("base", "tiny")
    flags = ["--model", model, "--vocab", shallow.vocab, "--train", shallow.train, "--output", tmp_path / "run"]
    outcome = cli("pretrain", "--config", tmp_path / "mine.yaml", *flags, "--log-every", 1)
    assert outcome.code == 0, outcome.err
    phases = json.loads((tmp_path / "run/run.json").read_text())["phases"]
    assert [phase["max_length"] for phase in phases] == PHASED[recipe]
    rates = [line["learning_rate"] for line in read_metrics(tmp_path / "run")]
    wanted = {"pretrain-bert": [6e-3, 6e-3, 4e-3, 2e-3], "pretrain-modernbert": [8e-4, 8e-4, 3e-4, 3e-4, 3e-4, 75e-6]}
    assert rates == pytest.approx(wanted[recipe])
