"""YAML that kubectl reads as it was meant."""

import math
import re
from typing import Any

import yaml

# kubectl takes `1e-4`, `0o17` and `y` for numbers and booleans, where PyYAML sees text that needs no quotes.
_PLAIN = re.compile(r"(--)?[A-Za-z/][A-Za-z0-9_./:-]+")


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.ScalarNode:
        return self.represent_scalar("tag:yaml.org,2002:str", text, None if _PLAIN.fullmatch(text) else '"')


_Dumper.add_representer(str, _Dumper.represent_text)


def to_yaml(manifest: dict[str, Any]) -> str:
    """One document, in ASCII, so that it passes through any terminal's encoding."""
    return yaml.dump(manifest, Dumper=_Dumper, sort_keys=False, width=math.inf)
