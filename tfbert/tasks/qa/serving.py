"""From questions and contexts to answers, in a graph. It follows `windowing` and `decoding`."""

import math

import tensorflow as tf

from tfbert.config import ExportSettings, QASettings
from tfbert.serving import Served
from tfbert.serving.rows import Tensors, Windows, framed, in_chunks
from tfbert.serving.texts import Texts
from tfbert.tasks.qa.windowing import question_room
from tfbert.training import Objective


class ServedAnswerer(Served):
    task = "qa"
    text_inputs = ("question", "context")

    def __init__(
        self, model: Objective, max_length: int, settings: ExportSettings, own: QASettings, threshold: float
    ) -> None:
        super().__init__(model, max_length, settings)
        self._own, self._threshold = own, threshold
        self.details = own.decisive() | {"no_answer_threshold": threshold if math.isfinite(threshold) else None}

    def answer(self, *texts: Texts) -> Tensors:
        question, context = texts
        asked = question.ids.clipped(question_room(self.max_length, self._own))
        ids, starts, ends = context.ids_and_offsets()
        windows = Windows.over(ids.lengths, self.max_length - asked.lengths - 3, self._own.overlap)
        first = asked.part(windows.run, 0, tf.gather(asked.lengths, windows.run))
        second = ids.part(windows.run, windows.start, windows.length)
        score, place = tf.zeros([], tf.float64), tf.zeros([], tf.int32)
        empty = {"span": score, "no_answer": score, "first": place, "last": place}
        found = in_chunks(self._best_span, framed(context.vocabulary, first, second), empty)

        # The best span of any window. There is no answer only if no window has one.
        span = tf.math.segment_max(found["span"], windows.run)
        no_answer = tf.math.segment_min(found["no_answer"], windows.run)
        is_best = found["span"] == tf.gather(span, windows.run)
        best = tf.math.segment_max(tf.where(is_best, tf.range(tf.size(is_best)), 0), windows.run)
        answers = (ids.lengths > 0) & (no_answer - span <= self._threshold)

        def character(offsets: tf.Tensor, in_row: tf.Tensor) -> tf.Tensor:
            token = tf.gather(second.starts + in_row - first.lengths - 2, best)
            return tf.gather(tf.pad(offsets, [[1, 0]]), tf.where(answers, token + 1, 0))

        start, end = character(starts, found["first"]), character(ends, found["last"])
        return {
            "answer": context.substrings(tf.range(tf.size(start)), start, end),
            "score": tf.cast(tf.exp(tf.where(answers, span, no_answer)), tf.float32),
            "start": start,
            "end": end,
            "truncated": asked.lengths < question.ids.lengths,
        }

    def logits(self, rows: Tensors) -> Tensors:
        logits = self.model(rows)
        return {"start_logits": logits[..., 0], "end_logits": logits[..., 1]}

    def _best_span(self, rows: Tensors) -> Tensors:
        """For each window, the log probabilities of its best span and of none, and that span's ends in the row."""
        length, longest = tf.shape(rows["input_ids"])[1], min(self._own.max_answer_length, self.max_length)
        place, excluded = tf.range(length), tf.constant(-math.inf, tf.float64)
        in_context = (rows["token_type_ids"] > 0) & (
            place < tf.reduce_sum(rows["attention_mask"], 1, keepdims=True) - 1
        )
        logits = tf.where((in_context | (place == 0))[..., None], tf.cast(self.model(rows), tf.float64), excluded)
        scores = logits - tf.reduce_logsumexp(logits, 1, keepdims=True)
        opening, closing = tf.unstack(tf.where(in_context[..., None], scores, excluded), 2, axis=2)
        closing = tf.pad(closing, [[0, 0], [0, longest]], constant_values=excluded)
        totals = opening[..., None] + tf.gather(closing, place[:, None] + tf.range(longest), axis=1)
        totals = tf.reshape(totals, [-1, length * longest])  # For each first token, each length.
        best = tf.argmax(totals, 1, tf.int32)
        return {
            "span": tf.reduce_max(totals, 1),
            "no_answer": tf.reduce_sum(scores[:, 0], 1),
            "first": best // longest,
            "last": best // longest + best % longest,
        }
