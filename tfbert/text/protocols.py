"""All that tasks, workflows and serving may know of a tokenizer."""

from typing import NamedTuple

import tensorflow as tf

TEXTS = [tf.TensorSpec([None], tf.string)]


class Tokens(NamedTuple):
    """Each is [texts, (tokens)]. Offsets count the Unicode characters of the text as it was given."""

    ids: tf.RaggedTensor
    starts: tf.RaggedTensor
    ends: tf.RaggedTensor


class Spans(NamedTuple):
    """`Tokens` as tasks point at them. Offsets leave out spaces, and are 0 for a token that has nothing else."""

    ids: tf.RaggedTensor
    starts: tf.RaggedTensor
    ends: tf.RaggedTensor
    begins_word: tf.RaggedTensor  # 1 or 0. Spaces and signs part words.
