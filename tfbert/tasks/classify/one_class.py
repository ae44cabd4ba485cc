"""Texts that have one class each: their scores, and what is tuned on held-out ones."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from tfbert.data.examples import Features
from tfbert.data.hold_out import HoldOut
from tfbert.errors import UserError
from tfbert.items.labelled import LabelledText
from tfbert.scoring import abstention, classes, intervals
from tfbert.scoring.abstention import Answers, CutOff
from tfbert.scoring.calibration import Likeliest, best_temperature, calibration_error
from tfbert.scoring.classes import Judged
from tfbert.tasks.classify.kinds import LabelKind, Tuning, with_details
from tfbert.tasks.evaluation import Evaluation, Result
from tfbert.tasks.rows import Row

_RESERVING = HoldOut(abstention.RESERVED_SHARE, seed=-1)  # No run has this seed, so --hold-out draws otherwise.
_FEWEST_CHOOSING = 10
# A class's logit is raised by so many times the log of its rarity. At 1, all classes count as equally common.
_BOOSTS = np.linspace(0, 1, 21)


def reserved_rows(items: Iterable[LabelledText], max_error: float) -> np.ndarray:
    """For each held-out text, whether it is kept for the bound of --max-error alone. It refuses too few."""
    is_reserved = np.array([_RESERVING.draws(" ".join(item.texts.values())) for item in items], bool)
    fewest = abstention.fewest_answers(max_error)
    if is_reserved.sum() < fewest or (~is_reserved).sum() < _FEWEST_CHOOSING:
        needed = max(fewest / abstention.RESERVED_SHARE, _FEWEST_CHOOSING / (1 - abstention.RESERVED_SHARE))
        raise UserError(
            f"{len(is_reserved):,} held-out rows are too few for --max-error {max_error:g}. Even a model that is never "
            f"wrong needs about {max(needed, len(is_reserved) + 10):,.0f}, and others several times as many. Give more "
            "with --eval FILES or --hold-out, or allow a higher --max-error."
        )
    return is_reserved


class OneClass(LabelKind):
    score_names = ("accuracy", "f1", "macro_f1", "matthews")

    def labels_of(self, item: LabelledText) -> Sequence[str]:
        return [] if item.label is None else [item.label]

    def features(self, item: LabelledText) -> Row:
        return {"label": 0 if item.label is None else self.labels.ids.get(item.label, -1)}

    def show(self, row: Features) -> str:
        return self.head.labels[row["label"]]

    def summarise(self, logits: np.ndarray, batch: Features, distances: np.ndarray | None = None) -> list[Any]:
        """For each row: its likeliest classes, their logits, and for a model that abstains, its distance."""
        labels, kept, _ = Likeliest.of(logits, batch["label"])
        return list(zip(labels, kept, [None] * len(kept) if distances is None else distances.tolist(), strict=True))

    @property
    def two_classes(self) -> list[str]:
        """The classes of the training texts, if they have just two. The head may keep more from its starting model."""
        names = [name for name in self.head.labels if name in (self.head.label_counts or self.labels.ids)]
        return names if len(names) == 2 else []

    def positive(self, gold: Sequence[int]) -> int | None:
        """The positive one of two classes: that which was named, or the rarer in training, or for a model from
        elsewhere in `gold`.
        """
        if not self.two_classes:
            return None
        ids = self.labels.ids
        first, second = self.two_classes
        counts = self.head.label_counts or {name: gold.count(ids[name]) for name in (first, second)}
        rarer = first if 0 < counts[first] < counts[second] else second
        return ids[self.head.positive_label or rarer]

    def measure(self, results: Sequence[Result], tuning: Tuning | None) -> Evaluation:
        names, numbers = self._numbered(results)
        gold = np.array(numbers)[:, 0]
        positive = self.positive(gold.tolist())
        labels, logits, distances = zip(*(result.answer for result in results), strict=True)
        answers = Likeliest(np.array(labels), np.array(logits), len(self.head.labels))
        chooses = np.ones(len(gold), bool)
        if tuning and tuning.max_error:
            chooses = ~reserved_rows((result.item for result in results), tuning.max_error)

        predicted = untuned = answers.predicted
        tuned: dict[str, Any] = {}
        if tuning and tuning.calibrates:
            tuned["temperature"] = best_temperature(answers.only(chooses), gold[chooses])
            if tuning.favours_rare:
                predicted, tuned["shifts"] = self._for_best_f1(answers.adjusted(**tuned), gold, positive, chooses)
            answers = answers.adjusted(**tuned)

        found = self._scored(results, names, predicted, answers.confidence, gold, positive)._replace(tuned=tuned)
        found.scores["calibration_error"] = calibration_error(answers.confidence, answers.predicted == gold)
        if "shifts" in tuned:
            found.scores["untuned_f1"] = 100 * classes.f1_of_classes(untuned, gold, positive)
        losses = answers.losses(gold)
        found.scores.update(dict.fromkeys(("loss", "label_loss"), float(losses.mean())))
        if not chooses.all():
            choosing = classes.score_classes(predicted[chooses].tolist(), gold[chooses].tolist(), positive)
            found = found._replace(choosing=choosing | {"loss": float(losses[chooses].mean())})
        if distances[0] is None:
            return found
        judged = Answers(answers.confidence, np.array(distances), predicted != gold)
        return self._abstaining(found, judged, chooses, tuning)

    def _scored(
        self,
        results: Sequence[Result],
        names: Sequence[str],
        predicted: np.ndarray,
        confidence: np.ndarray,
        gold: np.ndarray,
        positive: int | None,
    ) -> Evaluation:
        ours, theirs = predicted.tolist(), gold.tolist()
        guessing = classes.guessing_scores(theirs, positive)
        scores: dict[str, Any] = classes.score_classes(ours, theirs, positive)
        scores["majority_accuracy"] = guessing["accuracy"]
        if positive is not None:
            scores["positive_label"] = names[positive]
        doubt = ""
        if len(set(theirs)) > 1 and len(set(ours)) == 1:
            doubt = f"The model gives every held-out text the label {names[ours[0]]!r}."
        judged = [
            Judged(result.item.line.where, result.item.texts, [names[wanted]], [names[best]], probability)
            for result, wanted, best, probability in zip(results, theirs, ours, confidence.tolist(), strict=True)
        ]
        found = Evaluation(scores, doubt=doubt, intervals=classes.class_intervals(ours, theirs, positive))
        return with_details(found._replace(guessing=guessing), judged, names)

    def _for_best_f1(
        self, answers: Likeliest, gold: np.ndarray, positive: int | None, chooses: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Cross-fitted predictions, and the shifts that favour rare classes as far as f1 gains (Menon et al., 2021)."""
        counts = self.head.label_counts or {}
        seen = np.array([counts.get(name, max(counts.values(), default=1)) for name in self.head.labels])
        rarity = np.log(seen.max() / seen)
        tried = np.array([answers.adjusted(shifts=boost * rarity).predicted for boost in _BOOSTS])

        def best(rows: np.ndarray) -> int:
            rows = rows[chooses[rows]]
            scores = [100 * classes.f1_of_classes(own[rows], gold[rows], positive) for own in tried]
            # A model that has learnt nothing would get its best f1 by giving every text the rare class.
            is_real = len(rows) and max(scores) > classes.guessing_scores(gold[rows].tolist(), positive)["f1"] + 1e-9
            return int(np.argmax(scores)) if is_real else 0

        predicted = np.empty_like(gold)
        for others, own in intervals.folds(len(gold)):
            predicted[own] = tried[best(others), own]
        return predicted, _BOOSTS[best(np.arange(len(gold)))] * rarity

    def _abstaining(
        self, found: Evaluation, answers: Answers, chooses: np.ndarray, tuning: Tuning | None
    ) -> Evaluation:
        if tuning and tuning.max_error:
            cut_off = abstention.find_cut_off(answers.only(chooses), answers.only(~chooses), tuning.max_error)
            found = found._replace(tuned={"abstention": cut_off._asdict()})
        else:
            cut_off = CutOff(**self.head.abstention or {})
        details = {**found.details, "coverage_curve": cut_off.curve(answers)}
        outcomes = found.outcomes and found.outcomes._replace(is_answered=cut_off.admits(answers))
        return found._replace(scores=found.scores | cut_off.scores(answers), details=details, outcomes=outcomes)
