"""From texts or pairs to labels or values, in a graph."""

from collections.abc import Sequence

import tensorflow as tf

from tfbert.config import ExportSettings
from tfbert.serving import Served
from tfbert.serving.rows import Tensors, framed, in_chunks
from tfbert.serving.texts import Texts
from tfbert.training import Objective


class ServedClassifier(Served):
    task = "classify"

    def __init__(
        self, model: Objective, max_length: int, settings: ExportSettings, labels: Sequence[str], pair: bool
    ) -> None:
        super().__init__(model, max_length, settings)
        self._labels, self.text_inputs = labels, ("text", "text_pair")[: 1 + pair]
        self.details = {"labels": list(labels), "pair": pair}

    def answer(self, *texts: Texts) -> Tensors:
        lengths, room = [text.ids.lengths for text in texts], self.max_length - 1 - len(texts)
        limits = _clip_pair(lengths[0], lengths[1], room) if texts[1:] else [room]
        rows = framed(texts[0].vocabulary, *(text.ids.clipped(n) for text, n in zip(texts, limits, strict=True)))
        logits = in_chunks(self.logits, rows, {"logits": tf.zeros([len(self._labels)])})["logits"]
        found = {"truncated": tf.add_n(lengths) > room}
        if len(self._labels) == 1:
            return found | {"value": logits[:, 0]}
        probabilities, labels = tf.nn.softmax(logits), tf.constant(self._labels)
        return found | {
            "label": tf.gather(labels, tf.argmax(logits, 1)),
            "score": tf.reduce_max(probabilities, 1),
            "probabilities": probabilities,
            "labels": tf.tile(labels[None], [tf.shape(logits)[0], 1]),
        }

    def logits(self, rows: Tensors) -> Tensors:
        return {"logits": self.model(rows)}


def _clip_pair(first: tf.Tensor, second: tf.Tensor, room: int) -> list[tf.Tensor]:
    """The most tokens to keep of each. The longer text loses tokens first."""
    shorter = tf.minimum(tf.minimum(first, second), room // 2)
    of_first = tf.where(first > second, room - shorter, shorter)
    return [of_first, room - of_first]
