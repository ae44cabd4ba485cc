"""A trained model with its pipeline."""

from typing import Any, NamedTuple

import tensorflow as tf

from tfbert.config import ExportSettings
from tfbert.modeling.encoder import Encoder
from tfbert.serving.chunks import in_chunks
from tfbert.serving.pipeline import Embedding, Pipeline
from tfbert.serving.texts import Texts
from tfbert.text.protocols import AnyVocabulary


class Served(NamedTuple):
    model: Any  # An encoder, or a model that has one as its `encoder`; with its weights loaded.
    vocabulary: AnyVocabulary
    pipeline: Pipeline
    max_length: int
    settings: ExportSettings

    @property
    def encoder(self) -> Encoder:
        return self.model if isinstance(self.model, Encoder) else self.model.encoder

    def embedder(self) -> "Served":
        return self._replace(model=self.encoder, pipeline=Embedding(self.settings.pooling))

    def answer(self, *texts: Texts, batch_size: int | None = None) -> dict[str, tf.Tensor]:
        """The pipeline's answers, with each item's number of `rows` and whether it was `truncated`."""
        pipeline = self.pipeline
        rows, truncated = pipeline.frame(self.max_length, *texts)
        reduced = in_chunks(lambda chunk: pipeline.reduce(chunk, pipeline.forward(self.model, chunk)), rows, batch_size)
        items, count = rows["item"], tf.size(truncated)
        return {
            **pipeline.quote(pipeline.decode(reduced, items, count), *texts),
            "rows": tf.math.unsorted_segment_sum(tf.ones_like(items), items, count),
            "truncated": tf.reduce_any([truncated, *(text.cut for text in texts)], 0),
        }
