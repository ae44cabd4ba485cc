"""Fills a folder with an index of passages. The ranks share the embedding, and rank 0 reads and writes."""

import heapq
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from tfbert import files
from tfbert.console import log
from tfbert.distributed import Communicator
from tfbert.retrieval.bm25 import Bm25Writer
from tfbert.retrieval.collection import text_key
from tfbert.retrieval.index import VECTORS, WORDS, Passage
from tfbert.retrieval.vectors import write_vectors
from tfbert.streams import in_groups
from tfbert.tasks.embed.retriever import Retriever

PART = 2048  # Passages. A kill loses the work on so many.
_TRIALS = 256
_TRIAL_WORDS = 10
_SECONDS_APART = 10


def build(
    folder: Path,
    passages: Iterable[Passage],
    retriever: Retriever | None,
    parts: Path,
    ranks: Communicator,
    queries: Sequence[str] = (),
) -> tuple[int, int | None]:
    """Returns how many passages the index has, and the probes of its vectors, which need a `retriever`.

    The vectors wait in the folder `parts`, under names that say of what they are. The probes are tried on the
    `queries`, or without any, on the first words of some passages.
    """
    groups = in_groups(passages, PART)
    with ranks.together():
        writer = Bm25Writer(folder / WORDS) if ranks.rank == 0 else None
    names: list[Path] = []
    trials: list[str] = []
    told_at = time.monotonic()

    def next_texts() -> list[str]:
        """Those of the next part that has no vectors yet."""
        assert writer
        for group in groups:
            texts = [passage.titled for passage in group]
            for passage in group:
                passage.add_to(writer)
            if retriever:
                trials[:] = heapq.nsmallest(_TRIALS, [*trials, *texts], key=text_key)
                names.append(parts / f"{files.digest([retriever.served.precision, texts])[:32]}.npy")
                if not names[-1].is_file():
                    return texts
        return []

    def keep(shares: Sequence[np.ndarray]) -> None:
        nonlocal told_at
        assert writer
        vectors = np.empty((sum(map(len, shares)), shares[0].shape[1]), np.float32)
        for rank, share in enumerate(shares):
            vectors[rank :: ranks.size] = share
        with files.replacing(names[-1]) as partial, partial.open("wb") as file:
            np.save(file, vectors)
        if time.monotonic() - told_at > _SECONDS_APART:
            log.info(f"  {writer.count:,} passages so far")
            told_at = time.monotonic()

    def finish() -> tuple[int, int | None]:
        assert writer
        writer.finish()
        if not (retriever and names):
            return writer.count, None
        asked = heapq.nsmallest(_TRIALS, queries, key=text_key)
        asked = asked or [" ".join(text.split()[:_TRIAL_WORDS])[:200] for text in trials]
        return writer.count, write_vectors(folder / VECTORS, names, retriever(asked, "query"))

    while texts := ranks.on_rank_zero(next_texts, patient=True):
        assert retriever
        with ranks.together(patient=True):
            own = retriever(texts[ranks.rank :: ranks.size], "document")
        shares = ranks.gather(own)
        with ranks.together(patient=True):
            if writer:
                keep(shares)
    return ranks.on_rank_zero(finish, patient=True)
