"""Pre-train, fine-tune and serve BERT with Keras 3, TensorFlow and Horovod.

The public API is what `__all__` lists here, and in each of the modules that it names.
"""

import importlib
from typing import TYPE_CHECKING, Any

from tfbert.version import __version__ as __version__

if TYPE_CHECKING:
    from tfbert import config, data, distributed, errors, losses, modeling, optimizers, tasks, text, training
    from tfbert.api.inspection import inspect
    from tfbert.api.model import Model, load
    from tfbert.api.search import mine, score_search, search
    from tfbert.api.serving import serve, sync
    from tfbert.api.training import finetune, pretrain
    from tfbert.errors import UserError
    from tfbert.run.train import train

__all__ = ["Model", "UserError", "finetune", "inspect", "load", "mine", "pretrain", "serve", "sync", "train"]
__all__ += ["score_search", "search"]
__all__ += ["config", "data", "distributed", "errors", "losses", "modeling", "optimizers", "tasks", "text", "training"]
_HOMES = {"Model": "api.model", "load": "api.model", "finetune": "api.training", "pretrain": "api.training"}
_HOMES |= {"UserError": "errors", "inspect": "api.inspection", "train": "run.train"}
_HOMES |= {"mine": "api.search", "search": "api.search", "score_search": "api.search"}
_HOMES |= {"serve": "api.serving", "sync": "api.serving"}


def __getattr__(name: str) -> Any:
    # Loaded on first use: importing TensorFlow takes seconds, and `tfbert --help` must not wait for it.
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    if name in __all__:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
