"""Fills the first [MASK] of a text, in a graph."""

import tensorflow as tf

from tfbert.serving import Served
from tfbert.serving.rows import Runs, Tensors, framed, in_chunks
from tfbert.serving.texts import Texts
from tfbert.text import Vocabulary
from tfbert.text.words import indices_of


class ServedMaskedLM(Served):
    task = "fill-mask"

    def answer(self, *texts: Texts) -> Tensors:
        return self.fill(texts[0].ids, texts[0].vocabulary)

    def fill(self, ids: Runs, vocabulary: Vocabulary) -> Tensors:
        """`tokens` and `scores`, each [texts, top_k] and best first; empty and 0 for a text with no mask."""
        top_k = min(self.settings.top_k, len(vocabulary))
        masks = indices_of(ids.values == vocabulary.mask_id)
        next_mask = tf.gather(tf.concat([masks, [tf.size(ids.values)]], 0), tf.searchsorted(masks, ids.starts))
        has_mask = next_mask < ids.starts + ids.lengths
        mask = tf.where(has_mask, next_mask - ids.starts, 0)

        # A text that is too long for the model is read through a window around its mask.
        kept = tf.where(has_mask, tf.minimum(ids.lengths, self.max_length - 2), 0)
        skipped = tf.clip_by_value(mask - kept // 2, 0, ids.lengths - kept)
        rows = framed(vocabulary, Runs(ids.values, ids.starts + skipped, kept)) | {"mask": mask - skipped + 1}

        def best_tokens(chunk: Tensors) -> Tensors:
            logits = self.model({**chunk, "masked_lm_positions": chunk["mask"][:, None]})["mlm"][:, 0]
            scores, best = tf.math.top_k(tf.nn.softmax(logits)[:, : len(vocabulary)], top_k)
            return {"scores": scores, "ids": best}

        found = in_chunks(best_tokens, rows, {"scores": tf.zeros([top_k]), "ids": tf.zeros([top_k], tf.int32)})
        return {
            "tokens": tf.where(has_mask[:, None], tf.gather(tf.constant(vocabulary.tokens), found["ids"]), ""),
            "scores": tf.where(has_mask[:, None], found["scores"], 0.0),
            "truncated": has_mask & (kept < ids.lengths),
        }

    def logits(self, rows: Tensors) -> Tensors:
        everywhere = tf.zeros_like(rows["input_ids"]) + tf.range(tf.shape(rows["input_ids"])[1])
        return {"logits": self.model({**rows, "masked_lm_positions": everywhere})["mlm"]}
