"""From texts to their entities."""

from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from tfbert.scoring.entities import CONTINUING, OPEN, split_tag
from tfbert.serving.chunks import Tensors
from tfbert.serving.pipeline import Pipeline
from tfbert.serving.texts import Strings, Texts
from tfbert.text.framing import Runs, Windows, frame
from tfbert.text.steps.flat import indices_of

_FIELDS = ("label", "start", "end", "text", "score")


class TagPipeline(Pipeline):
    """Spaces and signs part the words. Each is read at its first token, in the window with the most context.

    With `signs_apart` a text is tokenized as training data is, which has a space between any two words. With a
    `width`, results always have so many columns, and a text with more entities counts as truncated.
    """

    task = "tag"

    def __init__(self, tags: Sequence[str], overlap: int, signs_apart: bool = True, width: int | None = None) -> None:
        self._width = width
        self._tags, self._overlap, self._signs_apart = tags, overlap, signs_apart
        self.details = {"labels": list(tags), "overlap": overlap}

    def frame(self, max_length: int, *texts: Texts) -> tuple[dict[str, tf.Tensor], tf.Tensor]:
        """`word_starts` and `word_ends` are a word's characters at the token where it is read, and 0 elsewhere."""
        [text] = texts
        template, (ids, *offsets_and_words) = text.vocabulary.template, text.spans(self._signs_apart)
        windows = Windows.over(ids.lengths, template.room(max_length), self._overlap)
        rows = frame(template, windows.of(ids)) | {"item": windows.run}
        for name, offsets in zip(("word_starts", "word_ends"), word_offsets(*offsets_and_words), strict=True):
            share = offsets.part(windows.run, windows.share_start, windows.share_end - windows.share_start)
            start = template.first_start + windows.share_start - windows.start
            rows[name] = share.in_rows(start, tf.shape(rows["input_ids"])[1])
        return rows, tf.zeros_like(text.cut)

    def reduce(self, rows: Tensors, outputs: tf.Tensor) -> Tensors:
        probabilities = tf.nn.softmax(outputs)
        best = {"tag": tf.argmax(probabilities, -1, tf.int32), "score": tf.reduce_max(probabilities, -1)}
        return best | {name: values for name, values in rows.items() if name.startswith("word_")}

    def decode(self, reduced: Tensors, items: tf.Tensor, count: tf.Tensor | int) -> Tensors:
        """Each text's `count` entities, in results of shape [texts, most entities] that are padded with '' and 0."""
        read = tf.where(reduced["word_ends"] > 0)
        words = {name: tf.gather_nd(values, read) for name, values in reduced.items()}
        owners = tf.gather(items, read[:, 0])
        begins, inside = self._group(words["tag"], owners)
        members, firsts = indices_of(inside), indices_of(begins)
        entity = tf.gather(tf.cumsum(tf.cast(begins, tf.int32)), members) - 1
        entities = {
            "label": tf.gather([split_tag(tag)[1] for tag in self._tags], tf.gather(words["tag"], firsts)),
            "start": tf.gather(words["word_starts"], firsts),
            "end": tf.math.segment_max(tf.gather(words["word_ends"], members), entity),
            "score": tf.math.segment_mean(tf.gather(words["score"], members), entity),
        }
        counts = tf.math.unsorted_segment_sum(tf.ones_like(firsts), tf.gather(owners, firsts), count)
        # At least one column: a client's tools may trip on a tensor without elements.
        shape = [count, self._width or tf.maximum(tf.reduce_max(counts), 1)]
        fitting = {"count": tf.minimum(counts, self._width), "truncated": counts > self._width} if self._width else {}
        return {"count": counts, **fitting} | {
            name: tf.RaggedTensor.from_row_lengths(values, counts, validate=False).to_tensor(shape=shape)
            for name, values in entities.items()
        }

    def _group(self, tags: tf.Tensor, owners: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """For each word, whether it begins an entity and whether it is in one, as `find_entities` reads gold tags."""
        places, labels = zip(*map(split_tag, self._tags), strict=True)
        numbers = {label: number for number, label in enumerate(labels)}
        label = tf.gather([numbers[name] for name in labels], tags)
        left_open = tf.where(tf.gather([place in OPEN for place in places], tags), label, -1)
        continues = tf.gather([place in CONTINUING for place in places], tags)
        continues &= (label == _previous(left_open)) & (owners == _previous(owners))
        inside = tf.gather([tag != "O" for tag in self._tags], tags)
        return inside & ~continues, inside

    def quote(self, answers: Tensors, *texts: Strings) -> Tensors:
        return {**answers, "text": texts[0].substrings(answers["start"], answers["end"])}

    def show(self, answer: Mapping[str, Any]) -> dict[str, Any]:
        return {"entities": [{name: answer[name][index] for name in _FIELDS} for index in range(answer["count"])]}


def word_offsets(starts: Runs, ends: Runs, begins_word: Runs) -> tuple[Runs, Runs]:
    """For a token that begins a word, that word's first character and the one after its last. For others, 0."""
    word = tf.cumsum(begins := begins_word.values)
    word_ends = tf.gather(tf.math.segment_max(ends.values, word), word)
    return starts._replace(values=starts.values * begins), ends._replace(values=word_ends * begins)


def _previous(values: tf.Tensor) -> tf.Tensor:
    return tf.pad(values, [[1, 0]], constant_values=-1)[:-1]
