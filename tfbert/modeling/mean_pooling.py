"""Lets a classifier of transformers' own classes read the mean of all tokens, as a sentence model does.

Those classes read the first token. So the encoder gets one more layer, whose attention weighs all tokens alike. The
result is an ordinary model, which every library that knows its family computes alike.
"""

import dataclasses

import numpy as np

from tfbert.modeling.architecture import EncoderConfig
from tfbert.modeling.post_norm import TransformerLayer

_GAIN = 8.0  # Of the values, and of their projection. The mean then outweighs the token's own vector 64 times.


def with_mean_pooling(config: EncoderConfig) -> EncoderConfig:
    """The config with that layer, unless the family's classifier can take the mean itself."""
    fields = {field.name for field in dataclasses.fields(config)}
    if "classifier_pooling" in fields:
        return dataclasses.replace(config, classifier_pooling="mean")
    return dataclasses.replace(config, **{config.shape_keys[0]: config.num_hidden_layers + 1})


def start_as_mean(layer: TransformerLayer) -> None:
    """Makes a new layer give each token the normalised mean of all."""
    identity = np.eye(layer.config.hidden_size, dtype=np.float32)
    for dense in (layer.query, layer.key, layer.contract):
        dense.weight.assign(np.zeros(dense.weight.shape, np.float32))
    for dense in (layer.value, layer.attention_output):
        dense.weight.assign(_GAIN * identity)
