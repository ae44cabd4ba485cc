"""What a task may point at: tokens without their spaces, and words as BERT splits them."""

import tensorflow as tf

from tfbert.text.steps.flat import count_so_far, indices_of, placed, previous
from tfbert.text.steps.stream import Stream
from tfbert.text.steps.unicode import is_solitary, is_whitespace


def find_spans(
    source: Stream, starts: tf.Tensor, ends: tf.Tensor, origins: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """For tokens at these places of the source, whose texts begin at `origins`, the last three parts of `Spans`."""
    points = source.points
    blank = is_whitespace(points) | source.is_mark | (points == 0x200B) | (points == 0xFEFF)
    visible = indices_of(~blank)
    first, after = tf.searchsorted(visible, starts), tf.searchsorted(visible, ends)
    shown = indices_of(first < after)
    firsts, lasts = tf.gather(visible, tf.gather(first, shown)), tf.gather(visible, tf.gather(after, shown) - 1)

    breaks = tf.pad(count_so_far(blank | is_solitary(points)), [[1, 0]])
    before = previous(lasts, 0)
    # Several tokens may share a character. The first of them alone can begin a word.
    begins = (firsts > before) & (tf.gather(breaks, firsts + 1) > tf.gather(breaks, before))
    origins, zeros = tf.gather(origins, shown), tf.zeros_like(starts)
    found = (firsts - origins, lasts + 1 - origins, tf.cast(begins, tf.int32))
    return tuple(placed(values, shown, zeros) for values in found)
