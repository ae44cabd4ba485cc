"""`pretrain` and `finetune`, and `prepare` and `buckets`, which do a run's first stages alone."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from tfbert.commands.flags import Given, training_flags, with_config
from tfbert.commands.process import compile_cache, start_workers
from tfbert.config import DataSettings, JobSettings, ModelSettings, TrainSettings
from tfbert.distributed import Communicator
from tfbert.distributed.devices import hide_gpus
from tfbert.distributed.launcher import launched_rank
from tfbert.remote_run import run_to_write
from tfbert.run.request import Request, check_inputs, check_run
from tfbert.tasks import TASKS

if TYPE_CHECKING:
    from tfbert.run.prepare import PreparedData


def make_request(task: str, given: Given) -> Request:
    """The flags with those of --config. It refuses values that are out of bounds or at odds."""
    request = with_config(training_flags(task), given)
    request.settings()
    TASKS.settings_type(task).pick(request.given)
    return request


def train(
    task: str, request: Request, arguments: Sequence[str], connect: Callable[[JobSettings], Communicator]
) -> dict[str, Any] | None:
    """Checks and runs a run, and returns its scores on rank 0. With --workers, each rank runs `tfbert ARGUMENTS`."""
    settings = request.settings()
    check_run(settings)
    start_workers(settings.compute, arguments)
    if launched_rank() == 0:
        run_to_write(settings.run.output).start_checking()  # While TensorFlow loads.
    with compile_cache(settings):
        ranks = connect(settings.compute)
    from tfbert.run.train import train_on_ranks

    scores = train_on_ranks(TASKS[task](), request, ranks)
    return scores if ranks.rank == 0 else None


def prepare(given: Given, arguments: Sequence[str] | None = None) -> tuple["PreparedData", TrainSettings]:
    """Prepares the data as `pretrain` would. With the command's `arguments`, --workers share the work."""
    request = with_config(training_flags("pretrain"), given)
    request = request._replace(given={"output": "none", **request.given})
    check_inputs(ModelSettings.pick(request.values()), DataSettings.pick(request.values()))
    if arguments and "workers" in given:  # Those of a config are meant for training.
        start_workers(JobSettings(workers=given["workers"]), arguments)  # They meet in the cache, with no back end.
    hide_gpus()
    from tfbert.modeling.starting_point import StartingPoint
    from tfbert.run.prepare import prepare_data
    from tfbert.run.resolve import with_defaults

    task = TASKS["pretrain"]()
    task, settings = with_defaults(task, request, task.defaults_for(request.given))
    start = StartingPoint.resolve(settings.model, settings.data, with_weights=False)
    return prepare_data(task.for_run(start, settings), start, settings), settings
