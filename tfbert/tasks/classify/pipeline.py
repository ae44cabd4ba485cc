"""From texts or pairs to labels or values."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfbert.scoring.abstention import CutOff
from tfbert.serving.chunks import Tensors
from tfbert.serving.pipeline import Pipeline


class ClassifyPipeline(Pipeline):
    """A text gets its likeliest label, or if there is only one, the value of that logit."""

    task = "classify"
    unshown: tuple[str, ...] = ("labels",)

    def __init__(self, labels: Sequence[str], pair: bool) -> None:
        self._labels = list(labels)
        self.inputs = ("text", "text_pair") if pair else ("text",)
        self.details = {"labels": list(labels), "pair": pair}

    def decode(self, reduced: tf.Tensor, items: tf.Tensor, count: tf.Tensor | int) -> Tensors:
        if len(self._labels) == 1:
            return {"value": reduced[:, 0]}
        probabilities = tf.nn.softmax(tf.cast(reduced, tf.float64))
        labels = tf.constant(self._labels)
        return {
            "label": tf.gather(labels, tf.argmax(reduced, 1)),
            "score": tf.reduce_max(probabilities, 1),
            "probabilities": probabilities,
            "labels": tf.tile(labels[None], [count, 1]),
        }

    def show(self, answer: Mapping[str, Any]) -> dict[str, Any]:
        if "value" in answer:
            return {"value": answer["value"]}
        probabilities = dict(zip(self._labels, answer["probabilities"], strict=True))
        return {"label": answer["label"], "score": answer["score"], "probabilities": probabilities}


class AbstainingPipeline(ClassifyPipeline):
    """An answer also says whether it is one to act on."""

    def __init__(self, labels: Sequence[str], pair: bool, cut_off: CutOff) -> None:
        super().__init__(labels, pair)
        self._cut_off = cut_off
        self.details = {**self.details, "abstention": cut_off._asdict()}

    def decode(self, reduced: Tensors, items: tf.Tensor, count: tf.Tensor | int) -> Tensors:
        answers = super().decode(reduced["logits"], items, count)
        is_sure = answers["score"] >= self._cut_off.least_probability
        is_familiar = reduced["distance"] <= self._cut_off.greatest_distance
        return {**answers, "abstain": ~(is_sure & is_familiar)}

    def show(self, answer: Mapping[str, Any]) -> dict[str, Any]:
        return super().show(answer) | {"abstain": answer["abstain"]}

    def logits(self, model: Any, rows: Tensors) -> Tensors:
        return model(rows)

    def from_logits(self, logits: Tensors, rows: Tensors) -> Tensors:
        return logits


class MarginPipeline(Pipeline):
    """A text gets its vector, and its margin: by how much its probabilities would have to change for another answer."""

    task = "classify"

    def __init__(self, inputs: tuple[str, ...], is_multi_label: bool) -> None:
        self.inputs = inputs
        self._is_multi_label = is_multi_label

    def forward(self, model: Any, rows: Tensors) -> Tensors:
        vectors = model.vectors(rows)
        return {"vector": vectors, "logits": model.head(vectors)}

    def decode(self, reduced: Tensors, items: tf.Tensor, count: tf.Tensor | int) -> Tensors:
        logits = tf.cast(reduced["logits"], tf.float64)
        if self._is_multi_label:
            margins = tf.reduce_min(tf.abs(2 * tf.sigmoid(logits) - 1), 1)
        else:
            first, second = tf.unstack(tf.math.top_k(tf.nn.softmax(logits), 2).values, axis=1)
            margins = first - second
        return {"margin": margins, "vector": reduced["vector"]}

    def show(self, answer: Mapping[str, Any]) -> dict[str, Any]:
        return {"margin": answer["margin"], "vector": np.array(answer["vector"], np.float32)}


class MultiLabelPipeline(ClassifyPipeline):
    """A text gets each label whose probability reaches that label's threshold."""

    unshown = ("all_labels",)

    def __init__(self, labels: Sequence[str], pair: bool, thresholds: Sequence[float]) -> None:
        super().__init__(labels, pair)
        self._thresholds = list(thresholds)
        self.details = {**self.details, "multi_label": True, "thresholds": self._thresholds}

    def decode(self, reduced: tf.Tensor, items: tf.Tensor, count: tf.Tensor | int) -> Tensors:
        """Each text's `count` labels, the likeliest first, are padded with '' to the number of all labels."""
        probabilities = tf.sigmoid(tf.cast(reduced, tf.float64))
        labels = tf.constant(self._labels)
        given = probabilities >= tf.constant(self._thresholds, tf.float64)
        ranked = tf.math.top_k(tf.where(given, probabilities, -1), len(self._labels))
        return {
            "labels": tf.where(ranked.values >= 0, tf.gather(labels, ranked.indices), ""),
            "count": tf.reduce_sum(tf.cast(given, tf.int32), 1),
            "probabilities": probabilities,
            "all_labels": tf.tile(labels[None], [count, 1]),
        }

    def show(self, answer: Mapping[str, Any]) -> dict[str, Any]:
        probabilities = dict(zip(self._labels, answer["probabilities"], strict=True))
        return {"labels": answer["labels"][: answer["count"]], "probabilities": probabilities}
