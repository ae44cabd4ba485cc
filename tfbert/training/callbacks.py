"""Keras callbacks that log, profile and schedule work between updates."""

import collections
import contextlib
import json
import mmap
import os
import re
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import keras
import numpy as np
import tensorflow as tf

from tfbert import files
from tfbert.console import Progress, log
from tfbert.optimizers import LAMB
from tfbert.run_folder import RunFolder
from tfbert.streams import Background
from tfbert.tf_internals import record_writer
from tfbert.training.keras_loop import StepCost


class StepCallback(keras.callbacks.Callback):
    """A callback that counts steps from the start of the run, not from the start of this `fit`."""

    def on_train_begin(self, logs: Any = None) -> None:
        self._step = int(self.model.steps_done.numpy())

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._step += 1
        self.after_step(self._step, logs)

    def after_step(self, step: int, logs: dict[str, Any]) -> None:
        raise NotImplementedError


def is_due(step: int, interval: int, last: int) -> bool:
    """Whether something that happens every `interval` steps (0 for never), and after the `last`, follows this step."""
    return step == last or bool(interval and step % interval == 0)


class Periodic(StepCallback):
    """Calls `action(step, logs)` every `interval` steps (0 for never), and after the `last`."""

    def __init__(self, interval: int, last: int, action: Callable[[int, dict[str, Any]], None]) -> None:
        super().__init__()
        self._interval = interval
        self._last = last
        self._action = action

    def after_step(self, step: int, logs: dict[str, Any]) -> None:
        if is_due(step, self._interval, self._last):
            self._action(step, logs)


class MetricsLog:
    """A run's metrics.jsonl and TensorBoard events. What they say of steps after `start` is dropped first."""

    def __init__(self, run: RunFolder, start: int) -> None:
        self._file = run.metrics.open("a+b")
        self._file.truncate(_end_of_step(self._file, start))
        # Not TensorBoard's EventFileWriter, whose thread would meet a full disk with a traceback.
        folder = run.tensorboard
        folder.mkdir(exist_ok=True)
        name = f"events.out.tfevents.{int(time.time())}.{len(list(folder.iterdir())):06d}"  # They are read in order.
        self._events = record_writer((folder / name).open("xb"))
        self._add_event(file_version="brain.Event:2")
        restart = tf.compat.v1.SessionLog(
            status=tf.compat.v1.SessionLog.START
        )  # TensorBoard forgets from this step on.
        self._add_event(step=start + 1, session_log=restart)
        self._writer = Background()  # A slow file server must not hold up a step.

    def write(self, step: int, metrics: Mapping[str, Any]) -> None:
        """Adds a line in the background. Its values are numbers, or dicts or lists of numbers."""
        self._writer.submit(lambda: self._write(step, metrics))

    def _write(self, step: int, metrics: Mapping[str, Any]) -> None:
        self._file.write(json.dumps({"step": step, **files.json_safe(metrics)}).encode() + b"\n")
        self._file.flush()
        values = [tf.compat.v1.Summary.Value(tag=tag, simple_value=value) for tag, value in _flatten(metrics)]
        self._add_event(step=step, summary=tf.compat.v1.Summary(value=values))

    def _add_event(self, **fields: Any) -> None:
        self._events.write(tf.compat.v1.Event(wall_time=time.time(), **fields).SerializeToString())
        self._events.flush()

    def sync(self) -> None:
        """Waits until all lines are on the disk."""
        self._writer.wait()
        os.fsync(self._file.fileno())

    def close(self) -> None:
        with self._file, contextlib.closing(self._events), contextlib.closing(self._writer):
            self._writer.wait()


def _end_of_step(file: BinaryIO, step: int) -> int:
    """Where the lines up to that step end. It is sought from the file's end, so a late step takes no longer."""
    if not os.fstat(file.fileno()).st_size:
        return 0
    with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        end = content.rfind(b"\n", 0) + 1
        while end:
            begin = content.rfind(b"\n", 0, end - 1) + 1
            with contextlib.suppress(ValueError):  # A line that a kill or a power cut has spoilt.
                if json.loads(content[begin:end])["step"] <= step:
                    break
            end = begin
        return end


def _flatten(metrics: Mapping[str, Any]) -> Iterator[tuple[str, float]]:
    for name, value in metrics.items():
        if isinstance(value, list):
            yield from ((f"{name}/{place}", number) for place, number in enumerate(value, 1))
        elif isinstance(value, Mapping):
            yield from ((f"{name}/{part}", number) for part, number in value.items())
        else:
            yield name, value


class Reporter(StepCallback):
    """Shows progress and writes metrics. A line holds its own step's values; only speed and times are averages.

    A step for which an earlier callback has put `eval_seconds` into the logs always gets a line.
    """

    def __init__(self, metrics: MetricsLog, progress: Progress, interval: int, last: int) -> None:
        super().__init__()
        self._metrics = metrics
        self._progress = progress
        self._interval = interval
        self._last = last
        self.tokens = 0  # Of this `fit`, as are the seconds.
        self.seconds = 0.0  # With compiling and saving, and without evaluating.
        self._at_last_line = (self.tokens, self.seconds)
        self._speed = ""
        self._costs: list[StepCost] = []  # Since the last line.

    def on_train_begin(self, logs: Any = None) -> None:
        super().on_train_begin(logs)
        self._clock = time.perf_counter()

    def after_step(self, step: int, logs: dict[str, Any]) -> None:
        is_first = not self.seconds
        now = time.perf_counter()
        self.seconds += now - self._clock - logs.get("eval_seconds", 0)
        self._clock = now
        self.tokens += int(logs["tokens"])
        self._costs.append(self.model.last_cost)
        if step % self._interval == 0 or step in (1, self._last) or "eval_seconds" in logs:
            self._write_line(step, logs)
        detail = f"step {step:,}/{self._last:,}  loss {logs['loss']:.3f}{self._speed}"
        self._progress.update(step, detail, force_line=is_first or step == self._last)

    def _write_line(self, step: int, logs: dict[str, Any]) -> None:
        tokens_then, seconds_then = self._at_last_line
        self._at_last_line = (self.tokens, self.seconds)
        seconds = self.seconds - seconds_then
        speed = (self.tokens - tokens_then) / seconds
        self._speed = f"  {speed:,.0f} tokens/s"
        counts = {name: int(logs[name]) for name in ("tokens", "sequences", "skipped")}
        line = {"loss": None, **logs, **counts, "tokens_per_second": speed, "time": time.time()}  # The loss leads.
        line |= {"workers": self.model.communicator.size, **self._take_costs(seconds)}
        self._metrics.write(step, line | trust_ratio_metrics(self.model.optimizer))

    def _take_costs(self, seconds: float) -> dict[str, float]:
        costs = self._costs
        self._costs = []
        means = dict(zip(StepCost._fields, np.mean(costs, axis=0).tolist(), strict=True))
        return {"step_seconds": seconds / len(costs), **means, "new_shapes": sum(cost.new_shapes for cost in costs)}


class Profiler(StepCallback):
    """Traces five steps for TensorBoard: after the tenth of this `fit`, or the last five of a shorter one."""

    def __init__(self, folder: Path, last: int) -> None:
        super().__init__()
        self._folder = folder
        self._last = last
        self._tracing = False

    def on_train_begin(self, logs: Any = None) -> None:
        super().on_train_begin(logs)
        self._from = max(min(self._step + 10, self._last - 5), self._step)
        self.after_step(self._step, {})

    def after_step(self, step: int, logs: dict[str, Any]) -> None:
        if step == self._from:
            tf.profiler.experimental.start(str(self._folder))
            self._tracing = True
        elif step == self._from + 5:
            self.close()

    def close(self) -> None:
        if self._tracing:
            self._tracing = False
            tf.profiler.experimental.stop()
            log.info(f"A trace of steps {self._from + 1} to {self._step} is in {self._folder}")


def trust_ratio_metrics(optimizer: keras.optimizers.Optimizer) -> dict[str, Any]:
    """LAMB's ratios before clipping, and the share of variables that were clipped: in this update, and in all."""
    ratios = optimizer.trust_ratios() if isinstance(optimizer, LAMB) else {}
    if not ratios:
        return {}
    by_layer = collections.defaultdict(list)
    for path, ratio in ratios.items():
        layer = re.search(r"layers?\.\d+|embeddings", path)
        by_layer[layer[0] if layer else "heads"].append(ratio.unclipped)
    values = [ratio.unclipped for ratio in ratios.values()]
    updates = max(int(optimizer.iterations.numpy()), 1)
    return {
        "trust_ratio_min": min(values),
        "trust_ratio_median": statistics.median(values),
        "trust_ratio_max": max(values),
        "trust_ratio_clipped": statistics.fmean(ratio.applied != ratio.unclipped for ratio in ratios.values()),
        "trust_ratio_clipped_so_far": statistics.fmean(ratio.times_clipped for ratio in ratios.values()) / updates,
        "trust_ratio_by_layer": {layer: statistics.median(found) for layer, found in by_layer.items()},
    }
