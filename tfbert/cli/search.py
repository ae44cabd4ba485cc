"""The commands that search documents."""

import click

from tfbert import config
from tfbert.cli import job
from tfbert.cli.options import Command, options
from tfbert.commands import flags
from tfbert.commands.flags import Given, model_flags
from tfbert.readers.lines import read_lines
from tfbert.readers.reading import Reading


@click.command(cls=Command)
@click.argument("model")
@options(flags.index_flags())
@job.stopping_cleanly()
def index(model: str, given: Given) -> None:
    """Cut documents into passages, and index them by an embedding model's vectors and by their words.

    \b
    tfbert index sentence-transformers/all-MiniLM-L6-v2 --corpus manuals/ --output indexes/manuals
    """
    flags.check_index(model, given)
    ranks = job.join(config.ComputeSettings.pick(given))
    from tfbert.commands.search.index import index

    counts = index(model, given, ranks)
    if ranks.rank == 0:
        job.print_json(counts)


@click.command(cls=Command)
@click.argument("folder", metavar="DIR")
@click.argument("query", required=False)
@options(flags.search_flags())
def search(folder: str, query: str | None, given: Given) -> None:
    """Print the documents of an index that best answer a query, as JSON lines.

    Without QUERY, each line of standard input is one, and the answers name theirs. Put -- before a QUERY that
    begins with a dash.

    \b
    tfbert search indexes/manuals "How do I descale it?" --reranker cross-encoder/ms-marco-MiniLM-L6-v2
    tfbert search indexes/manuals --eval judgements.csv
    """
    flags.check_search(query, given)
    from tfbert.commands.search.scoring import score_search
    from tfbert.commands.search.search import Searcher

    if "eval" in given:
        job.print_json(score_search(folder, given))
        return
    searcher = Searcher(folder, given)
    typed = (line.sound_text() for line in read_lines(None, Reading()) if line.text.strip())
    for asked in typed if query is None else [query]:
        for answer in searcher(asked):
            job.print_json({"query": asked, **answer} if query is None else answer)


@click.command(cls=Command)
@click.argument("model")
@options(model_flags("mine"))
@job.stopping_cleanly()
def mine(model: str, given: Given) -> None:
    """Add hard negatives to pairs: the documents that the model finds nearest to an anchor, but for its answers.

    MODEL is an embedding model, or bm25.

    \b
    tfbert mine runs/search --train pairs.csv --output triplets.jsonl
    tfbert mine bm25 --reranker cross-encoder/ms-marco-MiniLM-L6-v2 --train pairs.csv --output triplets.jsonl
    """
    flags.check_mine(model, given)
    ranks = job.join(config.ComputeSettings.pick(given))
    from tfbert.commands.search.mine import mine

    mine(model, given, ranks)
