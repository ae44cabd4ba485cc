"""Requests to a store, tried again with back-off, and their failures in words that hold no credentials."""

import errno
import os
import re
import threading
import time
from collections.abc import Callable, Iterable
from multiprocessing.pool import ThreadPool
from typing import TypeVar

import tenacity

from tfbert.console import log
from tfbert.errors import StorageError, TfbertError, UserError

A = TypeVar("A")
B = TypeVar("B")

CREDENTIAL = re.compile(
    r"(?i).*(SECRET|_KEY|TOKEN|PASSWORD|CONNECTION_STRING)(_ID)?"
)  # An environment variable's name.
_THREADS = 8
_BETWEEN_WARNINGS = 60
_OF_THE_DISK = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.ENAMETOOLONG)
_warned_at: dict[str, float] = {}
_has_answered: set[str] = set()


def seconds_from(variable: str, usual: float) -> float:
    given = os.environ.get(variable) or str(usual)
    if not (re.fullmatch(r"\d*\.?\d+", given) and float(given)):
        raise UserError(f"{variable} must be a number of seconds above 0, not {given!r}.")
    return float(given)


def storage_seconds() -> float:
    """How long a store may keep failing."""
    return seconds_from("TFBERT_STORAGE_SECONDS", 300)


def request(url: str, action: Callable[[], B], asks_the_store: bool = True) -> B:
    """Raises FileNotFoundError as it is. A store that has never answered is likely mistyped, and gets less time."""
    scheme, patience = url.partition(":")[0], storage_seconds()

    def warn(state: tenacity.RetryCallState) -> None:
        assert state.outcome
        if time.monotonic() > _warned_at.get(scheme, -_BETWEEN_WARNINGS) + _BETWEEN_WARNINGS:
            _warned_at[scheme] = time.monotonic()
            log.warning(f"{url} failed, and is tried again: {cause(state.outcome.exception())}.")

    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(_may_pass),
        wait=tenacity.wait_random_exponential(0.2, max=10),
        stop=tenacity.stop_after_delay(patience if scheme in _has_answered else patience / 5),
        before_sleep=warn,
        reraise=True,
    )
    try:
        result = retrying(action)
    except Exception as error:  # Each SDK has errors of its own. Their tracebacks may quote a signed request.
        if isinstance(error, FileNotFoundError):
            _has_answered.add(scheme)
        if isinstance(error, TfbertError | FileNotFoundError) or getattr(error, "errno", None) in _OF_THE_DISK:
            raise
        if _may_pass(error):
            raise StorageError(f"{url} keeps failing: {cause(error)}.") from None
        raise UserError(
            f"{url} is refused: {cause(error)}. Check the name, the credentials and their rights."
        ) from None
    if asks_the_store:
        _has_answered.add(scheme)
    return result


def _may_pass(error: BaseException) -> bool:
    if not isinstance(error, Exception) or getattr(error, "errno", None) in (errno.EINVAL, *_OF_THE_DISK):
        return False
    if {getattr(error, "code", 0), getattr(error, "status_code", 0)} & {401, 403} or str(error).startswith("Forbidden"):
        return False
    is_mistake = isinstance(error, TfbertError | FileNotFoundError | PermissionError | ValueError | TypeError)
    return not is_mistake and not re.search(
        "NoCredentials|PartialCredentials|Authentication|Validation", type(error).__name__
    )


def cause(error: BaseException | None) -> str:
    text = " ".join(str(getattr(error, "strerror", None) or error).split()) or type(error).__name__
    secrets = [value for name, value in os.environ.items() if CREDENTIAL.fullmatch(name) and len(value) > 3]
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, "***")
    text = re.sub(r"(?<=://)[^/\s]*@|\?[^\s\"']*=[^\s\"']*", "", text)  # A URL's password, and its query.
    return text[:300].rstrip(".")


def in_parallel(action: Callable[[A], B], items: Iterable[A]) -> list[B]:
    """After a failure no more items are begun. The threads do not keep a process from ending."""
    failed, items = threading.Event(), list(items)

    def unless_failed(item: A) -> list[B]:
        try:
            return [] if failed.is_set() else [action(item)]
        except BaseException:
            failed.set()
            raise

    if len(items) < 2:
        return [*map(action, items)]
    with ThreadPool(min(len(items), _THREADS)) as pool:
        return [result for [result] in pool.map(unless_failed, items, chunksize=1)]
