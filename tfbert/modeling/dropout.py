"""Dropout whose bits are a hash, so that they do not depend on how examples are batched, padded or spread over ranks.

A bit is a function of (seed, step, example id, position in the example, site, feature). Keys are uint32 tensors, and
`fold` adds one name after another to them. Only the last step, in `dropout`, is done for every element.
"""

import zlib

import numpy as np
import tensorflow as tf

_GOLDEN = np.uint32(0x9E3779B9)
_ODD_1 = np.uint32(0x85EBCA6B)
_ODD_2 = np.uint32(0xC2B2AE35)


def _shift_xor(x: tf.Tensor, places: int) -> tf.Tensor:
    return x ^ tf.bitwise.right_shift(x, np.uint32(places))


def _unsigned(x: tf.Tensor | int) -> tf.Tensor:
    return tf.constant(x, tf.uint32) if isinstance(x, int) else tf.cast(x, tf.uint32)


def fold(keys: tf.Tensor | int, values: tf.Tensor | int) -> tf.Tensor:
    """New keys from keys and integers, broadcast against each other (MurmurHash3's finaliser)."""
    x = _unsigned(keys) + (_unsigned(values) + np.uint32(1)) * _GOLDEN
    x = _shift_xor(x, 16) * _ODD_1
    x = _shift_xor(x, 13) * _ODD_2
    return _shift_xor(x, 16)


def site_key(name: str) -> tf.Tensor:
    """A place in the model as a tensor, which can be an argument of a graph that several layers share."""
    return tf.constant(zlib.crc32(name.encode()), tf.uint32)


def dropout(
    x: tf.Tensor, keys: tf.Tensor | None, site: str | tf.Tensor, rate: float, features: tf.Tensor | None = None
) -> tf.Tensor:
    """Zeroes each element with probability `rate` and scales up the rest.

    Args:
        x: Activations of shape [..., features].
        keys: A key for each vector, of shape [...]. None, outside training, leaves `x` as it is.
        site: Names the place in the model, so that no two places drop alike; or the `site_key` of that name.
        rate: In [0, 1).
        features: Numbers for the features, broadcast against `x`. By default they count from 0.
    """
    if keys is None or rate == 0:
        return x
    site = site_key(site) if isinstance(site, str) else site
    features = fold(site, tf.range(tf.shape(x)[-1]) if features is None else features)
    # Both sides are hashes already, so two multiplications mix them well enough for the high bits that decide.
    bits = _shift_xor((fold(keys, site)[..., None] ^ features) * _ODD_1, 15) * _ODD_2
    return x * tf.where(bits >= np.uint32(rate * 2**32), tf.constant(1 / (1 - rate), x.dtype), tf.zeros([], x.dtype))
