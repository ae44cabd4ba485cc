"""The commands that prepare data and train."""

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from tfbert import config, files
from tfbert.cli import runtime
from tfbert.cli.options import Command, build, config_option, options, recipes
from tfbert.distributed.launcher import launched_rank
from tfbert.errors import UserError

if TYPE_CHECKING:
    from tfbert.workflows.prepare import PreparedData

TRAINING = tuple(config.TrainSettings.__annotations__.values())
PRETRAINING = (*TRAINING, config.PretrainSettings)


def train_settings(values: Mapping[str, Any]) -> config.TrainSettings:
    settings = config.TrainSettings(*(build(group, values) for group in TRAINING))
    if not (settings.model.init_from or settings.model.model):
        raise UserError(f"Give --model with --vocab: {', '.join(config.PRESET_SHAPES)}, or a config.json.")
    return settings


@click.command(cls=Command)
@options(*PRETRAINING)
@config_option()
def pretrain(**values: Any) -> None:
    """Pre-train BERT on plain text or JSON Lines.

    \b
    tfbert pretrain --init-from google-bert/bert-base-uncased --train texts/ --output runs/mine
    horovodrun -np 8 tfbert pretrain --model mini --vocab vocab.txt --train texts/ --output runs/new
    """
    _train("pretrain", config.PretrainSettings, _with_vocabulary(values))


def needs_made_up_vocabulary(values: Mapping[str, Any]) -> bool:
    return bool(values.get("synthetic_data") and not values["vocab"] and not values["init_from"])


def _with_vocabulary(values: Mapping[str, Any]) -> Mapping[str, Any]:
    """Synthetic data needs none, so one of the size of BERT's is made up."""
    if not needs_made_up_vocabulary(values):
        return values
    from tfbert.text.vocabulary import SPECIAL_TOKENS

    path = files.cache_folder(values["cache_dir"]) / "synthetic-vocab.txt"
    tokens = [*SPECIAL_TOKENS, *map(str, range(len(SPECIAL_TOKENS), 30522))]
    files.write_text(path, "".join(f"{token}\n" for token in tokens))
    return {**values, "vocab": str(path)}


def _train(task: str, own: type[config.Settings], values: Mapping[str, Any]) -> None:
    settings, task_settings = train_settings(values), build(own, values)
    ranks = runtime.join_job(settings.compute)
    from tfbert.tasks import TASKS
    from tfbert.workflows.train import train

    scores = train(TASKS[task](task_settings), settings, ranks)
    if scores and ranks.rank == 0:
        runtime.print_json(scores)


@click.group()
def finetune() -> None:
    """Fine-tune for question answering, classification or tagging."""


def _add_finetuning(task: str, own: type[config.Settings], max_length: int, purpose: str, files: str) -> None:
    example = f"tfbert finetune {task} --init-from google-bert/bert-base-cased {files} --output runs/{task}"

    @finetune.command(task, cls=Command, help=f"{purpose}\n\n\b\n{example}")
    @options(*TRAINING, own, without=["synthetic_data"], optimizer="adamw", keep_best=True, max_length=max_length)
    @config_option()
    def command(**values: Any) -> None:
        _train(task, own, values)


_add_finetuning("qa", config.QASettings, 384, "Find answers in contexts.", "--train train.json --eval dev.json")
_add_finetuning(
    "classify", config.ClassifySettings, 128, "Label or score texts or pairs.", "--train a.csv --eval b.csv"
)
_add_finetuning("tag", config.TagSettings, 128, "Label words.", "--train train.conll --eval dev.conll")


@click.command("recipes")
@click.argument("name", required=False, type=click.Choice(list(recipes())), metavar="[NAME]")
def show_recipes(name: str | None) -> None:
    """List the configs that --config takes by name, or print one."""
    if name:
        click.echo(recipes()[name].read_text(), nl=False)
        return
    for listed, path in recipes().items():
        click.echo(f"{listed:24}{path.read_text().splitlines()[0].removeprefix('# ')}")


def _prepare(values: Mapping[str, Any]) -> "PreparedData":
    values = _with_vocabulary(values)
    model, data = build(config.ModelSettings, values), build(config.DataSettings, values)
    own, batch = build(config.PretrainSettings, values), build(config.BatchSettings, values)
    from tfbert.tasks import Pretraining
    from tfbert.workflows.models import StartingPoint
    from tfbert.workflows.prepare import prepare_data

    start = StartingPoint.resolve(model, data.max_length, with_weights=False)
    return prepare_data(Pretraining(own), start, data, batch)


@click.command(cls=Command)
@options(*PRETRAINING)
@config_option()
def prepare(**values: Any) -> None:
    """Build the prepared store ahead of training, and print its folder.

    It takes the flags of `pretrain`, and needs only the data and the vocabulary. Ranks that share a cache folder
    share the work.

    \b
    tfbert prepare --vocab vocab.txt --train texts/ --max-length 128
    """
    # The ranks meet in the cache folder, and need no back end. A config's workers are meant for training.
    if click.get_current_context().get_parameter_source("workers") is ParameterSource.COMMANDLINE:
        runtime.start_workers(config.JobSettings(workers=values["workers"]))
    data = _prepare(values)
    for examples in filter(None, (data.train, data.held_out) if launched_rank() == 0 else ()):
        click.echo(examples.store.folder)


@click.command(cls=Command)
@options(*PRETRAINING)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object instead of a table.")
@config_option()
def buckets(as_json: bool, **values: Any) -> None:
    """Show bucket keys, counts, batch sizes and padding, without training.

    It takes the flags of `pretrain`, and needs only the data and the vocabulary.

    \b
    tfbert buckets --vocab vocab.txt --train texts/ --num-buckets 10 --bucket-ratio 0.5
    """
    data = _prepare(values)
    found, layout = data.buckets, data.layout(build(config.BatchSettings, values), values["workers"] or 1)
    if as_json:
        padding = layout.padding_fraction()
        runtime.print_json(dataclasses.asdict(found) | {"steps": found.steps, "padding_fraction": padding})
    else:
        click.echo(layout.describe())
