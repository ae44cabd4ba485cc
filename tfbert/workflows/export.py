"""Writes a model as a SavedModel, and with --quantize also in 8 bits."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tfbert.config import ExportSettings, QuantizeSettings
from tfbert.errors import UserError
from tfbert.serving.saved_model import export_model
from tfbert.workflows.evaluate import open_held_out
from tfbert.workflows.models import open_served, open_trained, without


def export(name: str, output: str | Path, stated: Mapping[str, Any]) -> Path | str:
    """Adds a version of the SavedModel to `output`. `stated` are the flags of `export`."""
    settings, quantizing = ExportSettings.pick(stated), QuantizeSettings.pick(stated)
    given = without(stated, ExportSettings, QuantizeSettings)
    served = open_served(name, given, settings)
    if not quantizing.quantize:
        return export_model(served, output)
    from tfbert.workflows.quantizing import add_int8

    if served.pipeline.task == "embed" and quantizing.eval:
        raise UserError("--eval scores a model's head, and this export gives embeddings. Leave it out.")
    if served.pipeline.task == "embed" and served.has_prompt:
        raise UserError('The int8 model takes token ids, and cannot add a prompt. Give --prompt "", and add it first.')
    held_out = open_held_out(open_trained(name, given), quantizing.eval) if quantizing.eval else None
    return export_model(served, output, functools.partial(add_int8, served, held_out))
