"""Errors that are shown to the user as one message, without a traceback."""

import contextlib
import difflib
import errno
from collections.abc import Iterable, Iterator

from tfbert import urls

__all__ = ["BadRecord", "PeerLost", "Stopped", "StorageError", "TfbertError", "UserError"]


class TfbertError(Exception):
    """A failure whose message says all that the user needs: the cause and the remedy."""

    exit_code = 1

    def __init__(self, message: str, on_all_ranks: bool = False) -> None:
        super().__init__(urls.as_urls(message))
        self.on_all_ranks = on_all_ranks  # Then rank 0 speaks for all.


class UserError(TfbertError, ValueError):
    """A mistake in the command, its settings or its input files."""

    exit_code = 2


class BadRecord(UserError):
    """A mistake in one record of a file, which leaves the others as they are."""


class Diverged(TfbertError):
    """Training has left no model worth keeping."""


class GotWorse(TfbertError):
    """Training has left a model that scores below the one that it began with."""


class PeerLost(TfbertError):
    """Another rank has died or stalled. Trying again may well succeed."""

    exit_code = 75  # EX_TEMPFAIL


class StorageError(TfbertError):
    """Object storage has kept failing. Trying again later may well succeed."""

    exit_code = 75


class Stopped(TfbertError):
    """A run has saved and left at a signal. Its exit code is the one that schedulers know from a process so ended."""

    def __init__(self, message: str, signal: int, on_all_ranks: bool = False) -> None:
        super().__init__(message, on_all_ranks)
        self.exit_code = 128 + signal


class HostsChanged(Exception):
    """The ranks of an elastic job have saved, in order to regroup."""


def explain(error: TfbertError | OSError) -> TfbertError:
    """Words an operating system's error for the user."""
    if isinstance(error, TfbertError):
        return error
    mistake = isinstance(
        error, FileNotFoundError | FileExistsError | IsADirectoryError | NotADirectoryError | PermissionError
    )
    message = f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror or error}."
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        if urls.url_of(error.filename or ""):
            message += f" Its local copy is in {urls.copies_folder()}."
        message += " Make room, and give the same command again: what was saved before is whole."
    return UserError(message) if mistake else TfbertError(message)


@contextlib.contextmanager
def reading_errors(what: str) -> Iterator[None]:
    """Turns whatever a library raises while it reads a user's file into one message about that file."""
    try:
        yield
    except (TfbertError, MemoryError):
        raise
    except Exception as error:
        cause = " ".join(str(getattr(error, "strerror", None) or error).split())
        raise UserError(f"Cannot read {what}: {cause[:200].rstrip('.')}.") from error


def suggestion(word: str, known: Iterable[str], likeness: float = 0.6) -> str:
    """A sentence that offers the nearest known word, or nothing where none is near."""
    nearest = difflib.get_close_matches(word[:200], list(known), n=1, cutoff=likeness)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""
