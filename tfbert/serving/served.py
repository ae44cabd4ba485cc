"""A trained model with its pipeline."""

from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from tfbert.backends import Inference
from tfbert.config import ExportSettings
from tfbert.modeling.encoder import TOKEN_INPUTS, Encoder
from tfbert.modeling.layers import computing_in
from tfbert.modeling.sentence_modules import SentenceModules
from tfbert.serving.chunks import Tensors, in_chunks
from tfbert.serving.embedding import Embedding
from tfbert.serving.pipeline import Pipeline
from tfbert.serving.texts import Strings, Texts
from tfbert.text import Vocabulary


class Served(NamedTuple):
    """A trained model with all that it needs to go from texts to answers."""

    model: Any  # An encoder, or a model that has one as its `encoder`; with its weights loaded.
    vocabulary: Vocabulary
    pipeline: Pipeline
    max_length: int
    settings: ExportSettings
    modules: SentenceModules | None = None  # How it embeds, if not by the settings' pooling alone.
    precision: str = "float32"  # The encoder's. A head costs little, so it keeps all its digits.

    @property
    def encoder(self) -> Encoder:
        return self.model if isinstance(self.model, Encoder) else self.model.encoder

    @property
    def asks_for_prompt(self) -> bool:
        """Whether the model has prompts, and neither it nor the user has said which to take."""
        modules = self.modules or SentenceModules()
        return any(modules.prompts.values()) and not (modules.default_prompt or self.settings.chooses_prompt)

    @property
    def has_prompt(self) -> bool:
        """Whether its vectors are only right with a prompt before the text."""
        return self.asks_for_prompt or bool(self.modules and self.modules.default_prompt)

    def embedder(self) -> "Served":
        """The same encoder, served to embed texts."""
        modules = self.modules or SentenceModules((self.settings.pooling or "mean",))
        max_length = modules.max_length or self.max_length
        return self._replace(model=self.encoder, pipeline=Embedding(modules), max_length=max_length)

    def answer(self, *texts: Texts, batch_size: int | None = None) -> dict[str, tf.Tensor]:
        """The pipeline's answers, with each item's number of `rows` and whether it was `truncated`."""
        rows, truncated = self.frame(*texts)
        return self.finish(in_chunks(self._reduced, rows, batch_size), rows["item"], truncated, *texts)

    def frame(self, *texts: Texts) -> tuple[dict[str, tf.Tensor], tf.Tensor]:
        """All that comes before the model: its rows, and for each item whether it lost characters or tokens."""
        rows, truncated = self.pipeline.frame(self.max_length, *texts)
        return rows, tf.reduce_any([truncated, *(text.cut for text in texts)], 0)

    def finish(self, reduced: Any, items: tf.Tensor, truncated: tf.Tensor, *texts: Strings) -> dict[str, tf.Tensor]:
        """All that comes after the pipeline's `reduce`."""
        count = tf.size(truncated)
        answers = self.pipeline.quote(self.pipeline.decode(reduced, items, count), *texts)
        row_counts = tf.math.unsorted_segment_sum(tf.ones_like(items), items, count)
        return {**answers, "rows": row_counts, "truncated": truncated | answers.get("truncated", truncated)}

    def outputs(self, *texts: Texts) -> Any:
        """The model's logits or vector for each row."""
        return in_chunks(self._forward, self.pipeline.frame(self.max_length, *texts)[0])

    def _reduced(self, rows: Tensors) -> Any:
        return self.pipeline.reduce(rows, self._forward(rows))

    def _forward(self, rows: Tensors) -> Any:
        with computing_in(self.encoder, self.precision), Inference().attached_to(self.model):
            return self.pipeline.forward(self.model, rows)


def traced_for_inference(model: Any, function: Callable[[Tensors], Any]) -> Callable[[Tensors], Any]:
    """A function that runs the model on the `TOKEN_INPUTS`, as one graph for all shapes."""

    def infer(rows: Tensors) -> Any:
        with Inference(skips_padding=False).attached_to(model):
            return function(rows)

    signature = {name: tf.TensorSpec([None, None], tf.int32) for name in TOKEN_INPUTS}
    return tf.function(infer, input_signature=[signature], autograph=False)
