"""What a model computes when it is served. Each task has a subclass."""

from typing import Any

import keras
import tensorflow as tf

from tfbert.config import ExportSettings
from tfbert.modeling import BertEncoder
from tfbert.serving.rows import Tensors, framed, in_chunks
from tfbert.serving.texts import Texts


class Served:
    """The graphs behind the signatures. This class itself serves a bare encoder, whose answer is an embedding.

    Every result has a row for each row of the request, as a server's batching and its REST API need.

    Args:
        model: A BertEncoder, or a model that has one as its `encoder`; with its weights loaded.
        max_length: The most tokens in a sequence.
        settings: The export's options.
    """

    task = "embed"
    text_inputs: tuple[str, ...] = ("text",)

    def __init__(self, model: keras.layers.Layer, max_length: int, settings: ExportSettings) -> None:
        self.model, self.max_length, self.settings = model, max_length, settings
        self.encoder: BertEncoder = model if isinstance(model, BertEncoder) else model.encoder
        self.details: dict[str, Any] = {}  # For clients: it is written to assets.extra/tfbert.json.

    def answer(self, *texts: Texts) -> Tensors:
        """Takes the `text_inputs`. A result named `truncated` marks the rows of which tokens were left out."""
        return self.embed(*texts)

    def logits(self, rows: Tensors) -> Tensors:
        """From token ids to what the model's class in transformers gives, under the same names."""
        return {"last_hidden_state": self.encoder(rows)}

    def embed(self, text: Texts) -> Tensors:
        rows = framed(text.vocabulary, text.ids.clipped(self.max_length - 2))
        found = in_chunks(self.pool, rows, {"embedding": tf.zeros([self.encoder.config.hidden_size])})
        return found | {"truncated": text.ids.lengths > self.max_length - 2}

    def pool(self, rows: Tensors) -> Tensors:
        if self.settings.pooling == "cls":
            return {"embedding": self.encoder(rows, positions=tf.zeros_like(rows["input_ids"][:, :1]))[:, 0]}
        mask = tf.cast(rows["attention_mask"], tf.float32)[..., None]
        return {"embedding": tf.math.divide_no_nan(tf.reduce_sum(self.encoder(rows) * mask, 1), tf.reduce_sum(mask, 1))}
