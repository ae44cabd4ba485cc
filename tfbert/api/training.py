"""`pretrain` and `finetune`."""

import gc
import os
from typing import Any

from tfbert import urls
from tfbert.api.calls import like_a_command
from tfbert.api.model import Model
from tfbert.api.tables import as_files
from tfbert.commands.flags import as_arguments, from_keywords, training_flags
from tfbert.commands.process import WorkersEnded, connect_for
from tfbert.commands.train import make_request, train
from tfbert.errors import TfbertError, UserError, suggestion
from tfbert.tasks import TASKS


def pretrain(**keywords: Any) -> Model:
    """Runs or resumes `tfbert pretrain`, with its flags as keywords. `train` and `eval` may be tables in memory."""
    return _train("pretrain", ["pretrain"], keywords)


def finetune(task: str, **keywords: Any) -> Model:
    """Runs or resumes `tfbert finetune TASK`, with its flags as keywords. `train` and `eval` may be tables in memory.

    `task` is "classify", "tag", "qa", "embed", "rerank", or another name in `tfbert.tasks.TASKS`.
    """
    if task == "pretrain" or not isinstance(task, str) or task not in TASKS:
        known = [name for name in TASKS if name != "pretrain"]
        raise UserError(f"The task must be one of {', '.join(known)}, not {task!r}.{suggestion(str(task), known)}")
    return _train(task, ["finetune", task], keywords)


def _train(task: str, command: list[str], keywords: dict[str, Any]) -> Model:
    with like_a_command(), as_files(keywords) as with_paths:
        flags = training_flags(task)
        given = from_keywords(flags, with_paths)
        request = make_request(task, given)
        try:
            train(task, request, [*command, *as_arguments(flags, given)], connect_for)
        except WorkersEnded as ended:
            if ended.exit_code:
                error = UserError if ended.exit_code == UserError.exit_code else TfbertError
                raise error(f"The workers ended with exit code {ended.exit_code}. Their message is above.") from None
    gc.collect()  # The next run needs this one's memory.
    output = request.given["output"]
    return Model(urls.join(output) if urls.is_url(output) else os.path.abspath(os.path.expanduser(output)))
