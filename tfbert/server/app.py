"""The routes, and what is done for every request."""

import asyncio
import base64
import hashlib
import re
import time
import traceback
from collections.abc import Awaitable, Callable, Mapping
from importlib import resources
from typing import Any

import orjson
import prometheus_client
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import Route

from tfbert.config import ServeSettings
from tfbert.console import log
from tfbert.server import openai_api, rerank_api, tf_serving_api
from tfbert.server.batching import Batcher
from tfbert.server.call import Call
from tfbert.server.guard import Guard
from tfbert.server.metrics import Metrics
from tfbert.server.refusals import Refusal
from tfbert.server.watcher import Live
from tfbert.serving.signatures import DEFAULT

Handler = Callable[[Request], Awaitable[Response]]
_MODEL_PATHS = ("/v1/models/{name}/versions/{version}", "/v1/models/{name}/labels/{label}", "/v1/models/{name}")
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_CLIENT_LEFT = 499  # As nginx counts it.


class Service:
    """A model behind its routes. `app` is the ASGI application."""

    def __init__(self, name: str, live: Live, settings: ServeSettings) -> None:
        self._name = name
        self._live = live
        self._settings = settings
        self._guard = Guard(settings)
        self._queued = 0
        self._metrics = Metrics()
        self._metrics.queue.set_function(lambda: self._queued)
        self._metrics.version.set_function(lambda: live.version.number)
        self._metrics.broken.set_function(lambda: len(live.broken))
        self._batcher = Batcher(self._metrics)
        self.close = self._batcher.close

        predict = self._guarded("predict", self._queueing(tf_serving_api.predict))
        embeddings = self._guarded("embeddings", self._queueing(openai_api.embeddings), openai_api.error)
        rerank = self._guarded("rerank", self._queueing(rerank_api.rerank), rerank_api.error)
        routes = [
            Route("/v1/embeddings", embeddings, methods=["POST"]),
            Route("/embeddings", embeddings, methods=["POST"]),  # For a client whose base URL lacks the /v1.
            Route("/rerank", rerank, methods=["POST"]),
            *(Route(path + ":{verb}", predict, methods=["POST"]) for path in _MODEL_PATHS),
            *(Route(f"{path}/metadata", self._guarded("metadata", self._metadata)) for path in _MODEL_PATHS),
            *(Route(path, self._guarded("status", self._status)) for path in _MODEL_PATHS),
            Route("/v1/models", self._guarded("models", self._models, openai_api.error)),
            Route("/info", self._guarded("info", self._info)),
            Route("/metrics", self._guarded("metrics", self._scrape)),
            Route("/health", _health),  # These two tell nothing of the model, and need no key.
            Route("/", _page),
        ]
        self.app = Starlette(routes=routes, exception_handlers={HTTPException: self._no_such_route})

    def _guarded(self, route: str, handler: Handler, error: Callable[[Refusal], Any] = tf_serving_api.error) -> Handler:
        async def handle(request: Request) -> Response:
            began = time.perf_counter()
            try:
                self._guard.check_caller(request)
                response = await handler(request)
                self._metrics.seconds.labels(route).observe(time.perf_counter() - began)
            except Refusal as refusal:
                response = _json(error(refusal), refusal.status)
            except ClientDisconnect:
                response = Response(status_code=_CLIENT_LEFT)
            except Exception as failure:  # Its message may quote a text, so the log gets only its type and place.
                place = traceback.extract_tb(failure.__traceback__)[-1]
                log.warning(f"A request to {route} failed: {type(failure).__name__} at {place.filename}:{place.lineno}")
                response = _json(error(Refusal(500, f"The server failed with {type(failure).__name__}.")), 500)
            self._metrics.requests.labels(route, response.status_code).inc()
            return response

        return handle

    def _queueing(self, answer: Callable[[Call, Mapping[str, Any]], Awaitable[Any]]) -> Handler:
        async def handle(request: Request) -> Response:
            if self._queued >= self._settings.max_queue:
                raise Refusal(429, f"{self._queued:,} requests are waiting already. Try again soon.")
            self._queued += 1
            try:
                body = await self._guard.read_object(request)
                version = self._live.version
                call = Call(request, self._name, version, self._settings.max_rows, self._batcher, self._metrics)
                response = _json(await answer(call, body))
                response.headers["X-Model-Version"] = str(version.number)
                return response
            finally:
                self._queued -= 1

        return handle

    async def _status(self, request: Request) -> Response:
        if ":" in request.path_params["name"]:
            raise Refusal(405, "Send predictions by POST.")
        return _json(tf_serving_api.status(self._name, self._live.version, self._live.broken, request.path_params))

    async def _metadata(self, request: Request) -> Response:
        return _json(
            await asyncio.to_thread(tf_serving_api.metadata, self._name, self._live.version, request.path_params)
        )

    async def _models(self, _: Request) -> Response:
        return _json(openai_api.models(self._name))

    async def _info(self, _: Request) -> Response:
        version = self._live.version
        inputs = sorted(version.ready[DEFAULT].definition.inputs)
        own = {"name": self._name, "version": version.number, "runtime": version.runtime, "inputs": inputs}
        return _json({**version.description, **own})

    async def _scrape(self, _: Request) -> Response:
        content = prometheus_client.generate_latest(self._metrics.registry)
        return Response(content, media_type="text/plain; version=0.0.4")

    async def _no_such_route(self, _: Request, error: Exception) -> Response:
        assert isinstance(error, HTTPException)
        hint = "POST goes to /v1/models/NAME:predict, /v1/embeddings or /rerank, and GET /info gives the name."
        response = _json({"error": f"{error.detail}. {hint}"}, error.status_code)
        response.headers.update(error.headers or {})
        return response


def _json(content: Any, status: int = 200) -> Response:
    body = orjson.dumps(content, option=orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_APPEND_NEWLINE)
    return Response(body, status, _HEADERS.get(status), "application/json")


async def _health(_: Request) -> Response:
    return _json({"status": "ok"})


async def _page(_: Request) -> Response:
    """The browser runs only the page's own script and style, and lets it ask only this server."""
    page = resources.files(__package__).joinpath("page.html").read_text("utf-8")
    policy = [
        "default-src 'none'",
        "connect-src 'self'",
        "img-src data:",
        "form-action 'none'",
        "frame-ancestors 'none'",
    ]
    for tag, content in re.findall(r"<(script|style)>(.*?)</\1>", page, re.DOTALL):
        policy.append(f"{tag}-src 'sha256-{base64.b64encode(hashlib.sha256(content.encode()).digest()).decode()}'")
    return HTMLResponse(page, headers={"Content-Security-Policy": "; ".join(policy)})
