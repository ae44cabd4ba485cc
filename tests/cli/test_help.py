import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import tfbert
from tests.support import all_commands, python


def test_help_loads_no_large_library():
    code = (
        "import sys; from tfbert.cli.root import cli\n"
        f"for words in {list(all_commands())}: cli.main([*words.split(), '--help'], standalone_mode=False)\n"
        "assert not {'tensorflow', 'keras', 'numpy', 'matplotlib', 'pyarrow', 'openpyxl'} & sys.modules.keys()"
    )
    outcome = python("-c", code)
    assert (outcome.code, outcome.out.count("Usage:")) == (0, len(all_commands())), outcome.err


@pytest.mark.parametrize("words", all_commands())
def test_each_help_has_examples_that_parse(cli, words):
    examples = cli(*words.split(), "--help").out.partition("\nOptions:")[0].splitlines()[1:]
    examples = [line.partition("tfbert ")[2] for line in examples if f"tfbert {words}" in line and "`" not in line]
    assert examples
    for example in examples:
        given = shlex.split(example.partition(")")[0].partition(" >")[0].partition(" |")[0], comments=True)
        name = max((name for name in all_commands() if given[: len(name.split())] == name.split()), key=len)
        all_commands()[name].make_context(name, given[len(name.split()) :])


def test_version(cli):
    assert cli("--version").out == f"tfbert, version {tfbert.__version__}\n"


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("fine", "finetune"),
        ("finetune classify --label-c", "--label-column"),
        ("pretrain --batching pac", "pack"),
        ("pretrain --train te", "-o default"),
        ("report ru", "-o default"),
    ],
)
def test_bash_completes(typed, offered):
    script = f"""
        eval "$(tfbert completion bash)"
        compopt() {{ echo "$@"; }}  # The real one works only at a prompt. `-o default` has bash offer files.
        COMP_WORDS=(tfbert {typed}) COMP_CWORD={len(typed.split())}
        _tfbert_completion tfbert; echo "${{COMPREPLY[@]}}"
    """
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    assert (
        subprocess.check_output(["bash", "-c", script], env=os.environ | {"PATH": path}, text=True).strip() == offered
    )
