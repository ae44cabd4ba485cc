"""The commands that train nothing: those that set a machine up and try it, and `vocab`, `tokenize` and `report`."""

from pathlib import Path

import click

from tfbert import config, files, urls
from tfbert.cli import job
from tfbert.cli.job import print_json, stopping_cleanly
from tfbert.cli.options import Command, options
from tfbert.commands.flags import Given, input_file
from tfbert.console import log
from tfbert.distributed.devices import hide_gpus
from tfbert.distributed.launcher import launched_rank
from tfbert.errors import UserError
from tfbert.readers.reading import Reading
from tfbert.remote_run import fetch_history
from tfbert.run.overwriting import Inputs, check_answers
from tfbert.run.request import check_model
from tfbert.run_folder import RunFolder
from tfbert.storage import Bucket, destination
from tfbert.storage.paths import find_files, watching
from tfbert.storage.uploads import check_target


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
    elif given or output or cache_dir:
        idle = min(given, default="output" if output else "cache_dir")
        raise UserError(f"{config.flag(idle)} needs --self-test.")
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


@click.command(cls=Command)
@click.option("--train", multiple=True, required=True, metavar="FILES", help="Corpus files, folders or globs.")
@click.option("--size", type=click.IntRange(16), required=True, help="The number of tokens.")
@click.option("--output", type=click.Path(dir_okay=False, path_type=Path), required=True, help="The file to write.")
@click.option(
    "--kind",
    type=click.Choice(["wordpiece", "bpe"]),
    default="wordpiece",
    show_default=True,
    help="wordpiece writes one token a line; bpe is byte-level, and writes a tokenizer.json.",
)
@click.option("--cased/--uncased", default=None, help="Keep case and accents.  [default: only for bpe]")
@options(config.CorpusSettings.fields())
def vocab(train: tuple[str, ...], size: int, output: Path, kind: str, cased: bool | None, given: Given) -> None:
    """Learn a tokenizer for a new model.

    \b
    tfbert vocab --train texts/ --size 30000 --output vocab.txt
    tfbert vocab --kind bpe --train texts/ --size 30000 --output tokenizer.json
    """
    paths = find_files(train)
    settings = config.CorpusSettings(**given)
    Inputs(train).check_output("--output", output)
    check_target(output)
    if not urls.is_url(output):
        output.parent.mkdir(parents=True, exist_ok=True)
    hide_gpus()
    from tfbert.readers.corpus import read_corpus
    from tfbert.text import Vocabulary, learn_byte_pairs, learn_vocabulary

    reading = Reading(settings)
    texts = (passage.text for passage in read_corpus(paths, settings, reading))
    with watching(paths):
        vocabulary: Vocabulary = (
            learn_byte_pairs(texts, size, cased is not False)
            if kind == "bpe"
            else learn_vocabulary(texts, size, bool(cased))
        )
    reading.tell_total()
    with stopping_cleanly(), destination(output) as path:
        vocabulary.save_tokens(path)
    log.info(f"Wrote {len(vocabulary):,} tokens to {urls.join(output) if urls.is_url(output) else output}")


@click.command(cls=Command)
@click.argument("model")
@options(
    {"input": config.PredictSettings.fields()["input"], "cased": config.ModelOverrides.fields()["cased"]}
    | config.ReadingSettings.fields()
)
def tokenize(model: str, given: Given) -> None:
    """Print ids, tokens and character offsets for each {"text": ...} line.

    MODEL may also be a vocabulary file.

    \b
    echo '{"text": "Hello, world"}' | tfbert tokenize google-bert/bert-base-uncased
    """
    path = input_file(given.get("input"))
    reading = Reading(config.ReadingSettings.pick(given))
    check_model(model)
    check_answers(path, None)
    hide_gpus()
    from tfbert.commands.predict import tokenize

    for result in tokenize(model, path, given.get("cased"), reading):
        print_json(result)


@click.command()
@click.argument("runs", nargs=-1, required=True, metavar="RUN...")
@click.option(
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    default="report.html",
    show_default=True,
    metavar="FILE.html",
    help="The page to write.",
)
def report(runs: tuple[str, ...], output: Path) -> None:
    """Write one HTML page that compares runs, finished or not, and print its path.

    \b
    tfbert report runs/a runs/b --output report.html
    """
    if launched_rank():
        return
    Inputs().check_output("--output", output)
    is_there = Bucket(output).entry() if urls.is_url(output) else output.is_file()
    if is_there and output.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"--output would replace {output}, which is no HTML file. Choose another name.")
    from tfbert.reports import RunHistory, render_page

    folders = [fetch_history(run) if urls.is_url(run) else RunFolder(run) for run in dict.fromkeys(runs)]
    page = render_page([RunHistory.read(folder) for folder in folders])
    with stopping_cleanly(), destination(output) as path:
        files.write_text(path, page)
    click.echo(urls.join(output) if urls.is_url(output) else output)
