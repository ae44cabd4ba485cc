"""`inspect`, which loads no TensorFlow."""

from typing import Any

from tfbert.api.calls import like_a_command
from tfbert.api.tables import as_files
from tfbert.commands import inspect as command
from tfbert.commands.flags import INSPECTED, from_keywords, inspect_flags
from tfbert.errors import UserError, suggestion


def inspect(task: str, **keywords: Any) -> dict[str, Any]:
    """What `tfbert inspect TASK --json` prints, with its flags as keywords. `train` may be a table in memory."""
    if task not in INSPECTED:
        raise UserError(
            f"The task must be one of {', '.join(INSPECTED)}, not {task!r}.{suggestion(str(task), INSPECTED)}"
        )
    with like_a_command(), as_files(keywords) as with_paths:
        return command.inspect(task, from_keywords(inspect_flags(task), with_paths))
