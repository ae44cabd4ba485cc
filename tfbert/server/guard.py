"""Who may ask, and how much a request may send."""

import asyncio
import hmac
from typing import Any

import orjson
from starlette.requests import Request

from tfbert.config.serving import KEY_VARIABLE, ServeSettings, is_loopback
from tfbert.server.refusals import Refusal

BODY_SECONDS = 30


class Guard:
    def __init__(self, settings: ServeSettings) -> None:
        self._settings = settings
        self._key = settings.api_key()

    def check_caller(self, request: Request) -> None:
        if self._key:
            scheme, _, key = request.headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer":
                raise Refusal(401, "Send the server's key in the header Authorization: Bearer KEY.")
            if not hmac.compare_digest(key.strip().encode(), self._key.encode()):
                raise Refusal(401, "That is not the server's key.")
        elif not self._settings.no_api_key and not _is_from_this_machine(request):
            raise Refusal(
                403,
                "Without a key, this server answers only to the name localhost or a loopback address, and to no other "
                f"site's page. Behind a proxy, set {KEY_VARIABLE} or give --no-api-key.",
            )

    async def read_object(self, request: Request) -> dict[str, Any]:
        if request.headers.get("content-encoding", "identity") != "identity":
            raise Refusal(415, "Send the body without compression.")
        self._check_size(int(request.headers.get("content-length", 0)))
        body = bytearray()
        try:
            async with asyncio.timeout(BODY_SECONDS):
                async for chunk in request.stream():
                    body += chunk
                    self._check_size(len(body))
            content = orjson.loads(body.decode("utf-8-sig"))  # It refuses nesting past 1,024 levels.
        except TimeoutError:
            raise Refusal(408, f"The body did not arrive within {BODY_SECONDS} seconds.") from None
        except (UnicodeDecodeError, orjson.JSONDecodeError) as error:
            raise Refusal(400, f"The body must be JSON in UTF-8: {error}.") from None
        if not isinstance(content, dict):
            raise Refusal(400, "The body must be a JSON object.")
        return content

    def _check_size(self, size: int) -> None:
        if size > self._settings.max_body_bytes:
            raise Refusal(
                413, f"The body may have {self._settings.max_body_bytes:,} bytes. Send fewer or shorter texts."
            )


def _is_from_this_machine(request: Request) -> bool:
    """A web page can reach loopback through its reader's browser, also under a name of its own that points there."""
    host = request.headers.get("host", "localhost")
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    return is_loopback(name) and request.headers.get("origin", f"http://{host}") == f"http://{host}"
