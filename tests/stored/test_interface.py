"""The flags of each command stay. `python -m tests.stored.test_interface` pins new ones.

The Python names that stay are those of docs/python.md, which tests/test_docs.py holds the package to.
"""

import json
from pathlib import Path

import click

from tests.support import all_commands

PINS = Path(__file__).with_name("interface.json")


def spellings(param):
    choices = param.type.choices if isinstance(param.type, click.Choice) else ()
    return [*param.opts, *param.secondary_opts, *(f"{param.opts[0]}={choice}" for choice in choices)]


def interface():
    return {
        f"tfbert {words}".strip(): " ".join(sorted(word for param in command.params for word in spellings(param)))
        for words, command in sorted(all_commands().items())
    }


def lost_flags(pinned, now):
    for command, flags in pinned.items():
        if command not in now:
            yield command
        yield from (f"{command} {flag}" for flag in sorted(set(flags.split()) - set(now.get(command, "").split())))


def test_no_flag_has_gone_and_none_is_unpinned():
    pinned, now = json.loads(PINS.read_text()), interface()
    assert not list(lost_flags(pinned, now))
    assert now == pinned, __doc__


def test_what_counts_as_lost():
    assert list(lost_flags({"c": "--x"}, {"c": "--x --y"})) == []
    assert list(lost_flags({"c": "--x", "d": ""}, {"c": "--y"})) == ["c --x", "d"]


if __name__ == "__main__":
    if lost := list(lost_flags(json.loads(PINS.read_text()), interface())):
        raise SystemExit(f"Scripts that use these would break: {', '.join(lost)}")
    PINS.write_text(json.dumps(interface(), indent=1) + "\n")
