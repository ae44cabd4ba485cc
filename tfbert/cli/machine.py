"""The commands that set a machine up and try it out."""

from pathlib import Path

import click

from tfbert import config, urls
from tfbert.cli import job
from tfbert.cli.options import options
from tfbert.commands.flags import Given
from tfbert.console import log
from tfbert.errors import UserError


@click.command("install-horovod")
@click.option("--mpi/--no-mpi", default=None, help="Build for MPI besides Gloo.  [default: where MPI is found]")
@click.option("--nccl/--no-nccl", default=None, help="Build for GPUs; needs CUDA's nvcc.  [default: as installed]")
@click.option(
    "--source",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="A copy of horovod-0.28.1.tar.gz, to use instead of downloading it.",
)
@click.option("--force", is_flag=True, help="Build again, even if a wheel is cached.")
def install_horovod(mpi: bool | None, nccl: bool | None, source: Path | None, force: bool) -> None:
    """Build Horovod for this TensorFlow, and install it.

    \b
    tfbert install-horovod --mpi
    """
    from tfbert.distributed import horovod_build

    log.info(f"Horovod {horovod_build.install(mpi, source, force, nccl)} is ready.")


@click.command()
@click.option(
    "--self-test", is_flag=True, help="Try the job's collectives, devices and gradients, and time its allreduce."
)
@click.option(
    "--output", metavar="RUN", help="For --self-test: where runs will go, a folder or a URL.  [default: here]"
)
@click.option("--cache-dir", metavar="DIR", help="For --self-test: the cache, if not the usual one.")
@options(config.JobSettings.fields())
def doctor(self_test: bool, output: str | None, cache_dir: str | None, given: Given) -> None:
    """Say what works on this machine and what is missing, or test a cluster.

    \b
    horovodrun -np 16 -H a:8,b:8 tfbert doctor --self-test
    """
    from tfbert.commands.doctor import examine

    findings = examine()
    speaks = True
    if self_test:
        settings = config.JobSettings.pick(given)
        ranks = job.join(settings)
        from tfbert.commands import self_test as tests

        findings = tests.self_test(ranks, settings.compress_allreduce, output, cache_dir)
        speaks = ranks.rank == 0
    elif idle := [
        name for name, value in {**given, "output": output, "cache_dir": cache_dir}.items() if value is not None
    ]:
        raise UserError(f"{config.flag(min(idle))} needs --self-test.")
    broken = False
    for finding in findings:
        broken |= finding.status == "broken"
        if speaks:
            click.echo(f"{finding.status:8}{finding.subject:17}{finding.detail}")
    if broken and speaks:  # Rank 0 alone, lest a launcher end it before it has printed all.
        raise SystemExit(1)


@click.command()
@click.option("--output", type=Path, default="runs/demo", show_default=True, metavar="DIR", help="The folder to fill.")
@click.option("--steps", type=click.IntRange(1), default=1500, show_default=True, help="Optimizer updates.")
def demo(output: Path, steps: int) -> None:
    """Pre-train a tiny ModernBERT on the prose that ships with Python, export it and query it. Needs no download.

    \b
    tfbert demo --output runs/demo
    """
    if urls.is_url(output):
        raise UserError("The demo's --output must be a folder on a disk.")
    from tfbert.commands.demo import run_demo

    click.echo(run_demo(output, steps))
