"""The pre-training task."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import tensorflow as tf
from more_itertools import take

from tfbert.config import ExportSettings, PretrainSettings, TrainSettings, flag
from tfbert.config.defaults import preset_defaults
from tfbert.console import log
from tfbert.data import Store
from tfbert.data.dataset import explaining_loads
from tfbert.data.examples import Features, StoredExamples
from tfbert.data.hold_out import HoldOut
from tfbert.data.store import Shard
from tfbert.data.tfrecords import is_empty, tfrecord_compression
from tfbert.distributed.launcher import launched_rank
from tfbert.errors import UserError
from tfbert.files import cache_folder
from tfbert.modeling import ModelFolder
from tfbert.modeling.architecture import EncoderConfig
from tfbert.modeling.sentence_modules import has_modules
from tfbert.modeling.starting_point import StartingPoint
from tfbert.readers.corpus import Passage, read_corpus
from tfbert.scoring.comparison import Outcomes
from tfbert.serving import Served
from tfbert.storage import copies
from tfbert.storage.paths import Files, find_files, name_files
from tfbert.tasks.base import DataFiles, Task
from tfbert.tasks.evaluation import Evaluation, require_numbers
from tfbert.tasks.pretraining import cutting, records
from tfbert.tasks.pretraining.corpus import LEFT_OUT, Corpora, Text
from tfbert.tasks.pretraining.examples import MaskedExamples, PretrainingExamples
from tfbert.tasks.pretraining.model import PretrainingModel
from tfbert.tasks.pretraining.next_sentence import pairing_problem
from tfbert.tasks.pretraining.pipeline import FillMaskPipeline
from tfbert.tasks.stores import Preparation, reading_recipe, with_skipped
from tfbert.text import Tokenizer, Vocabulary
from tfbert.training import Objective, Trainer

_MANY_UNKNOWN = 0.05
_SAMPLE_PASSAGES = 200
_HEAD_BYTES = 2**12
_MASKING = ("whole_word_mask", "max_predictions", "mask_prob", "final_mask_prob", "eval_mask_prob")


class Pretraining(Task):
    """Masked-language modelling.

    Its data is a stream of text rather than labelled items, so it prepares and scores that by itself.
    """

    name = "pretrain"
    settings_type = PretrainSettings
    defaults = PretrainSettings.run_defaults
    usual_epochs = 1
    prepares_together = True
    scores_its_start = True
    mixes = "tokens"
    settings: PretrainSettings

    def model(self, config: EncoderConfig, seed: int = 0, dtype: str = "float32") -> PretrainingModel:
        if self.settings.nsp:
            config.check_pairs(" Use --no-nsp.")
        return PretrainingModel(config, self.settings.nsp, seed, dtype)

    @explaining_loads()
    def score(self, trainer: Trainer, examples: StoredExamples, dataset: tf.data.Dataset, tune: bool) -> Evaluation:
        mine = []  # For each sequence: its number, its hits, its masked tokens, and the sum of their ids.

        def collect(batch: Features, hits: np.ndarray) -> None:
            weights = batch["masked_lm_weights"]
            sums = (values.sum(1) for values in (hits, weights, weights * batch["masked_lm_ids"]))
            mine.append(np.column_stack([batch["example_id"], *sums])[batch["example_id"] >= 0])

        found = Evaluation(require_numbers(trainer.evaluate(dataset, collect=None if tune else collect)))
        if tune:  # A run has no use for outcomes.
            return found
        table = np.concatenate([part for share in trainer.communicator.gather(mine) for part in share]).astype(int)
        numbers, hits, masked, ids = table[np.argsort(table[:, 0])].T
        rows = [{"sequence": int(number), "sum_of_ids": int(own)} for number, own in zip(numbers, ids, strict=True)]
        return found._replace(outcomes=Outcomes(rows, hits.tolist(), hits, masked))

    def baselines(self, train: StoredExamples, held_out: StoredExamples) -> dict[str, float]:
        """The masked-LM loss of guessing each held-out token by its training frequency (add-one smoothed)."""
        seen = np.array(train.store.totals["token_counts"]) + 1
        asked = np.array(held_out.store.totals["token_counts"])
        return {"word_frequency_loss": float(-asked @ np.log(seen / seen.sum()) / asked.sum())}

    # The settings of a run.

    def defaults_for(self, given: Mapping[str, Any]) -> dict[str, Any]:
        return {**preset_defaults(given), **self.defaults}

    def defaults_from(self, start: StartingPoint, values: Mapping[str, Any]) -> dict[str, Any]:
        """Checks the starting model, which sets no defaults.

        Only a new run comes here, so one that has begun is never refused its starting model.
        """
        if start.folder and not values["bare_encoder"]:
            _refuse_fine_tuned(start.folder)
        return {}

    def for_run(self, start: StartingPoint, settings: TrainSettings) -> Self:
        if (self.settings.final_mask_prob or 0) > self.settings.mask_prob:
            raise UserError(f"--final-mask-prob must be at most --mask-prob, which is {self.settings.mask_prob}.")
        if "next_sentence" in start.family.heads:
            return self
        if self.settings.nsp and "nsp" in self.given:
            raise UserError(f"A {start.family.title} model has no next-sentence head: leave out --nsp.")
        return self.with_settings(dataclasses.replace(self.settings, nsp=False))

    def initialize(self, model: Objective, start: StartingPoint) -> None:
        start.initialize(model, ())

    # From files to examples.

    def find_files(self, patterns: Files, held_out: bool) -> list[Path]:
        """The corpus's files. Those in a bucket are only listed."""
        return find_files(patterns, fetch=False)

    def prepare(
        self, data: DataFiles, start: StartingPoint, preparation: Preparation
    ) -> tuple[Self, StoredExamples, StoredExamples | None]:
        if data.hold_out and _are_records(data.train, preparation.cache):
            raise UserError("--hold-out takes whole documents, which TFRecords do not have. Give --eval FILES.")
        corpora = self._corpora(preparation, data.hold_out)
        held_text = Text(data.train, side=1) if data.hold_out else Text(data.eval) if data.eval else None
        held_out = self._examples(corpora, held_text, is_held_out=True) if held_text else None
        without = held_text if isinstance(held_out, PretrainingExamples) else None
        return self, self._examples(corpora, Text(data.train), is_held_out=False, without=without), held_out

    def examples(
        self, files: Files, vocabulary: Vocabulary, max_length: int, seed: int | None = 0, cache: str | None = None
    ) -> MaskedExamples:
        corpora = self._corpora(Preparation(vocabulary, max_length, cache, seed or 0), None)
        return self._examples(corpora, Text(self.find_files(files, seed is None)), is_held_out=seed is None)

    def synthetic_examples(self, count: int, preparation: Preparation) -> PretrainingExamples:
        vocabulary, max_length, cache, seed, _ = preparation
        own = self.settings
        recipe = ["synthetic", cutting.REVISION, count, vocabulary.digest, max_length, own.nsp, own.short_seq_prob]
        store = Store.prepare([], recipe, lambda _: cutting.random_shards(count, vocabulary, max_length, own), cache)
        return PretrainingExamples(store, vocabulary, own, seed)

    def _corpora(self, preparation: Preparation, hold_out: HoldOut | None) -> Corpora:
        return Corpora(self.settings, self.reading, preparation, hold_out, self._warn_early)

    def _warn_early(self, text: Text, shard: Shard, passages: list[Passage]) -> None:
        """Warns from a corpus's start, since a refusal needs the whole, which may take hours."""
        problem = pairing_problem(shard.totals, len(shard.arrays["lengths"]), lambda: passages[:_SAMPLE_PASSAGES])
        if self.settings.nsp and problem:
            source = name_files(text.paths)
            log.warning(f"If {source} goes on as it begins, it will be refused: {problem}, or use --no-nsp.")

    def _examples(self, corpora: Corpora, text: Text, is_held_out: bool, without: Text | None = None) -> MaskedExamples:
        paths = text.paths
        preparation = corpora.preparation
        if _are_records(paths, preparation.cache):
            examples = self._from_records(paths, preparation, is_held_out)
        else:
            examples = self._from_text(corpora, text, is_held_out, without)
        source = name_files(paths)
        if (share := examples.unknown_share()) > _MANY_UNKNOWN:
            unknown = preparation.vocabulary.tokens[preparation.vocabulary.unk_id]
            log.warning(f"{share:.0%} of the tokens in {source} are {unknown}. Do the vocabulary and its casing fit?")
        if self.settings.whole_word_mask and (problem := examples.whole_word_problem()):
            log.warning(f"--whole-word-mask can do nothing in {source}: {problem}.")
        return examples

    def _masking(self, preparation: Preparation, is_held_out: bool) -> tuple[PretrainSettings, int | None]:
        """The settings and the seed of the masks. Those of held-out text are the same in every run."""
        if not is_held_out:
            return self.settings, preparation.seed
        share = self.settings.eval_mask_prob or self.settings.mask_prob
        return dataclasses.replace(self.settings, mask_prob=share), None if self.rules.reads_in_parts else 0

    def _from_records(self, paths: Sequence[Path], preparation: Preparation, is_held_out: bool) -> MaskedExamples:
        vocabulary, max_length, cache, _, begun_store = preparation
        settings = self.settings
        if (vocabulary.template.added(), vocabulary.template.added(pair=True)) != (2, 3):
            raise UserError("TFRecords frame their text otherwise than this model's tokenizer. Give the text itself.")
        recipe = ["tfrecords", records.REVISION, vocabulary.tokens, max_length]
        store = Store.prepare(
            paths, recipe, lambda _: records.to_shards(paths, vocabulary, max_length), cache, "", begun_store
        )
        pairs = store.totals["pairs"]
        if settings.nsp and not 0 < store.totals["random_pairs"] < pairs:
            problem = "all have the same next_sentence_labels" if pairs else "have no next_sentence_labels"
            _report_degenerate(f"The records in {name_files(paths)} {problem}. Use --no-nsp.", is_held_out)
        if clipped := store.totals["clipped"]:
            log.info(f"{clipped:,} records in {name_files(paths)} were clipped to --max-length {max_length}.")
        idle = [name for name in _MASKING if getattr(settings, name) != getattr(PretrainSettings, name)]
        if idle and not settings.redraw_masks:
            given = [name for name in idle if name in self.given]
            if given and not is_held_out and self.rules.refuses_unfit_records:
                raise UserError(f"Records bring their own masks. Give --redraw-masks, or leave out {flag(given[0])}.")
            log.info("The records' own masks are kept. --redraw-masks draws new ones.")
        return records.RecordExamples(store, vocabulary, *self._masking(preparation, is_held_out))

    def _from_text(self, corpora: Corpora, text: Text, is_held_out: bool, without: Text | None) -> MaskedExamples:
        preparation = corpora.preparation
        hold_out = corpora.hold_out
        source = name_files(text.paths)
        store = corpora.store(text, without) if self.rules.reads_in_parts else self._first_store(corpora, text)
        if launched_rank() == 0 and not corpora.has_prepared(text) and not copies.is_listed(text.paths[0]):
            take(1, read_corpus(text.paths[:1], self.settings, self.reading.aside()))  # It names the columns.
        if hold_out and not len(store):
            raise UserError(
                f"--hold-out takes whole documents, and {source} has too few for {hold_out.share:g}. In plain text, "
                "only a blank line ends a document."
            )
        if not len(store) and store.totals.get(LEFT_OUT):
            raise UserError(
                f"Every document of {source} is also in --eval, and so is not trained on. Give other text to --eval, "
                "or --hold-out 0.1 in its place."
            )
        if not len(store):
            raise UserError(f"There is no text in {source}.")
        examples = PretrainingExamples(store, preparation.vocabulary, *self._masking(preparation, is_held_out))
        sample = functools.partial(corpora.sample, text, _SAMPLE_PASSAGES)
        if self.settings.nsp and (problem := pairing_problem(store.totals, len(store), sample)):
            message = f"Next-sentence prediction is degenerate on {source} ({examples.describe()}): {problem}"
            _report_degenerate(f"{message}, or use --no-nsp.", is_held_out)
        return examples

    def _first_store(self, corpora: Corpora, text: Text) -> Store:
        """The store of a run that began before corpora were read in parts. One worker builds it."""
        vocabulary, max_length, cache, _, begun_store = corpora.preparation
        hold_out = corpora.hold_out
        settings = self.settings

        def build(_: object) -> Iterator[Shard]:
            before = self.reading.skipped
            passages = read_corpus(text.paths, settings, self.reading)
            if hold_out:
                passages = cutting.side_of(passages, hold_out, bool(text.side))
            shards = cutting.cut_corpus(passages, Tokenizer(vocabulary), max_length, settings)
            return with_skipped(shards, self.reading, lambda: self.reading.skipped - before)

        recipe = [self.name, cutting.REVISION, vocabulary.digest, max_length]
        recipe += [settings.text_field, settings.nsp, settings.short_seq_prob, *reading_recipe(settings)]
        if hold_out:
            recipe += ["held out" if text.side else "train", *hold_out]
        return Store.prepare(text.paths, recipe, build, cache, "words" if settings.whole_word_mask else "", begun_store)

    # A trained model.

    @classmethod
    def has_head(cls, folder: ModelFolder) -> bool:
        return folder.holds("masked_lm")

    @classmethod
    def settings_of(cls, folder: ModelFolder) -> dict[str, Any]:
        return {"nsp": folder.holds("next_sentence")}

    def served(self, folder: ModelFolder, max_length: int, settings: ExportSettings) -> Served:
        model = PretrainingModel(folder.config, nsp=False)
        folder.load_whole(model)
        vocabulary = folder.vocabulary()
        return Served(model, vocabulary, FillMaskPipeline(vocabulary, settings.top_k), max_length, settings)


def _refuse_fine_tuned(folder: ModelFolder) -> None:
    """Refuses a fine-tuned model.

    Pre-training would drop its head or modules, and move the encoder away from what they need.
    """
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


def _are_records(paths: Sequence[Path], cache: str | None) -> bool:
    """Whether the files hold TFRecords rather than text. Text among records is refused here, and the reverse later."""
    first = next((head for head in map(_head, paths) if not is_empty(head)), b"")
    if tfrecord_compression(first) is None:
        return False
    has_passed = copies.known_digests(paths, cache_folder(cache))  # Then they are all alike, and one will do.
    if not has_passed:
        copies.fetch_all(paths)
    # An empty file may be of either kind: Google's script leaves some when it has few examples.
    filled = (path for path in map(copies.fetched, paths) if not is_empty(path))
    by_kind = {tfrecord_compression(path) is not None: path for path in (take(1, filled) if has_passed else filled)}
    if len(by_kind) > 1:
        raise UserError(f"{by_kind[True]} holds TFRecords and {by_kind[False]} does not. Give one kind of file.")
    return True in by_kind


def _head(path: Path) -> bytes:
    if copies.has_ranges(path):
        return copies.read_range(path, 0, min(copies.size_of(path), _HEAD_BYTES))
    with copies.fetched(path).open("rb") as file:
        return file.read(_HEAD_BYTES)


def _report_degenerate(message: str, is_held_out: bool) -> None:
    """Refuses training text that the tokenizer cannot make use of, and warns of such held-out text."""
    if not is_held_out:
        raise UserError(message)
    log.warning(message)
