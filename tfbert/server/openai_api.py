"""OpenAI's API for embeddings."""

import base64
from collections.abc import Mapping
from typing import Any

import numpy as np

from tfbert.server.call import Call
from tfbert.server.model import Signature
from tfbert.server.refusals import Refusal, as_strings, field
from tfbert.serving.embedding import PROMPT_NAME, ROLES

_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error"}


def error(refusal: Refusal) -> Any:
    kind = _TYPES.get(refusal.status, "invalid_request_error")
    return {"error": {"message": str(refusal), "type": kind, "param": None, "code": None}}


def models(name: str) -> Any:
    return {"object": "list", "data": [{"id": name, "object": "model", "created": 0, "owned_by": "tfbert"}]}


async def embeddings(call: Call, body: Mapping[str, Any]) -> Any:
    """The request's `model` is not looked at, as many clients have one of OpenAI's names built in."""
    texts = _texts(body.get("input"))
    call.check_rows(len(texts))
    encoding = field(body, "encoding_format", str, "float")
    if encoding not in ("float", "base64"):
        raise Refusal(400, '"encoding_format" must be float or base64.')
    prompt = field(body, PROMPT_NAME, str, None)
    signature = await _signature_for(call, prompt)
    size = signature.definition.outputs["embedding"].tensor_shape.dim[1].size
    dimensions = field(body, "dimensions", int, size)
    if not 0 < dimensions <= size:
        raise Refusal(400, f'"dimensions" must be 1 to {size}.')
    columns = {"text": texts, PROMPT_NAME: [prompt] * len(texts)}
    inputs = {name: as_strings("input", columns[name]) for name in sorted(signature.definition.inputs)}
    outputs = await call.outputs(signature, inputs)

    vectors = np.ascontiguousarray(outputs["embedding"][:, :dimensions], "<f4")
    if dimensions < size and call.version.description.get("normalize"):
        vectors = vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
    encoded = vectors if encoding == "float" else [base64.b64encode(vector).decode() for vector in vectors]
    data = [{"object": "embedding", "index": index, "embedding": vector} for index, vector in enumerate(encoded)]
    for index in np.flatnonzero(outputs["truncated"]):
        data[index]["truncated"] = True
    answer: dict[str, Any] = {"object": "list", "data": data, "model": call.name}
    if "token_count" in outputs:  # The first exports do not count.
        answer["usage"] = dict.fromkeys(("prompt_tokens", "total_tokens"), int(outputs["token_count"].sum()))
    return answer


def _texts(given: Any) -> list[Any]:
    texts = [given] if isinstance(given, str) else given
    if not (isinstance(texts, list) and texts):
        raise Refusal(400, '"input" must be a string, or a list of one or more strings.')
    if isinstance(texts[0], int | list):
        raise Refusal(
            400,
            '"input" must be text. Token ids may be those of another tokenizer, and would give wrong vectors. '
            "In LangChain, set check_embedding_ctx_length=False.",
        )
    return texts


async def _signature_for(call: Call, prompt: str | None) -> Signature:
    if prompt is not None and not any(call.version.description.get("prompts", {}).values()):
        raise Refusal(400, f'The model has no prompts. Leave out "{PROMPT_NAME}", and put any prefix in the text.')
    signature = await call.signature(f"embed_{prompt}" if f"embed_{prompt}" in call.version.names else "embed")
    if not signature.takes_text:
        raise Refusal(400, "The model is served with --no-tokenizer, and takes no text.")
    if PROMPT_NAME not in signature.definition.inputs and prompt not in (None, *ROLES):
        raise Refusal(400, f'"{PROMPT_NAME}" must be query or document.')
    if PROMPT_NAME in signature.definition.inputs and prompt is None:
        raise Refusal(
            400,
            f'The model has prompts, so give "{PROMPT_NAME}": "query" or "document". For clients that cannot, '
            "choose one with --prompt-name when you export or serve it.",
        )
    return signature
