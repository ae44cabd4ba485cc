"""`pretrain` and `finetune`."""

import gc
import os
from typing import Any

import click

from tfbert import urls
from tfbert.api.keywords import as_arguments, like_a_command
from tfbert.api.model import Model
from tfbert.api.tables import as_files
from tfbert.cli import runtime
from tfbert.cli import training as commands
from tfbert.cli.options import build
from tfbert.errors import TfbertError, UserError, suggestion
from tfbert.workflows import preflight


def pretrain(**keywords: Any) -> Model:
    """Runs or resumes `tfbert pretrain`, with its flags as keywords. `train` and `eval` may be tables in memory."""
    return _train("pretrain", ["pretrain"], commands.pretrain, keywords)


def finetune(task: str, **keywords: Any) -> Model:
    """Runs or resumes `tfbert finetune TASK`, with its flags as keywords. `train` and `eval` may be tables in memory.

    `task` is "classify", "tag", "qa" or "embed".
    """
    known = commands.finetune.commands
    if not isinstance(task, str) or task not in known:
        raise UserError(f"The task must be one of {', '.join(known)}, not {task!r}.{suggestion(str(task), known)}")
    return _train(task, ["finetune", task], known[task], keywords)


def _train(task: str, words: list[str], command: click.Command, keywords: dict[str, Any]) -> Model:
    with like_a_command(), as_files(keywords) as with_paths:
        arguments = as_arguments(command, with_paths)
        with command.make_context(command.name, list(arguments)) as context:
            settings, own = commands.train_settings(context.params), build(commands.TASK_SETTINGS[task], context.params)
        preflight.check_run(settings)
        job = settings.compute
        if exit_code := runtime.run_as_workers(job, [*words, *arguments]):
            kind = UserError if exit_code == UserError.exit_code else TfbertError
            raise kind(f"The workers ended with exit code {exit_code}. Their message is above.")
        if exit_code is None:
            from tfbert.tasks import TASKS
            from tfbert.workflows.train import train

            train(TASKS[task](own), settings, runtime.connect_for(job))
            gc.collect()  # The next run needs this one's memory.
    output = settings.run.output
    return Model(urls.join(output) if urls.is_url(output) else os.path.abspath(os.path.expanduser(output)))
