"""`pretrain` and `finetune`, and `prepare` and `buckets`, which do a run's first stages alone."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from tfbert.commands.configs import with_config
from tfbert.commands.flags import Given, training_flags
from tfbert.commands.process import compile_cache, start_workers
from tfbert.config import DataSettings, JobSettings, ModelSettings, TrainSettings
from tfbert.distributed import Communicator
from tfbert.distributed.devices import hide_gpus
from tfbert.distributed.launcher import launched_rank
from tfbert.errors import UserError
from tfbert.remote_run import run_to_write
from tfbert.run.request import Request, check_inputs, check_run
from tfbert.tasks import TASKS

if TYPE_CHECKING:
    from tfbert.run.prepare import PreparedData


def make_request(task: str, given: Given) -> Request:
    """The flags with those of --config. It refuses values that are out of bounds or at odds."""
    request = with_config(training_flags(task), given)
    for number, phase in enumerate(request.by_phase(), 1):
        try:
            phase.settings()
            TASKS.settings_type(task).pick(phase.given)
        except UserError as error:
            raise UserError(f"In phase {number}: {error}" if request.phases else str(error)) from None
    return request


def train(
    task: str, request: Request, arguments: Sequence[str], connect: Callable[[JobSettings], Communicator]
) -> dict[str, Any] | None:
    """Checks and runs a run, and returns its scores on rank 0. With --workers, each rank runs `tfbert ARGUMENTS`."""
    settings = request.settings()
    for phase in request.by_phase():
        check_run(phase.settings())
    start_workers(settings.compute, arguments)
    if launched_rank() == 0:
        run_to_write(settings.run.output).start_checking()  # While TensorFlow loads.
    with compile_cache(settings):
        ranks = connect(settings.compute)
    from tfbert.run.train import train_on_ranks

    scores = train_on_ranks(TASKS[task](), request, ranks)
    return scores if ranks.rank == 0 else None


def prepare(given: Given, arguments: Sequence[str] | None = None) -> list[tuple["PreparedData", TrainSettings]]:
    """Prepares each phase's data as `pretrain` would. With the command's `arguments`, --workers share the work."""
    request = with_config(training_flags("pretrain"), given)
    phases = [Request({"output": "none", **phase.given}) for phase in request.by_phase()]
    for phase in phases:
        check_inputs(ModelSettings.pick(phase.values()), DataSettings.pick(phase.values()))
    if arguments and "workers" in given:  # Those of a config are meant for training.
        start_workers(JobSettings(workers=given["workers"]), arguments)  # They meet in the cache, with no back end.
    hide_gpus()
    from tfbert.modeling.starting_point import StartingPoint
    from tfbert.run.prepare import prepare_data
    from tfbert.run.resolve import with_defaults

    task = TASKS["pretrain"]()
    defaults = task.defaults_for(request.given)
    _, last = with_defaults(task, phases[-1], defaults)
    start = StartingPoint.resolve(last.model, request.for_the_model(last.data), with_weights=False)
    prepared = []
    for phase in phases:
        task, settings = with_defaults(task, phase, defaults)
        prepared.append((prepare_data(task.for_run(start, settings), start, settings, bool(request.phases)), settings))
    return prepared
