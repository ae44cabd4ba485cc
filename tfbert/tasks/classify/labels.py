"""What the training labels say of a classifier's head: its classes, or the scale of its scores."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence

import numpy as np

from tfbert.console import log
from tfbert.readers.labelled import LabelledText
from tfbert.readers.labels import GROUPED_DIGITS, SEVERAL_LABELS
from tfbert.readers.lines import Line

LABEL_SCALE = "tfbert_label_scale"  # The mean and the spread by which a regression's labels are standardised.
MULTI_LABEL = "multi_label_classification"  # A problem_type, as transformers calls it.
LABEL_SHARES = "tfbert_label_shares"  # For each of its labels, the share of the training texts that have it.
THRESHOLDS = "tfbert_thresholds"  # For each of its labels, the probability from which that is given.
_YES = {("0", "1"): "1", ("false", "true"): "true", ("no", "yes"): "yes"}
_USUAL = 10  # A head that starts near 0 reaches scores up to this size.
_EARLY = 1000  # Rows after which the labels are first checked.


def classes_of(items: Iterable[LabelledText]) -> Iterator[tuple[Line, str]]:
    firsts: dict[str, Line] = {}
    for number, item in enumerate(items):
        assert item.label is not None
        if re.fullmatch(r"-?\d*[.,]\d*[1-9]\d*", item.label):
            several = f" If it lists several labels, {SEVERAL_LABELS}" if "," in item.label else ""
            raise item.line.refusal(
                f"the label {item.label!r} looks like a score, not a class. Give --regression for scores.{several}"
            )
        firsts.setdefault(item.label, item.line)
        if number == _EARLY:
            _refuse_joined(firsts)
        yield item.line, item.label
    for label in _refuse_joined(firsts)[:1]:
        log.warning(f"{label!r} is trained as one class. If it lists several labels, {SEVERAL_LABELS}")


def _refuse_joined(firsts: dict[str, Line]) -> list[str]:
    """Refuses a label that is made of others. Returns those that may be, such as "North East" or "sport|tennis"."""
    doubtful = []
    for label, line in firsts.items():
        if GROUPED_DIGITS.fullmatch(label):
            continue
        parts = re.split(r"\s*[,;|]\s*|(?<=\w)#(?=[^\W\d])|(?<=\d)\s+(?=\d)", label.strip("[]"))
        if parts[1:] and (all(part in firsts for part in parts) or all(map(str.isdecimal, parts))):
            raise line.refusal(f"{label[:40]!r} is a list of several labels: {SEVERAL_LABELS}")
        words = re.split(r"[\s/+&]+", label)
        if (parts[1:] and any(part in firsts for part in parts)) or (words[1:] and all(w in firsts for w in words)):
            doubtful.append(label)
    return doubtful


def affirming(names: Sequence[str]) -> str | None:
    """Of two labels such as 0 and 1, the one that says yes."""
    plain = {name.casefold(): name for name in names}
    return next((plain[yes] for pair, yes in _YES.items() if plain.keys() == {*pair}), None)


def is_skewed(counts: Collection[int]) -> bool:
    """Whether a model could ignore a class and still be accurate."""
    counts = [count for count in counts if count]
    return bool(counts) and (3 * max(counts) >= 2 * sum(counts) or 10 * min(counts) < max(counts))


def scale_of(items: Iterable[LabelledText], before: Sequence[float] | None) -> Sequence[float] | None:
    """The scores' mean and spread, where a head could not learn them as they are. `before` is the starting head's."""
    scores = np.fromiter((float(item.label or "") for item in items), np.float64)
    mean, spread = float(scores.mean()), float(scores.std()) or 1.0
    if before and abs(mean - before[0]) < 3 * before[1] and 1 / 3 < spread / before[1] < 3:
        mean, spread = before
    elif abs(mean) <= _USUAL and 1 / _USUAL**2 <= spread <= _USUAL:
        return None
    log.info(
        f"The training loss is that of (score - {mean:.6g}) / {spread:.6g}. The model gives the scores themselves."
    )
    return [mean, spread]


def suits_unscaled_head(scale: Sequence[float]) -> bool:
    """Whether a head that was trained on scores as they are, whichever those were, is near enough to go on from."""
    mean, spread = scale
    return spread >= 1 and abs(mean) <= _USUAL * spread
