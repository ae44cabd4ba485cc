"""`serve` and `sync`, which also take exports."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tfbert.api.calls import like_a_command
from tfbert.commands import flags
from tfbert.config import SyncSettings
from tfbert.tasks import TASKS


@contextlib.contextmanager
def serve(model: str | os.PathLike[str], **keywords: Any) -> Iterator[str]:
    """Serves a model or an export for the length of a `with` block, which gets the URL."""
    with contextlib.ExitStack() as stack:
        with like_a_command():
            given = flags.from_keywords(flags.model_flags("serve", TASKS), keywords)
            flags.check_serve(os.fspath(model), given)
            from tfbert.commands.serve import serving

            url = stack.enter_context(serving(os.fspath(model), given))
        yield url


def sync(url: str, output: str | os.PathLike[str], **keywords: Any) -> Path:
    """Copies an export's two newest versions from a bucket to the folder `output`, and returns the newest."""
    with like_a_command():
        from tfbert.commands.sync import sync

        return sync(url, flags.from_keywords(SyncSettings.fields(), keywords | {"output": output}))
