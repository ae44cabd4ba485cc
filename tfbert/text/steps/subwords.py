"""The models that cut words into pieces: WordPiece, byte-pair encoding and unigram.

Each takes the code points of words that stand one after the other, and the words' lengths. It gives the pieces' ids,
and the places among the code points where the pieces begin.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf
import tensorflow_text  # Never later: loading its ops while another thread runs TensorFlow can crash the process.

from tfbert.text.characters import BYTE_TOKENS
from tfbert.text.steps.flat import (
    SCALAR,
    VECTOR,
    count_at,
    following,
    gather_each,
    indices_of,
    iota,
    latest,
    placed,
    previous,
    reached,
    spread,
    utf8_widths,
)
from tfbert.text.steps.tables import PairTable, Trie

Pieces = tuple[tf.Tensor, tf.Tensor]
Model = Callable[[tf.Tensor, tf.Tensor], Pieces]

_NEVER = 2**31 - 1  # The rank of a pair that does not merge.
_LONGEST_STRETCH = 2**14  # Characters. Viterbi's search takes a round for each, so this bounds a request's time.
_UNKNOWN_PENALTY = 10.0


def each_word_once(model: Model, points: tf.Tensor, lengths: tf.Tensor) -> Pieces:
    """Gives what the model gives, but has it cut each distinct word only once."""
    words = tf.RaggedTensor.from_row_lengths(points, lengths, validate=False)
    distinct, which = tf.unique(tf.strings.unicode_encode(words, "UTF-8"))
    word_starts = words.row_starts()
    first_uses = tf.math.unsorted_segment_min(iota(which), which, tf.size(distinct))
    starts, lengths = gather_each(first_uses, word_starts, lengths)
    owners, places = spread(lengths)
    ids, firsts = model(tf.gather(points, tf.gather(starts, owners) + places), lengths)

    places = tf.gather(places, firsts)  # Of each piece, within its word.
    first_pieces = indices_of(places == 0)
    owners, numbers = spread(tf.gather(following(first_pieces, tf.size(ids)) - first_pieces, which))
    pieces = tf.gather(tf.gather(first_pieces, which), owners) + numbers
    return tf.gather(ids, pieces), tf.gather(word_starts, owners) + tf.gather(places, pieces)


class WordPiece:
    """Covers each word from the left with the longest pieces. A word that is too long, or cannot be covered, is the
    unknown token. `model` is that of a tokenizer.json."""

    def __init__(self, model: Mapping[str, Any]) -> None:
        prefix = model["continuing_subword_prefix"]
        entries = [(token, 0, index) for token, index in model["vocab"].items()]
        entries += [(token[len(prefix) :], 1, index) for token, _, index in entries if token.startswith(prefix)]
        strings, roots, ids = zip(*(entry for entry in entries if entry[0]), strict=True)
        self._trie = Trie(strings, roots)
        self._ids = tf.constant([model["vocab"][model["unk_token"]], *ids])
        self._longest_word = model["max_input_chars_per_word"]

    def __call__(self, points: tf.Tensor, lengths: tf.Tensor) -> Pieces:
        words, places = spread(lengths)
        limits = tf.gather(tf.where(lengths > self._longest_word, 0, tf.cumsum(lengths)), words)
        ends, numbers = self._trie.longest_matches(points, iota(points), limits, tf.cast(places > 0, tf.int32))
        successors = tf.where((ends > iota(points)) & (ends < limits), ends, tf.size(points))
        used = reached(indices_of(places == 0), successors)
        fails = tf.gather(tf.math.segment_max(tf.cast(used & (numbers < 0), tf.int32), words), words) > 0
        firsts = indices_of(tf.where(fails, places == 0, used))
        return tf.gather(self._ids, tf.gather(tf.where(fails, 0, numbers + 1), firsts)), firsts


class FastWordPiece:
    """`WordPiece` as one op of tensorflow-text, for words that BERT's pre-tokenizer has split."""

    LONGEST_TOKEN = 255  # Bytes.

    def __init__(self, model: Mapping[str, Any]) -> None:
        self._unknown = model["unk_token"]
        self._longest_word = model["max_input_chars_per_word"]
        by_id = {index: token for token, index in model["vocab"].items()}
        self._op = tensorflow_text.FastWordpieceTokenizer(
            # It needs a token for each id. No word holds a space, so the stand-ins never match.
            vocab=[by_id.get(index) or f"unused {index}" for index in range(max(by_id) + 1)],
            suffix_indicator=model["continuing_subword_prefix"],
            max_bytes_per_word=4 * max(self._longest_word, len(self._unknown)),
            token_out_type=tf.int32,
            unknown_token=self._unknown,
            no_pretokenization=True,
        )

    def __call__(self, points: tf.Tensor, lengths: tf.Tensor) -> Pieces:
        words = tf.RaggedTensor.from_row_lengths(points, lengths, validate=False)
        # The op counts bytes, where the limit on a word and the places of its pieces count characters.
        strings = tf.where(lengths > self._longest_word, self._unknown, tf.strings.unicode_encode(words, "UTF-8"))
        ids, byte_starts, _ = self._op.tokenize_with_offsets(strings)
        byte_starts = tf.cast(byte_starts.values, tf.int32)
        bytes_before = tf.cumsum(utf8_widths(points), exclusive=True)
        word_starts = tf.gather(words.row_starts(), ids.value_rowids())
        return ids.values, tf.searchsorted(bytes_before, tf.gather(bytes_before, word_starts) + byte_starts)


class BytePairs:
    """Byte-pair encoding: neighbours merge in the order of their ranks. Its code points are bytes.

    Many pairs merge in each round, with the result of merging them one by one. A pair loses one of its halves only to
    a token that is made before the pair's turn. So it may merge as soon as no pair of a lower rank lies within a
    token's length of it, and a word's rounds do not grow with the word's length. This needs each merge to come after
    those that make its halves.
    """

    def __init__(self, ids: Mapping[str, int], merges: Sequence[Sequence[str]], unknown: int) -> None:
        self._byte_ids = tf.constant([ids.get(token, unknown) for token in BYTE_TOKENS])
        ranks = {(ids[first], ids[second]): rank for rank, (first, second) in enumerate(merges)}
        self._rank_of = PairTable.of(ranks, missing=_NEVER)
        self._merged = tf.constant([ids[first + second] for first, second in merges], tf.int32)
        self._longest = max((len(first + second) for first, second in merges), default=1)

    def __call__(self, points: tf.Tensor, lengths: tf.Tensor) -> Pieces:
        words, places = spread(lengths)
        sizes = lengths // self._longest + 2  # Each word has blocks of a token's length, and an empty one after them.
        blocks = tf.gather(tf.cumsum(sizes) - sizes, words) + places // self._longest
        block_count = tf.reduce_sum(sizes)

        def ranks_at(seconds: tf.Tensor, ids: tf.Tensor, firsts: tf.Tensor) -> tf.Tensor:
            """The ranks of the pairs that these pieces end."""
            ranks = self._rank_of(tf.gather(ids, tf.maximum(seconds - 1, 0)), tf.gather(ids, seconds))
            return tf.where(tf.gather(places, tf.gather(firsts, seconds)) > 0, ranks, _NEVER)

        def merge(ids: tf.Tensor, firsts: tf.Tensor, ranks: tf.Tensor) -> tuple[tf.Tensor, ...]:
            merges = _due(ranks, tf.gather(blocks, firsts), block_count)
            seconds = indices_of(merges)
            new_ids = tf.gather(self._merged, tf.gather(ranks, seconds))
            ids, firsts, ranks = gather_each(indices_of(~merges), ids, firsts, ranks)
            made = seconds - 1 - iota(seconds)
            ids = placed(new_ids, made, ids)
            changed = tf.minimum(tf.concat([made, made + 1], 0), tf.size(ids) - 1)
            return ids, firsts, placed(ranks_at(changed, ids, firsts), changed, ranks)

        ids = tf.gather(self._byte_ids, points)
        firsts = iota(points)
        start = (ids, firsts, ranks_at(firsts, ids, firsts))
        return tf.while_loop(lambda ids, firsts, ranks: tf.reduce_min(ranks) < _NEVER, merge, start, (VECTOR,) * 3)[:2]


def _due(ranks: tf.Tensor, blocks: tf.Tensor, block_count: tf.Tensor) -> tf.Tensor:
    """Which pairs merge now. Equal ones overlap, as in `aaaa`, and then every other one does, counted from the left."""
    lowest = tf.math.unsorted_segment_min(ranks, blocks, block_count)
    lowest = tf.minimum(lowest, tf.minimum(previous(lowest, _NEVER), following(lowest, _NEVER)))
    is_safe = (ranks == tf.gather(lowest, blocks)) & (ranks < _NEVER)
    leftmost = latest(ranks != previous(ranks, -1))
    return is_safe & tf.gather(is_safe, leftmost) & (tf.bitwise.bitwise_and(iota(ranks) - leftmost, 1) == 0)


class Unigram:
    """Cuts each word into the pieces whose scores have the highest sum. Unknown neighbours make one unknown token."""

    def __init__(self, scored: Sequence[tuple[str, float]], unknown: int) -> None:
        tokens, scores = zip(*scored, strict=True)
        self._trie = Trie(tokens)
        self._scores = tf.constant(scores, tf.float64)
        self._unknown = unknown
        self._unknown_score = min(scores) - _UNKNOWN_PENALTY

    def __call__(self, points: tf.Tensor, lengths: tf.Tensor) -> Pieces:
        words, places = spread(lengths)
        size = tf.size(points)
        starts, ends, ids = self._trie.all_matches(points, iota(points), tf.gather(tf.cumsum(lengths), words))
        begins = _begins_stretch(places == 0, tf.gather(lengths > _LONGEST_STRETCH, words), starts, ends)

        # [characters, width]: row i holds the pieces that end with character i, from the longest to it alone.
        width = tf.maximum(tf.reduce_max(ends - starts), 1)
        cells = tf.stack([ends - 1, width - (ends - starts)], 1)
        blank = _only_last_column(self._unknown_score, size, width)
        scores = tf.tensor_scatter_nd_update(blank, cells, tf.gather(self._scores, ids))
        ids = tf.tensor_scatter_nd_update(tf.fill([size, width], self._unknown), cells, ids)

        # From each stretch's end, the best pieces lead back to its start.
        choices = _best_last_pieces(scores, indices_of(begins))
        firsts = iota(points) + 1 - (width - choices)
        earlier_lasts = tf.where(tf.gather(begins, firsts), size, firsts - 1)
        lasts = indices_of(reached(indices_of(following(begins, True)), earlier_lasts))
        ids = tf.gather_nd(ids, tf.stack([lasts, tf.gather(choices, lasts)], 1))
        firsts = tf.gather(firsts, lasts)
        unknown = ids == self._unknown
        kept = indices_of(~(unknown & previous(unknown, False) & (tf.gather(places, firsts) > 0)))
        return tf.gather(ids, kept), tf.gather(firsts, kept)


def _only_last_column(score: float, rows: tf.Tensor, width: tf.Tensor) -> tf.Tensor:
    """Scores [rows, width] that are minus infinity in all other columns."""
    row = tf.where(tf.range(width) == width - 1, tf.constant(score, tf.float64), -math.inf)
    return tf.tile(row[None], [rows, 1])


def _begins_stretch(begins_word: tf.Tensor, is_long: tf.Tensor, starts: tf.Tensor, ends: tf.Tensor) -> tf.Tensor:
    """A stretch is a word. A long word is cut where no piece lies across, and what is still too long at even steps."""
    size = tf.size(begins_word) + 1
    pieces_across = tf.cumsum(count_at(starts + 1, size) - count_at(ends, size))[:-1]
    begins = begins_word | (is_long & (pieces_across == 0))
    return (iota(begins) - latest(begins)) % _LONGEST_STRETCH == 0


def _best_last_pieces(scores: tf.Tensor, starts: tf.Tensor) -> tf.Tensor:
    """Viterbi's search, in all stretches at once. For each character, the column of the best piece that it can end."""
    size, width = tf.unstack(tf.shape(scores))
    lengths, order = tf.math.top_k(following(starts, size) - starts, tf.size(starts))
    starts = tf.gather(starts, order)
    rounds = tf.reduce_sum(lengths[:1])
    running = tf.searchsorted(-lengths, -tf.range(rounds))  # The longest come first, so these are a prefix.

    def advance(done: tf.Tensor, recent: tf.Tensor, choices: tf.TensorArray) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        recent = recent[: running[done]]
        totals = recent + tf.gather(scores, starts[: running[done]] + done)
        recent = tf.concat([recent[:, 1:], tf.reduce_max(totals, 1, keepdims=True)], 1)
        return done + 1, recent, choices.write(done, tf.argmax(totals, 1, tf.int32))

    recent = _only_last_column(0, tf.size(starts), width)  # The best sums up to each of the last `width` places.
    choices = tf.TensorArray(tf.int32, rounds + 1, infer_shape=False, element_shape=VECTOR)
    start = (0, recent, choices.write(rounds, starts[:0]))
    shapes = (SCALAR, tf.TensorShape([None, None]), tf.TensorShape(None))
    _, _, choices = tf.while_loop(lambda done, *_: done < rounds, advance, start, shapes)
    places, stretches = spread(running)
    return tf.scatter_nd((tf.gather(starts, stretches) + places)[:, None], choices.concat(), [size])
