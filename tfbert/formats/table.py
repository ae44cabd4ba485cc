"""The plain table, whose columns go by their names, and plain text. Neither has rules of its own."""

from tfbert.formats.base import Format, Source
from tfbert.readers.corpus import is_plain_text, plain_records


def _is_text(source: Source) -> bool:
    return source.may_lack_labels and is_plain_text(source.path, source.reading, source.header.is_known)


TABLE = Format("table", ("classify", "tag", "qa", "embed"), lambda _: True, Source.records)
TEXT = Format("text", ("classify", "embed"), _is_text, lambda source: plain_records(source.path, source.reading))
