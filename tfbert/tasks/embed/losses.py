"""Losses over all texts of a batch.

Vectors are [groups, width, dimensions]. A group is an anchor, its positive and its negatives; a scored pair; or a text
alone. Of the batch's features, `has_text` marks the places that hold a text, and `text` numbers them alike where they
are equal.
"""

from collections.abc import Callable, Sequence

import tensorflow as tf

from tfbert.training.objective import Batch

BLOCK = 256  # Texts that are compared with all others at once.
_EXCLUDED = -1e9

Block = Callable[[tf.Tensor, slice], tf.Tensor]  # From all vectors to the part of a loss that some rows make.


def contrastive(whole: Batch, scale: float, sizes: Sequence[int]) -> Block:
    """Cross-entropy of each anchor's positive among all positives and negatives, as a mean over the pairs.

    The anchor's own text, and any that the batch pairs with that text, is no negative.
    """
    texts, has_text = whole["text"], whole["has_text"] > 0
    groups, width = texts.shape
    anchors, positives, candidates = texts[:, 0], texts[:, 1], tf.reshape(texts[:, 1:], [-1])
    is_pair = tf.cast(has_text[:, 1], tf.float32)
    weights = tf.math.divide_no_nan(is_pair, tf.reduce_sum(is_pair))

    def loss(vectors: tf.Tensor, rows: slice) -> tf.Tensor:
        has_same_anchor = tf.cast(anchors[:, None] == anchors[rows], tf.int32)
        is_positive = tf.math.unsorted_segment_max(has_same_anchor, positives, groups * width + 1) > 0
        is_excluded = tf.transpose(tf.gather(is_positive, candidates)) | (anchors[rows, None] == candidates)
        is_excluded |= ~tf.reshape(has_text[:, 1:], [-1])
        own = tf.range(groups)[rows] * (width - 1)
        offsets = tf.where(is_excluded & (own[:, None] != tf.range(tf.size(candidates))), _EXCLUDED, 0.0)

        def at_size(units: tf.Tensor) -> tf.Tensor:
            cosines = tf.matmul(units[rows, 0], tf.reshape(units[:, 1:], [-1, units.shape[-1]]), transpose_b=True)
            return tf.nn.sparse_softmax_cross_entropy_with_logits(own, scale * cosines + offsets)

        return tf.reduce_sum(tf.add_n([at_size(_units(vectors, size)) for size in sizes]) * weights[rows])

    return loss


def cosent(whole: Batch, scale: float, sizes: Sequence[int]) -> Block:
    """CoSENT (Su, 2022): log(1 + the sum of exp(scale x (a - b))), for cosines a whose score is below that of b.

    It is no sum over rows, and must be taken in one block.
    """
    scores, is_pair = whole["score"], whole["has_text"][:, 1] > 0
    order = tf.argsort(tf.where(is_pair, scores, float("inf")), stable=True)
    ranked = tf.gather(tf.where(is_pair, scores, float("inf")), order)
    lower = tf.searchsorted(ranked, ranked, side="left")  # How many pairs have a lower score.
    counts = (lower > 0) & tf.gather(is_pair, order)

    def at_size(units: tf.Tensor) -> tf.Tensor:
        # In float64 no exponential overflows, at any --scale that is allowed.
        logits = tf.cast(scale * tf.gather(tf.reduce_sum(units[:, 0] * units[:, 1], 1), order), tf.float64)
        below = tf.gather(tf.cumsum(tf.exp(logits), exclusive=True), lower)
        return tf.cast(tf.math.log1p(tf.reduce_sum(tf.where(counts, below * tf.exp(-logits), 0))), tf.float32)

    return lambda vectors, _: tf.add_n([at_size(_units(vectors, size)) for size in sizes])


def distillation(whole: Batch, scale: float, sizes: Sequence[int]) -> Block:
    """How far each text's softmax over its cosines with all other texts is from the teacher's, as a mean over texts.

    The two models' vectors need not have one size.
    """
    has_text, taught = tf.reshape(whole["has_text"] > 0, [-1]), whole["teacher_vector"]
    weights = tf.math.divide_no_nan(tf.cast(has_text, tf.float32), tf.math.count_nonzero(has_text, dtype=tf.float32))
    numbers = tf.reshape(tf.range(tf.size(has_text)), whole["has_text"].shape)

    def loss(vectors: tf.Tensor, rows: slice) -> tf.Tensor:
        own = tf.reshape(numbers[rows], [-1])
        offsets = tf.where(has_text & (own[:, None] != tf.range(tf.size(has_text))), 0.0, _EXCLUDED)

        def log_softmax(units: tf.Tensor) -> tf.Tensor:
            flat = tf.reshape(units, [-1, units.shape[-1]])
            return tf.nn.log_softmax(scale * tf.matmul(tf.gather(flat, own), flat, transpose_b=True) + offsets)

        wanted = log_softmax(_units(taught, taught.shape[-1]))
        gaps = tf.add_n([wanted - log_softmax(_units(vectors, size)) for size in sizes])
        return tf.reduce_sum(tf.reduce_sum(tf.exp(wanted) * gaps, 1) * tf.gather(weights, own))

    return loss


def in_blocks(loss: Block, vectors: tf.Tensor, block: int) -> tuple[tf.Tensor, tf.Tensor]:
    """The loss and its gradient by the vectors, from so many groups at a time."""

    def add_block(start: tf.Tensor, total: tf.Tensor, gradient: tf.Tensor) -> tuple[tf.Tensor, ...]:
        with tf.GradientTape() as tape:
            tape.watch(watched := tf.identity(vectors))
            part = loss(watched, slice(start, start + block))
        found = tf.ensure_shape(tf.convert_to_tensor(tape.gradient(part, watched)), vectors.shape)
        return start + block, total + tf.ensure_shape(part, []), gradient + found

    nothing = tf.constant(0), tf.zeros([]), tf.zeros_like(vectors)
    return tf.while_loop(lambda start, *_: start < vectors.shape[0], add_block, nothing, parallel_iterations=1)[1:]


def _units(vectors: tf.Tensor, size: int) -> tf.Tensor:
    return tf.math.l2_normalize(vectors[..., :size], -1)
