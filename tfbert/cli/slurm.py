"""The command that prints a batch script for Slurm."""

import dataclasses
import os
import sys

import click

from tfbert.cli import inference, search, tools, training
from tfbert.cli.options import options, parse
from tfbert.clusters.kubernetes import name_for
from tfbert.clusters.slurm import BatchScriptSettings, batch_script
from tfbert.commands.flags import Given
from tfbert.commands.train import make_request
from tfbert.errors import UserError
from tfbert.run.request import check_urls
from tfbert.tasks import BUILT_IN

_ON_RANKS = [
    training.pretrain,
    training.finetune,
    training.prepare,
    inference.evaluate,
    inference.predict,
    search.mine,
    search.index,
    tools.doctor,
]


@click.command(context_settings={"allow_interspersed_args": False})
@options(BatchScriptSettings.fields())
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED, metavar="-- COMMAND...")
def slurm(command: tuple[str, ...], given: Given) -> None:
    """Print a Slurm batch script that runs pretrain, finetune, prepare, evaluate, predict, mine, index or doctor.

    At its time limit or a preemption, training saves and the job is requeued. Give any other flag to sbatch itself.

    \b
    tfbert slurm --nodes 2 --gpus-per-node 8 --time 4:00:00 -- pretrain --config mine.yaml --output runs/mine | sbatch
    """
    job = BatchScriptSettings.pick(given)
    words, found, given = parse(command, _ON_RANKS)
    if found.name in BUILT_IN:
        request = make_request(found.name, given)
        check_urls(request.settings())
        given = request.given
    if given.get("workers") not in (None, tasks := job.nodes * job.ranks_per_node):
        raise UserError(
            f"--workers is {given['workers']}, but Slurm will start {tasks} rank(s). "
            "Leave it out, and give --nodes or --ntasks-per-node before the `--`."
        )
    if given.get("comm_backend") not in (None, "auto", "horovod"):
        raise UserError("Slurm's tasks talk through Horovod: leave out --comm-backend.")
    job = dataclasses.replace(job, job_name=job.job_name or name_for(given.get("output") or words[0], 64))
    resumes = found.name in (*BUILT_IN, "prepare", "index")
    script = batch_script(job, [sys.executable, "-m", "tfbert", *words], resumes)
    click.echo(os.fsencode(script), nl=False)  # As bytes, which is what a file's name is.
