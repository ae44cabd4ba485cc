"""An index's folder. index.json names its model and its current content, and is replaced in one step."""

from pathlib import Path
from typing import Any

from tfbert import files, urls
from tfbert.errors import UserError

FORMAT_VERSION = 1


class IndexFolder:
    def __init__(self, name: str) -> None:
        if urls.is_url(name):
            raise UserError(f"An index lies on a disk, and {name} is a URL. Copy its folder.")
        self.path = Path(name).expanduser()
        self.parts = self.path / "parts"  # The vectors so far, while it is being built.
        self._record = self.path / "index.json"

    def read(self) -> dict[str, Any]:
        """What index.json says, or nothing if there is none."""
        if not self._record.is_file():
            return {}
        record = files.read_json(self._record)
        files.check_format(self._record, record.get("format_version"), FORMAT_VERSION)
        return record

    def write(self, record: dict[str, Any]) -> None:
        files.write_json(self._record, record | {"format_version": FORMAT_VERSION})

    def read_finished(self) -> dict[str, Any]:
        record = self.read()
        if not record:
            raise UserError(f"{self.path} is no index. `tfbert index` builds one.")
        if "content" not in record:
            raise UserError(f"The index in {self.path} is unfinished. Run its `tfbert index` command again.")
        return record

    def require_room(self) -> None:
        """Refuses a place that holds anything but an index."""
        has_others = self.path.is_file() or any(not path.name.startswith(".") for path in self.path.glob("*"))
        if has_others and not self.read():
            raise UserError(f"{self.path} exists, and is no index. Choose another --output.")
