"""One request's use of the model."""

import asyncio
import math
from typing import NamedTuple

from starlette.requests import ClientDisconnect, Request

from tfbert.server.batching import Batcher, in_pieces, joined
from tfbert.server.metrics import Metrics
from tfbert.server.model import Arrays, Signature, Version
from tfbert.server.refusals import Refusal

MOST_VALUES = 2**24  # In one answer.


class Call(NamedTuple):
    request: Request
    name: str  # The model's.
    version: Version
    max_rows: int
    batcher: Batcher
    metrics: Metrics

    async def signature(self, name: str) -> Signature:
        return self.version.ready.get(name) or await asyncio.to_thread(self.version.signature, name)

    def check_rows(self, rows: int) -> None:
        if rows > self.max_rows:
            raise Refusal(413, f"The request has {rows:,} rows, and this server takes {self.max_rows:,}. Send fewer.")

    async def outputs(self, signature: Signature, inputs: Arrays) -> Arrays:
        """Its pieces queue one after the other, so that a large request holds no small one up for long."""
        rows, *length = next(iter(inputs.values())).shape
        shapes = [tensor.tensor_shape.dim[1:] for tensor in signature.definition.outputs.values()]
        values = rows * sum(
            math.prod(dim.size if dim.size > 0 else math.prod(length) for dim in dims) for dims in shapes
        )
        if values > MOST_VALUES:
            raise Refusal(413, f"The answer would have {values:,} values, and may have {MOST_VALUES:,}. Send less.")
        parts: list[Arrays] = []
        for piece in in_pieces(inputs):
            if parts and await self.request.is_disconnected():
                raise ClientDisconnect
            parts.append(await self.batcher.submit(signature, piece))
        outputs = joined(parts)
        self.metrics.count_answers(rows, outputs)
        return outputs
