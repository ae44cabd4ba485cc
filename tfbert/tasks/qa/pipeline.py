"""From questions and contexts to answers."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tfbert.config import QASettings, Role
from tfbert.serving.chunks import Tensors
from tfbert.serving.pipeline import Pipeline
from tfbert.serving.texts import Strings, Texts
from tfbert.text.framing import Windows, frame

_FIELDS = ("answer", "score", "start", "end")
_NO_SPAN_DOUBT = 1e4


class AnswerPipeline(Pipeline):
    """From questions and contexts to answers.

    A question is left unanswered if its doubt, log P(no answer) - log P(best span), is above the `threshold`.
    """

    task = "qa"
    inputs = ("question", "context")
    unserved = ("doubt", *(f"best_{name}" for name in _FIELDS))

    def __init__(self, settings: QASettings, threshold: float) -> None:
        self._settings = settings
        self._threshold = threshold
        self.details = settings.values(Role.RESULT) | {
            "no_answer_threshold": threshold if math.isfinite(threshold) else None
        }

    def frame(self, max_length: int, *texts: Texts) -> tuple[dict[str, tf.Tensor], tf.Tensor]:
        """A row for each window of a context.

        `token_starts` and `token_ends` are a context token's characters, and 0 for a space and all other tokens.

        A context's token number i stands in a row at i + `shift`.
        """
        question, context = texts
        template = context.vocabulary.template
        ids, starts, ends, _ = context.spans()
        room = template.room(max_length, pair=True)
        asked = question.ids.clipped(min(self._settings.max_question_length, room // 2))
        windows = Windows.over(ids.lengths, room - asked.lengths, self._settings.overlap)
        first = asked.part(windows.run, 0, tf.gather(asked.lengths, windows.run))
        rows = frame(template, first, windows.of(ids))
        start = template.second_start(first.lengths)
        width = tf.shape(rows["input_ids"])[1]
        rows["token_starts"] = windows.of(starts).in_rows(start, width)
        rows["token_ends"] = windows.of(ends).in_rows(start, width)
        return rows | {"item": windows.run, "shift": start - windows.start}, asked.lengths < question.ids.lengths

    def reduce(self, rows: Tensors, outputs: tf.Tensor) -> Tensors:
        """A window's best spans. Probabilities are over its first token and its context, as in training."""
        length = tf.shape(outputs)[1]
        count = self._settings.n_best
        longest = tf.minimum(self._settings.max_answer_length, length)
        place = tf.range(length)
        excluded = tf.constant(-math.inf, tf.float64)
        in_context = rows["token_ends"] > 0
        logits = tf.where((in_context | (place == 0))[..., None], tf.cast(outputs, tf.float64), excluded)
        scores = logits - tf.reduce_logsumexp(logits, 1, keepdims=True)
        opening, closing = tf.unstack(tf.where(in_context[..., None], scores, excluded), 2, axis=2)
        closing = tf.pad(closing, [[0, 0], [0, longest]], constant_values=excluded)
        totals = opening[..., None] + tf.gather(closing, place[:, None] + tf.range(longest), axis=1)
        totals = tf.reshape(totals, [-1, length * longest])  # For each first token, each length.
        span, best = tf.math.top_k(tf.pad(totals, [[0, 0], [0, count]], constant_values=excluded), count)
        first = tf.where(span > excluded, best // longest, 0)
        last = tf.where(span > excluded, best // longest + best % longest, 0)
        return {
            "span": span,
            "start": tf.gather(rows["token_starts"], first, batch_dims=1),
            "end": tf.gather(rows["token_ends"], last, batch_dims=1),
            "no_answer": tf.reduce_sum(scores[:, 0], 1),
        }

    def decode(self, reduced: Tensors, items: tf.Tensor, count: tf.Tensor | int) -> Tensors:
        """Each question's best answers over all its windows. It has none only if no window has one."""
        span, start, end = self._best_spans(reduced, items, count)
        no_answer = tf.math.unsorted_segment_min(reduced["no_answer"], items, count)
        has_span = end[:, 0] > 0
        doubt = tf.where(has_span, no_answer - span[:, 0], _NO_SPAN_DOUBT)
        answered = has_span & (doubt <= self._threshold)
        return {
            "score": tf.exp(tf.where(answered, span[:, 0], no_answer)),
            "start": tf.where(answered, start[:, 0], 0),
            "end": tf.where(answered, end[:, 0], 0),
        } | {"doubt": doubt, "best_score": tf.exp(span), "best_start": start, "best_end": end}

    def _best_spans(self, reduced: Tensors, items: tf.Tensor, count: tf.Tensor | int) -> list[tf.Tensor]:
        """Log probabilities, starts and ends, each [items, n_best]. A span counts once, in its best window."""
        owners = tf.zeros_like(reduced["start"]) + items[:, None]
        columns = (owners, reduced["span"], reduced["start"], reduced["end"])
        owner, span, start, end = (tf.reshape(column[::-1], [-1]) for column in columns)  # Of equals, the last wins.
        order = tf.argsort(span, direction="DESCENDING", stable=True)
        distinct, which = tf.raw_ops.UniqueV2(x=tf.gather(tf.stack([owner, start, end], 1), order), axis=[0])
        order = tf.gather(order, tf.math.unsorted_segment_min(tf.range(tf.size(which)), which, tf.shape(distinct)[0]))
        order = tf.gather(order, tf.argsort(tf.gather(owner, order), stable=True))
        ranked = tf.RaggedTensor.from_value_rowids(order, tf.gather(owner, order), count, validate=False)
        chosen = ranked.to_tensor(tf.size(span), shape=[count, self._settings.n_best])  # Past the end, for no span.
        return [tf.gather(tf.pad(values, [[0, 1]]), chosen) for values in (span, start, end)]

    def quote(self, answers: Tensors, *texts: Strings) -> Tensors:
        return {
            **answers,
            "answer": texts[1].substrings(answers["start"][:, None], answers["end"][:, None])[:, 0],
            "best_answer": texts[1].substrings(answers["best_start"], answers["best_end"]),
        }

    def show(self, answer: Mapping[str, Any]) -> dict[str, Any]:
        shown = {name: answer[name] for name in _FIELDS}
        if self._settings.n_best > 1:
            found = np.flatnonzero(answer["best_end"])
            shown["n_best"] = [{name: answer[f"best_{name}"][index] for name in _FIELDS} for index in found]
        return shown

    def count(self, max_length: int, texts: int, found: Mapping[str, np.ndarray]) -> dict[str, int]:
        names = ("questions", "clipped to fit --max-question-length", "read in several windows")
        return dict(zip(names, super().count(max_length, texts, found).values(), strict=True))

    def logits(self, model: Any, rows: Tensors) -> Tensors:
        logits = model(rows)
        return {"start_logits": logits[..., 0], "end_logits": logits[..., 1]}

    def from_logits(self, logits: Tensors, rows: Tensors) -> tf.Tensor:
        return tf.stack([logits["start_logits"], logits["end_logits"]], -1)
