"""The guard of every command: no output replaces what is read, or a part of a run or of a model."""

import contextlib
import glob
import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from tfbert import urls
from tfbert.errors import UserError
from tfbert.files import stream_path
from tfbert.run_folder import RunFolder
from tfbert.storage import Bucket
from tfbert.storage.paths import find_files

Name = str | Path
_WEIGHTS = re.compile(r".+\.safetensors|.*ckpt.*\.index")
_OF_A_MODEL = re.compile(
    r".+\.safetensors(\.index\.json)?|.*ckpt.*|README\.md|(vocab|merges)\.txt"
    r"|(\w*config\w*|tokenizer|vocab|modules|special_tokens_map|added_tokens)\.json|\d+_\w+/config\.json"
)


class Inputs:
    """The files, folders and globs that a command reads as data."""

    def __init__(self, patterns: Sequence[Name] = ()) -> None:
        self._patterns = patterns
        self._files = list(_files_of(patterns))
        self._places = {place for name in (*patterns, *self._files) for place in _places(name)}

    def check_output(self, flag: str, output: Name) -> None:
        named = f"{flag} {urls.join(output) if urls.is_url(output) else output}"
        remedy = "Choose another name."
        if _place(output) in map(_place, self._files) or any(_is_same_file(output, path) for path in self._files):
            raise UserError(f"{named} would be read as data, so writing it would replace the input. {remedy}")
        self.refuse_as_data(flag, output)
        for path in _places(output):
            for folder in path.parents:
                if _is_part_of_run(path, folder) and "run.json" in _names_in(folder):
                    raise UserError(f"{named} would replace a part of the run in {folder}. {remedy}")
                if _OF_A_MODEL.fullmatch(path.relative_to(folder).as_posix()) and _is_model(folder):
                    raise UserError(f"{named} would replace a part of the model in {folder}. {remedy}")

    def check_run_folder(self, output: Name, start: Name | None, others: Iterable[Name | None]) -> None:
        """Refuses a run folder that would mix with the data, the model `start`, or `others` such as a vocabulary."""
        folder = _place(output)
        remedy = "Choose another --output."
        if start and _place(start) == folder:
            raise UserError(f"--output {folder} would replace the model of --init-from. {remedy}")
        if _is_model(folder) and "run.json" not in _names_in(folder):
            raise UserError(f"{folder} holds a model, whose place the run would take. {remedy}")
        self.check_output("--output", output)
        for path in self._places.union(*map(_places, filter(None, [start, *others]))):
            if path.is_relative_to(folder) and _is_part_of_run(path, folder):
                raise UserError(f"The run in {folder} would replace its own input, {path}. {remedy}")
        for pattern in self._patterns:
            if any(_matches(path, pattern) for path in [*RunFolder(folder).own_paths, folder, *folder.parents]):
                raise UserError(f"The run in {folder} would be read as data, as part of {pattern}. {remedy}")

    def refuse_as_data(self, flag: str, name: Name | None) -> None:
        """Keeps what tfbert writes, or reads as something else, from being taken for data. Hidden files never are."""
        for path in _places(name) if name else ():
            for found in self._places.intersection([path, *path.parents]):
                if not _is_hidden(path.relative_to(found)):
                    raise UserError(f"{flag} {name} would be read as data, as part of {found}. Keep it elsewhere.")


def check_answers(source: Path | None, output: Path | None) -> None:
    """Refuses an output that would overwrite the file whose records are answered.

    None stands for standard input, and for standard output.
    """
    source = source or stream_path(sys.stdin)
    if output:
        Inputs([source] if source.is_file() else []).check_output("--output", output)
    elif _is_same_file(source, stream_path(sys.stdout)):  # With `>>`, it would read its own answers without end.
        raise UserError("Standard output goes to the file that is being read. Send it to another.")


def _files_of(patterns: Sequence[Name]) -> Iterator[Path]:
    """The files that an input stands for. A table of BEIR's judgements brings its corpus and its queries."""
    for path in find_files(patterns, fetch=False):
        yield path
        qrels = path.absolute().parent
        if qrels.name == "qrels":
            folder = urls.url_of(qrels.parent) or glob.escape(str(qrels.parent))
            for stem in ("corpus", "queries"):
                with contextlib.suppress(UserError):  # Their reader tells what is missing.
                    yield from find_files(f"{folder}/{stem}.*", fetch=False)


def _place(name: Name) -> Path:
    """One path for all spellings of a name. That of a URL is its copy's, under one scheme for each kind of store."""
    url = name if urls.is_url(name) else urls.url_of(name)
    if not url:
        return Path(name).expanduser().resolve()
    scheme, key = urls.split(url)
    alike = (other for other, kind in urls.EXTRAS.items() if kind == urls.EXTRAS.get(scheme))
    return urls.fetched_copy(f"{next(alike, scheme)}://{key}")


def _places(name: Name) -> list[Path]:
    """The places that a name stands for: where a link lies, and where it leads."""
    path = Path(name).expanduser()
    return [_place(name), *([path.parent.resolve() / path.name] if path.is_symlink() else [])]


def _is_same_file(one: Name, other: Name) -> bool:
    """Whether both are one file, also under a hard link's name.

    Terminals and pipes do not count, as writing them replaces nothing.
    """
    return os.path.isfile(one) and os.path.isfile(other) and os.path.samefile(one, other)


def _is_hidden(path: Path) -> bool:
    return any(part.startswith(".") for part in path.parts)


def _matches(path: Path, pattern: Name) -> bool:
    """Whether a glob will find the path, once that exists."""
    if not glob.has_magic(str(pattern)) or os.path.exists(pattern):
        return False
    from fsspec.utils import glob_translate

    place = _place(pattern)
    if not re.match(glob_translate(str(place)), str(path)):
        return False
    return not _is_hidden(path.relative_to(os.path.commonpath([path, place])))


def _is_part_of_run(path: Path, folder: Path) -> bool:
    return any(map(path.is_relative_to, RunFolder(folder).own_paths))


def _is_model(folder: Path) -> bool:
    names = _names_in(folder)
    return any(map(_WEIGHTS.fullmatch, names)) and any(name.endswith("config.json") for name in names)


def _names_in(folder: Path) -> list[str]:
    if url := urls.url_of(f"{folder}/"):
        return list(Bucket(url).children()) if urls.split(url)[1] else []
    return os.listdir(folder) if os.path.isdir(folder) and os.access(folder, os.R_OK) else []
