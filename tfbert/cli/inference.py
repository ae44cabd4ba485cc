"""The commands that use a trained model, or score what it predicted."""

import importlib.util
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click

from tfbert import config, limits
from tfbert.cli import runtime
from tfbert.cli.options import Command, build, options, stated
from tfbert.cli.stopping import stopping_cleanly
from tfbert.cli.text import cased_option, input_option
from tfbert.cli.training import TASK_SETTINGS
from tfbert.config.tasks import OF_TEACHER
from tfbert.console import log
from tfbert.distributed.launcher import launched_rank
from tfbert.errors import UserError
from tfbert.readers.json_files import read_object
from tfbert.readers.reading import Reading
from tfbert.readers.squad import read_questions
from tfbert.scoring.answers import as_scored, score_answers
from tfbert.storage import on_disk
from tfbert.storage.paths import find_files
from tfbert.storage.uploads import check_target
from tfbert.workflows import preflight
from tfbert.workflows.outputs import Inputs, check_answers

_FILE = click.Path(dir_okay=False, path_type=Path)
_FOR_TRAINING = ["regression", "multi_label", "scale_labels", "label_word_parts", "respell_tags", "drop_labels"]
_FOR_TRAINING += ["final_mask_prob", "eval_mask_prob", "bare_encoder", "matryoshka", *OF_TEACHER]
_FOR_EMBEDDING = config.EmbedSettings.names() - config.ClassifySettings.names()
_FOR_SERVING = config.QASettings.names() - config.ReadingSettings.names() - {"n_best"}
_FOR_HELD_OUT = {name for group in TASK_SETTINGS.values() for name in group.names()} - _FOR_SERVING
_FOR_HELD_OUT -= {*_FOR_TRAINING, *config.PretrainSettings.names() - config.CorpusSettings.names(), "n_best"}
_FOR_HELD_OUT -= _FOR_EMBEDDING
_batch_size = click.option(
    "--batch-size", type=click.IntRange(1), default=32, show_default=True, help="Sequences at once on each worker."
)
_max_length = click.option("--max-length", type=int, help="The most tokens in a sequence.  [default: the model's]")


@click.command(cls=Command)
@click.argument("model")
@options(config.DataSettings, without=["train", "hold_out", "synthetic_data"])
@options(config.ComputeSettings, without=["compress_allreduce"])
@options(*TASK_SETTINGS.values(), without=_FOR_TRAINING, max_answer_length=None)
@_batch_size
@cased_option
@click.option("--embed", is_flag=True, help="Score its embeddings, whatever its head, as for a BEIR folder.")
@click.option("--predictions", type=_FILE, help="Write the answers of a qa model here, in SQuAD's format.")
@click.option("--mistakes", type=_FILE, help="Write all of a classifier's mistakes here, as `predict --output` writes.")
@stopping_cleanly()
def evaluate(model: str, batch_size: int, predictions: Path | None, mistakes: Path | None, **values: Any) -> None:
    """Score a model on held-out files, and print one JSON object.

    Flags that are left out take the values of the model or its run.

    \b
    tfbert evaluate runs/mine --eval held-out.txt
    tfbert evaluate sentence-transformers/all-MiniLM-L6-v2 --eval scifact/
    """
    _check(model, stated(values), config.DataSettings)
    check_evaluation(stated(values), predictions, mistakes)
    ranks = runtime.join_job(build(config.ComputeSettings, values))
    from tfbert.workflows import evaluate as workflow

    scores = workflow.evaluate(model, stated(values), batch_size, predictions, ranks, mistakes)
    if ranks.rank == 0:
        runtime.print_json(scores)


@click.command(cls=Command)
@click.argument("model")
@input_option
@click.option(
    "--output",
    type=_FILE,
    help="Write .csv, .tsv, .xlsx, .parquet, .npy for embeddings, or else JSON Lines.  [default: standard output]",
)
@_max_length
@cased_option
@options(
    config.InputSettings,
    config.InferenceSettings,
    config.QASettings,
    config.JobSettings,
    without=["compress_allreduce"],
    max_answer_length=None,
)
@_batch_size
@stopping_cleanly()
def predict(model: str, path: Path | None, output: Path | None, batch_size: int, **values: Any) -> None:
    """Print a prediction for each row of a table or each JSON line, in order.

    A record has "text", with "text_pair" for a pair model; or "question" and "context". With --input tickets.csv
    --output answers.xlsx, the table keeps its columns. Flags that are left out take the model's values.

    \b
    echo '{"text": "Paris is the [MASK] of France."}' | tfbert predict runs/mine
    """
    _check(model, stated(values), config.DataSettings, config.InferenceSettings, config.InputSettings)
    check_answers(path, output)
    _check_target(output)
    from tfbert import writers  # It loads NumPy, which --help should not wait for.

    is_array = bool(output and writers.is_array(output))
    only_vectors = f"{output} would hold an embedding for every record: give --embed, and no --skip-bad-records."
    if is_array and values["skip_bad_records"]:
        raise UserError(only_vectors)
    reading, top_k = Reading(build(config.ReadingSettings, values)), stated(values).get("top_k")
    ranks = runtime.join_job(build(config.JobSettings, values))
    from tfbert.workflows import predict as workflow
    from tfbert.workflows.answers import write_answers
    from tfbert.workflows.models import input_columns, open_predictor

    with ranks.together(patient=True):
        if path is None and ranks.size > 1:
            raise UserError("On several ranks, give --input FILE.")
        predictor = open_predictor(model, stated(values))
        if is_array and getattr(predictor, "task", "") != "embed":
            raise UserError(only_vectors)
        columns = input_columns(model, predictor, stated(values))
    answers = workflow.predict(predictor, path, batch_size, ranks, reading, columns, top_k)
    if output and ranks.rank == 0:
        write_answers(output, answers, path, top_k)
        return
    for found in answers:
        if ranks.rank == 0:
            runtime.print_json(found.as_json())


@click.command(cls=Command)
@click.argument("model")
@click.option("--output", required=True, metavar="DIR", help="The folder that a server watches. It gets a new version.")
@_max_length
@cased_option
@options(config.ExportSettings, config.QuantizeSettings)
@options(
    *TASK_SETTINGS.values(),
    without=[name for group in TASK_SETTINGS.values() for name in group.names() - _FOR_SERVING - _FOR_HELD_OUT],
    max_answer_length=None,
)
@stopping_cleanly()
def export(model: str, output: str, **values: Any) -> None:
    """Write a SavedModel that goes from strings to answers, check it, and print its folder.

    Flags that are left out take the model's values.

    \b
    tfbert export runs/mine --output serving/mine
    tfbert export runs/topics --output serving/topics --quantize int8 --eval dev.csv
    """
    if launched_rank():  # One version, also where a launcher starts the command on every rank.
        return
    _check(model, stated(values), config.DataSettings)
    check_export(stated(values), output)
    # The check compares two processes, which could not share a GPU's memory, nor agree closely enough on one.
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    from tfbert.workflows import export as workflow

    click.echo(workflow.export(model, output, stated(values)))


@click.command(cls=Command)
@click.argument("model")
@options(config.DataSettings, without=["eval", "hold_out", "synthetic_data", "max_length"])
@click.option("--output", type=_FILE, required=True, help="Write .csv, .tsv, .xlsx, .parquet, or else JSON Lines.")
@options(config.MineSettings)
@options(config.EmbedSettings, without=[*_FOR_TRAINING, "scale", "score_column", "decimal_comma", "max_negatives"])
@options(config.ComputeSettings, without=["compress_allreduce", "deterministic"])
@_max_length
@_batch_size
@cased_option
@stopping_cleanly()
def mine(model: str, output: Path, batch_size: int, **values: Any) -> None:
    """Add hard negatives to pairs: the documents that the model finds nearest to an anchor, but for its answers.

    \b
    tfbert mine runs/search --train pairs.csv --output triplets.jsonl
    """
    _check(model, stated(values), config.DataSettings, config.MineSettings)
    check_mining(stated(values), output)
    ranks = runtime.join_job(build(config.ComputeSettings, values))
    from tfbert.workflows import mining

    mining.mine(model, stated(values), output, batch_size, ranks)


def check_evaluation(given: Mapping[str, Any], predictions: Path | None, mistakes: Path | None) -> None:
    if not find_files(given.get("eval", ()), fetch=False):
        raise UserError("Give --eval FILES.")
    for flag, output in {"--predictions": predictions, "--mistakes": mistakes}.items():
        if output:
            Inputs(given["eval"]).check_output(flag, output)
            _check_target(output)


def check_mining(given: Mapping[str, Any], output: Path) -> None:
    if not find_files(given.get("train", ()), fetch=False):
        raise UserError("Give --train FILES.")
    if output.suffix.lower() == ".npy":
        raise UserError("--output must be a table or JSON Lines, since it holds texts.")
    Inputs([*given["train"], *given.get("corpus", ())]).check_output("--output", output)
    _check_target(output)


def check_export(given: Mapping[str, Any], output: str) -> None:
    config.ExportSettings.pick(given)
    quantizing = config.QuantizeSettings.pick(given)
    if not find_files(quantizing.eval, fetch=False) and (unused := sorted(given.keys() & _FOR_HELD_OUT)):
        raise UserError(f"{config.flag(unused[0])} says how to read the files of --eval, and there are none.")
    Inputs(quantizing.eval).check_output("--output", output)
    if quantizing.quantize and not all(map(importlib.util.find_spec, ("onnx", "onnxruntime"))):
        raise UserError("--quantize needs ONNX and its runtime: pip install onnx onnxruntime")


def _check_target(output: Path | None) -> None:
    """Only rank 0 will write it."""
    if launched_rank() == 0:
        check_target(output)


def _check(model: str, given: Mapping[str, Any], *groups: type[config.Settings]) -> None:
    """A mistake should not wait for TensorFlow."""
    for group in (*groups, *TASK_SETTINGS.values()):
        group.pick(given)
    preflight.check_model_argument(model)


@click.group()
def score() -> None:
    """Score a file of predictions. Needs no TensorFlow.

    \b
    tfbert score qa --data dev-v2.0.json --predictions runs/qa/predictions.json
    """


@score.command("qa")
@click.option("--data", required=True, metavar="FILE", help="Questions with their answers.")
@click.option("--predictions", type=_FILE, required=True, help="A JSON object from question ids to answers.")
@options(config.ReadingSettings)
def score_qa(data: str, predictions: Path, **values: Any) -> None:
    """Print exact match and F1 in percent, as SQuAD's own script gives them.

    \b
    tfbert score qa --data dev-v2.0.json --predictions runs/qa/predictions.json
    """
    reading = Reading(config.ReadingSettings(**values))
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
    runtime.print_json(score_answers(answers, list(accepted.values())))
