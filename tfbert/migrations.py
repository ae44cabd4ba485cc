"""What lets today's code open what earlier code has stored, and go on with the runs that it began."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from tfbert.console import log


class Rules(NamedTuple):
    """How a run's data decides its labels, its split, its length and its score. A run keeps the rules it began with.

    run.json holds their `version`. Under version 1 all the others are off, and under each later one fewer.
    """

    version: int = 6
    inherits_labels: bool = True  # A new head keeps the labels of the starting model's.
    spares_rare_labels: bool = True  # --hold-out leaves each label a text to train on.
    trains_little_data_longer: bool = True
    judges_skewed_data_by_f1: bool = True
    moves_thresholds_into_biases: bool = True
    refuses_unfit_records: bool = True  # TFRecords that are too long, or that come with flags for masking.
    # Without it, no file is refused as a whole, and these stay as they are written: Parquet's numbers, B-O, a list of
    # one label and a text that was annotated twice. A search then scores only the queries that can find something.
    reads_by_format: bool = True
    stops_at_doubts: bool = True  # About an encoding, the text's column, or what a class stands for.
    # Without it, a corpus keeps its duplicates and held-out documents, and is cut and shuffled as one whole. Held-out
    # text is then masked by its place in that.
    reads_in_parts: bool = True
    doubts_any_review: bool = True  # A rejection under any name that a reviewer might give its column.
    doubts_any_total: bool = True  # Among pairs too, and in a last row whatever it is called.
    makes_pairs: bool = True  # Of documents. Without it, a title and its whole text are a pair.
    start_competes: bool = True  # The starting model is kept unless training gains on it.


def rules_of(record: Mapping[str, Any]) -> Rules:
    """Those of the run whose run.json is `record`. An empty record stands for a new run."""
    version = record.get("rules", 1) if record else Rules().version
    if version == 1:
        return Rules(1, *[False] * (len(Rules._fields) - 1))
    if version >= Rules().version:
        return Rules()
    since = {"reads_by_format": 3, "stops_at_doubts": 4, "reads_in_parts": 5}
    since |= dict.fromkeys(["doubts_any_review", "doubts_any_total", "makes_pairs", "start_competes"], 6)
    return Rules(version, **{name: version >= first for name, first in since.items()})


# The defaults that these fields had at first. A run that did not record its own defaults goes by them, and a store's
# fingerprint names a setting only where it differs from them.
FIRST_DEFAULTS: Mapping[str, Any] = {
    "scale_labels": False,
    "label_word_parts": False,
    "respell_tags": False,
    "text_as_written": False,
    "max_answer_length": 30,
    "probe": False,
    "calibrate": False,
}
# What a run went by if its identity lacks these entries.
_BEFORE_THEIR_TIME = {
    "--schedule": "linear",
    "--warmup-steps": None,
    "--final-mask-prob": None,
    "--eval-mask-prob": None,
    "--hold-out": None,
    "--loss": None,
    "--mix": None,
    "--global-rope-theta": None,
    "--max-error": None,
    "unlabelled data": None,
    "teacher": None,
    "list of phases": None,
}


def begun_defaults(record: Mapping[str, Any], fields: Mapping[str, Any], task: Mapping[str, Any]) -> dict[str, Any]:
    """The defaults with which a run began. `fields` and `task` are today's, of its settings and of its task."""
    first = {name: FIRST_DEFAULTS.get(name, default) for name, default in fields.items()}
    if "task_defaults" in record:
        return first | record["task_defaults"]
    # Such a run did not record its defaults. From Python it had the fields' own, and as a command its task's.
    defaults = {**fields, **task}
    for name, value in first.items():
        if defaults[name] != value and record["settings"].get(name, value) == value:
            log.info(f"Unless it is given, --{name.replace('_', '-')} stays {value}, as when this run began.")
            defaults[name] = value
    return defaults


def begun_identity(record: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, Any]:
    """A run's identity in today's terms, to be compared with `now`."""
    identity = _BEFORE_THEIR_TIME | record["identity"]
    # The recipes once left dropout to the model, and now state the same rate. The architecture's digest holds it.
    if identity.get("--dropout") is None and identity.get("architecture") == now.get("architecture"):
        identity.pop("--dropout", None)
    return identity


def begun_stores(record: Mapping[str, Any], phase: int = 0) -> list[str | None]:
    """The names of the training stores of a run or of its phase, one for each source.

    Before run.json held a name, it was the start of the data's fingerprint.
    """
    if phases := record.get("phases", [])[max(phase - 1, 0) :]:
        return phases[0]["stores"]
    return [record.get("store") or record.get("data_fingerprint", "")[:24] or None]


def store_of_run(begun: str, stem: str) -> str:
    """The name of the store that a run keeps, given the one that it began on and the start of the wanted fingerprint.

    A run from before stores' names ended in a key of the code has stores named by their stems alone, also for its
    held-out data.
    """
    return begun if "-" in begun else stem


def store_predates_checksums(manifest: Mapping[str, Any]) -> bool:
    """Whether a store.json is from before stores had checksums. Only its shards' sizes and headers can be checked."""
    return "checksum" not in manifest and not any("sha256" in shard for shard in manifest.get("shards", ()))
