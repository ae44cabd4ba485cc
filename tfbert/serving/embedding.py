"""From texts to one vector each."""

from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf

from tfbert.modeling.pooling import pool
from tfbert.modeling.sentence_modules import SentenceModules
from tfbert.serving.chunks import Tensors
from tfbert.serving.pipeline import Pipeline
from tfbert.serving.texts import Texts


class Embedding(Pipeline):
    """Its model is a bare encoder. The modules' `default_prompt` is put before each text."""

    task = "embed"

    def __init__(self, modules: SentenceModules) -> None:
        self.modules = modules
        self.details = {"pooling": "+".join(modules.poolings), "normalize": modules.normalizes}
        self.details |= {"prompt": modules.default_prompt, "prompts": dict(modules.prompts)}
        self._dense = [step and (tf.constant(step.weight), tf.constant(step.bias)) for step in modules.steps]

    def frame(self, max_length: int, *texts: Texts) -> tuple[dict[str, tf.Tensor], tf.Tensor]:
        """`unpooled` is the number of a row's first tokens that are left out of its vector."""
        [text], modules = texts, self.modules
        prompted = text.rewritten(lambda strings: self._cased(modules.default_prompt + strings))
        rows, truncated = super().frame(max_length, prompted if modules.default_prompt or modules.lowercase else text)
        if modules.default_prompt and not modules.include_prompt:
            prompt = text.rewritten(lambda _: self._cased(tf.constant([modules.default_prompt]))).ids.lengths[0]
            rows["unpooled"] = tf.zeros_like(rows["item"]) + text.vocabulary.template.first_start + prompt
        return rows, truncated

    def _cased(self, strings: tf.Tensor) -> tf.Tensor:
        return tf.strings.lower(strings, "utf-8") if self.modules.lowercase else strings

    def forward(self, model: Any, rows: Tensors, training: bool = False) -> tf.Tensor:
        if self.modules.poolings == ("cls",) and "unpooled" not in rows:
            x = model(rows, positions=tf.zeros_like(rows["input_ids"][:, :1]), training=training)[:, 0]
            x = tf.cast(x, tf.float32)
        else:
            vectors, mask = model(rows, training=training), rows["attention_mask"]
            if "unpooled" in rows:
                mask *= tf.cast(tf.range(tf.shape(mask)[1]) >= rows["unpooled"][:, None], mask.dtype)
            x = tf.concat([pool(vectors, mask, mode) for mode in self.modules.poolings], 1)
        for step, dense in zip(self.modules.steps, self._dense, strict=True):
            if step and dense:
                x = keras.activations.get(step.activation)(tf.matmul(x, dense[0], transpose_b=True) + dense[1])
            else:
                x = tf.math.l2_normalize(x, 1, epsilon=1e-24)
        x = x[:, : self.modules.dimensions] if self.modules.dimensions else x
        return tf.math.l2_normalize(x, 1, epsilon=1e-24) if self.modules.rescales else x

    def decode(self, reduced: tf.Tensor, items: tf.Tensor, count: tf.Tensor | int) -> Tensors:
        return {"embedding": reduced}

    def show(self, answer: Mapping[str, Any]) -> dict[str, Any]:
        return {"embedding": answer["embedding"]}

    def logits(self, model: Any, rows: Tensors) -> Tensors:
        return {"last_hidden_state": model(rows)}
