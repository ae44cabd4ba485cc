"""From texts to one vector each."""

from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf

from tfbert.modeling.layers import pool
from tfbert.modeling.sentence_modules import SentenceModules
from tfbert.serving.chunks import Tensors
from tfbert.serving.pipeline import Pipeline
from tfbert.serving.texts import Texts

PROMPT_NAME = "prompt_name"
ROLES = ("query", "document")


class Embedding(Pipeline):
    """The pipeline that embeds texts with a bare encoder. The modules' `default_prompt` is put before each text."""

    task = "embed"
    extras = ("token_count",)

    def __init__(self, modules: SentenceModules) -> None:
        self.modules = modules
        self.details = {"pooling": "+".join(modules.poolings), "normalize": modules.normalizes}
        self.details |= {"prompt": modules.default_prompt, "prompts": dict(modules.prompts)}
        self._dense = [step and (tf.constant(step.weight), tf.constant(step.bias)) for step in modules.steps]

    def frame(self, max_length: int, *texts: Texts) -> tuple[dict[str, tf.Tensor], tf.Tensor]:
        [text] = texts
        if self.modules.default_prompt:
            return self._prompted(max_length, text, tf.constant([self.modules.default_prompt]))
        return super().frame(max_length, text.rewritten(self._cased) if self.modules.lowercase else text)

    def _prompted(self, max_length: int, text: Texts, prompts: tf.Tensor) -> tuple[dict[str, tf.Tensor], tf.Tensor]:
        """Frames texts after one prompt for all, or one for each. A row's first `unpooled` tokens are not pooled."""
        rows, truncated = super().frame(max_length, text.rewritten(lambda strings: self._cased(prompts + strings)))
        if not self.modules.include_prompt:
            ends = text.vocabulary.template.first_start + text.rewritten(lambda _: self._cased(prompts)).ids.lengths
            rows["unpooled"] = tf.where(prompts == "", tf.zeros_like(rows["item"]), ends)
        return rows, truncated

    def _cased(self, strings: tf.Tensor) -> tf.Tensor:
        return tf.strings.lower(strings, "utf-8") if self.modules.lowercase else strings

    def forward(self, model: Any, rows: Tensors, training: bool = False) -> tf.Tensor:
        if self.modules.poolings == ("cls",) and "unpooled" not in rows:
            x = model(rows, positions=tf.zeros_like(rows["input_ids"][:, :1]), training=training)[:, 0]
            x = tf.cast(x, tf.float32)
        else:
            vectors = model(rows, training=training)
            mask = rows["attention_mask"]
            if "unpooled" in rows:
                mask *= tf.cast(tf.range(tf.shape(mask)[1]) >= rows["unpooled"][:, None], mask.dtype)
            x = tf.concat([pool(vectors, mask, mode) for mode in self.modules.poolings], 1)
        return self._after_pooling(x)

    def _after_pooling(self, x: tf.Tensor) -> tf.Tensor:
        for step, dense in zip(self.modules.steps, self._dense, strict=True):
            if step and dense:
                x = keras.activations.get(step.activation)(tf.matmul(x, dense[0], transpose_b=True) + dense[1])
            else:
                x = tf.math.l2_normalize(x, 1, epsilon=1e-24)
        if self.modules.dimensions:
            x = x[:, : self.modules.dimensions]
        return tf.math.l2_normalize(x, 1, epsilon=1e-24) if self.modules.rescales else x

    def reduce(self, rows: Tensors, outputs: tf.Tensor) -> Tensors:
        return {"embedding": outputs, "token_count": tf.reduce_sum(rows["attention_mask"], 1)}

    def decode(self, reduced: Tensors, items: tf.Tensor, count: tf.Tensor | int) -> Tensors:
        return reduced

    def show(self, answer: Mapping[str, Any]) -> dict[str, Any]:
        return {"embedding": answer["embedding"]}

    def logits(self, model: Any, rows: Tensors) -> Tensors:
        return {"last_hidden_state": model(rows)}

    def from_logits(self, logits: Tensors, rows: Tensors) -> tf.Tensor:
        """An ONNX file has pooled already."""
        return logits["embedding"]


class EmbeddingByPromptName(Embedding):
    """The pipeline for texts that each name their prompt: one of the model's own, or else "query" or "document"."""

    inputs = ("text", PROMPT_NAME)

    def frame(self, max_length: int, *texts: Texts) -> tuple[dict[str, tf.Tensor], tf.Tensor]:
        text, names = texts
        prompts = {role: self.modules.as_role(role).default_prompt for role in ROLES} | dict(self.modules.prompts)
        matches = names.strings[:, None] == tf.constant([*prompts])
        rule = f"{PROMPT_NAME} must be one of {', '.join(prompts)}."
        with tf.control_dependencies([tf.debugging.Assert(tf.reduce_all(tf.reduce_any(matches, 1)), [rule])]):
            chosen = tf.gather([*prompts.values()], tf.argmax(matches, 1))
        return self._prompted(max_length, text, chosen)
