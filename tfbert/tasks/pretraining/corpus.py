"""From a corpus of any size to its store, in steps that ranks share and that each keep their results on a shelf.

1. Each part of the corpus is read once, and becomes blocks of tokens, with a note of its documents' hashes.
2. One process selects the documents, from the notes: the first of each, unless it is held out.
3. Each shard is cut from a few consecutive blocks. Only this step and the next depend on the length.
4. One process writes the manifest.

Blocks and shards are named by what they are made of, so files that were moved or added cost only their own work.
Notes that are named by the files' versions lead to them, so a later start reads none of the corpus.
"""

import contextlib
import functools
import hashlib
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tfbert import files
from tfbert.config import PretrainSettings
from tfbert.console import log
from tfbert.data import store
from tfbert.data.duplicates import dropped_among, find_repeats
from tfbert.data.hold_out import HoldOut
from tfbert.data.shared_work import MANIFEST
from tfbert.data.shelf import REQUESTS_AT_ONCE, Job, Piece, Shelf, pack
from tfbert.data.store import Damaged, Shard
from tfbert.data.streamed_store import StreamedStore
from tfbert.data.tfrecords import tfrecord_compression
from tfbert.errors import UserError
from tfbert.readers import parts
from tfbert.readers.corpus import Passage
from tfbert.readers.lines import suffix
from tfbert.readers.parts import Excerpt, Span
from tfbert.readers.reading import SKIPPED, Reading
from tfbert.resources import usable_cores
from tfbert.storage import copies
from tfbert.storage.paths import name_files
from tfbert.streams import in_groups, map_on_threads
from tfbert.tasks.pretraining import cutting
from tfbert.tasks.pretraining.cutting import Stretch
from tfbert.tasks.stores import Preparation, reading_recipe
from tfbert.text import Tokenizer

DUPLICATES = "duplicate documents dropped"
LEFT_OUT = "documents dropped that are also held out"
_SLOW_BYTES = 1e6  # Of text in a second, on a slow machine.
_SLOW_REQUEST = 0.05  # Seconds, if several are under way at once.
_TOTAL = "total/"


class Text:
    """The documents of some files. With --hold-out, those of one side: 1 is held out."""

    def __init__(self, paths: Sequence[Path], side: int = 0) -> None:
        self.paths = paths
        self.side = side
        self._versions = copies.versions(paths)
        self.key = files.digest([side, self._versions])

    @functools.cached_property
    def parts(self) -> list[list[Span]]:
        return parts.plan_parts(self.paths, self._versions)


class _Block(NamedTuple):
    """Documents as tokens, on the shelf."""

    name: str
    part: list[Span]
    dropped: np.ndarray  # Packed bits, one for each document.
    kept_tokens: int  # An estimate.


class Corpora:
    """Prepares texts that are read, tokenized and cut alike.

    Args:
        look: Is given the start of a large text, as a shard and as passages, long before the whole has been read.
    """

    def __init__(
        self,
        settings: PretrainSettings,
        reading: Reading,
        preparation: Preparation,
        hold_out: HoldOut | None,
        look: Callable[[Text, Shard, list[Passage]], None],
    ) -> None:
        self.preparation = preparation
        self.hold_out = hold_out
        self._settings = settings
        self._reading = reading
        self._vocabulary = preparation.vocabulary
        self._max_length = preparation.max_length
        self._look = look
        self._reading_recipe = [cutting.REVISION, self._vocabulary.digest, settings.text_field, hold_out]
        self._reading_recipe += [settings.whole_word_mask, *reading_recipe(settings)]
        self._cutting_recipe = [self._max_length, settings.nsp, settings.short_seq_prob]
        # A run that has begun keeps what the code of its first day has prepared.
        begun = (preparation.begun_store or "").split("-")
        self._code = begun[1] if len(begun) == 3 else store.preparing_code()[:12]
        shelf_name = f"corpus-{files.digest(self._reading_recipe)[:16]}-{self._code}"
        self._shelf = Shelf(files.cache_folder(preparation.cache) / "stores" / shelf_name)
        self._threads = REQUESTS_AT_ONCE if self._shelf.bucket else min(usable_cores(), REQUESTS_AT_ONCE)
        self._cores = threading.Semaphore(usable_cores())
        self._lock = threading.Lock()
        self._tokenize: Callable[[list[Passage]], Stretch] | None = None
        self._announced: set[str] = set()  # The texts' names.

    def store(self, text: Text, held_out: Text | None = None) -> StreamedStore:
        """The store of a text, without its duplicates and the documents of `held_out`."""
        key = files.digest([text.key, held_out and held_out.key])[:32]
        known = self._shelf.piece(
            f"names/{files.digest([key, self._cutting_recipe])[:32]}",
            lambda: pack({"name": np.frombuffer(self._build(key, text, held_out).encode(), np.uint8)}),
        )
        name = Path(known["name"].tobytes().decode()).name
        local_bytes = self._settings.local_cache_gb * 1e9
        for _ in range(2):  # Another rank that met the same damage may withdraw the new manifest too.
            try:
                return StreamedStore(self._shelf, name, local_bytes)
            except Damaged:
                log.warning(f"The prepared store is damaged in {self._shelf.folder}. It is built again.")
                self._shelf.delete(f"{name}/{MANIFEST}")
                name = self._build(key, text, held_out)
        return StreamedStore(self._shelf, name, local_bytes)

    def has_prepared(self, text: Text) -> bool:
        """Whether this process has worked on these files."""
        return name_files(text.paths) in self._announced

    def sample(self, text: Text, count: int) -> list[Passage]:
        """The first passages."""
        with self._excerpts(text.parts[0]) as excerpts:
            passages = (passage for excerpt in excerpts for passage in excerpt.passages(self._reading.quiet()))
            return list(itertools.islice(passages, count))

    def _build(self, key: str, text: Text, held_out: Text | None) -> str:
        """Takes the steps whose results are not there yet, and gives the store's name."""
        for own in filter(None, (held_out, text)):
            jobs = {_note_name(part): Job(self._reader(own, part), _bytes(part) / _SLOW_BYTES) for part in own.parts}
            self._shelf.make_all(jobs, self._threads)

        seconds = sum(_SLOW_REQUEST + _bytes(part) / _SLOW_BYTES / 100 for part in text.parts)
        selecting = Job(functools.partial(self._select, text, held_out), seconds)
        self._shelf.make_all({f"selections/{key}": selecting})
        selection = self._shelf.piece(f"selections/{key}", selecting.make)

        groups = parts.stable_groups(_blocks(text, selection), cutting.SHARD_TOKENS, lambda block: block.kept_tokens)
        shards = {self._shard_key(group): group for group in groups}
        jobs = {
            f"shards/{name}": Job(functools.partial(self._cut, text, name, group), _seconds_to_cut(group))
            for name, group in shards.items()
        }
        self._shelf.make_all(jobs, self._threads)

        content = selection["digest"].tobytes().hex()
        fingerprint = files.digest([store.FORMAT_VERSION, self._reading_recipe, self._cutting_recipe, content])
        name = f"{fingerprint[:24]}-{self._code}-{files.digest(list(shards))[:8]}"
        listing = functools.partial(self._manifest, text, fingerprint, shards, selection)
        self._shelf.make_all({f"{name}/{MANIFEST}": Job(listing, _SLOW_REQUEST * len(shards))})
        if not self._shelf.has(f"{name}/{MANIFEST}"):  # The shelf takes no writes, and this says so.
            self._shelf.write(f"{name}/{MANIFEST}", listing())
        return name

    def _announce(self, text: Text) -> None:
        with self._lock:
            if not self.has_prepared(text):
                self._announced.add(name_files(text.paths))
                log.info(f"Preparing {name_files(text.paths)}")

    # Reading.

    def _reader(self, text: Text, part: list[Span]) -> Callable[[], bytes]:
        return functools.partial(self._read, text, part)

    def _read(self, text: Text, part: list[Span], again: bool = False) -> bytes:
        """A part's note. Its text is tokenized unless the same bytes have been before."""
        with self._excerpts(part) as excerpts:
            digest = files.digest([excerpt.digest for excerpt in excerpts]) if excerpts else ""
            key = files.digest([digest, [suffix(span.path) for span in part]])[:32]

            def tokenize() -> bytes:
                try:
                    note = self._write_blocks(text, key, excerpts, is_first=part is text.parts[0])
                finally:
                    _require_unchanged(part)
                return pack(note | {"key": _from_hex(key), "digest": _from_hex(digest)})

            if again:
                return tokenize()
            _require_unchanged(part)
            return pack(self._shelf.piece(f"contents/{key}", tokenize))

    @contextlib.contextmanager
    def _excerpts(self, part: list[Span]) -> Iterator[list[Excerpt]]:
        with contextlib.ExitStack() as stack:
            read = functools.partial(parts.read_span, settings=self._settings, reading=self._reading, stack=stack)
            is_slow = len(part) > 1 and copies.is_listed(part[0].path)
            excerpts = list(map_on_threads(read, part, REQUESTS_AT_ONCE) if is_slow else map(read, part))
            for span, excerpt in zip(part, excerpts, strict=True):
                if excerpt and tfrecord_compression(excerpt.head) is not None:
                    raise UserError(f"{span.path} holds TFRecords and an earlier file does not. Give one kind of file.")
            yield list(filter(None, excerpts))

    def _write_blocks(self, text: Text, key: str, excerpts: list[Excerpt], is_first: bool) -> Piece:
        """Gives each block's documents and tokens on either side, and the documents' hashes."""
        self._announce(text)
        reading = self._reading.aside()
        reading.skipped = 0
        found = (document for excerpt in excerpts for document in parts.documents(excerpt.passages(reading)))
        sizes = []
        hashes: list[list[np.ndarray]] = [[np.zeros(0, np.uint64)] for _ in range(2)]
        for index, documents in enumerate(in_groups(found, parts.PART_BYTES + parts.LONGEST_DOCUMENT, _characters)):
            sides = [int(bool(self.hold_out and cutting.is_held_out(own, self.hold_out))) for own in documents]
            for side in range(2):
                chosen = itertools.compress(documents, (own == side for own in sides))
                passages = list(itertools.chain.from_iterable(chosen))
                block = self._tokens(passages)
                edges = block.document_edges() if block else np.zeros(1, np.int64)
                sizes.append([len(edges) - 1, edges[-1]])
                if block and edges[-1]:
                    self._shelf.write(_block_name(key, index, side), pack(block._asdict(), level=0), replace=True)
                    hashes[side].append(_hashes(block.tokens, edges))
                    if is_first and index == side == 0 and edges[-1] >= cutting.SHARD_TOKENS // 4:
                        self._look(text, self._cut_shard(block), passages)
        note = {f"hashes/{side}": np.concatenate(own) for side, own in enumerate(hashes)}
        return note | {"sizes": np.array(sizes, np.int64).reshape(-1, 2, 2), "skipped": np.array(reading.skipped)}

    def _tokens(self, passages: list[Passage]) -> Stretch | None:
        if not passages:
            return None
        with self._lock:
            self._tokenize = self._tokenize or cutting.tokenizing(Tokenizer(self._vocabulary), self._settings)
        tokenize = self._tokenize

        def on_a_core(batch: list[Passage]) -> Stretch:
            with self._cores:
                return tokenize(batch)

        batches = list(in_groups(passages, cutting.CHARACTERS_AT_ONCE, lambda passage: len(passage.text) + 1))
        is_parallel = min(len(batches), usable_cores()) > 1
        return Stretch.of(map_on_threads(on_a_core, batches) if is_parallel else map(on_a_core, batches))

    # Selecting.

    def _notes(self, text: Text) -> Iterator[Piece]:
        def note(part: list[Span]) -> Piece:
            return self._shelf.piece(_note_name(part), self._reader(text, part))

        return map_on_threads(note, text.parts, self._threads)

    def _select(self, text: Text, held_out: Text | None) -> bytes:
        blocks: list[list[int]] = []  # For each: its part's number, its own in the part, its documents and its tokens.
        keys = bytearray()
        content = hashlib.sha256()
        skipped = 0

        def own_hashes() -> Iterator[np.ndarray]:
            nonlocal skipped
            for number, note in enumerate(self._notes(text)):
                blocks.extend([number, index, *size] for index, size in enumerate(note["sizes"][:, text.side].tolist()))
                keys.extend(note["key"].tobytes())
                content.update(note["digest"].tobytes())
                skipped += int(note["skipped"])
                yield note[f"hashes/{text.side}"]

        held = (note[f"hashes/{held_out.side}"] for note in self._notes(held_out)) if held_out else ()
        repeats = find_repeats(held, own_hashes())
        # Held-out files change the fingerprint only if they take something away.
        content.update(f"{text.side} {repeats.held_out_sum}".encode())
        totals = {DUPLICATES: repeats.duplicates, LEFT_OUT: repeats.held_out, SKIPPED: skipped}
        selection: Piece = {
            "blocks": np.array(blocks, np.int64).reshape(-1, 4),
            "keys": np.frombuffer(bytes(keys), np.uint8).reshape(len(text.parts), -1),
            "dropped": repeats.bits,
            "digest": _from_hex(content.hexdigest()),
        }
        return pack(selection | _as_arrays(totals))

    # Cutting.

    def _shard_key(self, blocks: list[_Block]) -> str:
        kept = [(block.name, block.dropped.tobytes().hex()) for block in blocks]
        return files.digest([self._cutting_recipe, kept])[:32]

    def _cut(self, text: Text, key: str, blocks: list[_Block]) -> bytes:
        """A shard. Its summary goes on the shelf first."""
        self._announce(text)

        def kept(block: _Block) -> Stretch:
            def read_again() -> bytes:
                self._read(text, block.part, again=True)
                return self._shelf.read(block.name) or b""

            return Stretch(**self._shelf.piece(block.name, read_again)).without(block.dropped)

        shard = self._cut_shard(Stretch.of(map_on_threads(kept, blocks, self._threads)))
        content, summary = store.summarized(f"../shards/{key}", shard)
        numbers = {
            "histogram": summary.histogram,
            "bytes": np.array(summary.bytes),
            "sha256": _from_hex(summary.sha256),
        }
        self._shelf.write(f"summaries/{key}", pack(numbers | _as_arrays(summary.totals)), replace=True)
        return content

    def _cut_shard(self, run: Stretch) -> Shard:
        # All shards draw alike, since a shard's number changes as files are added.
        return cutting.cut_shard(0, run, self._vocabulary, self._max_length, self._settings)

    def _manifest(self, text: Text, fingerprint: str, shards: dict[str, list[_Block]], selection: Piece) -> bytes:
        def summary(key: str) -> store.Summary:
            def cut_again() -> bytes:
                self._cut(text, key, shards[key])
                return self._shelf.read(f"summaries/{key}") or b""

            found = self._shelf.piece(f"summaries/{key}", cut_again)
            checksum = found["sha256"].tobytes().hex()
            return store.Summary(f"../shards/{key}", int(found["bytes"]), checksum, found["histogram"], _totals(found))

        summaries = map_on_threads(summary, shards, self._threads)
        return store.manifest_of(store.FORMAT_VERSION, fingerprint, summaries, _totals(selection)).encode()


def _note_name(part: list[Span]) -> str:
    return f"parts/{files.digest([span[1:] for span in part])[:32]}"


def _block_name(key: str, index: int, side: int) -> str:
    return f"tokens/{key}-{index}-{side}"


def _blocks(text: Text, selection: Piece) -> list[_Block]:
    """Those that keep any document."""
    blocks = []
    first = 0
    for number, index, documents, tokens in selection["blocks"].tolist():
        dropped = dropped_among(selection["dropped"], first, documents)
        first += documents
        if kept := documents - int(dropped.sum()):
            name = _block_name(selection["keys"][number].tobytes().hex(), index, text.side)
            blocks.append(_Block(name, text.parts[number], np.packbits(dropped), tokens * kept // documents))
    return blocks


def _hashes(tokens: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """Of each document's tokens, so that two are equal if the model could not tell them apart."""
    spans = itertools.pairwise(edges.tolist())
    digests = (hashlib.blake2b(tokens[start:end].data, digest_size=8).digest() for start, end in spans)
    return np.frombuffer(b"".join(digests), "<u8")


def _require_unchanged(part: list[Span]) -> None:
    for span in part:
        if not copies.is_current(span.path, span.version):
            raise UserError(f"{span.path} changed while it was being read. Run the command again.")


def _bytes(part: list[Span]) -> int:
    return sum(span.stop - span.start for span in part)


def _characters(document: list[Passage]) -> int:
    return sum(len(passage.text) for passage in document)


def _seconds_to_cut(blocks: list[_Block]) -> float:
    return sum(block.kept_tokens for block in blocks) / _SLOW_BYTES


def _from_hex(digest: str) -> np.ndarray:
    return np.array(list(bytes.fromhex(digest)), np.uint8)


def _as_arrays(totals: store.Totals) -> Piece:
    return {f"{_TOTAL}{name}": np.asarray(value) for name, value in totals.items()}


def _totals(piece: Piece) -> store.Totals:
    return {name.removeprefix(_TOTAL): piece[name] for name in sorted(piece) if name.startswith(_TOTAL)}
