"""The commands that prepare data and train."""

import dataclasses
import sys

import click

from tfbert import urls
from tfbert.cli import job
from tfbert.cli.options import Command, options
from tfbert.commands import train as training
from tfbert.commands.configs import recipes
from tfbert.commands.flags import INSPECTED, Given, inspect_flags, training_flags
from tfbert.distributed.launcher import launched_rank
from tfbert.run_folder import DETAILS
from tfbert.tasks import BUILT_IN, TASKS

_AS_JSON = "Print one JSON object instead of a table."


def _training_command(task: str) -> click.Command:
    described = TASKS.settings_type(task) if task in BUILT_IN else TASKS[task]

    @click.command(task, cls=Command, help=described.__doc__)
    @options(training_flags(task))
    def command(given: Given) -> None:
        scores = training.train(task, training.make_request(task, given), job.arguments(), job.join)
        if scores:
            job.print_json({name: value for name, value in scores.items() if name not in DETAILS})

    return command


class _Tasks(click.Group):
    """Has a command for each task. One from another package is loaded only when it is asked for."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(set(TASKS) - {"pretrain"})

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in BUILT_IN and cmd_name in TASKS:
            return _training_command(cmd_name)
        return super().get_command(ctx, cmd_name)


pretrain = _training_command("pretrain")


@click.group(cls=_Tasks, commands=[_training_command(task) for task in BUILT_IN if task != "pretrain"])
def finetune() -> None:
    """Fine-tune for question answering, classification, tagging, search or reranking.

    \b
    tfbert finetune classify --init-from runs/mine --train train.csv --eval dev.csv --output runs/topics
    """


def _inspect_command(task: str) -> click.Command:
    described = f"Show what `finetune {task}` would read.\n\n\b\ntfbert inspect {task} --train train.jsonl"

    @click.command(task, cls=Command, help=described)
    @options(inspect_flags(task))
    @click.option("--json", "as_json", is_flag=True, help=_AS_JSON)
    def command(given: Given, as_json: bool) -> None:
        from tfbert.commands.inspect import describe, inspect

        summary = inspect(task, given)
        if as_json:
            job.print_json(summary)
        else:
            encoding = sys.stdout.encoding or "ascii"
            click.echo(describe(summary).encode(encoding, "backslashreplace").decode(encoding))

    return command


@click.group("inspect", commands=[_inspect_command(task) for task in INSPECTED])
def inspect_files() -> None:
    """Show what fine-tuning would read from files: format, counts, labels, lengths, repeats and examples.

    \b
    tfbert inspect classify --train train.csv
    """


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


@click.command(cls=Command)
@options(training_flags("pretrain"))
def prepare(given: Given) -> None:
    """Build the prepared store ahead of training, and print its folder.

    Give it the run's flags or config, since its model, length and held-out data decide the store. Ranks that share a
    cache folder share the work.

    \b
    tfbert prepare --model modern-mini --vocab vocab.txt --train texts/ --max-length 128
    """
    folders = [folder for data, _ in training.prepare(given, job.arguments()) for folder in data.folders()]
    if launched_rank() == 0:
        for folder in dict.fromkeys(folders):
            click.echo(urls.as_urls(str(folder)))


@click.command(cls=Command)
@options(training_flags("pretrain"))
@click.option("--json", "as_json", is_flag=True, help=_AS_JSON)
def buckets(given: Given, as_json: bool) -> None:
    """Show bucket keys, counts, batch sizes and padding, without training.

    It takes the flags of `pretrain`, and needs only the data and the vocabulary.

    \b
    tfbert buckets --vocab vocab.txt --train texts/ --num-buckets 10 --bucket-ratio 0.5
    """
    for data, settings in training.prepare(given):
        layout = data.layout(settings.batch, settings.compute.workers or 1)
        if as_json:
            more = {"steps": data.buckets.steps, "padding_fraction": layout.padding_fraction()}
            job.print_json(dataclasses.asdict(data.buckets) | more)
        else:
            click.echo(layout.describe())
