"""Checkpoints: each is written whole and published by one rename, and only then are older ones pruned."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import keras
import safetensors
import tensorflow as tf

from tfbert import files, resources
from tfbert.console import log
from tfbert.data import Cursor
from tfbert.errors import UserError
from tfbert.modeling import weights
from tfbert.modeling.folder import WEIGHTS
from tfbert.modeling.weights import Safetensors
from tfbert.run_folder import CHECKPOINT_INDEX, CHECKPOINT_VERSION, checkpoint_folders, sound_index
from tfbert.streams import Background
from tfbert.training.trainer import Trainer

_LOWER = 1 - 1e-4  # A smaller difference in loss may be rounding, which depends on the workers.


class BestScore(NamedTuple):
    """Which evaluation has been the best so far, for keeping its model and for stopping early."""

    best_step: int = 0  # 0 before the first evaluation.
    best_score: float | None = None
    evaluations_since: int = 0  # Since the score last improved.
    best_loss: float | None = None  # The held-out loss at that step.
    gain: float = 0.0  # Over the best score before it.

    def after(self, step: int, metric: str, score: float, loss: float | None = None) -> "BestScore":
        """Takes in an evaluation. A loss should be low and any other score high. A tie goes to the lower `loss`."""
        sign = -1 if metric.endswith("loss") else 1
        gain = 0.0 if self.best_score is None else sign * (score - self.best_score)
        loss = loss if loss is not None and math.isfinite(loss) else None
        if math.isfinite(score) and (self.best_score is None or gain > 0):
            return BestScore(step, score, 0, loss, gain)
        wins_tie = gain == 0 and loss is not None and self.best_loss is not None and loss < _LOWER * self.best_loss
        best = self._replace(best_step=step, best_loss=loss) if wins_tie else self
        return best._replace(evaluations_since=self.evaluations_since + 1)

    def has_run_out_of(self, patience: int | None) -> bool:
        return patience is not None and self.evaluations_since >= patience


FORMAT_VERSION = CHECKPOINT_VERSION
_STATE = "trainer.safetensors"
Snapshot = dict[str, dict[str, tf.Tensor]]  # The tensors of each file.


class Position(NamedTuple):
    """How far a run has come."""

    step: int = 0
    cursor: Cursor | None = None
    best: BestScore = BestScore()
    losses: Sequence[float] = ()  # The first and the latest, by which divergence is told.

    def as_json(self) -> dict[str, Any]:
        cursor = self.cursor and self.cursor._asdict()
        return {"step": self.step, "cursor": cursor, "standing": self.best._asdict(), "losses": list(self.losses)}


def _size(tensors: dict[str, tf.Tensor]) -> int:
    """In bytes."""
    return sum(4 * tensor.shape.num_elements() for tensor in tensors.values())


def _read_index(folder: Path) -> dict[str, Any]:
    """The content of a checkpoint's index, or nothing if that is damaged."""
    try:
        return files.read_json(folder / CHECKPOINT_INDEX)
    except UserError:
        return {}


class Checkpoints:
    """The checkpoints of one run. Rank 0 alone uses them; `Trainer.fit` passes what it restored on to the others.

    Args:
        folder: Holds a folder for each checkpoint.
        trainer: A compiled trainer.
        describe: Writes all of a model folder but its weights, so that every checkpoint is one too.
        keep: How many stay.
        pinned: A step whose checkpoint stays as well.
        on_saved: Is called on the writer's thread, once older ones are pruned.
    """

    def __init__(
        self,
        folder: Path,
        trainer: Trainer,
        describe: Callable[[Path], None],
        keep: int,
        pinned: int | None = None,
        on_saved: Callable[[], None] = lambda: None,
    ) -> None:
        self._folder = folder
        self._trainer = trainer
        self._describe = describe
        self._keep = keep
        self.pinned = pinned
        self.writer = Background()
        self._on_saved = on_saved

    def save(self, position: Position) -> None:
        """Takes a snapshot of the trainer, and leaves the writing to the `writer` unless memory is short."""
        self.writer.wait()  # One snapshot at a time.
        snapshot = self._snapshot()
        # The next update would copy every variable. Dying of that, a run would do so again after each restart.
        if resources.free_memory() < 2 * sum(map(_size, snapshot.values())):
            self._write(position, snapshot)
        else:
            self.writer.submit(lambda: self._write(position, snapshot))

    def rehearse(self, folder: Path) -> None:
        """Writes a checkpoint and a model's weights elsewhere, with room for the tensors in place of their values."""
        self._describe(folder)
        snapshot = self._snapshot()
        for name, tensors in [*snapshot.items(), (f"final-{WEIGHTS}", snapshot[WEIGHTS])]:
            weights.write_tensors(folder / name, {})
            files.reserve(folder / name, _size(tensors))

    def _snapshot(self) -> Snapshot:
        with tf.device("CPU:0"):  # There it copies nothing until a variable changes.
            state = {name: tf.identity(variable.value) for name, variable in self._state().items()}
            return {WEIGHTS: weights.stored_values(self._trainer.objective), _STATE: state}

    def _write(self, position: Position, snapshot: Snapshot) -> None:
        with files.publishing(self._path(position.step)) as partial:
            self._describe(partial)
            started = {}
            for name in (_STATE, WEIGHTS):  # The larger one's checksum is worked out while the other is written.
                weights.write_tensors(partial / name, snapshot.pop(name))
                started[name] = files.start_digest(partial / name)
            index = {"format_version": FORMAT_VERSION, **position.as_json()}
            digests = {name: digest.result() for name, digest in started.items()}
            files.write_json(partial / CHECKPOINT_INDEX, index | {"sha256": digests, "checksum": files.digest(index)})
        self._prune()
        self._on_saved()

    def _prune(self) -> None:
        folders = checkpoint_folders(self._folder)
        kept = folders[-self._keep :]
        if self.pinned:
            kept.append(self._path(self.pinned))
        # A run that resumes from any of them may want to end with what was its best model then.
        kept += [self._path(_read_index(folder).get("standing", {}).get("best_step", 0)) for folder in kept]
        for old in set(folders).difference(kept):
            files.discard(old)

    def load(self, step: int) -> bool:
        """Loads the checkpoint of a step. It returns False, with nothing loaded, if that is damaged or missing."""
        return self._load(self._path(step)) is not None

    def is_sound(self, step: int) -> bool:
        return sound_index(self._path(step)) is not None

    def _path(self, step: int) -> Path:
        return self._folder / f"step-{step:08d}"

    def restore(self) -> Position:
        """Loads the newest sound checkpoint. If there has been none, the position is the run's start."""
        files.remove_partials(self._folder, "step-*")
        damaged: list[Path] = []
        for folder in reversed(checkpoint_folders(self._folder)):
            position = self._load(folder)
            if position is None:
                damaged.append(folder)
                continue
            for path in damaged:  # Out of the way of pruning, which would keep it in place of a sound one.
                log.warning(f"{path} is damaged; going on from {folder.name}.")
                files.discard(path)
            return position
        if damaged:
            raise UserError(f"Every checkpoint in {self._folder} is damaged. Delete that folder to start over.")
        return Position()

    def _load(self, folder: Path) -> Position | None:
        index = sound_index(folder)
        if not index:
            return None
        weights.load_weights(self._trainer.objective, Safetensors(folder / WEIGHTS))
        with safetensors.safe_open(folder / _STATE, "numpy") as file:
            for name, variable in self._state().items():
                variable.assign(file.get_tensor(name))
        best = BestScore(**index.get("standing", {}))
        return Position(index["step"], Cursor(**index["cursor"]), best, index.get("losses", ()))

    def _state(self) -> dict[str, keras.Variable]:
        """Everything but the model's weights, under names that do not depend on the order of variables."""
        trainer = self._trainer
        state = {"steps_done": trainer.steps_done}
        if trainer.loss_scale is not None:
            state |= {f"loss_scale/{variable.name}": variable for variable in trainer.loss_scale.weights}
        named = weights.named_weights(trainer.objective)
        state |= {f"unscaled/{name}": named[name] for name in weights.units_of(trainer.objective)}  # Without rounding.
        names = {id(variable): name for name, variable in named.items()}
        for variable in trainer.objective.trainable_weights:
            slots = trainer.optimizer.slots(variable)
            state |= {f"{slot}/{names[id(variable)]}": value for slot, value in slots.items()}
        return state | {"iterations": trainer.optimizer.iterations}
