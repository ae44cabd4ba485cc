"""What the user asks of a run, and the mistakes in it that can be found without TensorFlow, which is slow to load."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from more_itertools import always_iterable, duplicates_everseen

from tfbert import urls
from tfbert.config import MODEL_CHOICES, DataSettings, ModelSettings, TrainSettings, flag
from tfbert.config.phases import Phase
from tfbert.distributed import launcher
from tfbert.errors import UserError, reading_errors
from tfbert.remote_run import run_to_write
from tfbert.run.overwriting import Inputs
from tfbert.storage import Bucket, check_url, hub, on_disk
from tfbert.storage.paths import find_files, find_model_config
from tfbert.tracking import check_tracker


class Request(NamedTuple):
    """The user's settings by name, before any default has been filled in."""

    given: Mapping[str, Any]  # With `phases:`, those of the last.
    phases: tuple[Phase, ...] = ()

    def by_phase(self) -> list["Request"]:
        return [Request(phase.given) for phase in self.phases] or [self]

    def for_the_model(self, data: DataSettings) -> DataSettings:
        """These settings with the greatest length of any phase, for which the model needs positions."""
        lengths = [phase.given.get("max_length", DataSettings.max_length) for phase in self.phases]
        return dataclasses.replace(data, max_length=max([data.max_length, *lengths]))

    def values(self, defaults: Mapping[str, Any] = {}) -> dict[str, Any]:
        """The given settings over these defaults. A run in a bucket keeps its stores there too."""
        values = {**defaults, **self.given}
        has_cache = values.get("cache_dir") or urls.is_url(os.environ.get("TFBERT_CACHE"))
        if urls.is_url(values.get("output")) and not has_cache:
            values["cache_dir"] = urls.join(values["output"], "cache")
        return values

    def settings(self) -> TrainSettings:
        """The settings as far as they are known without the task and the model. It refuses any that clash."""
        settings = TrainSettings.pick(self.values())
        settings.model.require_vocabulary(settings.data)
        if not (settings.model.init_from or settings.model.model):
            raise UserError(f"Give --model with --vocab: {MODEL_CHOICES}.")
        if (settings.run.patience or settings.run.best_metric) and not (settings.data.eval or settings.data.hold_out):
            raise UserError("--patience and --best-metric need --eval FILES or --hold-out.")
        return settings


def check_run(settings: TrainSettings) -> None:
    """Refuses missing inputs and an unfit output. A rank for which others would wait leaves that to the run itself."""
    check_urls(settings)
    # A launcher ends the other ranks once rank 0 has failed. Nothing does in an elastic job, under TF_CONFIG or srun.
    if launcher.launched_rank() or launcher.tf_config_workers() > 1 or launcher.is_elastic() or launcher.slurm_task():
        return
    check_tracker(settings.run)
    folder = run_to_write(settings.run.output)
    folder.check_claim()
    check_inputs(settings.model, settings.data, resuming=folder.may_resume())
    refuse_own_files_as_data(settings)


def check_urls(settings: TrainSettings) -> None:
    values = {flag(name): value for group in settings for name, value in group.values().items()}
    values = {"--output": settings.run.output, **values, "TFBERT_CACHE": os.environ.get("TFBERT_CACHE")}
    for name, value in values.items():
        for url in filter(urls.is_url, always_iterable(value)):
            try:
                check_url(url)
            except UserError as error:
                raise UserError(f"{name}: {error}") from None


def check_inputs(model: ModelSettings, data: DataSettings, resuming: bool = False) -> None:
    """Refuses files that are not there. A run that is `resuming` may do without its starting model."""
    model.require_vocabulary(data)
    if not (data.train or data.synthetic_data):
        raise UserError("Give --train FILES.")
    find_files([*data.train, *data.eval], fetch=False)
    for name in filter(None, (model.vocab, model.add_tokens)):
        path = on_disk(name)
        with reading_errors(str(path)):
            path.stat()
    if model.model:
        find_model_config(model.model)
    if not resuming and (twice := list(duplicates_everseen(data.train))):
        remedy = "Give it once. To pre-train on it more often, give it a higher weight in --mix."
        raise UserError(f"--train has {twice[0]} twice, which would not count twice. {remedy}")
    if model.init_from and not resuming:
        check_model(model.init_from)


def check_model(name: str) -> None:
    """Refuses a model that is nowhere. A mistyped path may look like a name on Hugging Face, so that is asked."""
    if urls.is_url(name):
        if not (Bucket(name).children() or Bucket(name).entry() or Bucket(f"{urls.join(name)}.index").entry()):
            raise UserError(f"There is no model folder {name}.")
        return
    path = os.path.expanduser(name)
    if os.path.exists(path) or os.path.exists(f"{path}.index"):  # The second is a checkpoint of Google's.
        return
    hub.require_name(name)
    if not hub.is_cached(name):
        hub.download(name, ["config.json"])


def refuse_own_files_as_data(settings: TrainSettings, more_data: Sequence[str] = ()) -> None:
    """Keeps apart a run's folder, its data and its other inputs."""
    model = settings.model
    inputs = Inputs([*settings.data.train, *settings.data.eval, *more_data])
    others = {"--vocab": model.vocab, "--add-tokens": model.add_tokens, "--cache-dir": settings.data.cache_dir}
    inputs.check_run_folder(settings.run.output, model.init_from, others.values())
    for name, path in others.items():
        inputs.refuse_as_data(name, path)
