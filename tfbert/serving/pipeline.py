"""The one path from texts to answers. Preparing, scoring, `predict` and the SavedModel all run its steps."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tfbert.serving.chunks import Tensors
from tfbert.serving.texts import Strings, Texts
from tfbert.text.framing import clip_pair, frame


class Pipeline:
    """A task's way from texts to answers. A subclass writes `decode`, and any other step that it does otherwise.

    An item is a text or a pair, and a row is a sequence for the model. All steps but `show` and `count` are
    TensorFlow ops. An answer's tensors have a row for each item, as a server's batching and its REST API need.
    """

    task: str = "custom"  # What an export says that it does.
    inputs: tuple[str, ...] = ("text",)
    details: Mapping[str, Any] = {}  # For clients: it is written to assets.extra/tfbert.json.
    unserved: tuple[str, ...] = ()  # Parts of an answer that the SavedModel leaves out.
    unshown: tuple[str, ...] = ()  # Parts that only the SavedModel has.
    extras: tuple[str, ...] = ()  # Parts that only a signature with the name of the `task` has.

    def frame(self, max_length: int, *texts: Texts) -> tuple[dict[str, tf.Tensor], tf.Tensor]:
        """At least one row for each item, in order, with its `item`; and for each item, whether it lost tokens."""
        template = texts[0].vocabulary.template
        whole = [text.ids for text in texts]
        room = template.room(max_length, pair=len(texts) > 1)
        kept = clip_pair(whole[0], whole[1], room) if len(texts) > 1 else [whole[0].clipped(room)]
        lengths = tf.add_n([ids.lengths for ids in whole])
        return frame(template, *kept) | {"item": tf.range(tf.size(lengths))}, lengths > room

    def forward(self, model: Any, rows: Tensors) -> tf.Tensor:
        return model(rows)

    def reduce(self, rows: Tensors, outputs: tf.Tensor) -> Any:
        """The little that `decode` needs of some rows and the model's outputs: a tensor, or a dict of them."""
        return outputs

    def decode(self, reduced: Any, items: tf.Tensor, count: tf.Tensor | int) -> Tensors:
        """The answers of `count` items. `items` says to which of them each row belongs."""
        raise NotImplementedError

    def quote(self, answers: Tensors, *texts: Strings) -> Tensors:
        """The answers with the parts of their texts that they point at."""
        return answers

    def show(self, answer: Mapping[str, Any]) -> dict[str, Any]:
        """One item's answer, in Python's own types, as `predict` prints it."""
        return {name: value for name, value in answer.items() if name != "rows"}

    def count(self, max_length: int, texts: int, found: Mapping[str, np.ndarray]) -> dict[str, int]:
        """What to tell the user of items of so many `texts`. `found` has each one's `truncated` and its `rows`."""
        return {
            "pairs" if texts > 1 else "texts": len(found["rows"]),
            f"clipped to {max_length} tokens": int(found["truncated"].sum()),
            "read in several windows": int((found["rows"] > 1).sum()),
        }

    def logits(self, model: Any, rows: Tensors) -> Tensors:
        """From token ids to what the model's class in transformers gives, under the same names."""
        return {"logits": model(rows)}

    def from_logits(self, logits: Tensors, rows: Tensors) -> Any:
        """What the model itself gives for some rows, from their `logits`."""
        return logits["logits"]


def by_item(answers: Tensors) -> list[dict[str, Any]]:
    """Each item's answer, in Python's own types."""
    as_text = np.vectorize(bytes.decode, otypes=[object])
    columns = ((as_text(x.numpy()) if x.dtype == tf.string else x.numpy()).tolist() for x in answers.values())
    return [dict(zip(answers, values, strict=True)) for values in zip(*columns, strict=True)]
