"""What a run's score means, in plain words, and the one thing that would most likely raise it."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tfbert.console import log, printable
from tfbert.errors import GotWorse
from tfbert.tasks.evaluation import Evaluation
from tfbert.training.checkpoints import BestScore

UNSCORED = "The model was not scored. To learn how good it is, give --eval FILES or --hold-out 0.1."
_UNSEEN_ROWS = "New data will score lower: give --eval rows that neither this model nor an ancestor has trained on."
_START_WON = "The starting model won: no step of training beat it, so its weights are the ones saved."
_POINTS_STILL_GAINED = 1.0  # Between the last two evaluations, although the rate was falling to 0.
_ENOUGH_ROWS = 3  # Of a label, to say that the model never finds it.
_WIDE = 10.0  # Points between the ends of an interval.
_LEARNT_BY_HEART = 0.25  # Of the first loss.
_WORSE_LOSS = 1.25  # Times the starting model's.
_MISTAKES_SHOWN = 3


class Verdict(NamedTuple):
    text: str
    interval: tuple[float, float] | None = None  # Of the score that the text names.


class Evidence(NamedTuple):
    """All that a verdict rests on."""

    found: Evaluation
    metric: str  # The score that has chosen the model.
    usual_metric: str  # The one that would have, without --best-metric.
    starting: Mapping[str, float] = {}  # The starting model's scores, where it could be scored.
    best: BestScore = BestScore()  # After the last evaluation.
    losses: Sequence[float] = ()  # The first training loss, and the last ones.
    seen_rows: int | None = 0  # As in `PreparedData`, like the next.
    is_training_score: bool = False
    clipped_to: int | None = None  # The length, if many training texts were clipped to less than the model can read.
    given_rate: float | None = None  # --learning-rate, if the user gave it.
    length_flag: str = "--epochs"  # The flag by which the run would get longer.
    keeps_start: bool = False  # No step has beaten the starting model.
    caveat: str = ""  # That of the held-out examples. No other advice can rest on their score.

    def verdict(self) -> Verdict:
        """Raises GotWorse if the model is worse than the one that it started from, beyond chance."""
        found = self.found
        if not found.intervals:
            return self._without_interval("mlm_loss" if "mlm_loss" in found.scores else self.metric)
        name = next(name for name in (self.metric, self.usual_metric, *found.intervals) if name in found.intervals)
        low, high = found.intervals[name]
        score = found.scores[name]
        guess = found.guessing.get(name, 0.0)
        before = self.starting.get(f"starting_{name}")
        label = found.scores.get("positive_label")

        shown = f"{name} of {label!r}" if name == "f1" and label is not None else name
        told = f"{self._opening} {shown} is {score:.1f} (95% interval: {low:.1f} to {high:.1f})"
        if self.keeps_start:
            told += f".{self._of_baseline(name, low)}{self._of_abstaining} {_START_WON}"
            return Verdict(f"{told} {self.caveat or 'Give more rows, or a lower --learning-rate.'}", (low, high))
        if before is None or name in found.guessing:
            told += f", where always guessing gets {guess:.1f}"
        told += "." if before is None else f", and the starting model's was {before:.1f}."

        told += self._of_baseline(name, low) + self._of_abstaining

        is_poor = bool(found.doubt) or (low <= guess and score < 100)
        if before is not None and before > high and (self._is_fair or (is_poor and not self.is_training_score)):
            raise _got_worse(told)
        if self.is_training_score:
            advice = _UNSEEN_ROWS
        elif self.caveat and not is_poor:
            advice = self.caveat
        elif before is not None and before > score:
            advice = "The starting model scored better. Keep that one, or give a lower --learning-rate."
        elif found.scores.get(f"retriever_{name}", 0) > score:
            advice = "It makes the retriever's order worse: do without it, or start from a published reranker."
        elif is_poor:
            advice = self._for_a_poor_model(is_uncertain=score > guess and high - low > 2 * _WIDE)
        elif before is not None and before >= low:
            advice = "Any gain may be chance: compare the two on more rows."
        else:
            advice = self._for_a_good_model(high - low)
        if self.seen_rows is None:
            told += " That may flatter, as this run or an ancestor has no list of the rows that it trained on."
        return Verdict(f"{told} {advice}", (low, high))

    def _of_baseline(self, name: str, low: float) -> str:
        scores = self.found.scores
        if f"bm25_{name}" in scores:
            bm25 = scores[f"bm25_{name}"]
            before = scores.get(f"retriever_{name}", bm25)
            return f" The retriever alone gets {before:.1f}." * (before != bm25) + f" BM25 gets {bm25:.1f}."
        cheap = scores.get(f"tfidf_{name}")
        if cheap is None:
            return ""
        is_as_good = cheap >= low and not self.is_training_score
        return f" TF-IDF with a linear model gets {cheap:.1f}{', so an encoder may not be needed' * is_as_good}."

    @property
    def _of_abstaining(self) -> str:
        coverage = self.found.scores.get("coverage")
        if coverage is None:
            return ""
        if not coverage:
            return (
                " The model abstains on every text, as these rows cannot show that any of its answers keep to "
                "--max-error: allow a higher one, or give more rows."
            )
        wrong = self.found.scores["answered_error"]
        return f" The model answers {coverage:.1f}% of the texts, and {wrong:.1f}% of those answers are wrong."

    def _without_interval(self, name: str) -> Verdict:
        score = self.found.scores[name]
        before = self.starting.get(f"starting_{name}")
        guess = self.found.scores.get("word_frequency_loss")
        told = f"{self._opening} {name} is {score:.3g}"
        if self.keeps_start:
            return Verdict(f"{told}. {_START_WON}")
        if guess is not None:
            told += f", where guessing by word frequency gets {guess:.3g}"
        told += "." if before is None else f", and the starting model's was {before:.3g}."
        told += self._of_sources
        if name.endswith("loss") and before is not None and score > _WORSE_LOSS * before and self._is_fair:
            raise _got_worse(told)
        if self.is_training_score:
            advice = _UNSEEN_ROWS
        elif self.found.doubt or (guess is not None and score >= guess):
            advice = f"{self.found.doubt} {self._other_rate}".strip()
        else:
            advice = "For a better one, train for longer or on more data."
        return Verdict(f"{told} {advice}")

    @property
    def _of_sources(self) -> str:
        """Names the sources of a mixture on which the model is no better than guessing."""
        scores = self.found.scores
        guesses = {name.split("_")[1]: x for name, x in scores.items() if re.fullmatch(r"source_\d+_word.*", name)}
        poor = [number for number, guess in guesses.items() if scores[f"source_{number}_loss"] >= guess]
        return f" It is no better than guessing on source {' and '.join(poor)}." if poor else ""

    def _for_a_poor_model(self, is_uncertain: bool) -> str:
        if self.found.doubt:
            return f"{self.found.doubt} {self._other_rate}"
        if is_uncertain:
            advice = "Score it on more rows."
        elif self.losses and max(self.losses[1:]) < _LEARNT_BY_HEART * self.losses[0]:
            advice = "It has only learnt its training rows by heart: check their labels, or add more."
        else:
            advice = self._other_rate
        return f"That is no better than guessing, as far as these rows can tell. {advice}"

    def _for_a_good_model(self, width: float) -> str:
        if self.clipped_to:
            return f"Many texts were clipped to {self.clipped_to} tokens: raise --max-length."
        classes = [own for own in self.found.details.get("per_class", {}).values() if own["support"]]
        if missed := sum(not own["recall"] and own["support"] >= _ENOUGH_ROWS for own in classes):
            by_class = "" if self.metric in ("f1", "macro_f1") else ", or give --best-metric macro_f1"
            return f"It never finds {missed:,} of the {len(classes):,} labels: add rows for those{by_class}."
        gain = self.best.gain
        if gain >= max(_POINTS_STILL_GAINED, width / 2) and not (
            self.best.evaluations_since or self.metric.endswith("loss")
        ):
            return f"It was still improving, by {gain:.1f} at its last evaluation: give more {self.length_flag}."
        if width > _WIDE:
            return "To know it more closely, score it on more rows."
        return "For a better one, add labelled rows, or start from a larger model."

    @property
    def _is_fair(self) -> bool:
        """Whether the starting model cannot have learnt the scored rows by heart."""
        return not self.is_training_score and self.seen_rows is not None

    @property
    def _opening(self) -> str:
        return "This is a training score:" if self.is_training_score else "The held-out"

    @property
    def _other_rate(self) -> str:
        if self.given_rate is None:
            return f"Give more {self.length_flag}."
        return f"Leave out --learning-rate {self.given_rate:g}, for a rate that suits the model."


def _got_worse(told: str) -> GotWorse:
    remedy = "Keep that one, or start a new run with a lower --learning-rate."
    return GotWorse(f"Training has made the model worse, so it is not saved. {told} {remedy}", on_all_ranks=True)


def tell_mistakes(details: Mapping[str, Any]) -> None:
    """Logs a classifier's weakest classes, and its worst mix-ups and mistakes. The result has more of each."""
    if not details.get("mistakes"):
        return

    def mix_up(found: Mapping[str, Any]) -> str:
        return f"{found['label'] or 'no label'} taken for {found['predicted_label'] or 'no label'}"

    weakest = sorted(details["per_class"].items(), key=lambda pair: pair[1]["f1"])
    sections = {
        "The weakest classes:": [f"{name}: F1 {own['f1']:.1f} on {own['support']:,}" for name, own in weakest],
        "The most confused:": [f"{mix_up(own)}: {own['count']:,} time(s)" for own in details["confusions"]],
        "The most confident mistakes:": [f"{mix_up(own)}: {own['text'][:80]!r}" for own in details["mistakes"]],
    }
    for title, lines in sections.items():
        if lines:
            log.info(title)
        for line in lines[:_MISTAKES_SHOWN]:
            log.info(printable(f"  {line}"))
