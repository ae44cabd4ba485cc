"""The command that shows runs in pictures."""

from pathlib import Path

import click

from tfbert import files, urls
from tfbert.cli.stopping import stopping_cleanly
from tfbert.distributed.launcher import launched_rank
from tfbert.errors import UserError
from tfbert.remote_run import fetch_history
from tfbert.run_folder import RunFolder
from tfbert.storage import Bucket, destination
from tfbert.workflows.outputs import Inputs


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
