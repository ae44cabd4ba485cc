"""Nearest vectors by dot product, on FAISS's inverted files.

Each vector is in the list of its nearest centroid, and a search reads only the lists of the centroids nearest to its
query. The lists are written in shards, so building holds one shard at a time, and searching maps them into memory.
"""

import itertools
import math
from collections.abc import Sequence
from pathlib import Path

import faiss
import numpy as np
from faiss.contrib.ivf_tools import add_preassigned

from tfbert.errors import TfbertError
from tfbert.streams import in_groups

EXACT_UP_TO = 50_000  # So few vectors are one list, which a search reads whole.
SHARD = 2**17
WANTED_RECALL = 0.98  # Of the ten nearest vectors to the trial queries. Real queries find a few fewer.
_NEAREST = 10
_MOST_LISTS = 4096
_SAMPLE = 2**17  # The vectors from which the centroids are learnt.


def write_vectors(folder: Path, parts: Sequence[Path], queries: np.ndarray) -> int:
    """Indexes the vectors of some .npy files, numbered in order. Returns how many lists such queries need to read."""
    sizes = {part: len(np.load(part, mmap_mode="r")) for part in parts}
    centroids = _centroids(parts, sum(sizes.values()), queries.shape[1])
    nearest = faiss.ResultHeap(len(queries), _NEAREST, keep_max=True)  # In place of numbers, it holds lists.
    folder.mkdir()
    done = 0
    for number, group in enumerate(in_groups(parts, SHARD, sizes.__getitem__)):
        shard = faiss.IndexIVFFlat(centroids, centroids.d, centroids.ntotal, faiss.METRIC_INNER_PRODUCT)
        for vectors in map(np.load, group):
            lists = centroids.assign(vectors, 1)[:, 0]
            numbers = np.arange(done, done + len(vectors))  # FAISS keeps only a pointer to it, so it needs a name.
            add_preassigned(shard, vectors, lists, numbers)
            done += len(vectors)
            products, places = faiss.knn(queries, vectors, _NEAREST, faiss.METRIC_INNER_PRODUCT)
            nearest.add_result(products, np.where(places < 0, -1, lists[places]))
        try:
            faiss.write_index(shard, str(folder / f"{number:05d}.faiss"))
        except RuntimeError as error:
            raise TfbertError(f"Cannot write in {folder}. Is the disk full?") from error
    turns = centroids.assign(queries, centroids.ntotal).argsort(1)  # When each query comes to each list.
    needed = np.take_along_axis(turns, nearest.I, 1)[nearest.I >= 0] + 1
    return int(np.quantile(needed, WANTED_RECALL, method="higher"))


def _centroids(parts: Sequence[Path], count: int, dimensions: int) -> faiss.IndexFlatIP:
    centroids = faiss.IndexFlatIP(dimensions)
    if count <= EXACT_UP_TO:
        centroids.add(np.zeros((1, dimensions), np.float32))
        return centroids
    chosen = np.linspace(0, count - 1, min(count, _SAMPLE)).astype(np.int64)
    sample = np.empty((len(chosen), dimensions), np.float32)
    start = 0
    for vectors in map(np.load, parts):
        first, after = chosen.searchsorted([start, start + len(vectors)])
        sample[first:after] = vectors[chosen[first:after] - start]
        start += len(vectors)
    lists = min(round(4 * math.sqrt(count)), _MOST_LISTS, count)
    means = faiss.Kmeans(dimensions, lists, niter=10, spherical=True, min_points_per_centroid=1)
    means.train(sample)
    centroids.add(means.centroids)
    return centroids


class Vectors:
    """Searches what `write_vectors` has written, in so many `probes` of its lists."""

    def __init__(self, folder: Path, probes: int) -> None:
        self._shards = [
            faiss.read_index(str(path), faiss.IO_FLAG_MMAP_IFC | faiss.IO_FLAG_READ_ONLY)
            for path in sorted(folder.glob("*.faiss"))
        ]
        self._probes = probes
        self.count = sum(shard.ntotal for shard in self._shards)

    def search(self, query: np.ndarray, count: int, exact: bool = False) -> list[tuple[int, float]]:
        """The numbers of the nearest vectors with their products, the highest first."""
        first = self._shards[0]
        probes = first.nlist if exact else self._probes
        closeness, lists = first.quantizer.search(query[None], probes)
        found = []
        for shard in self._shards:
            shard.nprobe = probes
            products, numbers = shard.search_preassigned(query[None], min(count, shard.ntotal), lists, closeness)
            found.append(zip(numbers[0].tolist(), products[0].tolist(), strict=True))
        hits = (hit for hit in itertools.chain(*found) if hit[0] >= 0)
        return sorted(hits, key=lambda hit: (-hit[1], hit[0]))[:count]
