"""The commands that put a model behind HTTP."""

import contextlib
import time

import click

from tfbert import config
from tfbert.cli import job
from tfbert.cli.options import Command, options
from tfbert.commands import flags
from tfbert.commands.flags import Given, model_flags
from tfbert.config.serving import KEY_VARIABLE
from tfbert.console import log
from tfbert.errors import UserError


def _refuse_key(context: click.Context, param: click.Parameter, key: str | None) -> None:
    """Other servers have this flag, and click would offer --no-api-key in its place."""
    if key is not None:
        raise UserError(f"Other users can read a command line. Put the key in the variable {KEY_VARIABLE}.")


@click.command(cls=Command)
@click.argument("model")
@click.option("--api-key", hidden=True, expose_value=False, callback=_refuse_key)
@options(model_flags("serve"))
@job.stopping_cleanly()
def serve(model: str, given: Given) -> None:
    """Answer over HTTP, as TensorFlow Serving, OpenAI's embeddings and text-embeddings-inference's /rerank do.

    MODEL may also be an export, whose new versions go live by themselves. The flags from --embed on are fixed there.

    \b
    tfbert serve runs/topics
    curl localhost:8501/v1/models/topics:predict -d '{"instances": ["My card has not arrived."]}'
    """
    flags.check_serve(model, given)
    from tfbert.commands.serve import serving

    with serving(model, given) as url:
        with contextlib.suppress(KeyboardInterrupt):  # A signal is how a server is meant to end.
            click.echo(url)
            while True:
                time.sleep(1)  # Python runs a handler only between calls, if another thread has got the signal.
        log.info("Finishing the accepted requests.")


@click.command(cls=Command)
@click.argument("url")
@options(config.SyncSettings.fields())
@job.stopping_cleanly()
def sync(url: str, given: Given) -> None:
    """Copy an export's two newest versions from a bucket to a folder, for TensorFlow Serving, and print the newest.

    \b
    tfbert sync s3://my-bucket/serving/topics --output /models/topics --watch
    """
    from tfbert.commands.sync import sync

    click.echo(sync(url, given))
