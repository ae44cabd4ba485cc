"""Fills the first mask of a text."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tfbert.serving.chunks import Tensors
from tfbert.serving.pipeline import Pipeline
from tfbert.serving.texts import Texts
from tfbert.text import Vocabulary
from tfbert.text.framing import Runs, frame
from tfbert.text.steps.flat import indices_of

_ANY_MASK = "[MASK]"  # It stands for the mask token of any family.


class FillMaskPipeline(Pipeline):
    task = "fill-mask"

    def __init__(self, vocabulary: Vocabulary, top_k: int) -> None:
        self._vocabulary = vocabulary
        self._top_k = min(top_k, len(vocabulary))

    def frame(self, max_length: int, *texts: Texts) -> tuple[dict[str, tf.Tensor], tf.Tensor]:
        """A row for each text.

        `mask` is the mask's place in its row, or 0. A text that is too long is read through a window around it.
        """
        [text] = texts
        template = self._vocabulary.template
        own = self._vocabulary.tokens[self._vocabulary.mask_id]
        if own != _ANY_MASK:
            text = text.rewritten(lambda strings: tf.strings.regex_replace(strings, re.escape(_ANY_MASK), own))
        ids = text.ids
        masks = indices_of(ids.values == self._vocabulary.mask_id)
        mask = tf.gather(tf.concat([masks, [tf.size(ids.values)]], 0), tf.searchsorted(masks, ids.starts)) - ids.starts
        has_mask = mask < ids.lengths
        kept = tf.where(has_mask, tf.minimum(ids.lengths, template.room(max_length)), 0)
        skipped = tf.clip_by_value(mask - kept // 2, 0, ids.lengths - kept)
        rows = frame(template, Runs(ids.values, ids.starts + skipped, kept)) | {"item": tf.range(tf.size(mask))}
        rows["mask"] = tf.where(has_mask, template.first_start + mask - skipped, 0)
        return rows, has_mask & (kept < ids.lengths)

    def forward(self, model: Any, rows: Tensors) -> tf.Tensor:
        return model({**rows, "masked_lm_positions": rows["mask"][:, None]})["mlm"][:, 0]

    def reduce(self, rows: Tensors, outputs: tf.Tensor) -> Tensors:
        scores, best = tf.math.top_k(tf.nn.softmax(outputs)[:, : len(self._vocabulary)], self._top_k)
        return {"scores": scores, "ids": best, "mask": rows["mask"]}

    def decode(self, reduced: Tensors, items: tf.Tensor, count: tf.Tensor | int) -> Tensors:
        """`tokens` and `scores`, each [texts, top_k] and best first; empty and 0 for a text with no mask."""
        has_mask = reduced["mask"][:, None] > 0
        return {
            "tokens": tf.where(has_mask, tf.gather(tf.constant(self._vocabulary.spellings), reduced["ids"]), ""),
            "scores": tf.where(has_mask, reduced["scores"], 0.0),
        }

    def show(self, answer: Mapping[str, Any]) -> dict[str, Any]:
        return {name: answer[name] if any(answer["scores"]) else [] for name in ("tokens", "scores")}

    def count(self, max_length: int, texts: int, found: Mapping[str, np.ndarray]) -> dict[str, int]:
        mask = self._vocabulary.tokens[self._vocabulary.mask_id]
        return {f"texts without a {mask}": int((~found["scores"].any(1)).sum())}

    def logits(self, model: Any, rows: Tensors) -> Tensors:
        everywhere = tf.zeros_like(rows["input_ids"]) + tf.range(tf.shape(rows["input_ids"])[1])
        return {"logits": model({**rows, "masked_lm_positions": everywhere})["mlm"]}

    def from_logits(self, logits: Tensors, rows: Tensors) -> Tensors:
        return {"mlm": tf.gather(logits["logits"], rows["masked_lm_positions"], batch_dims=1)}
