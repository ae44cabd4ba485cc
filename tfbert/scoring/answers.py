"""SQuAD's exact match and F1."""

import collections
import re
import statistics
import string
import unicodedata
from collections.abc import Sequence

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
# Thai, Lao, Myanmar, Khmer, kana and Chinese characters.
UNSPACED = re.compile(
    "[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003134f]"
)


def as_scored(answer: str, context: str) -> str:
    """In a context whose script has no spaces, each character counts as a word, and no script's punctuation counts.

    The context decides, so that English which quotes a Chinese name keeps the official script's scores.
    """
    if len(UNSPACED.findall(start := context[:1000])) <= len(re.findall(r"[^\W\d]+", UNSPACED.sub(" ", start))):
        return answer
    plain = "".join(character for character in answer if unicodedata.category(character)[0] != "P")
    return UNSPACED.sub(r" \g<0> ", plain)


def _words(answer: str) -> list[str]:
    return re.sub(r"\b(a|an|the)\b", " ", answer.lower().translate(_NO_PUNCTUATION)).split()


def score_answer(predicted: str | None, accepted: Sequence[str]) -> tuple[float, float]:
    """(exact, F1) against the best of the accepted answers. With none, only an empty prediction is right."""
    if predicted is None:
        return 0.0, 0.0
    found = _words(predicted)
    golds = [words for words in map(_words, accepted) if words] or [[]]

    def f1(gold: list[str]) -> float:
        shared = (collections.Counter(gold) & collections.Counter(found)).total()
        return 2 * shared / (len(gold) + len(found)) if gold or found else 1.0

    return float(found in golds), max(map(f1, golds))


def score_answers(predicted: Sequence[str | None], accepted: Sequence[Sequence[str]]) -> dict[str, float]:
    """Under the names that SQuAD 2.0's own script uses."""
    scored = list(map(score_answer, predicted, accepted))
    groups = {"": scored}
    if not all(accepted):
        groups["HasAns_"] = [pair for pair, answers in zip(scored, accepted, strict=True) if answers]
        groups["NoAns_"] = [pair for pair, answers in zip(scored, accepted, strict=True) if not answers]
    scores: dict[str, float] = {}
    for prefix, pairs in groups.items():
        if pairs:
            exact, f1 = (100 * statistics.fmean(column) for column in zip(*pairs, strict=True))
            scores |= {f"{prefix}exact": exact, f"{prefix}f1": f1, f"{prefix}total": len(pairs)}
    return scores
