"""A model folder without the values of its weights: what a rank needs of a checkpoint that only rank 0 can see."""

import atexit
import shutil
import tempfile
from pathlib import Path
from typing import NamedTuple, Self


class Outline(NamedTuple):
    files: dict[str, tuple[bytes, int]]  # By name: how each begins, and its size.

    @classmethod
    def of(cls, folder: Path) -> Self:
        files = {}
        for path in filter(Path.is_file, folder.rglob("*")):
            is_weights = path.parent == folder and path.suffix == ".safetensors"
            content = _header(path) if is_weights else path.read_bytes()
            files[path.relative_to(folder).as_posix()] = content, path.stat().st_size
        return cls(files)

    def as_folder(self) -> Path:
        """It lasts as long as this process. The weights are zeros, which take no room on a disk."""
        folder = Path(tempfile.mkdtemp(prefix="tfbert-outline-"))
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
        for name, (content, size) in self.files.items():
            path = folder / name
            if not path.resolve().is_relative_to(folder.resolve()):
                raise ValueError(f"{name!r} is not a file of a model folder.")
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("wb") as file:
                file.write(content)
                file.truncate(size)
        return folder


def _header(path: Path) -> bytes:
    """It has the tensors' names and shapes, and begins with its own length."""
    with path.open("rb") as file:
        length = file.read(8)
        return length + file.read(int.from_bytes(length, "little"))
