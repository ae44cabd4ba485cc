"""SentencePiece's normaliser, whose rules a tokenizer.json holds as a packed trie."""

import base64

import numpy as np
import tensorflow as tf

from tfbert.text.steps.flat import count_so_far, following, indices_of, iota, previous
from tfbert.text.steps.stream import Stream
from tfbert.text.steps.trie import Trie
from tfbert.text.steps.unicode import Replacements, character_set, utf8_widths

_SHORT_GRAPHEME = 5  # Bytes.


class Precompiled:
    """The library's reading of the rules: a short grapheme is replaced whole, by the first rule that fits its start.

    Any other character is looked up alone.
    """

    def __init__(self, charsmap: str) -> None:
        rules = _read_rules(base64.b64decode(charsmap))
        self._trie = Trie([*rules])
        self._replace = Replacements([[*map(ord, new)] for new in [*rules.values(), ""]])
        self._deletion = len(rules)
        self._extends, self._prepends = character_set("extends_grapheme"), character_set("prepends_grapheme")
        self._stands_alone = character_set("whole_grapheme")

    def __call__(self, stream: Stream) -> Stream:
        points = stream.points
        begins = self._begins_grapheme(stream)
        grapheme = count_so_far(begins) - 1
        stops = tf.gather(following(indices_of(begins), tf.size(points)), grapheme)
        is_short = tf.gather(tf.math.segment_sum(utf8_widths(points), grapheme), grapheme) <= _SHORT_GRAPHEME
        limits = tf.where(begins & is_short, stops, iota(points) + 1)
        _, rules = self._trie.longest_matches(points, limits)
        is_replaced = is_short & tf.gather(tf.gather(rules, indices_of(begins)) >= 0, grapheme)
        new, originals, places = self._replace(points, tf.where(is_replaced & ~begins, self._deletion, rules))
        return stream.take(tf.minimum(originals + places, tf.gather(limits, originals) - 1))._replace(points=new)

    def _begins_grapheme(self, stream: Stream) -> tf.Tensor:
        """Unicode's other rules join only what is too long to be short."""
        points = stream.points
        alone = self._stands_alone(points) | stream.is_mark
        joins = (self._extends(points) | previous(self._prepends(points), False)) & ~alone & ~previous(alone, True)
        return ~(joins | ((points == ord("\n")) & (previous(points, 0) == ord("\r"))))


def _read_rules(charsmap: bytes) -> dict[str, str]:
    """Those that can apply. The bytes are a size, a double-array trie of that size, and the replacements."""
    size = int.from_bytes(charsmap[:4], "little")
    units, strings = np.frombuffer(charsmap[4 : 4 + size], "<u4").astype(np.int64), charsmap[4 + size :]
    offsets, labels, has_leaf = (units >> 10) << ((units & 512) >> 6), units & 0x800000FF, (units >> 8) & 1
    rules, level, all_bytes = {}, [(b"", offsets[0])], np.arange(1, 256)
    for _ in range(_SHORT_GRAPHEME):
        parents, level = level, []
        for key, node in parents:
            for byte in all_bytes[labels.take(node ^ all_bytes, mode="clip") == all_bytes].tolist():
                longer, child = key + bytes([byte]), node ^ byte ^ offsets[node ^ byte]
                if has_leaf[node ^ byte]:
                    start = units[child] & 0x7FFFFFFF
                    rules[longer.decode()] = strings[start : strings.index(0, start)].decode()
                else:
                    level.append((longer, child))
    return rules
