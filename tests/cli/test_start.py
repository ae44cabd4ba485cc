"""What a command loads before it has to."""

import json

import pytest

from tests.support import horovodrun, python
from tfbert.config import TrainSettings
from tfbert.errors import UserError
from tfbert.run.request import check_run

# Runs commands in a new interpreter, and prints each one's exit code and message, and at the end the modules.
PROGRAM = """
import contextlib, io, json, sys
from tfbert.cli.main import main
for arguments in json.loads(sys.argv[1]):
    with contextlib.redirect_stderr(io.StringIO()) as said:
        try:
            main(arguments)
        except SystemExit as stop:
            print(json.dumps([stop.code, said.getvalue()]))
print(json.dumps(list(sys.modules)))
"""


def test_mistakes_are_reported_without_tensorflow(toy, tmp_path):
    data, absent = f"--train {toy.train} --output {tmp_path}/run", tmp_path / "absent"
    scratch = f"{data} --model tiny --vocab {toy.vocab}"
    mistakes = {
        f"{command} {flags} {flag} {absent}": str(absent)
        for command in ("pretrain", "pretrain --workers 2", "finetune classify", "prepare --workers 2", "buckets")
        for flags, flag in [(data, "--init-from")]
        + [(scratch, flag) for flag in ("--train", "--eval", "--vocab", "--add-tokens", "--model")]
    } | {
        f"pretrain {data} --init-from runs/mistyped": "runs/mistyped is not a folder here",
        f"pretrain {scratch} --model tinny": "Did you mean 'tiny'",
        f"pretrain {scratch} --steps 0": "at least 1",
        f"pretrain {scratch} --patience 2": "need --eval",
        f"pretrain {scratch} --output {toy.held_out}": "is a file",
        f"pretrain {scratch} --train {toy.vocab}": "would be read as data",
        f"pretrain --model tiny --vocab {toy.vocab} --output {tmp_path}/run": "Give --train",
        f"vocab --train {absent} --size 90 --output {tmp_path}/vocab.txt": str(absent),
        f"tokenize {absent}": str(absent),
    }
    commands = json.dumps([command.split() for command in mistakes])
    *outcomes, modules = python("-c", PROGRAM, commands, environment={"HF_HUB_OFFLINE": "1"}).json_lines()
    for (command, words), (code, said) in zip(mistakes.items(), outcomes, strict=True):
        assert (code, said.count("Error:"), words in said) == (2, 1, True), (command, said)
    assert "tensorflow" not in modules
    assert not any(tmp_path.iterdir())


@pytest.mark.cluster
def test_a_launched_job_has_one_message_for_a_missing_file(toy, tmp_path):
    command = ["-m", "tfbert", "pretrain", *toy.flags(), "--eval", tmp_path / "absent", "--output", tmp_path / "run"]
    python(*horovodrun(), *command).assert_refused("No file matches")


@pytest.mark.parametrize(
    "environment",
    [
        {"HOROVOD_RANK": "1", "HOROVOD_SIZE": "2"},
        {"HOROVOD_RANK": "0", "HOROVOD_SIZE": "2", "HOROVOD_ELASTIC": "1"},
        {"TF_CONFIG": json.dumps({"cluster": {"worker": ["a:1", "b:1"]}, "task": {"type": "worker", "index": 0}})},
    ],
)
def test_a_rank_for_which_others_would_wait_does_not_leave_by_itself(monkeypatch, tmp_path, environment):
    settings = TrainSettings.of(train=tmp_path / "absent", init_from=tmp_path, output=tmp_path / "run")
    with pytest.raises(UserError, match="No file matches"):
        check_run(settings)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    check_run(settings)


def test_nothing_is_imported_before_the_restart():
    [modules] = python("-c", PROGRAM, "[]").json_lines()
    assert not {"click", "yaml", "tfbert.config"} & set(modules)


@pytest.mark.slow
def test_a_run_on_prepared_data_loads_no_library_that_it_does_not_use(cli, shallow, tmp_path):
    command = ["pretrain", *shallow.flags(), "--steps", 1, "--num-buckets", 1, "--output", tmp_path]
    assert cli("prepare", *shallow.flags()).code == 0
    program = "import atexit, sys; atexit.register(lambda: print(*sys.modules)); import tfbert.__main__"
    outcome = python("-c", program, *command, environment={"TF_CPP_MIN_LOG_LEVEL": "2"})  # As many users have it.
    unused = {"IPython", "PIL", "h5py", "huggingface_hub", "matplotlib", "pandas", "pyarrow", "scipy", "sklearn"}
    assert outcome.code == 0, outcome.err
    assert (unused | {"jax", "tensorflow"}) & set(outcome.out.split()) == {"tensorflow"}
