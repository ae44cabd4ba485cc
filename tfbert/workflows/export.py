"""From what the user calls a model to a new version of its SavedModel."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tfbert.config import DataSettings, ExportSettings, flag
from tfbert.errors import UserError
from tfbert.modeling import BertEncoder
from tfbert.serving import Served
from tfbert.text import Vocabulary
from tfbert.workflows.models import check_length, find_model, open_trained, task_of


def open_served(name: str, given: Mapping[str, Any], settings: ExportSettings) -> tuple[Served, Vocabulary]:
    """Any model, also one with no head. `given` overrules the model's own settings."""
    folder = find_model(name)
    vocabulary = folder.vocabulary(given.get("cased"))
    if task_of(folder) and not settings.embed:
        _, task, max_length = open_trained(name, given, folder)
        served = task.served(folder, max_length, settings)
    else:
        if foreign := sorted(given.keys() - {"max_length", "cased"}):
            raise UserError(f"{flag(foreign[0])} does not apply to embeddings.")
        own = folder.content.get("tfbert_max_length", folder.config.max_position_embeddings)
        max_length = DataSettings(max_length=given.get("max_length", own)).max_length
        check_length(max_length, folder.config)
        folder.load_whole(encoder := BertEncoder(folder.config))
        served = Served(encoder, max_length, settings)
    if settings.pair is not None and served.task != "classify":
        raise UserError("--pair and --no-pair are for classifiers.")
    return served, vocabulary


def export(name: str, output: str | Path, given: Mapping[str, Any], settings: ExportSettings) -> Path:
    from tfbert.serving.saved_model import export_model  # It brings gRPC's protos, which predicting does not need.

    return export_model(*open_served(name, given, settings), output)
