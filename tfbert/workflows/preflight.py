"""The mistakes that can be found without TensorFlow, which takes seconds to load."""

import dataclasses
import os
from pathlib import Path

from more_itertools import always_iterable

from tfbert import urls
from tfbert.config import DataSettings, ModelSettings, TrainSettings, flag
from tfbert.distributed import launcher
from tfbert.errors import UserError, reading_errors
from tfbert.remote_run import run_to_write
from tfbert.run_folder import RunFolder
from tfbert.storage import Bucket, check_url, hub, on_disk
from tfbert.storage.paths import find_files, find_local_model, find_model_config
from tfbert.workflows.outputs import Inputs


def check_run(settings: TrainSettings) -> None:
    """Where this process cannot end the job by leaving, it waits for the ranks to find any mistake together."""
    run, data, model = settings.run, settings.data, settings.model
    if (run.patience or run.best_metric) and not (data.eval or data.hold_out):
        raise UserError("--patience and --best-metric need --eval FILES or --hold-out.")
    check_urls(settings)
    if not _speaks_for_the_job():
        return
    folder = run_to_write(run.output)
    folder.check_claim()
    check_inputs(model, data, resuming=folder.may_resume())
    refuse_own_files_as_data(settings)


def check_urls(settings: TrainSettings) -> None:
    values = {flag(name): value for group in settings for name, value in dataclasses.asdict(group).items()}
    for name, value in (values | {"TFBERT_CACHE": os.environ.get("TFBERT_CACHE")}).items():
        for url in filter(urls.is_url, always_iterable(value)):
            try:
                check_url(url)
            except UserError as error:
                raise UserError(f"{name}: {error}") from None


def check_inputs(model: ModelSettings, data: DataSettings, resuming: bool = False) -> None:
    """A run that is `resuming` may do without its starting model."""
    model.require_vocabulary(data)
    if not (data.train or data.synthetic_data):
        raise UserError("Give --train FILES.")
    find_files([*data.train, *data.eval], fetch=False)
    for name in filter(None, (model.vocab, model.add_tokens)):
        with reading_errors(str(path := on_disk(name))):
            path.stat()
    if model.model:
        find_model_config(model.model)
    if model.init_from and not resuming:
        check_model(model.init_from)


def check_model(name: str) -> None:
    """A mistyped path may look like a name on Hugging Face, so that is asked unless it has given the model before."""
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


def check_model_argument(name: str) -> None:
    """The MODEL of `evaluate`, `predict` and `export`. It asks nothing of the network."""
    if urls.is_url(name):
        check_url(name)
        return
    if (run := RunFolder(Path(name).expanduser())).is_run and not run.has_progress:
        run.newest_model()
    if not find_local_model(name):
        hub.require_name(name)


def refuse_own_files_as_data(settings: TrainSettings) -> None:
    """Keeps apart a run's folder, its data and its other inputs."""
    model, data, inputs = settings.model, settings.data, Inputs([*settings.data.train, *settings.data.eval])
    others = {"--vocab": model.vocab, "--add-tokens": model.add_tokens, "--cache-dir": data.cache_dir}
    inputs.check_run_folder(settings.run.output, model.init_from, others.values())
    for name, path in others.items():
        inputs.refuse_as_data(name, path)


def _speaks_for_the_job() -> bool:
    """A launcher ends the other ranks once rank 0 has failed. Nothing does in an elastic job, or under TF_CONFIG."""
    return launcher.launched_rank() == 0 and launcher.tf_config_workers() < 2 and not launcher.is_elastic()
