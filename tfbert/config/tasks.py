"""The settings and the defaults of each task, and of the readers of its files."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any, Self

from tfbert.config.options import Settings, flag, option, reading_option
from tfbert.errors import UserError

USUAL_ANSWER_LENGTH = 30
MOST_NEGATIVES = 1000
OF_TEACHER = ("teacher", "teacher_weight", "temperature")

# Where a task's runs depart from the fields' own defaults. They are here so that `--help` needs no TensorFlow.
FINETUNING_DEFAULTS: Mapping[str, Any] = {"optimizer": "adamw", "keep_best": True}
CLASSIFY_DEFAULTS = {**FINETUNING_DEFAULTS, "accumulate": "auto", "scale_labels": True}
TAG_DEFAULTS = {
    **FINETUNING_DEFAULTS,
    "accumulate": "auto",
    "label_word_parts": True,
    "respell_tags": True,
    "text_as_written": True,
}
EMBED_DEFAULTS = {**FINETUNING_DEFAULTS, "batching": "pack", "accumulate": "auto", "total_batch_size": 64}
QA_DEFAULTS = {**FINETUNING_DEFAULTS, "max_length": 384, "max_answer_length": None}


def _dropping_labels() -> Any:
    return reading_option(False, "Give up the starting model's labels that --train lacks.", flags="--drop-labels")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReadingSettings(Settings):
    encoding: str | None = reading_option(
        None, "Of files that are not UTF-8.  [default: as the text shows]", metavar="NAME"
    )
    skip_bad_records: bool = reading_option(
        False, "Count a record that cannot be read, and go on.", flags="--skip-bad-records"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        try:
            fits = self.encoding is None or b"a,\n+\\u".decode(self.encoding) == "a,\n+\\u"
        except (LookupError, ValueError):
            fits = False
        if not fits:
            raise UserError(
                f"--encoding must extend ASCII, as windows-1251 and shift_jis do, and {self.encoding!r} is none such. "
                "UTF-16 is known by its byte-order mark."
            )


@dataclasses.dataclass(frozen=True, kw_only=True)
class TableSettings(ReadingSettings):
    sheet: str | None = reading_option(None, "Of an xlsx file.  [default: the one with a table]", metavar="NAME")
    quoted_tsv: bool | None = reading_option(
        None, "Whether quotes in TSV enclose cells, as in CSV.  [default: as the file shows]"
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class CorpusSettings(TableSettings):
    text_field: str = option("text", "The field or column that holds a document.", metavar="NAME")


@dataclasses.dataclass(frozen=True, kw_only=True)
class PretrainSettings(CorpusSettings):
    nsp: bool = option(True, "Train next-sentence prediction beside the masked LM, where the family has that head.")
    short_seq_prob: float = option(0.0, "The share of sequences cut at a random shorter length.", minimum=0, maximum=1)
    mask_prob: float = option(0.15, "The share of tokens to predict.", minimum=1e-9, maximum=1)
    final_mask_prob: float | None = option(
        None, "That share falls to this one while the rate decays.", minimum=1e-9, maximum=1
    )
    eval_mask_prob: float | None = option(
        None, "The share for held-out text.  [default: --mask-prob]", minimum=1e-9, maximum=1
    )
    max_predictions: int | None = option(None, "The most tokens to predict in one sequence.", minimum=1)
    whole_word_mask: bool = option(False, "Mask all pieces of a word together.")
    redraw_masks: bool = option(
        False, "For TFRecords: draw masks anew in each epoch, as for text.", flags="--redraw-masks/--keep-masks"
    )
    bare_encoder: bool = option(
        False, "Start from a fine-tuned or embedding model, and lose what it does.", flags="--bare-encoder", free=True
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class TeacherSettings(TableSettings):
    """They are `free` so that a store does not depend on them. A task that has a teacher holds a run to them."""

    teacher: str | None = option(
        None, "Distil: learn from this fine-tuned model, also on texts without a label.", metavar="MODEL", free=True
    )
    teacher_weight: float = option(
        0.9, "The teacher's share of the loss; the labels have the rest.", minimum=1e-9, maximum=1, free=True
    )
    temperature: float = option(2.0, "Softens the teacher's probabilities.", minimum=0.1, maximum=100, free=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in filter(self.was_changed, OF_TEACHER):
            if not self.teacher:
                raise UserError(f"{flag(name)} is for distilling: give --teacher MODEL.")

    def without_teacher(self) -> Self:
        return self.with_values(**{name: getattr(type(self), name) for name in OF_TEACHER})


@dataclasses.dataclass(frozen=True, kw_only=True)
class ClassifySettings(TeacherSettings):
    temperature: float = option(8.0, "Softens the teacher's probabilities.", minimum=0.1, maximum=100, free=True)
    text_column: str | None = option(None, "A name, or a number from 1.  [default: by its usual name]", metavar="C")
    text_pair_column: str | None = option(None, "The second text of a pair.", metavar="C")
    label_column: str | None = option(
        None, "A name, or a number from 1; for a column a label, A,B,C.  [default: by its usual name]", metavar="C"
    )
    header: bool | None = option(None, "Whether the first row names the columns.  [default: unless given by number]")
    regression: bool = option(False, "Labels are numbers to predict, not classes.")
    multi_label: bool | None = reading_option(None, "A text has any number of labels.  [default: if cells are lists]")
    decimal_comma: bool | None = reading_option(
        None, "A score of 1,250 is one and a quarter.  [default: as the file shows]", flags="--decimal-comma"
    )
    scale_labels: bool = reading_option(False, "Standardise scores that are far from 1 in size, for training alone.")
    positive_label: str | None = reading_option(
        None, "Of two classes, the one whose f1 is given and chooses the model.  [default: the rarer]", metavar="NAME"
    )
    drop_labels: bool = _dropping_labels()

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.regression and self.multi_label:
            raise UserError("Give --regression or --multi-label, not both.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class EmbedSettings(TeacherSettings):
    anchor_column: str | None = reading_option(
        None, "A query's, or a scored pair's first: a name, or a number from 1.  [default: by name]", metavar="C"
    )
    positive_column: str | None = reading_option(None, "Its answer's, or the pair's second text's.", metavar="C")
    negative_column: str | None = reading_option(None, "Hard negatives'; for several columns, A,B.", metavar="C")
    score_column: str | None = reading_option(None, "How alike a pair is: the higher, the more.", metavar="C")
    ignore_scores: bool = reading_option(
        False, "All pairs belong together, whatever a score or a label says.", flags="--ignore-scores"
    )
    max_negatives: int = reading_option(
        16, "Only a pair's first so many negatives are read.", minimum=0, maximum=MOST_NEGATIVES
    )
    header: bool | None = reading_option(
        None, "Whether the first row names the columns.  [default: unless given by number]"
    )
    decimal_comma: bool | None = reading_option(
        None, "A score of 1,250 is one and a quarter.  [default: as the file shows]", flags="--decimal-comma"
    )
    pooling: str | None = option(
        None, "How tokens' vectors become one.  [default: the model's, else mean]", choices=("mean", "cls", "max")
    )
    query_prompt: str | None = option(
        None, "Put before each query, and both texts of a scored pair.  [default: the model's]", metavar="TEXT"
    )
    document_prompt: str | None = option(None, "Put before each document.  [default: the model's]", metavar="TEXT")
    scale: float = option(20.0, "Cosines are multiplied by it in the loss.", minimum=1e-9, maximum=200)
    matryoshka: str | None = option(None, "Also train the vectors' first dimensions, as in 256,64.", metavar="SIZES")
    dimensions: int | None = option(None, "Keep only the first so many dimensions.", minimum=1, free=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.ignore_scores and self.score_column:
            raise UserError("Give --score-column or --ignore-scores, not both.")
        if self.matryoshka is not None and not re.fullmatch(r"( *[1-9][0-9]{0,5} *(,|$))+", self.matryoshka):
            raise UserError(f"--matryoshka must be sizes such as 256,128,64, not {self.matryoshka!r}.")

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(int(size) for size in re.findall(r"\d+", self.matryoshka or ""))


@dataclasses.dataclass(frozen=True, kw_only=True)
class WindowSettings(ReadingSettings):
    overlap: int = option(128, "Tokens shared by two windows over a long text; at most half a window.", minimum=0)


@dataclasses.dataclass(frozen=True, kw_only=True)
class TagSettings(WindowSettings):
    word_column: str | None = option(
        None, "A name, or a number from 1.  [default: the first; tokens; text]", metavar="C"
    )
    tag_column: str | None = option(
        None, "A name, or a number from 1.  [default: the one with entities; tags; spans]", metavar="C"
    )
    tag_names: str | None = option(None, "Names for tags that are numbers, in order: O,B-PER,I-PER.", metavar="NAMES")
    keep_tags: bool = reading_option(False, "Train on tags as they are written, not as IOB2.", flags="--keep-tags")
    label_word_parts: bool = reading_option(
        False, "Where the tokenizer splits a word, as at a hyphen, train each part to continue its entity."
    )
    respell_tags: bool = reading_option(False, "Find the entities in tags such as PERSON, b-per, PER_B and a bare E.")
    drop_labels: bool = _dropping_labels()
    text_as_written: bool = reading_option(False, "Train on texts with no spaces put around signs.", has_flag=False)


@dataclasses.dataclass(frozen=True, kw_only=True)
class QASettings(WindowSettings):
    max_question_length: int = option(64, "Tokens kept of a question; at most half a sequence.", minimum=1)
    max_answer_length: int | None = option(
        USUAL_ANSWER_LENGTH,
        "The most tokens in a predicted answer.  [default: 30, or what 99% of the training answers need]",
        minimum=1,
    )
    n_best: int = option(1, "Above 1, predictions list so many answers.", minimum=1, maximum=1000, free=True)
    no_answer_threshold: float | None = option(
        None, "Abstain where log P(no answer) - log P(best answer) is above it.  [default: tuned on --eval]"
    )
