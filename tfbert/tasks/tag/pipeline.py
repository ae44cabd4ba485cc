"""From texts to their entities."""

import enum
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from tfbert.scoring.entities import CONTINUING, OPEN, split_tag
from tfbert.serving.chunks import Tensors
from tfbert.serving.pipeline import Pipeline
from tfbert.serving.texts import Strings, Texts
from tfbert.text.framing import Runs, Windows, frame
from tfbert.text.steps.flat import indices_of, iota

_FIELDS = ("label", "start", "end", "text", "score")


class Unit(enum.StrEnum):
    """The tokens whose tags count. transformers calls the first two the aggregation strategies `simple` and `first`."""

    TOKEN = "token"
    WORD = "word"  # At its first token. Spaces and signs part words.
    SPACED_WORD = "spaced word"  # The same, in a text that is tokenized as if spaces stood around its signs.


class TagPipeline(Pipeline):
    """From texts to entities. Each unit is read in the window where it has the most context.

    With a `width`, results always have so many columns, and a text with more entities counts as truncated.
    """

    task = "tag"

    def __init__(self, tags: Sequence[str], overlap: int, unit: Unit = Unit.WORD, width: int | None = None) -> None:
        self._tags = tags
        self._overlap = overlap
        self._unit = unit
        self._width = width
        self.details = {"labels": list(tags), "overlap": overlap, "unit": unit.value}

    def frame(self, max_length: int, *texts: Texts) -> tuple[dict[str, tf.Tensor], tf.Tensor]:
        """A row for each window of a text.

        A token is `in_share` in just one window. There `word_is_unit` marks it if it is read.

        `word_starts` and `word_ends` are the characters of its unit. They are 0 for a space and for all other tokens.
        """
        [text] = texts
        template = text.vocabulary.template
        ids, starts, ends, is_unit = text.spans(self._unit is Unit.SPACED_WORD)
        everywhere = ids._replace(values=tf.ones_like(ids.values))
        if self._unit is Unit.TOKEN:
            is_unit = everywhere
        else:
            starts, ends = word_offsets(starts, ends, is_unit)
        windows = Windows.over(ids.lengths, template.room(max_length), self._overlap)
        rows = frame(template, windows.of(ids)) | {"item": windows.run}
        features = {"word_starts": starts, "word_ends": ends, "word_is_unit": is_unit, "in_share": everywhere}
        for name, runs in features.items():
            share = runs.part(windows.run, windows.share_start, windows.share_end - windows.share_start)
            start = template.first_start + windows.share_start - windows.start
            rows[name] = share.in_rows(start, tf.shape(rows["input_ids"])[1])
        return rows, tf.zeros_like(text.cut)

    def reduce(self, rows: Tensors, outputs: tf.Tensor) -> Tensors:
        probabilities = tf.nn.softmax(outputs)
        best = {"tag": tf.argmax(probabilities, -1, tf.int32), "score": tf.reduce_max(probabilities, -1)}
        return best | {name: values for name, values in rows.items() if name.startswith("word_")}

    def decode(self, reduced: Tensors, items: tf.Tensor, count: tf.Tensor | int) -> Tensors:
        """Each text's `count` entities, in results of shape [texts, most entities] that are padded with '' and 0."""
        read = tf.where(reduced["word_is_unit"] > 0)
        units = {name: tf.gather_nd(values, read) for name, values in reduced.items()}
        entities = self._entities(units, tf.gather(items, read[:, 0]))
        owners = entities.pop("owner")
        counts = tf.math.unsorted_segment_sum(tf.ones_like(owners), owners, count)
        # At least one column: a client's tools may trip on a tensor without elements.
        shape = [count, self._width or tf.maximum(tf.reduce_max(counts), 1)]
        fitting = {"count": tf.minimum(counts, self._width), "truncated": counts > self._width} if self._width else {}
        return {"count": counts, **fitting} | {
            name: tf.RaggedTensor.from_row_lengths(values, counts, validate=False).to_tensor(shape=shape)
            for name, values in entities.items()
        }

    def _entities(self, units: Tensors, owners: tf.Tensor) -> dict[str, tf.Tensor]:
        """The entities of all texts, in order.

        None is only spaces, and none comes twice, as a character's bytes might.
        """
        begins, inside = self._group(units["tag"], owners)
        members = indices_of(inside)
        firsts = indices_of(begins)
        entity = tf.gather(tf.cumsum(tf.cast(begins, tf.int32)), members) - 1
        labels = [split_tag(tag)[1] for tag in self._tags]
        starts = tf.where(units["word_ends"] > 0, units["word_starts"], tf.int32.max)
        found = {
            "owner": tf.gather(owners, firsts),
            "label": tf.gather([labels.index(label) for label in labels], tf.gather(units["tag"], firsts)),
            "start": tf.math.segment_min(tf.gather(starts, members), entity),
            "end": tf.math.segment_max(tf.gather(units["word_ends"], members), entity),
        }
        _, which = tf.unique(tf.strings.reduce_join(tf.as_string(tf.stack([*found.values()])), 0, separator=" "))
        is_first = tf.gather(tf.math.unsorted_segment_min(iota(which), which, tf.size(which)), which) == iota(which)
        found["label"] = tf.gather(labels, found["label"])
        found["score"] = tf.math.segment_mean(tf.gather(units["score"], members), entity)
        kept = indices_of(is_first & (found["end"] > 0))
        return {name: tf.gather(values, kept) for name, values in found.items()}

    def _group(self, tags: tf.Tensor, owners: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """For each unit, whether it begins an entity and whether it is in one, as `find_entities` reads gold tags."""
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
    begins = begins_word.values
    word = tf.cumsum(begins)
    word_ends = tf.gather(tf.math.segment_max(ends.values, word), word)
    return starts._replace(values=starts.values * begins), ends._replace(values=word_ends * begins)


def _previous(values: tf.Tensor) -> tf.Tensor:
    return tf.pad(values, [[1, 0]], constant_values=-1)[:-1]
