"""The commands that take text and give a vocabulary or tokens."""

from pathlib import Path
from typing import Any

import click

from tfbert import config, urls
from tfbert.cli.options import Command, options
from tfbert.cli.runtime import print_json
from tfbert.cli.stopping import stopping_cleanly
from tfbert.console import log
from tfbert.distributed.devices import hide_gpus
from tfbert.readers.reading import Reading
from tfbert.storage import destination, on_disk
from tfbert.storage.paths import find_files, watching
from tfbert.storage.uploads import check_target
from tfbert.workflows import preflight
from tfbert.workflows.outputs import Inputs, check_answers


def _input_file(ctx: click.Context, param: click.Parameter, value: str | None) -> Path | None:
    if value is None or value == "-":
        return None
    click.Path(exists=True, dir_okay=False).convert(path := on_disk(value), param, ctx)
    return path


input_option = click.option(
    "--input",
    "path",
    type=click.Path(dir_okay=False, allow_dash=True, readable=False),
    callback=_input_file,
    help="JSON Lines, or a table in a file.  [default: standard input]",
)
cased_option = click.option(
    "--cased/--uncased", default=None, help="Overrule the model's casing, or state that of a checkpoint of Google's."
)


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
@options(config.CorpusSettings)
def vocab(train: tuple[str, ...], size: int, output: Path, kind: str, cased: bool | None, **corpus: Any) -> None:
    """Learn a tokenizer for a new model.

    \b
    tfbert vocab --train texts/ --size 30000 --output vocab.txt
    tfbert vocab --kind bpe --train texts/ --size 30000 --output tokenizer.json
    """
    paths, settings = find_files(train), config.CorpusSettings(**corpus)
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
    log.info(f"Wrote {len(vocabulary):,} tokens to {output}")


@click.command(cls=Command)
@click.argument("model")
@input_option
@cased_option
@options(config.ReadingSettings)
def tokenize(model: str, path: Path | None, cased: bool | None, **values: Any) -> None:
    """Print ids, tokens and character offsets for each {"text": ...} line.

    MODEL may also be a vocabulary file.

    \b
    echo '{"text": "Hello, world"}' | tfbert tokenize google-bert/bert-base-uncased
    """
    reading = Reading(config.ReadingSettings(**values))
    preflight.check_model(model)
    check_answers(path, None)
    hide_gpus()
    from tfbert.workflows import predict as workflow

    for result in workflow.tokenize(model, path, cased, reading):
        print_json(result)
