"""Puts the requests that wait at the same time through the model together.

Nothing waits for company: a batch is what has come while the last one was computed. All of this but the model itself
runs in the event loop, and so needs no lock.
"""

import asyncio
import collections
import functools
import itertools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import more_itertools
import numpy as np

from tfbert.server.metrics import Metrics
from tfbert.server.model import Arrays, Signature

BATCH_TOKENS = 2048
_BYTES_A_TOKEN = 4
_FEW_TOKENS = 256  # Below this, a batch is slower for each token.


class Piece(NamedTuple):
    """Some rows of a request."""

    inputs: Arrays
    rows: int
    tokens: int


class _Job(NamedTuple):
    signature: Signature
    piece: Piece
    answer: asyncio.Future[Arrays]

    @property
    def kind(self) -> Any:
        """Jobs of one kind can be joined."""
        return id(self.signature), [values.shape[1:] for values in self.piece.inputs.values()]


def in_pieces(inputs: Arrays) -> Iterator[Piece]:
    """Pieces that each fit a batch, or are one row. Texts have not been tokenized yet, so their length stands in."""
    first = next(iter(inputs.values()))
    if first.ndim == 2:
        tokens = [first.shape[1]] * len(first)
    else:
        tokens = [2 + sum(map(len, texts)) // _BYTES_A_TOKEN for texts in zip(*inputs.values(), strict=True)]
    for rows in more_itertools.constrained_batches(
        range(len(first)), BATCH_TOKENS, get_len=tokens.__getitem__, strict=False
    ):
        if rows:
            span = slice(rows[0], rows[-1] + 1)
            yield Piece({name: values[span] for name, values in inputs.items()}, len(rows), sum(tokens[span]))


class Batcher:
    def __init__(self, metrics: Metrics) -> None:
        self._metrics = metrics
        self._waiting = collections.deque[_Job]()
        self._thread = ThreadPoolExecutor(1, "model")
        self._is_busy = False
        self._is_closed = False

    def submit(self, signature: Signature, piece: Piece) -> asyncio.Future[Arrays]:
        job = _Job(signature, piece, asyncio.get_running_loop().create_future())
        self._waiting.append(job)
        self._start()
        return job.answer

    def close(self) -> None:
        self._is_closed = True  # Requests are left only if the user would not wait for them.
        self._thread.shutdown()

    def _start(self, last_tokens: int = 0) -> None:
        if self._waiting and not (self._is_busy or self._is_closed):
            jobs = self._next_batch(last_tokens)
            self._is_busy = True
            self._metrics.batch_rows.observe(sum(job.piece.rows for job in jobs))
            computing = asyncio.get_running_loop().run_in_executor(self._thread, _outcomes, jobs)
            computing.add_done_callback(functools.partial(self._finish, jobs))

    def _next_batch(self, last_tokens: int) -> list[_Job]:
        """The oldest job, and those of its kind that fit beside it.

        It takes half of all that is in flight. With every client in one batch, the model would idle while they get
        their answers and ask again.
        """
        in_flight = last_tokens + sum(job.piece.tokens for job in self._waiting)
        jobs = [self._waiting.popleft()]
        kind = jobs[0].kind
        room = min(max(in_flight // 2, _FEW_TOKENS), BATCH_TOKENS) - jobs[0].piece.tokens
        others = collections.deque[_Job]()
        for job in self._waiting:
            if job.piece.tokens <= room and job.kind == kind:
                jobs.append(job)
                room -= job.piece.tokens
            else:
                others.append(job)
        self._waiting = others
        return jobs

    def _finish(self, jobs: list[_Job], computing: asyncio.Future[list[Arrays | Exception]]) -> None:
        self._is_busy = False
        self._start(sum(job.piece.tokens for job in jobs))  # The model works on while the answers are sent.
        for job, outcome in zip(jobs, computing.result(), strict=True):
            if job.answer.cancelled():
                continue
            if isinstance(outcome, Exception):
                job.answer.set_exception(outcome)
            else:
                job.answer.set_result(outcome)


def _outcomes(jobs: list[_Job]) -> list[Arrays | Exception]:
    """Each job's outputs. If the batch fails, its jobs run one by one, so that only the one at fault has an error."""
    try:
        outputs = jobs[0].signature(joined([job.piece.inputs for job in jobs]))
    except Exception as error:
        return [error] if len(jobs) == 1 else [outcome for job in jobs for outcome in _outcomes([job])]
    bounds = itertools.pairwise(itertools.accumulate((job.piece.rows for job in jobs), initial=0))
    return [{name: values[start:end] for name, values in outputs.items()} for start, end in bounds]


def joined(parts: list[Arrays]) -> Arrays:
    return parts[0] if len(parts) == 1 else {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
