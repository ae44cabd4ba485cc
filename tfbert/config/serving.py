"""The settings of `serve` and `sync`."""

import dataclasses
import ipaddress
import os
import re

from tfbert.config.options import Settings, option
from tfbert.errors import UserError

KEY_VARIABLE = "TFBERT_API_KEY"
RUNTIMES = ("int8", "onnx", "tensorflow")  # The fastest on a CPU comes first.
_POLL_HELP = "How often to look for a new version.  [default: 1, or 10 in a bucket]"


@dataclasses.dataclass(frozen=True, kw_only=True)
class ServeSettings(Settings):
    host: str = option("127.0.0.1", f"The address to listen on. Any but loopback needs a key in ${KEY_VARIABLE}.")
    port: int = option(8501, "0 takes any free one.", minimum=0, maximum=65535)
    name: str | None = option(None, "The model's name in URLs.  [default: that of its folder]", metavar="NAME")
    no_api_key: bool = option(False, "Answer anyone who can reach the address.", flags="--no-api-key")
    runtime: str = option(
        "auto",
        "What runs an export. On a CPU, auto takes the first of the others that it has.",
        choices=("auto", *RUNTIMES),
    )
    max_body_bytes: int = option(2**22, "A larger request is refused.", minimum=1)
    max_rows: int = option(1024, "The most texts, pairs or sequences in a request.", minimum=1)
    max_queue: int = option(128, "While so many requests await their answers, others get 429.", minimum=1)
    poll_seconds: float | None = option(None, _POLL_HELP, minimum=0.01)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.host.count(":") == 1:
            raise UserError("--host takes an address alone. Give its port with --port.")
        if self.name is not None and not re.fullmatch(r"[^/:]+", self.name):
            raise UserError("--name must not be empty, nor have a slash or a colon.")

    def api_key(self) -> str | None:
        """The key that requests must bring, if any."""
        key = os.environ.get(KEY_VARIABLE, "").strip()  # A secret that comes from a file often ends in a newline.
        if key and self.no_api_key:
            raise UserError(f"{KEY_VARIABLE} is set. Unset it, or leave out --no-api-key.")
        if key and not (key.isascii() and key.isprintable()):
            raise UserError(f"{KEY_VARIABLE} must be one line of ASCII, as it is sent in a header.")
        if not (key or self.no_api_key or is_loopback(self.host)):
            raise UserError(
                f"On {self.host or 'all addresses'}, other machines could use the model. Put a key in {KEY_VARIABLE}, "
                "or give --no-api-key."
            )
        return key or None


@dataclasses.dataclass(frozen=True, kw_only=True)
class SyncSettings(Settings):
    output: str = option("", "The folder that TensorFlow Serving watches.", metavar="DIR")
    watch: bool = option(False, "Keep following the bucket.", flags="--watch")
    poll_seconds: float = option(10.0, "How often to look for a new version.", minimum=0.01)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.output:
            raise UserError("Give --output DIR, the folder that TensorFlow Serving watches.")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
