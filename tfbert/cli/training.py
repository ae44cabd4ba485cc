"""The commands that prepare data and train."""

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import click
from click.core import ParameterSource

from tfbert import config, urls
from tfbert.cli import runtime
from tfbert.cli.compile_cache import use_compile_cache
from tfbert.cli.config_file import config_option, is_from_recipe, recipes
from tfbert.cli.options import Command, build, options, stated
from tfbert.config.tasks import CLASSIFY_DEFAULTS, EMBED_DEFAULTS, QA_DEFAULTS, TAG_DEFAULTS
from tfbert.distributed.devices import hide_gpus
from tfbert.distributed.launcher import launched_rank
from tfbert.remote_run import run_to_write
from tfbert.run_folder import DETAILS
from tfbert.workflows import preflight

if TYPE_CHECKING:
    from tfbert.workflows.prepare import PreparedData

TRAINING = tuple(config.TrainSettings.__annotations__.values())
PRETRAINING = (*TRAINING, config.PretrainSettings)


class FinetuningCommand(NamedTuple):
    settings: type[config.ReadingSettings]
    defaults: Mapping[str, Any]
    purpose: str
    files: str  # For the example in its help.


_UP_TO_THE_LIMIT = "--max-length is as many tokens as the model can read."
FINETUNING = {
    "qa": FinetuningCommand(
        config.QASettings, QA_DEFAULTS, "Find answers in contexts.", "--train train.json --eval dev.json"
    ),
    "classify": FinetuningCommand(
        config.ClassifySettings,
        {**CLASSIFY_DEFAULTS, "max_length": None},
        f"Label or score texts or pairs.\n\n{_UP_TO_THE_LIMIT}",
        "--train a.csv --eval b.csv",
    ),
    "tag": FinetuningCommand(
        config.TagSettings,
        {**TAG_DEFAULTS, "max_length": None},
        f"Label words.\n\n{_UP_TO_THE_LIMIT}",
        "--train train.conll --eval dev.conll",
    ),
    "embed": FinetuningCommand(
        config.EmbedSettings,
        {**EMBED_DEFAULTS, "max_length": None},
        "Learn vectors for search or similarity.\n\n"
        "--total-batch-size counts pairs, and all are each other's negatives. "
        "--max-length is that of a sentence-transformers model, or else as many as the model can read.",
        "--train pairs.csv --hold-out 0.1",
    ),
}
TASK_SETTINGS = {"pretrain": config.PretrainSettings} | {task: own.settings for task, own in FINETUNING.items()}


def train_settings(values: Mapping[str, Any]) -> config.TrainSettings:
    """A recipe's precision counts as a default, so a run that began under an older recipe keeps its own."""
    given = stated(values)
    defaults = {"precision": given.pop("precision")} if is_from_recipe("precision") else {}
    settings = config.TrainSettings.pick(given)
    settings.require_start()
    return settings._replace(compute=settings.compute.with_defaults(defaults))


@click.command(cls=Command)
@options(*PRETRAINING)
@config_option()
def pretrain(**values: Any) -> None:
    """Pre-train an encoder on plain text, JSON Lines, tables or TFRecords.

    A --model preset has its own defaults for the batch, optimizer, rate, schedule, masks, dropout and --init. A run
    prints them as it starts.

    \b
    tfbert pretrain --init-from google-bert/bert-base-uncased --train texts/ --output runs/mine
    horovodrun -np 8 tfbert pretrain --model modern-mini --vocab vocab.txt --train texts/ --output runs/new
    """
    _train("pretrain", config.PretrainSettings, values)


def _train(task: str, own: type[config.ReadingSettings], values: Mapping[str, Any]) -> None:
    settings, task_settings = train_settings(values), build(own, values)
    preflight.check_run(settings)
    runtime.start_workers(settings.compute)
    if launched_rank() == 0:
        run_to_write(settings.run.output).start_checking()  # While TensorFlow loads.
    use_compile_cache(settings)
    ranks = runtime.join_job(settings.compute)
    from tfbert.tasks import TASKS
    from tfbert.workflows.train import train

    scores = train(TASKS[task](task_settings), settings, ranks)
    if scores and ranks.rank == 0:
        runtime.print_json({name: value for name, value in scores.items() if name not in DETAILS})


@click.group()
def finetune() -> None:
    """Fine-tune for question answering, classification, tagging or search.

    \b
    tfbert finetune classify --init-from runs/mine --train train.csv --eval dev.csv --output runs/topics
    """


def _add_finetuning(task: str, own: FinetuningCommand) -> None:
    example = f"tfbert finetune {task} --init-from google-bert/bert-base-cased {own.files} --output runs/{task}"

    @finetune.command(task, cls=Command, help=f"{own.purpose}\n\n\b\n{example}")
    @options(*TRAINING, own.settings, without=["synthetic_data", "dimensions"], **own.defaults)
    @config_option()
    def command(**values: Any) -> None:
        _train(task, own.settings, values)


for _task, _own in FINETUNING.items():
    _add_finetuning(_task, _own)


@click.command("recipes")
@click.argument("name", required=False, type=click.Choice(list(recipes())), metavar="[NAME]")
def show_recipes(name: str | None) -> None:
    """List the configs that --config takes by name, or print one.

    \b
    tfbert recipes squad2 > mine.yaml
    """
    if name:
        click.echo(recipes()[name].read_text(), nl=False)
        return
    for listed, path in recipes().items():
        click.echo(f"{listed:24}{path.read_text().splitlines()[0].removeprefix('# ')}")


def _prepare(values: Mapping[str, Any], workers: int | None = None) -> tuple["PreparedData", config.BatchSettings]:
    model, data = build(config.ModelSettings, values), build(config.DataSettings, values).for_run(values["output"])
    own, batch = build(config.PretrainSettings, values), build(config.BatchSettings, values)
    preflight.check_inputs(model, data)
    if workers is not None:  # The ranks meet in the cache folder, and need no back end.
        runtime.start_workers(config.JobSettings(workers=workers))
    hide_gpus()
    from tfbert.modeling.starting_point import StartingPoint
    from tfbert.tasks import Pretraining
    from tfbert.workflows.prepare import prepare_data

    task = Pretraining(own)
    defaults = task.defaults_for(data, model, batch, build(config.OptimizerSettings, values))
    start, batch = StartingPoint.resolve(model, data, with_weights=False), batch.with_defaults(defaults)
    return prepare_data(task.suited_to(start, defaults), start, data, batch, values["seed"]), batch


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
    # A config's workers are meant for training.
    is_flag = click.get_current_context().get_parameter_source("workers") is ParameterSource.COMMANDLINE
    data, _ = _prepare(values, values["workers"] if is_flag else None)
    for examples in filter(None, (data.train, data.held_out) if launched_rank() == 0 else ()):
        click.echo(urls.as_urls(str(examples.store.folder)))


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
    data, batch = _prepare(values)
    found, layout = data.buckets, data.layout(batch, values["workers"] or 1)
    if as_json:
        padding = layout.padding_fraction()
        runtime.print_json(dataclasses.asdict(found) | {"steps": found.steps, "padding_fraction": padding})
    else:
        click.echo(layout.describe())
