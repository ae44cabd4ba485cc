"""Tries a job's ranks as they were launched: their collectives, their devices, and the any-layout promise."""

import dataclasses
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfbert import files, hashing, urls
from tfbert.config import BatchSettings, PretrainSettings
from tfbert.data import Buckets, Plan, make_dataset
from tfbert.data.examples import Features
from tfbert.distributed import Communicator, LocalCommunicator
from tfbert.distributed.devices import own_device, sharing
from tfbert.errors import UserError
from tfbert.modeling.families import preset_config
from tfbert.optimizers import LAMB
from tfbert.run import file_systems
from tfbert.run.file_systems import Finding
from tfbert.tasks.pretraining.examples import Masker
from tfbert.tasks.pretraining.model import PretrainingModel
from tfbert.text import Vocabulary
from tfbert.training import Trainer

_TOLERANCE = 1e-4
_COMPRESSED_TOLERANCE = 5e-3
_UPDATES = 3
_FLOATS = 2**24  # 64 MiB.


def self_test(
    ranks: Communicator, compressed: bool = False, output: str | None = None, cache: str | None = None
) -> Iterator[Finding]:
    """Checks that the ranks can train together.

    Every rank must go through all findings. Their statuses are the same on all.
    """
    tolerance = _COMPRESSED_TOLERANCE if compressed else _TOLERANCE
    yield _devices(ranks)
    yield _collectives(ranks, tolerance)
    yield _folder(ranks, file_systems.RUN, output or ".")
    yield _folder(ranks, file_systems.CACHE, urls.as_urls(str(files.cache_folder(cache))))
    yield _any_layout(ranks, tolerance)
    if ranks.size > 1:
        yield _bandwidth(ranks)


def _finding(sound: bool, subject: str, detail: str) -> Finding:
    return Finding("ok" if sound else "broken", subject, detail)


def _folder(ranks: Communicator, subject: str, name: str) -> Finding:
    if urls.is_url(name):
        return file_systems.probe_bucket(ranks, subject, name)
    try:
        return file_systems.probe(ranks, subject, Path(name).expanduser().absolute())
    except UserError as error:  # Runs need not go into the current folder.
        return Finding("missing" if name == "." else "broken", subject, str(error))


def _devices(ranks: Communicator) -> Finding:
    found = ranks.gather(own_device())
    if shared := sharing(found):
        return _finding(False, "Devices", f"{shared}.")
    on_gpus = any(device.gpu for device in found)
    if on_gpus and (without := [rank for rank, device in enumerate(found) if not device.gpu]):
        return _finding(
            False, "Devices", f"rank {without[0]}, on {found[without[0]].host}, has no GPU, and others have."
        )
    hosts = len({device.host for device in found})
    detail = f"{ranks.size} {ranks.name} rank(s) on {hosts} host(s), "
    detail += "each with a GPU of its own" if on_gpus else "on the CPU"
    return _finding(True, "Devices", detail + (f"; gradients travel by {ranks.transport}" if ranks.size > 1 else ""))


def _collectives(ranks: Communicator, tolerance: float) -> Finding:
    values = np.arange(1000, dtype=np.float32)
    variable = keras.Variable(np.full(7, ranks.rank + 1.0), dtype="float32")
    ranks.broadcast_variables([variable])
    [_, mean] = ranks.average([tf.zeros([1]), tf.constant(values * (ranks.rank + 1))])
    sound = {
        "broadcast": (variable.numpy() == 1).all(),
        "sum": int(ranks.total(tf.constant([2**40 + ranks.rank]))[0]) == sum(range(2**40, 2**40 + ranks.size)),
        "average": np.allclose(mean, values * (ranks.size + 1) / 2, rtol=tolerance, atol=0),
        "gather": ranks.gather("x" * ranks.rank) == ["x" * rank for rank in range(ranks.size)],
    }
    wrong = [
        f"{name} on rank {rank}" for rank, found in enumerate(ranks.gather(sound)) for name in found if not found[name]
    ]
    return _finding(not wrong, "Collectives", f"wrong {wrong[0]}." if wrong else f"{', '.join(sound)} are right")


def _any_layout(ranks: Communicator, tolerance: float) -> Finding:
    total = 4 * ranks.size + 1  # It does not divide evenly.
    tf.config.experimental.enable_tensor_float_32_execution(False)  # Its rounding would hide a small fault.
    alone, _ = _train(LocalCommunicator(), total, accumulate=1)
    spread, weights = _train(ranks, total, accumulate=2)
    error = np.max(ranks.gather(np.linalg.norm(spread - alone) / np.linalg.norm(alone)))
    identical = len(set(ranks.gather(weights))) == 1
    detail = (
        f"the gradient of {ranks.size} x 2 micro-batches is within {error:.1e} of one batch's (limit {tolerance:g}); "
    )
    detail += f"after {_UPDATES} updates the ranks' weights {'are identical' if identical else 'DIFFER'}"
    return _finding(error <= tolerance and identical, "Any layout", detail)


def _train(ranks: Communicator, total: int, accumulate: int) -> tuple[np.ndarray, bytes]:
    """The first raw gradient of a toy model with masking and dropout, and its weights after a few updates."""
    vocabulary = Vocabulary.made_up(55)
    examples = SyntheticExamples(total * _UPDATES, 16, vocabulary)
    buckets = Buckets.for_lengths(examples.histogram, BatchSettings(total_batch_size=total, batching="pad"), 16)
    dataset = make_dataset(examples, Plan(examples.lengths, buckets, seed=0), ranks, accumulate)
    shape: dict[str, Any] = {"hidden_size": 16, "num_hidden_layers": 1, "intermediate_size": 32}
    config = dataclasses.replace(preset_config("tiny", len(vocabulary)), **shape, initializer_range=0.1)
    trainer = Trainer(PretrainingModel(config), ranks, xla=bool(tf.config.get_visible_devices("GPU")))
    trainer.compile(LAMB(1e-2))
    with ranks.watching():
        gradients, _ = tf.function(trainer.compute_gradients, autograph=False)(next(iter(dataset)))
    if ranks.size > 1:
        trainer.fit(dataset, verbose=0)
    weights = b"".join(weight.tobytes() for weight in trainer.objective.get_weights())
    return np.concatenate([np.ravel(gradient) for gradient in gradients]), weights


def _bandwidth(ranks: Communicator) -> Finding:
    average = tf.function(lambda values: ranks.average([tf.zeros([1]), values])[1][0], autograph=False)
    values = tf.ones([_FLOATS])
    times = []
    for _ in range(6):
        ranks.gather(None)  # All start together.
        began = time.perf_counter()
        with ranks.watching():
            average(values).numpy()
        times.append(time.perf_counter() - began)
    seconds = max(ranks.gather(statistics.median(times[1:])))
    detail = f"{4 * _FLOATS / seconds / 1e9:.2f} GB/s: {_FLOATS >> 18} MiB of gradients in {seconds * 1e3:.0f} ms"
    return _finding(True, "Allreduce", detail)


class SyntheticExamples:
    """`tfbert.data.Examples` that need no file and no cache, and whose lengths go through 5 to `max_length` in turn."""

    def __init__(self, count: int, max_length: int, vocabulary: Vocabulary) -> None:
        self._max_length = max_length
        self._vocabulary = vocabulary
        self._mask = Masker(vocabulary, PretrainSettings(), seed=0)
        self.histogram = np.bincount(self.lengths(np.arange(count)))

    def lengths(self, ids: np.ndarray) -> np.ndarray:
        return (5 + ids % (self._max_length - 4)).astype(np.int32)

    def load(self, ids: np.ndarray, length: int, epoch: int) -> Features:
        place = np.arange(length)
        lengths = self.lengths(ids)[:, None]
        ordinary = np.setdiff1d(np.arange(len(self._vocabulary)), self._vocabulary.special_ids)
        tokens = ordinary[hashing.below(len(ordinary), hashing.Purpose.CUT, ids[:, None], place)]
        real = place < lengths
        return self._mask(np.where(real, tokens, self._vocabulary.pad_id).astype(np.int32), ids, epoch) | {
            "attention_mask": real.astype(np.int32),
            "token_type_ids": (real & (place > lengths // 2)).astype(np.int32),
            "next_sentence_labels": (ids % 2).astype(np.int32),
            "next_sentence_weights": np.ones(len(ids), np.float32),
        }
