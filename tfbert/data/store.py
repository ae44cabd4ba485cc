"""The prepared store: tokenized examples in memory-mapped shards, built once for each fingerprint."""

import contextlib
import functools
import hashlib
import importlib.metadata
import json
import mmap
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import safetensors.numpy

from tfbert import files, hashing, locks, migrations, urls
from tfbert.console import log
from tfbert.data.shared_work import MANIFEST, RemoteStore, SharedWork, build_once
from tfbert.errors import UserError
from tfbert.readers.lines import suffix
from tfbert.storage import copies
from tfbert.storage.paths import name_files

FORMAT_VERSION = 2  # Its shards are on a shelf, where stores share them.
_IN_ONE_FOLDER = 1  # The version of a store whose folder holds its shards.
_OPEN_SHARDS = 256  # Each holds a file descriptor, and 1,024 is a common limit.
_RESIDENT_SHARDS = 8  # A larger store would make the process grow with the corpus.
_ALWAYS_CHECKED_BYTES = 2**30  # The shards of a larger store are read through again only if they have been written to.
_DTYPES = {"U8": "<u1", "U16": "<u2", "I32": "<i4", "I64": "<i8", "F32": "<f4"}

# The folders and files of the package that decide what a store holds.
_PREPARING_CODE = (
    "readers",
    "formats",
    "items",
    "retrieval",
    "text",
    "tasks",
    "hashing.py",
    *("data/duplicates.py", "data/hold_out.py", "data/store.py", "data/tfrecords.py"),
    *("scoring/answers.py", "scoring/entities.py"),
    *("serving/embedding.py", "serving/pipeline.py", "serving/texts.py"),
)
# Python's own parser would add half a second to each start.
_PROSE_OR_STRING = re.compile(
    r"""
    (?: \A | (?<=:) (?: [ ]* \# [^\n]* )? \n ) [ ]* "{3} .*? "{3}  # A docstring.
    | \# [^\n]*  # A comment.
    | (?P<string> (?P<quote> "{3} | '{3} | " | ' ) (?: \\. | [^\\] )*? (?P=quote) )
    """,
    re.VERBOSE | re.DOTALL,
)

Arrays = Mapping[str, np.ndarray]
Totals = Mapping[str, Any]  # Counts, or arrays of them, that are summed over the shards.


class Shard(NamedTuple):
    """The examples of one file of a store."""

    arrays: Arrays  # "lengths" has an entry for each example; what the others mean is the task's business.
    totals: Totals


class Summary(NamedTuple):
    """What a manifest takes from a shard."""

    file: str
    bytes: int
    sha256: str
    histogram: np.ndarray
    totals: Totals


class Damaged(UserError):
    """A store's files are not what its manifest says."""


@functools.cache
def preparing_code(package: Path = Path(files.__file__).parent) -> str:
    """A digest of the code that turns files into examples, because what other code has prepared may be wrong."""
    sources = []
    for name in _PREPARING_CODE:
        path = package / name
        if not path.exists():
            raise RuntimeError(f"{path} is gone. Give its new name in _PREPARING_CODE of {__file__}.")
        sources += sorted(path.rglob("*.py")) if path.is_dir() else [path]
    code = [without_prose(path.read_text(encoding="utf-8")) for path in sources]
    libraries = [importlib.metadata.version(name) for name in ("chardet", "tokenizers")]
    return files.digest([code, libraries, files.file_digest(package / "text/characters.json")])


def without_prose(source: str) -> str:
    """Python source without its comments, docstrings and blank lines."""
    lines = _PROSE_OR_STRING.sub(r"\g<string>", source).split("\n")
    return "\n".join(line.rstrip() for line in lines if line.strip())


class Store:
    """Prepared examples on disk, numbered from 0.

    Attributes:
        fingerprint: A digest of the inputs' content, the vocabulary and the settings. The folder's name adds one of
            all else that decides the content.
        histogram: How many examples have each length.
        totals: The sums of the shards' totals.
    """

    def __init__(self, folder: Path) -> None:
        manifest = read_manifest(folder)
        _check_shards(folder, manifest)
        self._describe(folder, manifest)
        self._paths = [folder / shard["file"] for shard in manifest["shards"]]
        self._recently_mapped = functools.lru_cache(_OPEN_SHARDS)(self._map_shard)
        for number in range(min(len(self._paths), _OPEN_SHARDS)):  # What is mapped outlasts a cache that is cleared.
            self._mapped(number)

    def _describe(self, folder: Path, manifest: Mapping[str, Any]) -> None:
        self.folder = folder
        self.fingerprint = manifest["fingerprint"]
        self.totals = manifest["totals"]
        self.histogram = np.array(manifest["histogram"], np.int64)
        self._first_ids = np.cumsum([0, *(shard["examples"] for shard in manifest["shards"])])

    def __len__(self) -> int:
        return int(self._first_ids[-1])

    @classmethod
    def prepare(
        cls,
        paths: Sequence[Path],
        recipe: Any,
        build: Callable[[SharedWork], Iterable[Shard]],
        cache: str | Path | None = None,
        variant: str = "",
        begun: str | None = None,
        shared: bool = False,
    ) -> Self:
        """Opens the store for these files and this recipe, building it first where there is no sound one.

        Args:
            paths: The input files. Their content and order count; their names and times do not.
            recipe: Everything else that decides the store's content, in a form that JSON can hold.
            build: Gives the shards. It may split its work among processes through the `SharedWork`.
            cache: The folder for stores, if not the usual one.
            variant: Tells apart stores that hold the same examples in other arrays, and so share a fingerprint.
            begun: The name of the store on which a run began. It keeps that one, whichever code has prepared it.
            shared: Whether all processes that ask at once call `build`. If not, one builds and the others wait.
        """
        cache = files.cache_folder(cache)

        def fingerprint_now() -> str:
            return files.digest([_IN_ONE_FOLDER, recipe, copies.digests(paths, cache)])

        fingerprint = fingerprint_now()
        key = files.digest([preparing_code(), variant, [suffix(path) for path in paths]])
        stem = fingerprint[:24]
        folder = cache / "stores" / f"{stem}-{key[:12]}"
        own = migrations.store_of_run(begun, stem) if begun else ""
        for name in [own, folder.name] if own.startswith(stem) else [folder.name]:
            store = cls._find(folder.with_name(name))
            if store is not None:
                return store
        log.info(f"Preparing {name_files(paths) if paths else 'synthetic data'}")
        copies.fetch_all(paths)

        def write(partial: Path, work: SharedWork) -> None:
            _write(partial, fingerprint, build(work))
            if fingerprint_now() != fingerprint:
                raise UserError("An input file changed while it was being read. Run the command again.")

        build_once(folder, write, build if shared else None)
        return cls(folder)

    @classmethod
    def _find(cls, folder: Path) -> Self | None:
        """The store of this folder, from the disk or else from the cache's bucket. None if neither has a sound one."""
        store = cls._open_or_discard(folder) if folder.exists() else None
        if not urls.url_of(folder):
            return store
        remote = RemoteStore(folder)
        if store is not None:
            remote.offer()
        elif remote.exists() and remote.fetch_alone():
            store = cls._open_or_discard(folder)
            if store is None:
                remote.withdraw()
        return store

    @classmethod
    def _open_or_discard(cls, folder: Path) -> Self | None:
        with contextlib.suppress(Damaged):
            return cls(folder)
        with locks.lock(f"{folder}.lock"):  # Another process may have built it again meanwhile.
            try:
                return cls(folder)
            except Damaged as error:
                if folder.exists():
                    log.warning(f"{error} It is built again.")
                    files.discard(folder)
        return None

    @property
    def sampled(self) -> int:
        """How many of the first examples a sample may be drawn from at little cost."""
        return len(self)

    def shuffled(self, positions: np.ndarray, seed: int, epoch: int) -> np.ndarray:
        """The ids at these positions of an epoch."""
        return hashing.permute(positions, len(self), hashing.Purpose.SHUFFLE, seed, epoch)

    def by_shard(self, ids: np.ndarray) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """For each shard that has some of `ids`: its number, where they are in `ids`, and where in the shard."""
        numbers = np.searchsorted(self._first_ids, ids, side="right") - 1
        order = np.argsort(numbers, kind="stable")
        found, starts = np.unique(numbers[order], return_index=True)
        for number, rows in zip(found.tolist(), np.split(order, starts)[1:], strict=True):
            yield number, rows, ids[rows] - self._first_ids[number]
            if len(self._first_ids) > _RESIDENT_SHARDS + 1:  # Its pages stay in the system's cache, but are not ours.
                self._mapped(number)[0].madvise(mmap.MADV_DONTNEED)

    def shard(self, number: int) -> Arrays:
        return self._mapped(number)[1]

    def shards(self) -> Iterator[Arrays]:
        return map(self.shard, range(len(self._first_ids) - 1))

    def lengths(self, ids: np.ndarray) -> np.ndarray:
        lengths = np.zeros(len(ids), np.int32)
        for number, rows, indices in self.by_shard(ids):
            lengths[rows] = self.shard(number)["lengths"][indices]
        return lengths

    def _mapped(self, number: int) -> tuple[mmap.mmap, Arrays]:
        return self._recently_mapped(number)

    def _map_shard(self, number: int) -> tuple[mmap.mmap, Arrays]:
        with self._paths[number].open("rb") as file:
            memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        return memory, views(memory)


def views(memory: mmap.mmap) -> Arrays:
    """The arrays of a safetensors file. The library's own reader would copy each whole."""
    data_start = 8 + int.from_bytes(memory[:8], "little")
    data = np.frombuffer(memory, np.uint8)[data_start:]
    return {
        name: data[slice(*entry["data_offsets"])].view(_DTYPES[entry["dtype"]]).reshape(entry["shape"])
        for name, entry in json.loads(memory[8:data_start]).items()
    }


def read_manifest(folder: Path) -> dict[str, Any]:
    """The content of a store's manifest, once it has been found sound."""
    path = folder / MANIFEST
    try:
        manifest = files.read_json(path)
    except UserError:
        manifest = {}
    files.check_format(path, manifest.get("format_version", FORMAT_VERSION), FORMAT_VERSION)
    has_checksums = not migrations.store_predates_checksums(manifest)
    checksum = manifest.pop("checksum", None)
    if "shards" not in manifest or (has_checksums and checksum != files.digest(manifest)):
        raise Damaged(f"The prepared store is damaged at {path}.")
    return manifest


def _check_shards(folder: Path, manifest: Mapping[str, Any]) -> None:
    is_large = sum(shard["bytes"] for shard in manifest["shards"]) > _ALWAYS_CHECKED_BYTES
    digest = functools.partial(files.remembered_digest, cache=folder.parents[1]) if is_large else files.file_digest
    for shard in manifest["shards"]:
        path = folder / shard["file"]
        with contextlib.suppress(FileNotFoundError, safetensors.SafetensorError):
            safetensors.safe_open(path, "numpy").keys()
            if path.stat().st_size == shard["bytes"] and ("sha256" not in shard or digest(path) == shard["sha256"]):
                continue
        raise Damaged(f"The prepared store is damaged at {path}.")


def summarized(file: str, shard: Shard) -> tuple[bytes, Summary]:
    """A shard as the content of that file, and its summary."""
    content = safetensors.numpy.save(dict(shard.arrays))
    histogram = np.bincount(shard.arrays["lengths"])
    return content, Summary(file, len(content), hashlib.sha256(content).hexdigest(), histogram, shard.totals)


def manifest_of(version: int, fingerprint: str, summaries: Iterable[Summary], totals: Totals) -> str:
    """The text of a manifest. The shards' totals are added to the given ones."""
    histogram = np.zeros(0, np.int64)
    entries = []
    for file, size, sha256, counts, own in summaries:
        entries.append({"file": file, "examples": int(counts.sum()), "bytes": size, "sha256": sha256})
        histogram = np.pad(histogram, (0, max(len(counts) - len(histogram), 0)))
        histogram[: len(counts)] += counts
        totals = {**totals, **{name: totals.get(name, 0) + value for name, value in own.items()}}
    manifest = {
        "format_version": version,
        "fingerprint": fingerprint,
        "shards": entries,
        "histogram": histogram.tolist(),
        "totals": {name: np.asarray(value).tolist() for name, value in totals.items()},
    }
    return json.dumps(manifest | {"checksum": files.digest(manifest)})


def _write(folder: Path, fingerprint: str, shards: Iterable[Shard]) -> None:
    def summaries() -> Iterator[Summary]:
        tokens = 0
        for number, shard in enumerate(shards):
            content, summary = summarized(f"shard-{number:05d}.safetensors", shard)
            (folder / summary.file).write_bytes(content)
            tokens += int(shard.arrays["lengths"].sum())
            if number % 4 == 3:
                log.info(f"  {tokens:,} tokens so far")
            yield summary

    files.write_text(folder / MANIFEST, manifest_of(_IN_ONE_FOLDER, fingerprint, summaries(), {}))
