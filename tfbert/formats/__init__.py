"""What the fields of each tool's files mean. Nothing here imports TensorFlow.

A format is one file. It says how it is recognised and how it counts offsets, and rewrites its tool's records as those
of the plain table, which `tfbert.items` reads. A line in `FORMATS` makes it known.
"""

import dataclasses
from collections.abc import Iterator

from tfbert.errors import UserError, suggestion
from tfbert.formats import (
    beir,
    brat,
    conll,
    conllu,
    dataturks,
    doccano,
    documents,
    dpr,
    fasttext,
    folders,
    label_studio,
    parquet,
    prodigy,
    sentence_transformers,
    spacy,
    squad,
    table,
)
from tfbert.formats.base import Format, Source

# A file has the first that recognises it. Those that are no tables come first, as a look at records parses the file.
FORMATS = (
    folders.FOLDERS,
    brat.BRAT,
    beir.TREC,
    beir.BEIR,
    fasttext.FASTTEXT,
    table.TEXT,
    documents.DOCUMENTS,
    squad.SQUAD,
    squad.MRQA,
    spacy.SPACY,
    conllu.CONLLU,
    conll.CONLL,
    prodigy.PRODIGY,
    label_studio.LABEL_STUDIO,
    dataturks.DATATURKS,
    doccano.DOCCANO,
    dpr.DPR,
    sentence_transformers.MINED,
    parquet.PARQUET,
    table.TABLE,
)


def with_formats(first: Source) -> Iterator[tuple[Source, Format]]:
    """Each of the files that the `first` one is among, with its format. Each is to be read before the next is taken."""
    reading = first.reading
    done: set[int] = set()
    for index in range(len(first.paths)):
        if index in done:
            continue
        source = dataclasses.replace(first, index=index)
        format = _format_of(source)
        if format.joins_files and reading.rules.reads_by_format:
            later = range(index + 1, len(first.paths))
            source.joined = [other for other in later if _format_of(source.aside(other)) is format]
            done.update(source.joined)
        if format.name not in reading.formats:
            reading.formats.append(format.name)
            reading.tell("format", f"Format: {format.name} ({source.path.name}). --format names another.")
        yield source, format
        if format.takes_all_files:
            break
    first.left_out.tell(reading)


def _format_of(source: Source) -> Format:
    formats = {format.name: format for format in FORMATS if source.task in format.tasks}
    name = source.settings.format
    if name is None:
        possible = (format for format in formats.values() if source.index == 0 or not format.takes_all_files)
        return next(format for format in possible if format.recognises(source))
    if name not in formats:
        known = ", ".join(sorted(formats))
        raise UserError(f"For {source.task}, --format is one of {known}, not {name!r}.{suggestion(name, formats)}")
    return formats[name]
