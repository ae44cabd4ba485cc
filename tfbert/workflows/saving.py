"""The last stage of a run: its scores, and then its model."""

from typing import Any

from tfbert import files, writers
from tfbert.console import log
from tfbert.modeling import save_model
from tfbert.run_folder import RunFolder, is_score
from tfbert.workflows.fitting import Fitted
from tfbert.workflows.planning import Run
from tfbert.workflows.prepare import PreparedData
from tfbert.workflows.verdict import UNSCORED


def save(run: Run, fitted: Fitted, folder: RunFolder) -> dict[str, Any]:
    """Returns what tuning has added to the model's config."""
    folder.require_claim()
    (model, step, evaluation), card = fitted, run.card
    if evaluation:
        shown = {name: score for name, score in files.json_safe(evaluation.scores).items() if is_score(name)}
        card = card._replace(scores=shown, note=f"This is the model after step {step:,}.")
    card = card._replace(verdict=evaluation.scores["verdict"] if evaluation else UNSCORED)
    tuned = dict(run.data.task.finish(model, evaluation.tuned if evaluation else {}))
    with files.publishing(folder.model) as partial:
        save_model(partial, model, run.start.config, run.start.vocabulary, card, tuned)
        _write_scores(run, fitted, folder)  # Only now, as a shorter run's model may still be the one that answers.
    folder.note_new_model()
    log.info(f"The model is in {folder.model}")
    log.info(card.verdict)
    return tuned


def _write_scores(run: Run, fitted: Fitted, folder: RunFolder) -> None:
    _, step, evaluation = fitted
    if not (evaluation and run.data.held_out):  # They would be those of a shorter run.
        folder.scores.unlink(missing_ok=True)
        folder.predictions.unlink(missing_ok=True)
        folder.mistakes.unlink(missing_ok=True)
        return
    if evaluation.predictions is not None:
        files.write_json(folder.predictions, evaluation.predictions)
    if evaluation.mistakes is not None:
        writers.write_rows(folder.mistakes, evaluation.mistakes)
    scores, fingerprint = files.json_safe(evaluation.scores), run.data.held_out.store.fingerprint
    files.write_json(folder.scores, {"step": step, **scores, "data_fingerprint": fingerprint, **evaluation.details})


def final_scores(data: PreparedData, folder: RunFolder) -> dict[str, Any] | None:
    """eval.json, if it is of the held-out data that was given this time."""
    if data.held_out is None:
        return None
    scores = files.read_json(folder.scores) if folder.scores.exists() else {}
    if scores.get("data_fingerprint") == data.held_out.store.fingerprint:
        return scores
    log.warning(f"The run was not scored on these --eval files. `tfbert evaluate {folder.path}` does that.")
    return None
