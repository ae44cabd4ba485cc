"""Public names, their parameters, and flags. `python -m tests.stored.test_interface` pins new ones."""

import inspect
import json
from pathlib import Path

import click

import tfbert
from tests.support import all_commands

PINS = Path(__file__).with_name("interface.json")


def parameters(function):
    """In order. One that can only be given by its name starts with `*`, and one that has a default ends with `=`."""
    return " ".join(
        "*" * (found.kind >= found.KEYWORD_ONLY) + name + "=" * (found.default is not found.empty)
        for name, found in inspect.signature(function).parameters.items()
        if name != "self"
    )


def members(name, value):
    yield name, parameters(value) if inspect.isfunction(value) else ""
    for base in reversed(value.__mro__) if inspect.isclass(value) else ():
        for member in vars(base) if base.__module__.startswith("tfbert") else ():
            if not member.startswith("_") or member in ("__init__", "__call__"):
                found = getattr(value, member)
                is_function = inspect.isfunction(found) or inspect.ismethod(found)
                yield f"{name}.{member}", parameters(found) if is_function else ""


def interface():
    names, offered = {}, {name: getattr(tfbert, name) for name in tfbert.__all__}
    for name, value in offered.items():
        names |= {} if inspect.ismodule(value) else dict(members(f"tfbert.{name}", value))
    for module in filter(inspect.ismodule, offered.values()):
        for name in module.__all__:
            names |= dict(members(f"{module.__name__}.{name}", getattr(module, name)))
    flags = {
        f"tfbert {words}".strip(): " ".join(sorted(word for param in command.params for word in spellings(param)))
        for words, command in all_commands().items()
    }
    return {"python": dict(sorted(names.items())), "commands": dict(sorted(flags.items()))}


def spellings(param):
    choices = param.type.choices if isinstance(param.type, click.Choice) else ()
    return [*param.opts, *param.secondary_opts, *(f"{param.opts[0]}={choice}" for choice in choices)]


def breaks(pinned, now):
    for command, flags in pinned["commands"].items():
        if command not in now["commands"]:
            yield command
        yield from (f"{command} {flag}" for flag in set(flags.split()) - set(now["commands"].get(command, "").split()))
    for name, signature in pinned["python"].items():
        before, after = signature.split(), now["python"].get(name, "").split()
        by_place = [word for word in before if word[0] != "*"]
        added = [word for word in after if word not in before and word[-1] != "="]
        if name not in now["python"] or after[: len(by_place)] != by_place or added or set(before) - set(after):
            yield name


def test_nothing_pinned_has_gone_and_nothing_public_is_unpinned():
    pinned, now = json.loads(PINS.read_text()), interface()
    assert not list(breaks(pinned, now))
    assert now == pinned, __doc__


def test_what_counts_as_a_break():
    def broken(python, flags):
        pinned = {"python": {"f": "a b="}, "commands": {"c": "--x"}}
        return list(breaks(pinned, {"python": python, "commands": {"c": flags}}))

    assert broken({"f": "a b= c=", "g": ""}, "--x --y") == []
    for changed in ({}, {"f": "a"}, {"f": "a c= b="}, {"f": "a b"}, {"f": "a b= *c"}):
        assert broken(changed, "--y") == ["c --x", "f"]


if __name__ == "__main__":
    if lost := list(breaks(json.loads(PINS.read_text()), interface())):
        raise SystemExit(f"Programs that use these would break: {', '.join(lost)}")
    PINS.write_text(json.dumps(interface(), indent=1) + "\n")
