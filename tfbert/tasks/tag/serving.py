"""From texts to their entities, in a graph."""

from collections.abc import Sequence

import tensorflow as tf

from tfbert.config import ExportSettings
from tfbert.scoring.entities import CONTINUING, OPEN, split_tag
from tfbert.serving import Served
from tfbert.serving.rows import Tensors, Windows, framed, in_chunks, spread
from tfbert.serving.texts import Texts
from tfbert.text.words import indices_of
from tfbert.training import Objective


class ServedTagger(Served):
    task = "tag"

    def __init__(
        self, model: Objective, max_length: int, settings: ExportSettings, tags: Sequence[str], overlap: int
    ) -> None:
        super().__init__(model, max_length, settings)
        self._tags, self._overlap = tags, overlap
        self.details = {"labels": list(tags), "overlap": overlap}

    def answer(self, *texts: Texts) -> Tensors:
        """Each text's `count` entities, in results of shape [texts, most entities] that are padded with '' and 0."""
        [text] = texts
        ids, starts, ends = text.ids_and_offsets()
        windows = Windows.over(ids.lengths, self.max_length - 2, self._overlap)
        rows = framed(text.vocabulary, ids.part(windows.run, windows.start, windows.length))
        width = tf.shape(rows["input_ids"])[1:]
        found = in_chunks(self._best_tags, rows, {"tag": tf.zeros(width, tf.int32), "score": tf.zeros(width)})

        # A word is read at its first piece, in the window that gives it the most context.
        firsts = indices_of(~tf.gather(text.vocabulary.continues_word, ids.values))
        lasts = tf.concat([firsts, [tf.size(ids.values)]], 0)[1:] - 1
        owners, places = (tf.gather(values, firsts) for values in spread(ids.lengths))
        window = windows.best_for(owners, places)
        read = tf.stack([window, places - tf.gather(windows.start, window) + 1], 1)
        tags, scores = tf.gather_nd(found["tag"], read), tf.gather_nd(found["score"], read)

        begins, inside = self._group(tags, owners)
        members, first_words = indices_of(inside), indices_of(begins)
        entity = tf.gather(tf.cumsum(tf.cast(begins, tf.int32)), members) - 1
        owner = tf.gather(owners, first_words)
        start = tf.gather(starts, tf.gather(firsts, first_words))
        end = tf.gather(ends, tf.gather(lasts, tf.math.segment_max(members, entity)))
        entities = {
            "label": tf.gather([split_tag(tag)[1] for tag in self._tags], tf.gather(tags, first_words)),
            "start": start,
            "end": end,
            "text": text.substrings(owner, start, end),
            "score": tf.math.segment_mean(tf.gather(scores, members), entity),
        }
        count = tf.math.unsorted_segment_sum(tf.ones_like(owner), owner, tf.size(ids.lengths))
        # At least one column: a client's tools may trip on a tensor without elements.
        shape = [tf.size(count), tf.maximum(tf.reduce_max(count), 1)]
        return {"count": count} | {
            name: tf.RaggedTensor.from_row_lengths(values, count, validate=False).to_tensor(shape=shape)
            for name, values in entities.items()
        }

    def logits(self, rows: Tensors) -> Tensors:
        return {"logits": self.model(rows)}

    def _best_tags(self, rows: Tensors) -> Tensors:
        probabilities = tf.nn.softmax(self.model(rows))
        return {"tag": tf.argmax(probabilities, -1, tf.int32), "score": tf.reduce_max(probabilities, -1)}

    def _group(self, tags: tf.Tensor, owners: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """For each word, whether it begins an entity and whether it is in one, as `find_entities` reads tags."""
        places, labels = zip(*map(split_tag, self._tags), strict=True)
        numbers = {label: number for number, label in enumerate(labels)}
        label = tf.gather([numbers[name] for name in labels], tags)
        left_open = tf.where(tf.gather([place in OPEN for place in places], tags), label, -1)
        continues = tf.gather([place in CONTINUING for place in places], tags)
        continues &= (label == _previous(left_open)) & (owners == _previous(owners))
        inside = tf.gather([tag != "O" for tag in self._tags], tags)
        return inside & ~continues, inside


def _previous(values: tf.Tensor) -> tf.Tensor:
    return tf.pad(values, [[1, 0]], constant_values=-1)[:-1]
