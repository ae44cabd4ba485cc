"""The models that `--model` knows by name."""

from typing import NamedTuple

PRESET_SHAPES = {  # (layers, hidden size), as in Google's published models
    "tiny": (2, 128),
    "mini": (4, 256),
    "small": (4, 512),
    "medium": (8, 512),
    "base": (12, 768),
    "large": (24, 1024),
}


class Preset(NamedTuple):
    size: str
    is_modern: bool  # ModernBERT's architecture, rather than BERT's.


PRESETS = {size: Preset(size, False) for size in PRESET_SHAPES}
PRESETS |= {f"modern-{size}": Preset(size, True) for size in PRESET_SHAPES}
