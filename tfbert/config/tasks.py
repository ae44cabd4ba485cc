"""The settings of each task.

The docstring of a task's settings is the help of its command. They are apart from the tasks so that `--help`, and the
checks of a command, need no TensorFlow.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

from tfbert.config.options import Role, flag, option
from tfbert.config.reading import CorpusSettings, FormatSettings
from tfbert.errors import UserError

USUAL_ANSWER_LENGTH = 30
FINETUNING_DEFAULTS: dict[str, Any] = {"optimizer": "adamw", "keep_best": True, "accumulate": "auto"}

# The commands, besides training, that take a setting.
_EVALUATING = ("evaluate",)
_HELD_OUT = ("evaluate", "export")  # An export reads held-out files to score its 8-bit model.
_ANSWERING = ("evaluate", "predict", "export")

HEADER_HELP = "Whether the first row names the columns.  [default: unless given by number]"
DECIMAL_COMMA_HELP = "A score of 1,250 is one and a quarter.  [default: as the file shows]"
_DROP_LABELS = "Give up the starting model's labels that --train lacks."
_TEMPERATURE = "Softens the teacher's probabilities."


def loss_option(usual: str) -> Any:
    return option(None, f"The name of a file in tfbert/losses/.  [default: {usual}]", role=Role.LOSS, metavar="NAME")


@dataclasses.dataclass(frozen=True, kw_only=True)
class PretrainSettings(CorpusSettings):
    """Pre-train an encoder on plain text, JSON Lines, tables or TFRecords.

    A --model preset has its own defaults for the batch, optimizer, rate, schedule, masks, dropout and --init. A run
    prints them as it starts.

    \b
    tfbert pretrain --init-from google-bert/bert-base-uncased --train texts/ --output runs/mine
    horovodrun -np 8 tfbert pretrain --model modern-mini --vocab vocab.txt --train texts/ --output runs/new
    """

    nsp: bool = option(
        True,
        "Train next-sentence prediction beside the masked LM, where the family has that head.",
        commands=_EVALUATING,
    )
    short_seq_prob: float = option(
        0.0, "The share of sequences cut at a random shorter length.", commands=_EVALUATING, minimum=0, maximum=1
    )
    mask_prob: float = option(0.15, "The share of tokens to predict.", commands=_EVALUATING, minimum=1e-9, maximum=1)
    final_mask_prob: float | None = option(
        None, "That share falls to this one while the rate decays.", minimum=1e-9, maximum=1
    )
    eval_mask_prob: float | None = option(
        None, "The share for held-out text.  [default: --mask-prob]", minimum=1e-9, maximum=1
    )
    max_predictions: int | None = option(
        None, "The most tokens to predict in one sequence.", commands=_EVALUATING, minimum=1
    )
    whole_word_mask: bool = option(False, "Mask all pieces of a word together.", commands=_EVALUATING)
    redraw_masks: bool = option(
        False,
        "For TFRecords: draw masks anew in each epoch, as for text.",
        commands=_EVALUATING,
        flags="--redraw-masks/--keep-masks",
    )
    local_cache_gb: float = option(
        10.0, "With the cache in a bucket: what a host keeps of the prepared text.", role=Role.FREE, minimum=0
    )
    bare_encoder: bool = option(
        False,
        "Start from a fine-tuned or embedding model, and lose what it does.",
        role=Role.FREE,
        flags="--bare-encoder",
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class TeacherSettings(FormatSettings):
    """The settings of distilling. They are `FREE` here, and `Teacher.identity` holds a run with a teacher to them."""

    teacher: str | None = option(
        None,
        "Distil: learn from this fine-tuned model, also on texts without a label.",
        role=Role.FREE,
        metavar="MODEL",
    )
    teacher_weight: float = option(
        0.9, "The teacher's share of the loss; the labels have the rest.", role=Role.FREE, minimum=1e-9, maximum=1
    )
    temperature: float = option(2.0, _TEMPERATURE, role=Role.FREE, minimum=0.1, maximum=100)

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("teacher_weight", "temperature"):
            if not self.teacher and getattr(self, name) != getattr(type(self), name):
                raise UserError(f"{flag(name)} is for distilling: give --teacher MODEL.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ClassifySettings(TeacherSettings):
    """Label or score texts or pairs.

    \b
    tfbert finetune classify --init-from google-bert/bert-base-cased --train a.csv --eval b.csv --output runs/classify
    """

    run_defaults = FINETUNING_DEFAULTS

    temperature: float = option(8.0, _TEMPERATURE, role=Role.FREE, minimum=0.1, maximum=100)
    text_column: str | None = option(
        None, "A name, or a number from 1.  [default: by its usual name]", commands=_HELD_OUT, metavar="C"
    )
    text_pair_column: str | None = option(None, "The second text of a pair.", commands=_HELD_OUT, metavar="C")
    label_column: str | None = option(
        None,
        "A name, or a number from 1; with --multi-label, A,B,C for a column each.  [default: by its usual name]",
        commands=_HELD_OUT,
        metavar="C",
    )
    label_names: str | None = option(
        None,
        "Names for labels that are numbers, in order from 0: bad,good.",
        role=Role.READING,
        commands=_HELD_OUT,
        metavar="NAMES",
    )
    header: bool | None = option(None, HEADER_HELP, commands=_HELD_OUT)
    regression: bool = option(False, "Labels are numbers to predict, not classes.")
    multi_label: bool | None = option(
        None, "A text has any number of labels.  [default: if cells are lists]", role=Role.READING
    )
    decimal_comma: bool | None = option(
        None, DECIMAL_COMMA_HELP, role=Role.READING, commands=_HELD_OUT, flags="--decimal-comma"
    )
    scale_labels: bool = option(
        True, "Standardise scores that are far from 1 in size, for training alone.", role=Role.READING
    )
    positive_label: str | None = option(
        None,
        "Of two classes, the one whose f1 is given and chooses the model.  [default: the rarer]",
        role=Role.READING,
        commands=_HELD_OUT,
        metavar="NAME",
    )
    drop_labels: bool = option(False, _DROP_LABELS, role=Role.READING, flags="--drop-labels")
    unlabelled: Sequence[str] = option(
        (), "Texts without labels to learn from too: tables, or a text a line.", role=Role.FREE, metavar="FILES"
    )
    probe: bool | None = option(
        None,
        "First fit the head to the frozen model's pooled vectors.  [default: for a sentence model with few texts]",
        role=Role.LOSS,
    )
    calibrate: bool = option(
        True, "Fit the probabilities to the held-out data, and for skewed classes the decision too.", role=Role.LOSS
    )
    max_error: float | None = option(
        None,
        "Abstain so that at most this share of the answers is wrong; 1 never does.  [default: the starting model's]",
        role=Role.LOSS,
        minimum=1e-4,
    )
    loss: str | None = loss_option("cross_entropy; binary_cross_entropy for several labels; squared_error for scores")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.regression and self.multi_label:
            raise UserError("Give --regression or --multi-label, not both.")
        if self.max_error and self.max_error > 1:
            raise UserError(f"--max-error is a share: for {self.max_error:g}%, give {self.max_error / 100:g}.")
        if self.unlabelled and self.teacher:
            raise UserError("With a --teacher, give the unlabelled texts in --train.")

    @property
    def error_bound(self) -> float | None:
        """--max-error, unless that allows any error."""
        return None if self.max_error == 1 else self.max_error


@dataclasses.dataclass(frozen=True, kw_only=True)
class WindowSettings(FormatSettings):
    overlap: int = option(
        128, "Tokens shared by two windows over a long text; at most half a window.", commands=_ANSWERING, minimum=0
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class TagSettings(WindowSettings):
    """Label words.

    \b
    tfbert finetune tag --init-from google-bert/bert-base-cased --train train.conll --eval dev.conll --output runs/tag
    """

    run_defaults = FINETUNING_DEFAULTS

    word_column: str | None = option(
        None, "A name, or a number from 1.  [default: the first; tokens; text]", commands=_HELD_OUT, metavar="C"
    )
    tag_column: str | None = option(
        None,
        "A name, or a number from 1.  [default: the one with entities; tags; spans]",
        commands=_HELD_OUT,
        metavar="C",
    )
    tag_names: str | None = option(
        None, "Names for tags that are numbers, in order: O,B-PER,I-PER.", commands=_HELD_OUT, metavar="NAMES"
    )
    offsets: str | None = option(
        None,
        "What the offsets of spans count.  [default: as the spans show]",
        role=Role.READING,
        commands=_HELD_OUT,
        choices=("characters", "utf-16"),
    )
    keep_tags: bool = option(
        False,
        "Train on tags as they are written, not as IOB2.",
        role=Role.READING,
        commands=_HELD_OUT,
        flags="--keep-tags",
    )
    label_word_parts: bool = option(
        True,
        "Where the tokenizer splits a word, as at a hyphen, train each part to continue its entity.",
        role=Role.READING,
    )
    respell_tags: bool = option(
        True, "Find the entities in tags such as PERSON, b-per, PER_B and a bare E.", role=Role.READING
    )
    drop_labels: bool = option(False, _DROP_LABELS, role=Role.READING, flags="--drop-labels")
    text_as_written: bool = option(
        True, "Only a stored run that put spaces around signs has it off.", role=Role.READING, in_training=False
    )
    loss: str | None = loss_option("cross_entropy")


@dataclasses.dataclass(frozen=True, kw_only=True)
class QASettings(WindowSettings):
    """Find answers in contexts.

    \b
    tfbert finetune qa --init-from google-bert/bert-base-cased --train train.json --eval dev.json --output runs/qa
    """

    run_defaults = FINETUNING_DEFAULTS | {"max_length": 384, "accumulate": 1}

    max_question_length: int = option(
        64, "Tokens kept of a question; at most half a sequence.", commands=_ANSWERING, minimum=1
    )
    max_answer_length: int | None = option(
        None,
        f"The most tokens in a predicted answer.  [default: {USUAL_ANSWER_LENGTH}, or what 99% of the training "
        "answers need]",
        commands=_ANSWERING,
        minimum=1,
    )
    n_best: int = option(
        1,
        "Above 1, predictions list so many answers.",
        role=Role.FREE,
        commands=("evaluate", "predict"),
        minimum=1,
        maximum=1000,
    )
    no_answer_threshold: float | None = option(
        None,
        "Abstain where log P(no answer) - log P(best answer) is above it.  [default: tuned on --eval]",
        commands=_ANSWERING,
    )
