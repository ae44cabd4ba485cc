"""From a task's files to a prepared store, with the files parsed as seldom as possible: once, or not at all."""

import contextlib
import copy
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
from more_itertools import consume, mark_ends

from tfbert import files, migrations
from tfbert.config import ReadingSettings, Role
from tfbert.console import recording
from tfbert.data.hold_out import UNSCORED, HoldOut, hash_of
from tfbert.data.shared_work import SharedWork
from tfbert.data.store import Shard, Store, preparing_code
from tfbert.errors import UserError
from tfbert.readers.reading import SKIPPED, Reading
from tfbert.storage.paths import name_files
from tfbert.streams import Spool, in_groups
from tfbert.tasks.outside import code_of
from tfbert.tasks.rows import ROW_HASH, Counts, Row, RowExamples, to_shard
from tfbert.text import Tokenizer, Vocabulary

if TYPE_CHECKING:
    from tfbert.tasks.base import Task

REVISION = 1  # Part of a store's fingerprint. Raise it when the same files would give other rows.
SHARD_ROWS = 2**15
ITEMS_AT_ONCE = 512


class Preparation(NamedTuple):
    """What a run brings to the preparing of its data."""

    vocabulary: Vocabulary
    max_length: int
    cache: str | None = None
    seed: int = 0
    begun_store: str | None = None  # The name of the training store of a run that resumes.


class Items:
    """The items of some files, such as labelled texts. Each pass calls `read`, until `keep` has put them in a spool.

    Attributes:
        skipped: How many bad records the last whole pass has skipped.
        part: Tells apart the stores that hold only some of the files' items.
        whole: All of the files' items, of which these may be a part, or be made.
    """

    def __init__(
        self, paths: Sequence[Path], read: Callable[[], Iterable[Any]], reading: Reading, cache: str | None
    ) -> None:
        self.paths = list(paths)
        self.cache = files.cache_folder(cache)
        self.skipped = 0
        self.part: list[Any] = []
        self.whole = self
        self._read = read
        self.reading = reading
        self._kept: Callable[[], Iterable[Any]] | None = None
        self._digests = [files.remembered_digest(path, self.cache) for path in paths]

    def __iter__(self) -> Iterator[Any]:
        if self._kept:
            yield from self._kept()
            return
        self.require_unchanged()
        before = self.reading.skipped
        yield from self._read()
        self.skipped = self.reading.skipped - before

    def keep(self) -> Iterator[Any]:
        """A pass after which no other needs the files."""
        if self._kept:
            yield from self
            return
        spool = Spool()
        yield from map(spool.keep, self)
        self._kept = spool.__iter__

    def load(self) -> list[Any]:
        """All items, which stay in memory from now on."""
        listed = list(self)
        self._kept = lambda: listed
        return listed

    def only(self, is_chosen: np.ndarray, part: list[Any], skipped: int = 0) -> Self:
        some = self.derived(lambda: itertools.compress(self, is_chosen), part)
        some.skipped = skipped
        return some

    def derived(self, make: Callable[[], Iterable[Any]], part: list[Any]) -> Self:
        """Other items, which `make` gives, of the same files."""
        some = copy.copy(self)
        some._kept = make
        some.part = part
        return some

    def require_unchanged(self) -> None:
        for path, digest in zip(self.paths, self._digests, strict=True):
            if files.remembered_digest(path, self.cache) != digest:
                raise UserError(f"{path} has changed since the command started. Run the command again.")

    def survey(self, recipe: Any, describe: Callable[[Iterator[Any]], dict[str, Any]]) -> dict[str, Any]:
        """What `describe` finds in the items. The cache remembers that, and its messages, for the same `recipe`."""
        key = files.digest([preparing_code(), recipe, [str(path) for path in self.paths], self._digests])
        path = self.cache / "surveys" / f"{key[:24]}.json"
        with contextlib.suppress(UserError, OSError):  # One that is missing or damaged is made again.
            stored = files.read_json(path)
            if stored.pop("checksum", None) == files.digest(stored):
                for level, message in stored["messages"]:
                    self.reading.tell(message, message, level)
                return stored["found"]
        with recording() as messages:
            items = self.keep()
            first = list(itertools.islice(items, 1))
            if not first:
                raise no_examples(self.paths)
            found = describe(itertools.chain(first, items))
            consume(items)
        self.require_unchanged()
        with contextlib.suppress(OSError):  # A cache of finished stores may be read-only.
            stored = {"found": found, "messages": messages}
            files.write_json(path, stored | {"checksum": files.digest(stored)})
        return found


def split_items(task: "Task", items: Items, hold_out: HoldOut) -> tuple[Items, Items]:
    """The items to train on, and those that are held out."""
    drawn = hold_out.choose(map(task.hold_out_key, items.keep()))
    is_held = drawn
    if task.rules.spares_rare_labels and task.head.labels:
        is_held = hold_out.sparing(drawn, ((task.hold_out_key(item)[0], task.labels_of(item)) for item in items))
    is_scored = is_held.copy()
    is_scored[is_held] = [task.hold_out_key(item)[1] is not UNSCORED for item in itertools.compress(items, is_held)]
    if not is_scored.any():
        raise UserError(
            f"--hold-out {hold_out.share:g} leaves none of the {len(drawn):,} examples to score on. Give a larger "
            "share, or --eval FILES."
        )
    choice = [*hold_out, *np.flatnonzero(is_held != drawn).tolist()]
    return items.only(~is_held, ["train", *choice], items.skipped), items.only(is_scored, ["held out", *choice])


def no_examples(paths: Sequence[Path]) -> UserError:
    return UserError(f"There are no examples in {name_files(paths)}.")


def reading_recipe(settings: ReadingSettings) -> list[dict[str, Any]]:
    """The part of a store's recipe that says how its files are read. It is empty for the first defaults."""
    usual = settings.field_defaults() | dict(migrations.FIRST_DEFAULTS)
    changed = {name: value for name, value in settings.values(Role.READING).items() if value != usual[name]}
    return [changed] if changed else []


def with_skipped(shards: Iterable[Shard], reading: Reading, count: Callable[[], int]) -> Iterator[Shard]:
    """Adds the number of bad records to the last shard's totals, so that every later use of the store tells of them."""
    if not reading.settings.skip_bad_records:
        yield from shards
        return
    for _, is_last, shard in mark_ends(shards):
        yield shard._replace(totals={**shard.totals, SKIPPED: count()}) if is_last else shard


def store_rows(
    items: Items,
    recipe: list[Any],
    make_rows: Callable[[Tokenizer, Counts, SharedWork], Iterable[Row]],
    preparation: Preparation,
    variant: str = "",
    shared: bool = False,
) -> Store:
    """The store of the rows that are made of the items. `recipe`, `variant` and `shared` are as for `Store.prepare`."""

    def shards(work: SharedWork) -> Iterator[Shard]:
        counts = Counts()
        for rows in in_groups(make_rows(Tokenizer(preparation.vocabulary), counts, work), SHARD_ROWS):
            yield to_shard(rows, dict(counts))
            counts.clear()

    def build(work: SharedWork) -> Iterator[Shard]:
        return with_skipped(shards(work), items.reading, lambda: items.skipped)

    items.require_unchanged()
    store = Store.prepare(items.paths, recipe, build, items.cache, variant, preparation.begun_store, shared)
    if not len(store):
        raise no_examples(items.paths)
    return store


def row_examples(task: "Task", items: Items, preparation: Preparation, is_held_out: bool) -> RowExamples:
    """The items as rows with labels, from their store. Held-out items stay in memory, for every evaluation."""
    length = preparation.max_length
    teacher = None if is_held_out else task.teacher

    def make_rows(tokenizer: Tokenizer, counts: Counts, work: SharedWork) -> Iterator[Row]:
        groups = in_groups(items, ITEMS_AT_ONCE)
        encoded: Iterator[tuple[list[Any], list[list[Row]]]]
        if is_held_out:
            encoded = ((group, task.encode(group, tokenizer, length, counts)) for group in groups)
        else:
            encoded = task.encode_for_training(groups, tokenizer, length, counts, work)
        pairs = (pair for group, rows in encoded for pair in zip(group, rows, strict=True))
        for number, (item, rows) in enumerate(pairs):
            rows[0][ROW_HASH] = hash_of(task.texts_of(item))
            yield from (row | {"item": number} for row in rows)

    in_memory = items.load() if is_held_out else ()
    head = task.head.replace(**dict.fromkeys(task.head.of_training)).to_config()
    recipe = [task.name, REVISION, preparation.vocabulary.digest, length, task.settings.values(Role.RESULT), head]
    recipe += [*reading_recipe(task.settings), *items.part]
    recipe += teacher.recipe(preparation.cache) if teacher else []
    recipe += task.labels_in_paths(items.paths)
    return RowExamples(store_rows(items, recipe, make_rows, preparation, code_of(task), bool(teacher)), in_memory)
