"""The command that prints an MPIJob."""

import dataclasses
import posixpath
import re
from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Any

import click
from more_itertools import collapse

from tfbert import urls
from tfbert.cli import inference, tools, training
from tfbert.cli.options import options, parse
from tfbert.clusters.kubernetes import MOUNT, ClusterSettings, mpijob, name_for, to_yaml
from tfbert.commands.configs import recipes
from tfbert.commands.flags import Given
from tfbert.commands.train import make_request
from tfbert.config import PRESETS
from tfbert.console import log
from tfbert.errors import UserError
from tfbert.storage import check_url, hub
from tfbert.storage.bucket import CREDENTIAL
from tfbert.tasks import BUILT_IN

_PATHS = ("output", "train", "eval", "vocab", "add_tokens", "config", "cache_dir", "predictions", "mistakes")
_WITH_CREDENTIALS = ("AWS_", "AZURE_", "FSSPEC_", "MLFLOW_", "HF_TOKEN", "HUGGING_FACE_HUB_TOKEN")  # How they begin.
_MODELS = ("init_from", "teacher", "model")


@click.command(context_settings={"allow_interspersed_args": False})
@options(ClusterSettings.fields())
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED, metavar="-- COMMAND...")
def k8s(command: tuple[str, ...], given: Given) -> None:
    """Print a Kubernetes MPIJob that runs pretrain, finetune, evaluate or doctor.

    The command's paths are URLs, or else those of the pods, which then work in a shared volume, /data.

    \b
    tfbert k8s --gpus 8 -- pretrain --init-from runs/base --train corpus --output runs/mine | kubectl apply -f -
    """
    job = ClusterSettings.pick(given)
    words, found, given = parse(command, [training.pretrain, training.finetune, inference.evaluate, tools.doctor])
    if job.min_workers and found.name not in BUILT_IN:
        raise UserError(f"Only training can be elastic, not {found.name}: leave out --min-workers.")
    _check(found, given)
    needs_volume = _needs_volume(given) or (found.name in BUILT_IN and not given.get("output"))
    _refuse_credentials(job)
    job = dataclasses.replace(job, name=job.name or name_for(given.get("output") or words[0], job.longest_name))
    click.echo(to_yaml(mpijob(job, ["tfbert", *words], needs_volume)), nl=False)
    if path := _config_file(given):
        if not (urls.is_url(path) or PurePosixPath(path).is_relative_to(MOUNT)):
            log.warning(f"{path} is not on the volume, so the image must hold it.")
        log.warning(f"The pods will read {path}. Its settings have not been checked.")


def _check(command: click.Command, given: Given) -> None:
    """Refuses what the ranks would refuse, as far as that needs none of their files."""
    if command.name in BUILT_IN and not _config_file(given):
        make_request(command.name, given)
    if given.get("workers") is not None:
        raise UserError("The command's own --workers starts ranks on one machine. Give --workers before the `--`.")
    if given.get("comm_backend") not in (None, "auto", "horovod"):
        raise UserError("An MPIJob's ranks talk through Horovod: leave out --comm-backend.")
    for url in filter(urls.is_url, collapse(given.get(name) for name in (*_PATHS, *_MODELS))):
        check_url(url, installed=False)
    for name in ("output", "predictions", "mistakes"):
        path = str(given.get(name) or "")
        if urls.is_url(path):
            continue
        path = path if path.startswith("~") else posixpath.normpath(posixpath.join(MOUNT, path))  # The pod's own home.
        if not PurePosixPath(path).is_relative_to(MOUNT):
            raise UserError(f"--{name} {path} would be lost with its pod. Give a relative path, or one in {MOUNT}.")


def _needs_volume(given: Mapping[str, Any]) -> bool:
    """A model's name that could be one on Hugging Face is taken for that, where all else is in a bucket."""
    named = {**given, "config": _config_file(given)}
    paths = [*filter(None, collapse(named.get(name) for name in _PATHS))]
    models = [str(given[name]) for name in _MODELS if given.get(name) and given[name] not in PRESETS]
    paths += [name for name in models if not hub.is_name(name) or name.endswith(".json")]
    return not (paths and all(map(urls.is_url, paths)))


def _refuse_credentials(job: ClusterSettings) -> None:
    for name, _, value in (variable.partition("=") for variable in job.env):
        keys = [name, *re.findall(r'"(\w+)"\s*:', value)] if name.startswith(_WITH_CREDENTIALS) else []
        is_in_url = name.startswith("MLFLOW_") and urls.without_secrets(value) != value
        if is_in_url or any(CREDENTIAL.fullmatch(f"_{key}") for key in keys):
            raise UserError(
                f"--env {name} would put a credential into the manifest. Give --secret or --service-account."
            )
        if name == "TFBERT_CACHE" and urls.is_url(value):
            check_url(value, installed=False)


def _config_file(given: Mapping[str, Any]) -> str | None:
    if (path := given.get("config")) in (None, *recipes()):
        return None
    return str(path) if urls.is_url(path) else posixpath.join(MOUNT, str(path))
