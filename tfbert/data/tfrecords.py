"""Reads the TFRecords of Google's create_pretraining_data.py, and of Model Garden's, as checked arrays."""

import contextlib
import gzip
import io
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
import tensorflow as tf

from tfbert.errors import UserError
from tfbert.text import Vocabulary

_GROUP = 1024
_REQUIRED = ("input_ids", "input_mask", "segment_ids", "masked_lm_positions", "masked_lm_ids", "masked_lm_weights")
_OTHER_NAMES = {"input_ids": "input_word_ids", "segment_ids": "input_type_ids"}
_FEATURES = {
    name: tf.io.RaggedFeature(tf.float32 if name == "masked_lm_weights" else tf.int64)
    for name in (*_REQUIRED, *_OTHER_NAMES.values(), "next_sentence_labels")
}


class Records(NamedTuple):
    """Checked pre-training records. The first three fields are [records, width], and the others [records]."""

    tokens: np.ndarray  # As they were before masking.
    shown: np.ndarray  # As the model sees them.
    predicted: np.ndarray
    lengths: np.ndarray  # With [CLS] and each [SEP].
    first: np.ndarray  # The length of segment 0, with [CLS] and its [SEP].
    is_random: np.ndarray  # The next-sentence label; -1 where there is none.


def _opened(source: Path | bytes) -> BinaryIO:
    """A file, or its first bytes."""
    return io.BytesIO(source) if isinstance(source, bytes) else source.open("rb")


def tfrecord_compression(source: Path | bytes) -> str | None:
    """TensorFlow's name for a TFRecord file's compression, "" or "GZIP"; None for any other file.

    Such a file has no magic number, but it begins with a length and the checksum of that length.
    """
    from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import masked_crc32c

    for compression in ("", "GZIP"):
        with contextlib.suppress(gzip.BadGzipFile, EOFError, zlib.error), _opened(source) as file:
            start = (gzip.GzipFile(fileobj=file) if compression else file).read(12)
            if len(start) == 12 and masked_crc32c(start[:8]) == int.from_bytes(start[8:], "little"):
                return compression
    return None


def is_empty(source: Path | bytes) -> bool:
    """Whether a file holds nothing, compressed or not."""
    with contextlib.suppress(gzip.BadGzipFile, EOFError, zlib.error), _opened(source) as file:
        return not gzip.GzipFile(fileobj=file).read(1)
    return False


def read_records(path: Path, vocabulary: Vocabulary) -> Iterator[Records]:
    """Reads a file's records in groups. A record that BERT could not train on is refused by its number."""
    if is_empty(path):
        return
    compression = tfrecord_compression(path)
    if compression:
        _check_gzip(path)
    # Not a tf.data.TFRecordDataset, whose batches would hide which record is damaged.
    done = 0
    group: list[bytes] = []
    try:
        for record in tf.compat.v1.io.tf_record_iterator(str(path), compression):
            group.append(record)
            if len(group) == _GROUP:
                yield _Group(path, done, group).checked(vocabulary)
                done += _GROUP
                group = []
    except tf.errors.OpError as error:
        raise UserError(f"{path}, record {done + len(group) + 1}: damaged or cut off ({error.message}).") from error
    if group:
        yield _Group(path, done, group).checked(vocabulary)


def _check_gzip(path: Path) -> None:
    """Refuses a compressed file that was cut off. TensorFlow's reader can take the cut for the file's end."""
    try:
        with gzip.open(path) as file:
            while file.read(2**20):
                pass
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UserError(f"{path} is damaged or cut off ({error}).") from error


class _Group:
    """Parsed records of a file, of which so many come `before` these."""

    def __init__(self, path: Path, before: int, records: list[bytes]) -> None:
        self._path = path
        self._before = before
        try:
            parsed = tf.io.parse_example(records, _FEATURES)
        except tf.errors.InvalidArgumentError:
            parses = [_parses(record) for record in records]
            self._require(parses, "not a tf.train.Example of integers, with float masked_lm_weights.")
            raise
        for name, other in _OTHER_NAMES.items():
            parsed[name] = tf.concat([parsed[name], parsed[other]], 1)  # A record has one or the other.
        self._sizes = {name: values.row_lengths().numpy() for name, values in parsed.items()}
        self._values = {name: values.to_tensor().numpy() for name, values in parsed.items()}

    def checked(self, vocabulary: Vocabulary) -> Records:
        self._check_sizes()
        shown, mask, segments, positions, labels, weights = (self._values[name] for name in _REQUIRED)
        lengths = mask.sum(1)
        first = (mask * (segments == 0)).sum(1)
        place = np.arange(mask.shape[1])
        real = place < lengths[:, None]
        self._require((mask == real).all(1) & (lengths > 1), "input_mask must be two or more ones, and then zeros.")
        self._require((segments == (place >= first[:, None])) | ~real, "segment_ids must be zeros, and then ones.")
        self._require((weights == 0) | (weights == 1), "masked_lm_weights must be 0 or 1.")
        inside = (positions >= 0) & (positions < lengths[:, None])
        self._require(inside | (weights == 0), "one of masked_lm_positions lies outside the sequence.")

        row, slot = np.nonzero(weights)
        tokens = shown.copy()
        tokens[row, positions[row, slot]] = labels[row, slot]
        predicted = np.zeros_like(real)
        predicted[row, positions[row, slot]] = True
        remedy = "Give the vocabulary with which the records were made."
        for ids in (shown, tokens):
            known = (ids >= 0) & (ids < len(vocabulary))
            self._require(known | ~real, f"an id is not among the vocabulary's {len(vocabulary):,}. {remedy}")
        ends = np.take_along_axis(tokens, np.stack([first, lengths], 1) - 1, 1)
        opening = vocabulary.template.before[0]
        closing = vocabulary.template.after[0]
        self._require(
            (tokens[:, :1] == opening) & (ends == closing) & (first[:, None] > 1),
            f"it must start with {vocabulary.tokens[opening]} ({opening}) and end each segment with "
            f"{vocabulary.tokens[closing]} ({closing}). {remedy}",
        )
        count = self._sizes["next_sentence_labels"]
        label = self._values["next_sentence_labels"].sum(1)
        self._require((count <= 1) & np.isin(label, (0, 1)), "next_sentence_labels must be one 0 or one 1.")
        return Records(tokens, shown, predicted, lengths, first, np.where(count, label, -1))

    def _check_sizes(self) -> None:
        for name in _REQUIRED:
            either = " or ".join(filter(None, (name, _OTHER_NAMES.get(name))))
            self._require(self._sizes[name] > 0, f"it has no {either}, so it is not a BERT pre-training record.")
        for names in (_REQUIRED[:3], _REQUIRED[3:]):
            sizes = np.stack([self._sizes[name] for name in names], 1)
            self._require(sizes == sizes[:, :1], f"{', '.join(names)} differ in length.")

    def _require(self, sound: np.ndarray | list[bool], problem: str) -> None:
        """Refuses the first record that is not `sound`, which has a value or a row of them for each."""
        bad = np.nonzero(np.logical_not(sound))[0]
        if len(bad):
            raise UserError(f"{self._path}, record {self._before + bad[0] + 1}: {problem}")


def _parses(record: bytes) -> bool:
    try:
        tf.io.parse_example([record], _FEATURES)
    except tf.errors.InvalidArgumentError:
        return False
    return True
