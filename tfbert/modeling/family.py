"""All that the rest of the package may know of a model family."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from tfbert.errors import UserError
from tfbert.modeling.architecture import EncoderConfig
from tfbert.modeling.encoder import Encoder


class HeadLayout(NamedTuple):
    """A head as transformers stores it."""

    architecture: str  # transformers' class.
    name: str  # The name of its last layer.
    known_by: tuple[str, ...]  # The weights by which a folder is known to hold it.
    # Takes (config, seed, dtype). For "masked_lm" it makes the whole head; else a layer before the last, if any.
    layer: Callable[..., Any] | None = None
    drops_input: bool = False  # Whether dropout comes before that layer, as well as after it.
    linear_at: float = 0.0  # An input around which that layer's activation is nearly linear.


class Family(NamedTuple):
    """A model family: its config and encoder, the layouts of its heads, and the names of its weights."""

    title: str
    architecture: str  # transformers' class for the bare encoder.
    config: type[EncoderConfig]
    encoder: Callable[..., Encoder]  # Takes (config, seed, dtype).
    heads: Mapping[str, HeadLayout]  # For "sequence", "token", "span", "masked_lm" and "next_sentence".
    embeddings_prefix: str  # How the names of the embeddings' weights start.
    layers_prefix: str  # How those of the layers start; the layer's number follows.
    no_decay: tuple[str, ...]  # Patterns for the weights that are exempt from weight decay.
    redundant: str  # A pattern for stored buffers and second names of tied weights, which need not be loaded.
    weight_name: Callable[[str], str]  # From a weight's name in any published file to that of its variable.
    initialize_locally: Callable[[Any], None] | None = None  # Takes the encoder, for `--init local`.
    token_weights: tuple[str, ...] = ()  # The weights with a row for each token, which `--add-tokens` extends.
    tied_decoder: str = ""  # A second name of the first of those, which may be the only one in a file.
    shared_weights: tuple[str, ...] = ()  # How the names start of the encoder's weights outside embeddings and layers.
    fused_qkv: tuple[str, ...] = ()  # Patterns for the weights that hold Q, K and V, which Muon takes apart.

    @property
    def hidden_weights(self) -> list[str]:
        """How the names start of the weights in the layers, and in the heads before their last layers."""
        in_heads = {name for head in self.heads.values() for name in head.known_by if name != f"{head.name}.weight"}
        return [self.layers_prefix, *sorted(in_heads)]

    def head(self, kind: str) -> HeadLayout:
        """The layout of one of the family's heads."""
        if kind not in self.heads:
            raise UserError(f"A {self.title} model has no {kind.replace('_', '-')} head.")
        return self.heads[kind]
