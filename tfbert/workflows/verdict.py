"""What a run's score means, in plain words, and the one thing that would most likely raise it."""

from collections.abc import Mapping
from typing import NamedTuple

from tfbert.errors import GotWorse
from tfbert.tasks import Evaluation
from tfbert.training.checkpoints import BestScore
from tfbert.workflows.planning import Run

UNSCORED = "The model was not scored. To learn how good it is, give --eval FILES or --hold-out 0.1."
_POINTS_STILL_GAINED = 1.0  # Between the last two evaluations, although the rate was falling to 0.
_ENOUGH_ROWS = 3  # Of a label, to say that the model never finds it.
_WIDE = 10.0  # Points between the ends of an interval.
_LEARNT_BY_HEART = 0.25  # Of the first loss.
_WORSE_LOSS = 1.25  # Times the starting model's.


class Verdict(NamedTuple):
    text: str
    interval: tuple[float, float] | None = None  # Of the score that the text names.


class Standing(NamedTuple):
    """All that a verdict rests on."""

    run: Run
    found: Evaluation
    starting: Mapping[str, float]  # The starting model's scores, where it could be scored.
    best: BestScore  # After the last evaluation.
    losses: tuple[float, ...]  # The first training loss, and the last ones.

    def verdict(self) -> Verdict:
        """Raises GotWorse if the model is worse than the one that it started from, beyond chance."""
        assert self.run.evaluations
        metric, intervals = self.run.evaluations.metric, self.found.intervals
        if not intervals:
            return self._without_interval("mlm_loss" if "mlm_loss" in self.found.scores else metric)
        assert self.run.data.held_out
        usual = self.run.data.task.judged_by(self.run.data.held_out)
        name = next(name for name in (metric, usual, *intervals) if name is not None and name in intervals)
        (low, high), score, guess = intervals[name], self.found.scores[name], self.found.guessing.get(name, 0.0)
        before, label = self.starting.get(f"starting_{name}"), self.found.scores.get("positive_label")
        shown = f"{name} of {label!r}" if name == "f1" and label is not None else name
        told = f"{self._kind} {shown} is {score:.1f} (95% interval: {low:.1f} to {high:.1f})"
        told += f", where always guessing gets {guess:.1f}" * (before is None or name in self.found.guessing)
        told += "." if before is None else f", and the starting model's was {before:.1f}."
        is_poor, is_training_score = (
            bool(self.found.doubt) or (low <= guess and score < 100),
            self.run.data.is_training_score,
        )
        if before is not None and before > high and (self._is_fair or (is_poor and not is_training_score)):
            raise self._got_worse(told)
        if is_training_score:
            advice = self._unseen_rows
        elif before is not None and before > score:
            advice = "The starting model scored better. Keep that one, or give a lower --learning-rate."
        elif is_poor:
            advice = f"{self.found.doubt or 'That is no better than guessing, as far as these rows can tell.'} "
            advice += self._for_a_poor_model(is_uncertain=score > guess and high - low > 2 * _WIDE)
        elif before is not None and before >= low:
            advice = "Any gain may be chance: compare the two on more rows."
        else:
            advice = self._for_a_good_model(metric, high - low)
        if self.run.data.seen_rows is None:
            told += " That may flatter, as this run or an ancestor has no list of the rows that it trained on."
        return Verdict(f"{told} {advice}", (low, high))

    def _without_interval(self, name: str) -> Verdict:
        score, before = self.found.scores[name], self.starting.get(f"starting_{name}")
        guess, is_loss = self.found.scores.get("word_frequency_loss"), name.endswith("loss")
        told = f"{self._kind} {name} is {score:.3g}"
        told += "" if guess is None else f", where guessing by word frequency gets {guess:.3g}"
        told += "." if before is None else f", and the starting model's was {before:.3g}."
        if is_loss and before is not None and score > _WORSE_LOSS * before and self._is_fair:
            raise self._got_worse(told)
        is_poor = bool(self.found.doubt) or (guess is not None and score >= guess)
        if self.run.data.is_training_score:
            return Verdict(f"{told} {self._unseen_rows}")
        advice = f"{self.found.doubt} {self._other_rate}" if is_poor else "More data would most likely help."
        return Verdict(f"{told} {advice.strip()}")

    def _for_a_poor_model(self, is_uncertain: bool) -> str:
        if is_uncertain and not self.found.doubt:
            return "Score it on more rows."
        if self.losses and max(self.losses[1:]) < _LEARNT_BY_HEART * self.losses[0] and not self.found.doubt:
            return "It has only learnt its training rows by heart: check their labels, or add more."
        return self._other_rate

    def _for_a_good_model(self, metric: str, width: float) -> str:
        totals, length = self.run.data.train.store.totals, self.run.settings.data.max_length
        clipped = sum(count for name, count in totals.items() if "clipped" in name)
        if length < self.run.start.config.max_length and 10 * clipped > len(self.run.data.train.store):
            return f"Many texts were clipped to {length} tokens: raise --max-length."
        classes = [found for found in self.found.details.get("per_class", {}).values() if found["support"]]
        if missed := sum(not found["recall"] and found["support"] >= _ENOUGH_ROWS for found in classes):
            by_class = "" if metric in ("f1", "macro_f1") else ", or give --best-metric macro_f1"
            return f"It never finds {missed:,} of the {len(classes):,} labels: add rows for those{by_class}."
        is_clear_gain = self.best.gain >= max(_POINTS_STILL_GAINED, width / 2)
        if is_clear_gain and not (self.best.evaluations_since or metric.endswith("loss")):
            return f"It was still improving, by {self.best.gain:.1f} at its last evaluation: give more {self._longer}."
        if width > _WIDE:
            return "To know it more closely, score it on more rows."
        return "For a better one, add labelled rows, or start from a larger model."

    def _got_worse(self, told: str) -> GotWorse:
        remedy = "Keep that one, or start a new run with a lower --learning-rate."
        return GotWorse(f"Training has made the model worse, so it is not saved. {told} {remedy}", on_all_ranks=True)

    @property
    def _is_fair(self) -> bool:
        """Whether the starting model cannot have learnt the scored rows by heart."""
        return not self.run.data.is_training_score and self.run.data.seen_rows is not None

    @property
    def _kind(self) -> str:
        return "This is a training score:" if self.run.data.is_training_score else "The held-out"

    @property
    def _unseen_rows(self) -> str:
        return "New data will score lower: give --eval rows that neither this model nor an ancestor has trained on."

    @property
    def _longer(self) -> str:
        return "--steps" if self.run.settings.run.steps else "--epochs"

    @property
    def _other_rate(self) -> str:
        optimizer = self.run.settings.optimizer
        if optimizer.was_given("learning_rate"):
            return f"Leave out --learning-rate {optimizer.learning_rate:g}, for a rate that suits the model."
        return f"Give more {self._longer}."
