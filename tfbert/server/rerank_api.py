"""/rerank, as Hugging Face's text-embeddings-inference has it."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy import special

from tfbert.server.call import Call
from tfbert.server.refusals import Refusal, as_strings, field

_INVALID = 422
_TYPES = {400: "Empty", 424: "Backend", 429: "Overloaded", 500: "Backend"}


def error(refusal: Refusal) -> Any:
    return {"error": str(refusal), "error_type": _TYPES.get(refusal.status, "Validation")}


async def rerank(call: Call, body: Mapping[str, Any]) -> Any:
    query = field(body, "query", str, status=_INVALID)
    texts = field(body, "texts", list, status=_INVALID)
    raw_scores, return_text = (field(body, name, bool, False, _INVALID) for name in ("raw_scores", "return_text"))
    truncates = field(body, "truncate", bool, True, _INVALID)
    truncates &= field(body, "truncation_direction", str, "right", _INVALID).lower() == "right"
    if not texts:
        raise Refusal(400, '"texts" has none.')
    call.check_rows(len(texts))
    if "rerank" not in call.version.names:
        raise Refusal(424, f"{call.name} is no reranker that takes text. `tfbert finetune rerank` trains one.")
    queries = np.repeat(as_strings("query", [query]), len(texts))
    inputs = {"text": queries, "text_pair": as_strings("texts", texts, _INVALID)}
    outputs = await call.outputs(await call.signature("rerank"), inputs)
    if outputs["truncated"].any() and not truncates:
        raise Refusal(
            _INVALID,
            f"With the query, text {outputs['truncated'].argmax()} is too long for the model. "
            'Only its end can be cut off, so leave out "truncate" and "truncation_direction".',
        )
    logits = outputs["logit"]
    scores = logits if raw_scores else special.expit(logits)
    return [
        {"index": index, "score": scores[index]}
        | ({"text": texts[index]} if return_text else {})
        | ({"truncated": True} if outputs["truncated"][index] else {})
        for index in np.argsort(-logits, kind="stable").tolist()
    ]
