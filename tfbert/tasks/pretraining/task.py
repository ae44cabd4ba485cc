"""The pre-training task."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
from more_itertools import take

from tfbert.config import (
    BatchSettings,
    DataSettings,
    ExportSettings,
    ModelSettings,
    OptimizerSettings,
    PretrainSettings,
    TrainSettings,
)
from tfbert.config.options import flag
from tfbert.config.preset_defaults import preset_defaults
from tfbert.console import log
from tfbert.data import Store
from tfbert.data.examples import StoredExamples
from tfbert.data.hold_out import HoldOut
from tfbert.data.shared_work import SharedWork
from tfbert.data.store import Shard
from tfbert.data.tfrecords import is_empty, tfrecord_compression
from tfbert.errors import UserError
from tfbert.files import cache_folder
from tfbert.modeling import ModelFolder
from tfbert.modeling.architecture import EncoderConfig
from tfbert.modeling.families import family_of
from tfbert.modeling.sentence_modules import has_modules
from tfbert.modeling.starting_point import StartingPoint
from tfbert.readers.corpus import read_corpus
from tfbert.serving import Served
from tfbert.serving.predictor import GraphPredictor, Predictor
from tfbert.storage import copies
from tfbert.storage.paths import Files, find_files, name_files
from tfbert.tasks.base import Task
from tfbert.tasks.pretraining import records
from tfbert.tasks.pretraining.cutting import REVISION, SHARD_TOKENS, cut_corpus
from tfbert.tasks.pretraining.examples import MaskedExamples, PretrainingExamples
from tfbert.tasks.pretraining.holding_out import side_of
from tfbert.tasks.pretraining.model import PretrainingModel
from tfbert.tasks.pretraining.next_sentence import pairing_problem
from tfbert.tasks.pretraining.pipeline import FillMaskPipeline
from tfbert.tasks.pretraining.record_examples import RecordExamples
from tfbert.tasks.pretraining.synthetic import random_shards
from tfbert.text import Tokenizer, Vocabulary

_MANY_UNKNOWN = 0.05
_SAMPLE_PASSAGES = 200


class Pretraining(Task):
    name = "pretrain"
    settings_type = PretrainSettings
    settings: PretrainSettings
    default_epochs = 1
    prepares_together = True
    scores_its_start = True

    def suited_to(self, start: StartingPoint, defaults: Mapping[str, Any]) -> Self:
        family = family_of(start.config)
        has_head = "next_sentence" in family.heads
        if self.settings.nsp and self.settings.was_given("nsp") and not has_head:
            raise UserError(f"A {family.title} model has no next-sentence head: leave out --nsp.")
        task = super().suited_to(start, defaults if has_head else {**defaults, "nsp": False})
        if (task.settings.final_mask_prob or 0) > task.settings.mask_prob:
            raise UserError(f"--final-mask-prob must be at most --mask-prob, which is {task.settings.mask_prob}.")
        return task

    def defaults_for(
        self, data: DataSettings, model: ModelSettings, batch: BatchSettings, optimizer: OptimizerSettings
    ) -> dict[str, Any]:
        """A subclass with `defaults` of its own keeps to those."""
        return dict(self.defaults) or preset_defaults(data, model, batch, optimizer, self.settings)

    def defaults_from(self, start: StartingPoint, settings: TrainSettings) -> dict[str, Any]:
        """Only a new run comes here, so one that has begun is never refused its starting model."""
        if start.folder and not self.settings.bare_encoder:
            _refuse_fine_tuned(start.folder)
        return {}

    def _masking(self, seed: int | None) -> PretrainSettings:
        """Held-out data, which has no seed, may have a share of masks of its own."""
        share = self.settings.eval_mask_prob if seed is None else None
        return self.settings.with_values(mask_prob=share) if share else self.settings

    def find_data(self, patterns: Files, held_out: bool) -> list[Path]:
        """A corpus in a bucket is fetched only if its store must be built. A subclass gets its files at once."""
        return find_files(patterns, fetch=type(self) is not Pretraining)

    def examples(
        self, files: Files, vocabulary: Vocabulary, max_length: int, seed: int | None = 0, cache: str | None = None
    ) -> MaskedExamples:
        paths = find_files(files, fetch=False)
        kinds = _kinds(paths, cache)
        if len(kinds) > 1:
            raise UserError(f"{kinds[True]} holds TFRecords and {kinds[False]} does not. Give one kind of file.")
        prepare = self._from_records if True in kinds else self._from_text
        return self._checked(prepare(paths, vocabulary, max_length, seed, cache), paths, vocabulary)

    def split(
        self, paths: Sequence[Path], vocabulary: Vocabulary, max_length: int, hold_out: HoldOut, cache: str | None
    ) -> tuple[MaskedExamples, MaskedExamples]:
        if True in _kinds(paths, cache):
            raise UserError("--hold-out takes whole documents, which TFRecords do not have. Give --eval FILES.")
        held_out = self._from_text(paths, vocabulary, max_length, None, cache, hold_out)
        train = self._from_text(paths, vocabulary, max_length, hold_out.seed, cache, hold_out)
        return self._checked(train, paths, vocabulary), held_out

    def _checked(self, examples: MaskedExamples, paths: Sequence[Path], vocabulary: Vocabulary) -> MaskedExamples:
        if (share := examples.unknown_share()) > _MANY_UNKNOWN:
            unknown, source = vocabulary.tokens[vocabulary.unk_id], name_files(paths)
            log.warning(f"{share:.0%} of the tokens in {source} are {unknown}. Do the vocabulary and its casing fit?")
        if self.settings.whole_word_mask and (problem := examples.whole_word_problem()):
            log.warning(f"--whole-word-mask can do nothing in {name_files(paths)}: {problem}.")
        return examples

    def _from_records(
        self, paths: Sequence[Path], vocabulary: Vocabulary, max_length: int, seed: int | None, cache: str | None
    ) -> RecordExamples:
        settings = self.settings
        if (vocabulary.template.added(), vocabulary.template.added(pair=True)) != (2, 3):
            raise UserError("TFRecords frame their text otherwise than this model's tokenizer. Give the text itself.")
        recipe = ["tfrecords", records.REVISION, vocabulary.tokens, max_length]
        store = Store.prepare(
            paths, recipe, lambda _: records.to_shards(paths, vocabulary, max_length), cache, begun=self.begun_store
        )
        if settings.nsp and not 0 < store.totals["random_pairs"] < store.totals["pairs"]:
            problem = (
                "all have the same next_sentence_labels" if store.totals["pairs"] else "have no next_sentence_labels"
            )
            _report_degenerate(f"The records in {name_files(paths)} {problem}. Use --no-nsp.", seed)
        if clipped := store.totals["clipped"]:
            log.info(f"{clipped:,} records in {name_files(paths)} were clipped to --max-length {max_length}.")
        shaping = ("whole_word_mask", "max_predictions", "mask_prob", "final_mask_prob", "eval_mask_prob")
        idle = [] if settings.redraw_masks else [*filter(settings.was_changed, shaping)]
        if idle and seed is not None and self.rules > 1:
            raise UserError(f"Records bring their own masks. Give --redraw-masks, or leave out {flag(idle[0])}.")
        if idle or (not settings.redraw_masks and settings.mask_prob != PretrainSettings.mask_prob):
            log.info("The records' own masks are kept. --redraw-masks draws new ones.")
        return RecordExamples(store, vocabulary, self._masking(seed), seed or 0)

    def _from_text(
        self,
        paths: Sequence[Path],
        vocabulary: Vocabulary,
        max_length: int,
        seed: int | None,
        cache: str | None,
        hold_out: HoldOut | None = None,
    ) -> PretrainingExamples:
        settings, source = self.settings, name_files(paths)

        # This also names the columns where the store is there already.
        sample = take(_SAMPLE_PASSAGES, read_corpus(map(copies.fetched, paths), settings, self.reading.aside()))

        def build(work: SharedWork) -> Iterator[Shard]:
            passages = read_corpus(paths, settings, self.reading)
            passages = side_of(passages, hold_out, is_held=seed is None) if hold_out else passages
            shards = cut_corpus(passages, Tokenizer(vocabulary), max_length, settings, work)
            return self.counting_skipped(warning_early(shards))

        def warning_early(shards: Iterator[Shard]) -> Iterator[Shard]:
            """The verdict needs the whole corpus, which may take hours."""
            for number, shard in enumerate(shards):
                is_start = not number and len(shard.arrays["tokens"]) >= SHARD_TOKENS
                problem = is_start and pairing_problem(shard.totals, len(shard.arrays["lengths"]), sample)
                if problem and settings.nsp:
                    log.warning(f"If {source} goes on as it begins, it will be refused: {problem}, or use --no-nsp.")
                yield shard

        cuts = (settings.text_field, settings.nsp, settings.short_seq_prob)
        recipe = self.recipe(self.name, REVISION, vocabulary.digest, max_length, *cuts)
        recipe += ["held out" if seed is None else "train", *hold_out] if hold_out else []
        variant = "words" if settings.whole_word_mask else ""
        store = Store.prepare(paths, recipe, build, cache, variant, self.begun_store, shared=True)
        if hold_out and not len(store):
            raise UserError(f"--hold-out takes whole documents, and {source} has too few for {hold_out.share:g}.")
        if not len(store):
            raise UserError(f"There is no text in {source}.")
        examples = PretrainingExamples(store, vocabulary, self._masking(seed), seed or 0)
        if settings.nsp and (problem := pairing_problem(store.totals, len(store), sample)):
            _report_degenerate(
                f"Next-sentence prediction is degenerate on {source} ({examples.describe()}): {problem}, "
                "or use --no-nsp.",
                seed,
            )
        return examples

    def synthetic_examples(
        self, count: int, vocabulary: Vocabulary, max_length: int, seed: int, cache: str | None
    ) -> PretrainingExamples:
        settings = self.settings
        recipe = ["synthetic", REVISION, count, vocabulary.digest, max_length, settings.nsp, settings.short_seq_prob]
        store = Store.prepare([], recipe, lambda _: random_shards(count, vocabulary, max_length, settings), cache)
        return PretrainingExamples(store, vocabulary, settings, seed)

    def model(self, config: EncoderConfig, seed: int = 0, dtype: str = "float32") -> PretrainingModel:
        if self.settings.nsp:
            config.check_pairs(" Use --no-nsp.")
        return PretrainingModel(config, self.settings.nsp, seed, dtype)

    def baselines(self, train: StoredExamples, held_out: StoredExamples) -> dict[str, float]:
        """The masked-LM loss of guessing each held-out token by its training frequency (add-one smoothed)."""
        seen, asked = np.array(train.store.totals["token_counts"]) + 1, np.array(held_out.store.totals["token_counts"])
        return {"word_frequency_loss": float(-asked @ np.log(seen / seen.sum()) / asked.sum())}

    @classmethod
    def has_head(cls, folder: ModelFolder) -> bool:
        return folder.holds("masked_lm")

    @classmethod
    def settings_of(cls, folder: ModelFolder) -> dict[str, Any]:
        return {"nsp": folder.holds("next_sentence")}

    def predictor(self, folder: ModelFolder, max_length: int | None, top_k: int) -> Predictor:
        return GraphPredictor(self.served(folder, max_length, ExportSettings(top_k=top_k)))

    def served(self, folder: ModelFolder, max_length: int | None, settings: ExportSettings) -> Served:
        folder.load_whole(model := PretrainingModel(folder.config, nsp=False))
        vocabulary, max_length = folder.vocabulary(), max_length or folder.config.max_length
        return Served(model, vocabulary, FillMaskPipeline(vocabulary, settings.top_k), max_length, settings)


def _refuse_fine_tuned(folder: ModelFolder) -> None:
    """Pre-training drops a model's head or modules, and moves the encoder away from what they need."""
    if has_modules(folder.path):
        skill = "is an embedding model, and pre-training would spoil its vectors"
        way = f"tfbert finetune embed --init-from {folder.name}` pairs from them, such as titles with their bodies"
    elif any(map(folder.holds, ("sequence", "token", "span"))):
        skill = "is fine-tuned, and pre-training would drop its head"
        way = f"tfbert finetune TASK --init-from {folder.name}` labelled examples"
    else:
        return
    raise UserError(
        f"{folder.name} {skill}. To suit it to your texts, give `{way}. "
        "--bare-encoder pre-trains its encoder alone, which must then be fine-tuned anew."
    )


def _kinds(paths: Sequence[Path], cache: str | None) -> dict[bool, Path]:
    """A file of each kind, by whether it holds TFRecords. Files in a bucket that have passed before are all alike."""
    has_passed = copies.known_digests(paths, cache_folder(cache))
    if not has_passed:
        copies.fetch_all(paths)
    # An empty file may be of either kind: Google's script leaves some when it has few examples.
    filled = (path for path in map(copies.fetched, paths) if not is_empty(path))
    return {tfrecord_compression(path) is not None: path for path in (take(1, filled) if has_passed else filled)}


def _report_degenerate(message: str, seed: int | None) -> None:
    """Training data is refused. Held-out data, which has no seed, gets a warning."""
    if seed is not None:
        raise UserError(message)
    log.warning(message)
