"""The classification task."""

import collections
import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
from more_itertools import peekable

from tfbert import files
from tfbert.config import ClassifySettings, ExportSettings, TrainSettings, flag
from tfbert.config.defaults import size_defaults
from tfbert.console import log, printable
from tfbert.data.examples import Features, StoredExamples
from tfbert.data.hold_out import UNSCORED
from tfbert.data.shared_work import SharedWork
from tfbert.errors import UserError, suggestion
from tfbert.items.labelled import LabelledText, as_labels_show, in_class_folders, read_labelled
from tfbert.items.labels import ListedLabels
from tfbert.modeling import ModelFolder
from tfbert.modeling.architecture import EncoderConfig
from tfbert.modeling.novelty import Novelty
from tfbert.modeling.starting_point import StartingPoint
from tfbert.readers.records import Record
from tfbert.scoring.abstention import CutOff
from tfbert.scoring.label_sets import USUAL_THRESHOLD
from tfbert.serving import Served
from tfbert.tasks.base import DataFiles, Task
from tfbert.tasks.classify import head as heads
from tfbert.tasks.classify import probing
from tfbert.tasks.classify.baseline import tfidf_scores
from tfbert.tasks.classify.finishing import finish
from tfbert.tasks.classify.head import ClassifyHead
from tfbert.tasks.classify.kinds import LabelKind, Score, SeveralClasses, Tuning
from tfbert.tasks.classify.model import ClassifyModel
from tfbert.tasks.classify.one_class import OneClass, reserved_rows
from tfbert.tasks.classify.pipeline import AbstainingPipeline, ClassifyPipeline, MultiLabelPipeline
from tfbert.tasks.classify.unlabelled import unlabelled_examples
from tfbert.tasks.evaluation import Evaluation, Result
from tfbert.tasks.head import Head
from tfbert.tasks.labels import OldRow
from tfbert.tasks.rows import Counts, PerRow, Row, RowExamples
from tfbert.tasks.stores import Items, Preparation
from tfbert.tasks.teacher import Teacher
from tfbert.text import Tokenizer
from tfbert.training import Objective, Trainer

_RERANKS = "reranks"  # Kept among a run's defaults, although it is no setting.
_YES = {frozenset(pair): pair[1] for pair in [("0", "1"), ("false", "true"), ("no", "yes")]}


def kind_of(head: ClassifyHead) -> LabelKind:
    if head.is_multi_label:
        return SeveralClasses(head)
    return Score(head) if head.is_regression else OneClass(head)


class Classify(Task):
    name = "classify"
    settings_type = ClassifySettings
    defaults = ClassifySettings.run_defaults
    head_type = ClassifyHead
    head_kind = "sequence"
    settings: ClassifySettings
    head: ClassifyHead
    kind: LabelKind = kind_of(ClassifyHead())
    tuning = Tuning()
    best_metric: str | None = None
    unlabelled: RowExamples | None = None
    novelty: Novelty | None = None  # That of a trained model which abstains.

    def with_head(self, head: Head) -> Self:
        task = super().with_head(head)
        task.kind = kind_of(task.head)  # Made once, as it indexes what may be thousands of labels.
        return task

    def read(self, paths: Sequence[Path]) -> Iterator[LabelledText]:
        if not self.teacher:
            yield from self._read(paths, self.settings, self.kind.labels.require_known)
            return
        # A student's files may lack labels, so a folder's name counts as one only if it is among the teacher's.
        in_folders = [path for path in paths if path.absolute().parent.name in self.head.labels]
        if not in_class_folders(in_folders, self.settings):
            in_folders = []
        has_labels = False
        taken = set(in_folders)
        others = (path for path in paths if path not in taken)
        joins_files = self.reading.rules.reads_by_format  # Those of one folder may be several annotators'.
        groups = itertools.groupby(others, lambda path: path.absolute().parent if joins_files else path)
        for together in [in_folders, *(list(group) for _, group in groups)]:
            for item in self._read(together, self.settings, self.kind.labels.require_known):
                has_labels |= item.has_label
                yield item
        if self.settings.label_column and not has_labels:
            raise UserError(f"No training file has labels in the column {self.settings.label_column!r}.")

    def read_held_out(self, paths: Sequence[Path]) -> Iterable[LabelledText]:
        """Here every text needs a label, and one that the head lacks is a mistake of the model's."""
        settings = ClassifySettings.pick(
            {name: value for name, value in self.settings.values().items() if name not in Teacher.SETTINGS}
        )
        items: Iterable[LabelledText] = self._read(paths, settings, self.kind.labels.refuse_misspelt)
        if self.head.labels:
            items = list(items)
            self.kind.labels.tell_unseen([(item.line, label) for item in items for label in self.labels_of(item)])
        return items

    def _read(
        self, paths: Sequence[Path], settings: ClassifySettings, check_label: Callable[..., None]
    ) -> Iterator[LabelledText]:
        if settings.text_pair_column and not settings.text_column:
            raise UserError("Give --text-column beside --text-pair-column.")
        if not self.head.labels:  # The head is still to be worked out.
            return read_labelled(paths, settings, self.reading)

        def checked(item: LabelledText) -> LabelledText:
            for label in self.labels_of(item):
                check_label(label, item.line)
            return item

        settings = dataclasses.replace(
            settings, regression=self.head.is_regression, multi_label=self.head.is_multi_label
        )
        # A model from elsewhere numbers its labels as its data set does. Ours sort their names, which tells nothing.
        has_ids = not (self.head.label_counts or any(map(str.isdecimal, self.kind.labels.ids)))
        items = read_labelled(paths, settings, self.reading, self.head.labels, has_ids)
        return self.reading.sift(checked, items)

    def texts_of(self, item: LabelledText) -> Sequence[str]:
        is_pair = item.text_pair is not None
        if self.head.text_pair not in (None, is_pair):
            raise item.line.error("a pair, where the model takes one text." if is_pair else "the model takes a pair.")
        return [item.text] if item.text_pair is None else [item.text, item.text_pair]

    def texts_in(self, record: Record, inputs: Sequence[str]) -> Sequence[str]:
        """A model from elsewhere does not say whether it takes pairs, so each record decides."""
        is_pair = self.head.text_pair or record.fields.get("text_pair") is not None
        return self.texts_of(
            LabelledText(record.line, record.text("text"), record.text("text_pair") if is_pair else None)
        )

    def add_labels(self, item: LabelledText, rows: Sequence[Row], counts: Counts) -> None:
        rows[0].update(self.kind.features(item))

    def model(self, config: EncoderConfig, seed: int = 0, dtype: str = "float32") -> ClassifyModel:
        if self.head.text_pair:
            config.check_pairs()
        model = ClassifyModel(config, seed, dtype, self.head, self.settings.loss, self.teacher)
        model.novelty = self.novelty
        return model

    def pipeline(self) -> ClassifyPipeline:
        if isinstance(self.kind, SeveralClasses):
            return MultiLabelPipeline(self.head.labels, bool(self.head.text_pair), self.kind.thresholds)
        if self.head.abstention:
            return AbstainingPipeline(self.head.labels, bool(self.head.text_pair), CutOff(**self.head.abstention))
        return ClassifyPipeline(self.head.labels, bool(self.head.text_pair))

    def reduce(self, batch: Features, logits: Any) -> list[Any]:
        if self.novelty:
            return self.kind.summarise(logits["logits"], batch, logits["distance"])
        return self.kind.summarise(logits, batch)

    def results(self, reduced: Iterable[tuple[Any, Sequence[Any]]]) -> Iterator[Result]:
        return (Result(item, rows[0], rows) for item, rows in reduced)

    def measure(self, results: Iterable[Result], tune: bool) -> Evaluation:
        return self.kind.measure(list(results), self.tuning if tune else None)

    def score_names(self, held_out: StoredExamples) -> Sequence[str]:
        return self.kind.score_names

    def choosing_score(self, held_out: StoredExamples) -> str:
        """It is f1 where a model could ignore a class and still be accurate."""
        if not (isinstance(self.kind, OneClass) and self.rules.judges_skewed_data_by_f1):
            return super().choosing_score(held_out)
        assert isinstance(held_out, RowExamples)
        # A student's teacher may not say how common its labels are.
        counts = (self.head.label_counts or collections.Counter(item.label for item in held_out.items)).values()
        is_skewed = 3 * max(counts) >= 2 * sum(counts) or 10 * min(counts) < max(counts)
        return "f1" if is_skewed or self.head.positive_label is not None else "accuracy"

    def hold_out_key(self, item: LabelledText) -> tuple[Sequence[str], Hashable]:
        if not item.has_label:
            return self.texts_of(item), UNSCORED
        return self.texts_of(item), None if self.head.is_regression else item.label

    def labels_of(self, item: LabelledText) -> Collection[str]:
        return self.kind.labels_of(item)

    def labels_in_paths(self, paths: Sequence[Path]) -> list[str]:
        return [path.absolute().parent.name for path in paths] if in_class_folders(paths, self.settings) else []

    def show_labels(self, row: Features, tokens: list[str]) -> tuple[list[str], str]:
        return tokens, printable(self.kind.show(row)) if row.get("has_label", 1) else "what the teacher says"

    # The head.

    def describe_head(self, items: Iterator[LabelledText], start: StartingPoint) -> ClassifyHead:
        before = self.starting_head(start) or ClassifyHead()
        items = peekable(items)
        is_pair = items.peek().text_pair is not None
        if self.settings.multi_label:
            head = heads.head_for_label_sets(items, before)
        elif self.settings.regression:
            head = heads.head_for_scores(items, before, self.settings.scale_labels)
        else:
            head = heads.head_for_classes(items, before, self.reading)
        return head.replace(text_pair=is_pair)

    def glance_at(self, held_out: Sequence[Path]) -> None:
        with contextlib.suppress(ListedLabels):  # The training files will say whether lists are wanted.
            super().glance_at(held_out)

    def survey(self, paths: Sequence[Path], start: StartingPoint, preparation: Preparation) -> tuple[Self, Items]:
        if self.teacher:
            task = self.with_head(self.complete_head(self._students_head(paths), start, preparation))
            return task._with_positive_label(), task.items(paths, preparation.cache)

        def surveyed(settings: ClassifySettings) -> tuple[Self, Items]:
            task = self.with_head(self.head)
            task.settings = settings
            return super(Classify, task).survey(paths, start, preparation)

        task, items = as_labels_show(surveyed, self.settings)
        task = task.with_head(task.head.replace(probed=probing.is_probed(task, start) or None))
        return task._with_positive_label(), items

    def for_model(self, folder: ModelFolder) -> Self:
        task = super().for_model(folder)
        if task.head.abstention:
            task.novelty = Novelty.read(folder.path)
            task.tuning = Tuning(max_error=task.head.abstention["max_error"])
        return task._with_positive_label()

    def _with_positive_label(self) -> Self:
        name = self.settings.positive_label
        if name is None:
            return self
        pair = self.kind.two_classes if isinstance(self.kind, OneClass) else []
        if not pair:
            raise UserError("--positive-label is for a model with two classes, of which a text has one.")
        number = self.kind.labels.ids.get(name)
        if number is None or self.head.labels[number] not in pair:
            raise UserError(
                f"--positive-label must be {pair[0]!r} or {pair[1]!r}, not {name!r}.{suggestion(name, pair)}"
            )
        return self.with_head(self.head.replace(positive_label=self.head.labels[number]))

    def finish(self, model: Objective, tuned: Mapping[str, Any]) -> Head:
        head = self.head.replace(**tuned)
        if not (head.thresholds and self.rules.moves_thresholds_into_biases):
            return head
        model.move_thresholds_to_half(head.thresholds)
        return head.replace(thresholds=[USUAL_THRESHOLD] * len(head.thresholds))

    def exported(self, folder: ModelFolder, max_length: int, settings: ExportSettings) -> Served:
        trained = self.head.text_pair
        if trained is not None and settings.pair not in (None, trained):
            raise UserError(
                f"{folder.name} was trained on {'pairs' if trained else 'single texts'}, and takes no other."
            )
        if trained is None and settings.pair is None and settings.tokenizer:
            log.warning(
                f"{folder.name} does not say whether it takes pairs. The export takes one text; --pair takes two."
            )
        head = self.head.replace(text_pair=bool(trained or settings.pair))
        return self.with_head(head).served(folder, max_length, settings)

    # Before the first step, and after the last.

    def prepare(
        self, data: DataFiles, start: StartingPoint, preparation: Preparation
    ) -> tuple[Self, StoredExamples, StoredExamples | None]:
        task, train, held_out = super().prepare(data, start, preparation)
        for name in ("unlabelled", "max_error"):
            if getattr(self.settings, name) not in ((), None, 1) and not isinstance(task.kind, OneClass):
                raise UserError(f"{flag(name)} is for texts that have one class each.")
        if self.settings.unlabelled:
            labelled = np.concatenate([own.row_hashes() for own in (train, held_out) if own])
            task.unlabelled = unlabelled_examples(task, labelled, preparation)
        return task, train, held_out

    def identity(self, cache: str | None) -> dict[str, Any]:
        paths = self.find_files(self.settings.unlabelled, held_out=False)
        digests = [files.remembered_digest(path, files.cache_folder(cache)) for path in paths]
        return super().identity(cache) | {"unlabelled data": digests or None}

    def scored_on(self, held_out: StoredExamples | None, is_trained: bool, best_metric: str | None) -> Self:
        max_error = self.settings.error_bound
        if max_error and (is_trained or not held_out):
            raise UserError(
                f"--max-error {max_error:g} needs --eval FILES or --hold-out, with rows that are not trained on. "
                "With --max-error 1, a model answers every text."
            )
        if not isinstance(held_out, RowExamples):
            return self
        if max_error:
            reserved_rows(held_out.items, max_error)
        task = self.with_head(self.head)
        task.best_metric = best_metric
        is_for_f1 = (best_metric or self.choosing_score(held_out)) in ("f1", "macro_f1")
        task.tuning = Tuning(self.settings.calibrate and not is_trained, is_for_f1, max_error)
        return task

    def starting_point(self, start: StartingPoint) -> StartingPoint:
        return probing.with_own_pooling(start) if self.head.probed else start

    def initialize(self, model: Objective, start: StartingPoint) -> None:
        if self.head.probed:
            probing.initialize(model, start)
        else:
            super().initialize(model, start)

    def warm_start(self, trainer: Trainer, train: StoredExamples) -> bool:
        assert isinstance(train, RowExamples)
        if self.head.probed:
            probing.fit_head(trainer, train)
        return bool(self.head.probed)

    def baselines(self, train: StoredExamples, held_out: StoredExamples) -> dict[str, float]:
        assert isinstance(train, RowExamples)
        assert isinstance(held_out, RowExamples)
        scores = tfidf_scores(self.kind, train, held_out, self.tuning.favours_rare)
        return {f"tfidf_{name}": score for name, score in scores.items()}

    def conclude(
        self, trainer: Trainer, train: StoredExamples, held_out: StoredExamples | None, found: Evaluation | None
    ) -> Evaluation | None:
        if not isinstance(self.kind, OneClass):
            return found
        assert isinstance(train, RowExamples)
        assert isinstance(held_out, RowExamples | None)
        return finish(self, trainer, train, held_out, found)

    # Going on from a reranker, or from some of a head's labels.

    def defaults_from(self, start: StartingPoint, values: Mapping[str, Any]) -> dict[str, Any]:
        defaults = super().defaults_from(start, values)
        is_other_job = any(values[name] for name in ("regression", "multi_label", "teacher", "drop_labels"))
        before = self.starting_head(start)
        if before and before.is_reranker and not is_other_job:
            defaults |= size_defaults(start.config.hidden_size, values["optimizer"], only_adapts=True)
            defaults[_RERANKS] = True
        if before and before.abstention:  # An update must not answer all that the old model left to a person.
            defaults["max_error"] = before.abstention["max_error"]
        return defaults

    def epochs(self, defaults: Mapping[str, Any], steps_per_epoch: int) -> int:
        """They are few for a reranker, and where the head has labels that the texts lack, as those fade."""
        if self.head.probed:
            return probing.EPOCHS
        epochs = super().epochs(defaults, steps_per_epoch)
        lacks_labels = len(self.head.label_counts or ()) < len(self.head.labels)
        if self.scores_its_start and (lacks_labels or _RERANKS in defaults):
            return min(self.usual_epochs, epochs)
        return epochs

    def inherited_rows(self, before: Any) -> dict[int, OldRow]:
        """A reranker's one logit becomes the difference between those of yes and no."""
        names = self.head.labels
        if len(before.labels) > 1 or before.label_scale or len(names) != 2:
            return super().inherited_rows(before)
        if self.settings.multi_label or self.settings.drop_labels:
            return {}
        by_plain_name = {name.casefold(): name for name in names}
        yes = by_plain_name.get(_YES.get(frozenset(by_plain_name), "")) or self.settings.positive_label
        if not yes and before.is_reranker:
            raise UserError(
                f"The starting model's one score can become the odds of {names[0]!r} or of {names[1]!r}. "
                "Say which with --positive-label, or give --drop-labels for a new head."
            )
        if yes not in names:
            return {}
        return {number: OldRow(0, 0.5 if name == yes else -0.5) for number, name in enumerate(names)}

    # Distilling.

    def for_run(self, start: StartingPoint, settings: TrainSettings) -> Self:
        if not self.settings.teacher:
            return self
        task = self.with_head(self.head)
        task.teacher = Teacher(self.settings)
        folder = task.teacher.folder
        if not self.has_head(folder):
            raise UserError(f"The teacher, {folder.name}, is no classifier. `tfbert finetune classify` trains one.")
        taught = self.head_of(folder)
        wants_scores = self.settings.regression and not taught.is_regression
        if wants_scores or self.settings.multi_label not in (None, taught.is_multi_label):
            raise UserError(f"{folder.name} has another kind of label. Leave out --regression and --multi-label.")
        return task

    def _students_head(self, paths: Sequence[Path]) -> ClassifyHead:
        """It is the teacher's: the same labels, in the same order."""
        assert self.teacher
        head = self.head_of(self.teacher.folder).replace(distilled=True, known_labels=None, settings=None)
        head = head.replace(probed=None, abstention=None)
        if not head.problem_type:
            head = head.replace(problem_type=heads.REGRESSION if head.is_regression else heads.SINGLE_LABEL)
        if head.text_pair is None:  # A teacher from elsewhere does not say.
            first = next(self.with_head(head).read(paths), None)
            head = head.replace(text_pair=bool(first and first.text_pair is not None))
        return head

    def encode_for_training(
        self, groups: Iterable[list[Any]], tokenizer: Tokenizer, max_length: int, counts: Counts, work: SharedWork
    ) -> Iterator[tuple[list[Any], list[list[Row]]]]:
        if not self.teacher:
            yield from super().encode_for_training(groups, tokenizer, max_length, counts, work)
            return
        teacher = self.teacher
        folder = teacher.folder

        def texts(group: list[LabelledText]) -> list[Sequence[str]]:
            return [self.texts_of(item) for item in group]

        def load() -> Callable[[list[LabelledText]], np.ndarray]:
            length = self.settings_of(folder)["max_length"]
            answering = Classify().with_head(self.head_of(folder).replace(abstention=None))
            served = answering.exported(folder, length, ExportSettings(pair=self.head.text_pair))
            logits_of = teacher.as_function(served)
            return lambda group: logits_of(texts(group))

        for group, logits in teacher.outputs(groups, load, texts, work):
            counts["without a label"] += sum(not item.has_label for item in group)
            encoded = self.encode(group, tokenizer, max_length, counts)
            for item, [row], own in zip(group, encoded, logits, strict=True):
                row.update(has_label=int(item.has_label), teacher_logits=PerRow(own))
            yield group, encoded
