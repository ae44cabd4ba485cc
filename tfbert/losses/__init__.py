"""The losses that `--loss` can name. To add one, put a file beside this one that ends in `LOSS = Loss(...)`.

Its file's name is its name. It gives a loss for each example, and the trainer takes the mean over the whole batch, so
it is the same on any layout. Held-out scores always use the task's usual loss, so that runs can be compared.
"""

import dataclasses
import enum
import importlib
import pkgutil
from collections.abc import Callable

import tensorflow as tf

from tfbert.errors import UserError, suggestion

__all__ = ["Loss", "Target"]


class Target(enum.Enum):
    """What a loss learns from. That decides the arguments of its function, all of whose floats are float32."""

    # (labels [...] as class numbers, logits [..., classes]) -> losses [...], for texts or for tokens
    CLASS = "one class for each text or word"
    # (labels [rows, classes] as 0.0 or 1.0, logits [rows, classes]) -> losses [rows]
    CLASSES = "several labels for each text"
    # (labels [rows], values [rows]) -> losses [rows]
    SCORE = "a score for each text"
    # (labels [lists, width] from 0 to 1, logits [lists, width], which are very low where a list is shorter) -> [lists]
    LISTS = "a list of documents for each query"
    # These two compare the texts of a whole batch, and give one number. `contrastive.py` explains the arguments.
    PAIRS = "pairs that belong together"
    SCORED_PAIRS = "pairs with scores"


@dataclasses.dataclass(frozen=True)
class Loss:
    target: Target
    function: Callable[..., tf.Tensor]
    is_sum_of_rows: bool = True  # For pairs: whether it can be taken a few rows at a time, which bounds its memory.


_USUAL = {
    Target.CLASS: "cross_entropy",
    Target.CLASSES: "binary_cross_entropy",
    Target.SCORE: "squared_error",
    Target.PAIRS: "contrastive",
    Target.SCORED_PAIRS: "cosent",
}


def all_losses() -> dict[str, Loss]:
    names = (found.name for found in pkgutil.iter_modules(__path__))
    modules = {name: importlib.import_module(f"{__name__}.{name}") for name in names}
    return {name: module.LOSS for name, module in modules.items() if hasattr(module, "LOSS")}


def find_loss(target: Target, name: str | None = None, other: Target | None = None) -> Loss:
    """The loss of that name, which may also be for an `other` target. Without a name, the target's usual loss."""
    losses = all_losses()
    fitting = [known for known, loss in losses.items() if loss.target in (target, other)]
    name = name or _USUAL[target]
    if name not in fitting:
        problem = f"is for {losses[name].target.value}" if name in losses else "is no file in tfbert/losses/"
        raise UserError(
            f"--loss {name} {problem}. The data has {(other or target).value}, which takes {' or '.join(fitting)}."
            + suggestion(name, fitting)
        )
    return losses[name]
