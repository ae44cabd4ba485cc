import shutil

import pytest

from tests.support import run_command, without_graphs

HOSTILE = "<img src=x onerror=document.title='broken'> & \"é\" $a_{$ {{ 1 }}"


@pytest.fixture(scope="session")
def runs(toy, made_once):
    """A LAMB run with a hostile name that was restarted after step 4, and an AdamW run that was killed."""
    folder = made_once("reported", lambda folder: write_runs(toy, folder))
    return folder / HOSTILE, folder / "killed"


@without_graphs()
def write_runs(toy, folder):
    restarted, killed, text = folder / HOSTILE, folder / "killed", shutil.copy(toy.train, folder / f"{HOSTILE}.txt")
    common = ["pretrain", *toy.flags()[2:], "--eval", toy.held_out, "--steps=8", "--num-buckets=2", "--log-every=1"]
    common += ["--eval-every=4", "--checkpoint-every=4"]
    run_command(*common, "--train", text, "--output", restarted)
    run_command(*common, "--train", toy.train, "--output", killed, "--optimizer=adamw", "--batching=pack")
    for run in (restarted, killed):
        shutil.rmtree(run / "model")
        shutil.rmtree(run / "checkpoints/step-00000008")
        (run / "eval.json").unlink()
    run_command(*common, "--train", text, "--output", restarted, "--accumulate=2")
    lines = (killed / "metrics.jsonl").read_text().splitlines(keepends=True)
    (killed / "metrics.jsonl").write_text("".join(lines[:6]) + lines[6][:30])
