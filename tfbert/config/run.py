"""The settings that every training run has."""

import contextlib
import dataclasses
import math
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from more_itertools import always_iterable

from tfbert.config.options import Role, Settings, flag, option
from tfbert.errors import UserError, suggestion

LAMB_VARIANTS = ("default", "addons", "gluonnlp", "gluonnlp-bias-corrected")
MAX_STEPS = 10**15
BACKENDS = ("auto", "horovod", "tensorflow", "local")
MUON_FALLBACKS = ("adamw", "lamb")
PRESET_SHAPES = {  # (layers, hidden size), as in Google's published models
    "tiny": (2, 128),
    "mini": (4, 256),
    "small": (4, 512),
    "medium": (8, 512),
    "base": (12, 768),
    "large": (24, 1024),
}
MODEL_CHOICES = f"{', '.join(PRESET_SHAPES)}, one of them after modern-, or a config.json"
_ON_RANKS = ("evaluate", "predict", "mine")


class Preset(NamedTuple):
    """A model that `--model` knows by name."""

    size: str
    is_modern: bool  # It has ModernBERT's architecture, rather than BERT's.


PRESETS = {size: Preset(size, False) for size in PRESET_SHAPES}
PRESETS |= {f"modern-{size}": Preset(size, True) for size in PRESET_SHAPES}


@dataclasses.dataclass(frozen=True, kw_only=True)
class DataSettings(Settings):
    train: Sequence[str] = option((), "Training files, folders or globs.", metavar="FILES", role=Role.FREE)
    mix: str | None = option(
        None,
        "A weight for each --train, such as 3,1: its share of the tokens, or in fine-tuning of the batches.",
        metavar="WEIGHTS",
    )
    eval: Sequence[str] = option((), "Held-out files, folders or globs.", metavar="FILES", role=Role.FREE)
    hold_out: float | None = option(
        None, "In place of --eval: score on this share of --train.", metavar="FRACTION", minimum=1e-9, maximum=0.9
    )
    max_length: int = option(128, "The most tokens in a sequence, with the special ones.", minimum=5)
    cache_dir: str | None = option(
        None,
        "Where prepared stores are kept.  [default: $TFBERT_CACHE, or ~/.cache/tfbert; for a URL, RUN/cache]",
        metavar="DIR",
        role=Role.FREE,
    )
    synthetic_data: bool = option(
        False, "Train on random sequences of --max-length, to time a machine.", flags="--synthetic-data", role=Role.FREE
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.hold_out and (self.eval or self.synthetic_data):
            raise UserError(f"Give --hold-out or {'--eval' if self.eval else '--synthetic-data'}, not both.")
        if self.mix is not None and self.synthetic_data:
            raise UserError("Give --mix or --synthetic-data, not both.")
        if self.mix is not None and len(self.weights) != len(self.train):
            raise UserError(
                f"--mix has {len(self.weights)} weight(s), and --train {len(self.train)} source(s). Give a weight for "
                "each. A source of several files is a folder, or a glob in quotes."
            )

    @property
    def weights(self) -> list[float]:
        """Those of --mix."""
        with contextlib.suppress(ValueError):
            weights = [float(weight) for weight in str(self.mix).split(",")]
            if min(weights) >= 0 and 0 < sum(weights) < math.inf:
                return weights
        raise UserError(f"--mix takes weights such as 3,1, of 0 or more and not all 0, and not {self.mix!r}.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelSettings(Settings):
    init_from: str | None = option(
        None,
        "Start from a Hugging Face NAME[@REVISION], a model or run folder, or a checkpoint of Google's.",
        metavar="MODEL",
        role=Role.FREE,
    )
    model: str | None = option(None, f"Start from scratch: {MODEL_CHOICES}.", metavar="SIZE", role=Role.FREE)
    vocab: str | None = option(
        None,
        "For a model from scratch: a vocab.txt, a tokenizer.json or a model's folder.",
        metavar="FILE",
        role=Role.FREE,
    )
    add_tokens: str | None = option(
        None,
        "Words, one a line, that become tokens. Each starts from its pieces' mean.",
        metavar="FILE",
        role=Role.FREE,
    )
    init: str = option(
        "bert", "How a model from scratch starts. With local, small ones learn sooner.", choices=("bert", "local")
    )
    cased: bool | None = option(
        None,
        "Keep case and accents.  [default: as the model says, else cased if the vocabulary holds capitals]",
        flags="--cased/--uncased",
        role=Role.FREE,
    )
    dropout: float | None = option(
        None, "Hidden and attention dropout.  [default: the model's; 0.1 from scratch]", minimum=0, maximum=0.99
    )
    global_rope_theta: float | None = option(
        None, "ModernBERT's rotary base in its global layers. Raise it for a longer context.", minimum=1
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.init_from and (self.model or self.vocab or self.init != "bert"):
            raise UserError("--init-from brings its own model and vocabulary: leave out --model, --vocab and --init.")

    def require_vocabulary(self, data: DataSettings) -> None:
        """Refuses a model that has no vocabulary. Only synthetic data can do with one that is made up."""
        if not (self.init_from or self.vocab or data.synthetic_data):
            raise UserError("Give --init-from MODEL, or --model SIZE with --vocab FILE (`tfbert vocab` learns one).")


@dataclasses.dataclass(frozen=True, kw_only=True)
class BatchSettings(Settings):
    total_batch_size: int = option(32, "Sequences in one update, over all workers and accumulation.", minimum=1)
    accumulate: int | str = option(
        1,
        "Micro-batches into which each worker splits its share. auto: the fewest within --micro-batch-tokens.",
        metavar="N|auto",
        word="auto",
        minimum=1,
        role=Role.FREE,
    )
    micro_batch_tokens: int = option(
        4096,
        "For --accumulate auto: the most positions in a micro-batch.  [default: 4096; on a GPU, by its memory]",
        minimum=1,
        role=Role.FREE,
    )
    batching: str = option(
        "bucket",
        "bucket: batch like lengths. pack: mix lengths, and compute hardly any padding. "
        "random: mix lengths, and pad to the longest one's bucket. pad: to --max-length.  "
        "[default: bucket, or pack for a run in which that is clearly faster]",
        choices=("bucket", "pack", "random", "pad"),
    )
    num_buckets: int = option(
        8, "Length buckets, or sizes of a packed batch. Each is compiled once.", minimum=1, maximum=1024
    )
    bucket_ratio: float = option(0.0, "Above 0, short buckets get larger batches.", minimum=0, maximum=1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class OptimizerSettings(Settings):
    optimizer: str = option("lamb", "The optimizer.", choices=("lamb", "adamw", "muon"))
    muon_fallback: str = option("adamw", "What moves the weights that Muon does not.", choices=MUON_FALLBACKS)
    muon_momentum: float = option(0.95, "The decay of Muon's running mean of gradients.", minimum=0, maximum=0.999)
    lamb_variant: str = option("default", "Whose LAMB to follow.", choices=LAMB_VARIANTS)
    max_trust_ratio: float = option(10.0, "Where the default LAMB clips its trust ratios.", minimum=1e-9)
    learning_rate: float | None = option(
        None,
        "The peak rate; never scaled by workers.  [default: 1e-3 for LAMB, else 5e-5; to fine-tune, by model size]",
        minimum=0,
    )
    warmup_ratio: float = option(0.1, "The share of the steps over which the rate rises.", minimum=0, maximum=1)
    warmup_steps: int | None = option(None, "Their number, in place of that share.", minimum=0, maximum=MAX_STEPS)
    schedule: str = option(
        "linear",
        "How the rate falls after the warm-up. wsd holds it, and decays late, so that a run can be made longer.",
        choices=("linear", "cosine", "wsd"),
    )
    decay_ratio: float = option(0.3, "For wsd: the share of the steps over which the rate falls.", minimum=0, maximum=1)
    decay_power: float = option(1.0, "The decay's power: 1 is linear, 0 keeps the rate.", minimum=0)
    weight_decay: float = option(0.01, "Weight decay; biases and LayerNorm are exempt.", minimum=0)
    layer_decay: float = option(1.0, "Each layer's rate is this times that of the one above.", minimum=1e-9, maximum=1)
    max_grad_norm: float = option(1.0, "Clip the gradient to this global norm; 0 does not clip.", minimum=0)

    @property
    def peak_rate(self) -> float:
        if self.learning_rate is not None:
            return self.learning_rate
        return 1e-3 if self.optimizer == "lamb" else 5e-5

    def refuse_idle_flags(self) -> None:
        """Refuses a flag that would do nothing. That is known only once a run has all its defaults."""
        changed = {name for name, default in self.field_defaults().items() if getattr(self, name) != default}
        if changed >= {"warmup_steps", "warmup_ratio"}:
            raise UserError("Give --warmup-steps or --warmup-ratio, not both.")
        if "decay_ratio" in changed and self.schedule != "wsd":
            raise UserError(f"--decay-ratio is for --schedule wsd, and this run's is {self.schedule}.")
        for name in ("muon_fallback", "muon_momentum"):
            if name in changed and self.optimizer != "muon":
                raise UserError(f"{flag(name)} is for --optimizer muon, and this run's is {self.optimizer}.")
        for name in ("lamb_variant", "max_trust_ratio"):
            if name in changed and self.optimizer == "muon" and self.muon_fallback == "adamw":
                raise UserError(f"{flag(name)} needs --optimizer lamb, or --muon-fallback lamb.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class JobSettings(Settings):
    workers: int | None = option(
        None, "Start so many ranks on this host, without a launcher.", minimum=1, role=Role.FREE, commands=_ON_RANKS
    )
    comm_backend: str = option(
        "auto", "How workers talk; auto follows the launcher.", choices=BACKENDS, role=Role.FREE, commands=_ON_RANKS
    )
    compress_allreduce: bool = option(
        False, "Send gradients as float16: half the traffic, more rounding.", role=Role.FREE
    )
    peer_timeout: float = option(
        300.0,
        "End the job when a rank has waited so long for another.",
        metavar="SECONDS",
        minimum=1,
        maximum=10**6,
        role=Role.FREE,
        commands=_ON_RANKS,
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class ComputeSettings(JobSettings):
    precision: str = option(
        "auto",
        "The type of the arithmetic; weights stay float32. auto: bfloat16 where that is faster, else float32.",
        choices=("auto", "float32", "bfloat16", "float16"),
        commands=_ON_RANKS,
    )
    deterministic: bool = option(
        False,
        "On a GPU, give the same bits each time, and use no TF32. It is slower.",
        role=Role.FREE,
        commands=("evaluate",),
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunSettings(Settings):
    output: str = option(
        "", "The run folder, or its URL. The same command again resumes it.", metavar="RUN", role=Role.FREE
    )
    steps: int | None = option(None, "Length of the run in optimizer updates.", minimum=1, maximum=MAX_STEPS)
    epochs: float | None = option(
        None,
        "Length of the run in passes over the data.  [default: 1 to pre-train; to fine-tune, by the data]",
        minimum=1e-9,
        maximum=10**9,
    )
    seed: int = option(0, "Decides initial weights, data order, masks and dropout.", minimum=0, maximum=2**32 - 1)
    xla: bool | None = option(None, "Compile the step with XLA.  [default: where it pays]", role=Role.FREE)
    recompute: bool = option(
        False, "Compute each layer again in the backward pass: less memory, more time.", role=Role.FREE
    )
    profile: bool = option(False, "Write a trace of five steps for TensorBoard.", flags="--profile", role=Role.FREE)
    verbose: bool = option(
        False, "Also list the buckets, and new and unused weights.", flags="--verbose", role=Role.FREE
    )
    log_every: int = option(10, "Steps between lines of metrics.jsonl.", minimum=1, role=Role.FREE)
    tracker: str | None = option(
        None, "Also log settings, curves and scores to $MLFLOW_TRACKING_URI.", choices=("mlflow",), role=Role.FREE
    )
    eval_every: int | None = option(
        None,
        "Steps between evaluations; 0 evaluates at the end only.  [default: by epochs, to keep the best model]",
        minimum=0,
        role=Role.FREE,
    )
    keep_best: bool = option(False, "End with the model that scored best on --eval, rather than the last.")
    best_metric: str | None = option(
        None, "The score that decides what is best.  [default: by the task and its labels]", metavar="NAME"
    )
    patience: int | None = option(None, "Stop after so many evaluations without a better score.", minimum=1)
    checkpoint_every: int = option(
        500, "Steps between checkpoints; 0 saves at the end only.", minimum=0, role=Role.FREE
    )
    checkpoint_minutes: float = option(
        30.0, "Also save after so long without a checkpoint; 0 does not.", minimum=0, role=Role.FREE
    )
    keep_checkpoints: int = option(2, "How many of the newest checkpoints stay.", minimum=1, role=Role.FREE)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.output:
            raise UserError("Give --output RUN, the folder for this run.")
        if self.steps and self.epochs:
            raise UserError("Give --steps or --epochs, not both.")

    @property
    def chooses_by_score(self) -> bool:
        """Whether evaluations decide which model the run ends with."""
        return bool(self.keep_best or self.patience)


class TrainSettings(NamedTuple):
    """Everything about a run but what belongs to its task."""

    data: DataSettings
    model: ModelSettings
    run: RunSettings
    batch: BatchSettings
    optimizer: OptimizerSettings
    compute: ComputeSettings

    @classmethod
    def groups(cls) -> list[type[Settings]]:
        return list(cls.__annotations__.values())

    @classmethod
    def of(cls, **keywords: Any) -> "TrainSettings":
        """From the flags' names, as in `TrainSettings.of(init_from="model", train="a.csv", output="run")`."""
        names = {name for group in cls.groups() for name in group.fields()}
        values = {}
        for name, value in keywords.items():
            if name not in names:
                raise UserError(f"A run has no setting {name!r}.{suggestion(name, names)}")
            if name in ("train", "eval"):
                value = tuple(map(os.fspath, always_iterable(value)))
            values[name] = os.fspath(value) if isinstance(value, os.PathLike) else value
        return cls.pick(values)

    @classmethod
    def pick(cls, values: Mapping[str, Any]) -> "TrainSettings":
        """The settings, made from those of the values that belong to a run."""
        return cls._make(group.pick(values) for group in cls.groups())
