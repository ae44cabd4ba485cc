"""Serves a model or an export over HTTP, from a thread of its own."""

import contextlib
import os
import socket
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from tfbert import urls
from tfbert.commands.flags import overrides_in
from tfbert.config import ExportSettings, ServeSettings, flag
from tfbert.console import log
from tfbert.errors import TfbertError, UserError
from tfbert.server.versions import Versions
from tfbert.storage.scratch import private_folder

_BACKLOG = 2048
_POLL_SECONDS = 1
_POLL_SECONDS_IN_BUCKET = 10  # Each look is a request that costs money.


@contextlib.contextmanager
def serving(model: str, given: Mapping[str, Any]) -> Iterator[str]:
    """Gives the server's URL once it answers. At the end it finishes the requests that it has accepted."""
    settings = ServeSettings.pick(given)
    with contextlib.ExitStack() as stack:
        # It listens before the model is loaded, so a taken port is told at once, and early clients wait.
        listener = stack.enter_context(_listen(settings))
        live = stack.enter_context(_live(model, given))
        from tfbert.server.app import Service

        name = settings.name or _name_of(model)
        service = stack.enter_context(contextlib.closing(Service(name, live, settings)))
        stack.enter_context(_answering(service.app, listener))
        host, port = listener.getsockname()[:2]
        url = f"http://{f'[{host}]' if ':' in host else host}:{port}"
        log.info(f"Serving {name} ({_summary(live.version)}) at {url}")
        yield url


def _summary(version: Any) -> str:
    return f"{version.description['task']}, version {version.number}, in {version.runtime}"


def _listen(settings: ServeSettings) -> socket.socket:
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        listener = socket.create_server((settings.host, settings.port), family=family, backlog=_BACKLOG)
    except OSError as error:
        cause = (error.strerror or str(error)).partition(" (")[0]
        raise UserError(
            f"Cannot listen on {settings.host}:{settings.port}: {cause}. Give another --port or --host."
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Else a body would wait for its headers' receipt.
    return listener


@contextlib.contextmanager
def _live(model: str, given: Mapping[str, Any]) -> Iterator[Any]:
    settings = ServeSettings.pick(given)
    versions = Versions(model)
    is_export = any(versions.newest_first())
    if is_export and (fixed := sorted(given.keys() - ServeSettings.fields().keys())):
        raise UserError(
            f"{flag(fixed[0])} is fixed in an export. Give it to `tfbert export`, or serve the model itself."
        )
    if not is_export and settings.runtime not in ("auto", "tensorflow"):
        raise UserError(f"--runtime {settings.runtime} is for exports, and {model} is none.")
    if not is_export and versions.folder.is_dir() and not any(versions.folder.glob("*.json")):
        inner = sorted(path.name for path in versions.folder.glob("[!.0-9]*") if path.is_dir())
        remedy = f"Did you mean {Path(model, inner[0])}?" if inner else "`tfbert export` adds one."
        raise UserError(f"{model} is neither a model nor an export with a version. {remedy}")
    from tfbert.server.model import traced_version
    from tfbert.server.watcher import Live, Watcher

    if is_export:
        with private_folder(None, "serving") if versions.bucket else contextlib.nullcontext(Path()) as copies:
            watcher = Watcher(versions, settings.runtime, copies)
            with watcher.watching(
                settings.poll_seconds or (_POLL_SECONDS_IN_BUCKET if versions.bucket else _POLL_SECONDS)
            ):
                yield watcher.live
    else:
        from tfbert.commands.models import open_served

        yield Live(
            traced_version(open_served(model, overrides_in("serve", given), ExportSettings.pick(given))).warm_up()
        )


def _name_of(model: str) -> str:
    """That of its folder, or of the folder above a version or a run's `model`."""
    path = Path(urls.split(model)[1] if urls.is_url(model) else os.path.abspath(Path(model).expanduser()))
    is_part = path.name.isdecimal() or (path.name == "model" and path.with_name("run.json").is_file())
    return (path.parent.name if is_part else path.name).replace(":", "-") or "model"


@contextlib.contextmanager
def _answering(app: Any, listener: socket.socket) -> Iterator[None]:
    import uvicorn

    # Its log would show what clients have sent. Of its parsers, only h11 limits the size of headers.
    config = uvicorn.Config(
        app,
        http="h11",
        log_config=None,
        log_level="critical",
        access_log=False,
        lifespan="off",
        ws="none",
        proxy_headers=False,
    )
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([listener],), name="http", daemon=True)
    thread.start()
    try:
        while not server.started:
            thread.join(0.005)
            if not thread.is_alive():
                raise TfbertError("The HTTP server did not start.")
        yield
    finally:
        server.should_exit = True
        thread.join()
