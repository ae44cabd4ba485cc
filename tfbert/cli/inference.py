"""The commands that use a trained model, or score what it predicted."""

import os
from pathlib import Path

import click

from tfbert import config, limits
from tfbert.cli import job
from tfbert.cli.options import Command, options
from tfbert.commands import flags
from tfbert.commands.flags import Given, model_flags
from tfbert.console import log
from tfbert.distributed.launcher import launched_rank
from tfbert.errors import GotWorse, UserError
from tfbert.items.questions import read_questions
from tfbert.readers.json_files import read_object
from tfbert.readers.reading import Reading
from tfbert.storage import on_disk
from tfbert.storage.paths import find_files


@click.command(cls=Command)
@click.argument("model")
@options(model_flags("evaluate"))
@job.stopping_cleanly()
def evaluate(model: str, given: Given) -> None:
    """Score a model on held-out files, and print one JSON object.

    Flags that are left out take the values of the model or its run.

    \b
    tfbert evaluate runs/mine --eval held-out.txt
    tfbert evaluate sentence-transformers/all-MiniLM-L6-v2 --eval scifact/
    """
    flags.check_evaluate(model, given)
    ranks = job.join(config.ComputeSettings.pick(given))
    from tfbert.commands.evaluate import evaluate

    scores = evaluate(model, given, ranks)
    if ranks.rank == 0:
        job.print_json(scores)


@click.command(cls=Command)
@click.argument("model")
@options(model_flags("predict"))
@job.stopping_cleanly()
def predict(model: str, given: Given) -> None:
    """Print a prediction for each row of a table or each JSON line, in order.

    A record has "text", with "text_pair" for a pair model; or "question" and "context". With --input tickets.csv
    --output answers.xlsx, the table keeps its columns. Flags that are left out take the model's values.

    \b
    echo '{"text": "Paris is the [MASK] of France."}' | tfbert predict runs/mine
    """
    source = flags.check_predict(model, given)
    output = given.get("output", "")
    ranks = job.join(config.JobSettings.pick(given))
    from tfbert.commands.predict import open_predictor, predict, write_answers

    with ranks.together(patient=True):
        predictor = open_predictor(model, given)
        if output.lower().endswith(".npy") and predictor.served.pipeline.task != "embed":
            raise flags.only_vectors(output)
    answers = predict(model, predictor, source, given, ranks)
    if output and ranks.rank == 0:
        write_answers(Path(output), answers, source, given.get("top_k"))
        return
    for found in answers:  # Every rank must go through them, as each does its share.
        if ranks.rank == 0:
            job.print_json(found.as_json())


@click.command(cls=Command)
@click.argument("model")
@options(model_flags("export"))
@job.stopping_cleanly()
def export(model: str, given: Given) -> None:
    """Write a SavedModel that goes from strings to answers, check it, and print its folder.

    Flags that are left out take the model's values.

    \b
    tfbert export runs/mine --output serving/mine
    tfbert export runs/topics --output serving/topics --quantize int8 --eval dev.csv
    """
    if launched_rank():  # One version, also where a launcher starts the command on every rank.
        return
    flags.check_export(model, given)
    # The check compares two processes, which could not share a GPU's memory, nor agree closely enough on one.
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    from tfbert.commands.export import export

    click.echo(export(model, given))


@click.command(cls=Command)
@click.argument("old")
@click.argument("new")
@options(model_flags("compare"))
@job.stopping_cleanly()
def compare(old: str, new: str, given: Given) -> None:
    """Score two models on the same rows, and print one JSON object. Exit with 1 if NEW is worse beyond chance.

    \b
    tfbert compare runs/may runs/june --eval test.csv --output changes.xlsx
    """
    flags.check_compare(old, new, given)
    ranks = job.join(config.ComputeSettings.pick(given))
    from tfbert.commands.compare import compare, in_words

    found = compare(old, new, given, ranks)
    if ranks.rank == 0:
        job.print_json(found)
    if found["is_worse"]:
        raise GotWorse(in_words(found), on_all_ranks=True)
    log.info(in_words(found))


@click.command(cls=Command)
@click.argument("model")
@options(model_flags("select"))
@job.stopping_cleanly()
def select(model: str, given: Given) -> None:
    """Pick the rows most worth labelling next: those of which a classifier is unsure, and that are unlike each other.

    \b
    tfbert select runs/topics --input tickets.csv --count 200 --output to-label.xlsx
    """
    source = flags.check_predict(model, given, "select")
    flags.check_selection(given.get("output"))
    ranks = job.join(config.JobSettings.pick(given))
    from tfbert.commands.select import select

    rows = select(model, source, given, ranks)
    if ranks.rank == 0 and "output" not in given:
        for row in rows:
            job.print_json(row)


@click.group()
def score() -> None:
    """Score a file of predictions. Needs no TensorFlow.

    \b
    tfbert score qa --data dev-v2.0.json --predictions runs/qa/predictions.json
    """


@score.command("qa")
@click.option("--data", required=True, metavar="FILE", help="Questions with their answers.")
@click.option(
    "--predictions",
    type=click.Path(dir_okay=False, path_type=Path),
    required=True,
    help="A JSON object from question ids to answers.",
)
@options(config.ReadingSettings.fields())
def score_qa(data: str, predictions: Path, given: Given) -> None:
    """Print exact match and F1 in percent, as SQuAD's own script gives them.

    \b
    tfbert score qa --data dev-v2.0.json --predictions runs/qa/predictions.json
    """
    from tfbert.scoring.answers import as_scored, score_answers  # It loads NumPy, which --help should not wait for.

    reading = Reading(config.ReadingSettings(**given))
    predicted = read_object(on_disk(predictions), reading, limits.JSON_CHARACTERS)
    questions = list(read_questions(find_files(data), unique_ids=True, reading=reading))
    accepted = {found.id: [as_scored(answer.text, found.context) for answer in found.answers] for found in questions}
    reading.tell_total()
    if not accepted.keys() & predicted.keys():
        raise UserError(f"{predictions} answers no question of {data}. It must map question ids to answers.")
    if wrong := [name for name in accepted if not isinstance(predicted.get(name, ""), str)]:
        raise UserError(f"{predictions}: the answer to {wrong[0]} is not a string.")
    if missing := [name for name in accepted if name not in predicted]:
        log.warning(f"{len(missing):,} questions, such as {missing[0]}, have no prediction and count as wrong.")
    answers = [as_scored(predicted[found.id], found.context) if found.id in predicted else None for found in questions]
    job.print_json(score_answers(answers, list(accepted.values())))
