"""URLs of object storage, and where their copies lie on the local disk."""

import contextlib
import os
import re
from pathlib import Path

EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs", "az": "azure", "abfs": "azure", "abfss": "azure"}
# pathlib leaves one of the two slashes.
_URL = re.compile(rf"([a-z][a-z0-9+.-]*(?=://)|{'|'.join(EXTRAS)}|https?|hdfs|file):/+(.*)", re.DOTALL | re.IGNORECASE)
_FETCHED = "fetched"
_WORKING = "working"


def is_url(path: object) -> bool:
    return isinstance(path, str | Path) and bool(_URL.fullmatch(str(path)))


def split(url: str | Path) -> tuple[str, str]:
    """A URL's scheme, and its bucket with the key."""
    found = _URL.fullmatch(str(url))
    assert found
    return found[1].lower(), found[2].rstrip("/")


def join(url: str | Path, *names: str) -> str:
    scheme, key = split(url)
    return "/".join([f"{scheme}://{key}", *filter(None, names)])


def without_secrets(text: str) -> str:
    """The text without its URLs' passwords and queries. An Azure URL has its container before the @."""
    return re.sub(r"(?<=://)(?<!abfs://)(?<!abfss://)[^/\s]*@|\?[^\s\"']*=[^\s\"']*", "", text)


def local_cache() -> Path:
    """The cache on this host's disk: TFBERT_CACHE unless that is a URL, or else the user's own."""
    chosen = os.environ.get("TFBERT_CACHE")
    if chosen and not is_url(chosen):
        return Path(chosen).expanduser()
    own = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tfbert"
    with contextlib.suppress(OSError):  # What needs it will say so.
        own.mkdir(0o700, parents=True, exist_ok=True)  # Prepared stores give their texts away.
    return own


def copies_folder() -> Path:
    return local_cache().absolute() / "remote"


def fetched_copy(url: str | Path) -> Path:
    """The local path for a URL that is only read."""
    return copies_folder().joinpath(_FETCHED, *split(url))


def working_copy(url: str | Path) -> Path:
    """The local path for a URL that is written."""
    return copies_folder().joinpath(_WORKING, *split(url))


def url_of(path: str | Path) -> str | None:
    """The URL of which this path is the local copy, if it is one."""
    url = as_urls(str(path))
    return url if url != str(path) else None


def as_urls(text: str) -> str:
    """The text with URLs in place of their copies' paths, which mean nothing to the user."""
    if "/remote/" not in text:
        return text
    return re.sub(rf"{re.escape(str(copies_folder()))}/(?:{_FETCHED}|{_WORKING})/([a-z0-9]+)/", r"\1://", text)
