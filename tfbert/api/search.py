"""`search`, its scores and `mine`, which may need no model."""

import functools
import json
import os
from pathlib import Path
from typing import Any

from tfbert import urls
from tfbert.api.calls import like_a_command, without_job
from tfbert.api.tables import as_files
from tfbert.commands import flags
from tfbert.commands.search.folder import IndexFolder
from tfbert.config import SearchSettings
from tfbert.distributed import LocalCommunicator
from tfbert.errors import UserError
from tfbert.storage.paths import lasting_name


def search(index: str | os.PathLike[str], query: str, **keywords: Any) -> list[dict[str, Any]]:
    """What `tfbert search` prints, with its flags as keywords. The index and its models stay open for the next call."""
    if not isinstance(query, str):
        raise UserError(f"The query must be a string, not {type(query).__name__}.")
    with like_a_command():
        given = flags.from_keywords(SearchSettings.fields(), keywords)
        name = lasting_name(os.fspath(index))
        return _opened(name, json.dumps(given), json.dumps(IndexFolder(name).read_finished()))(query)


@functools.lru_cache(1)
def _opened(name: str, given: str, record: str) -> Any:
    """The `record` is there so that an index which has been built anew is opened anew."""
    from tfbert.commands.search.search import Searcher

    return Searcher(name, json.loads(given))


def score_search(index: str | os.PathLike[str], data: Any, **keywords: Any) -> dict[str, Any]:
    """What `tfbert search --eval` prints, for judgements in a file or a table in memory."""
    with like_a_command(), as_files(keywords | {"eval": data}) as with_paths:
        from tfbert.commands.search.scoring import score_search

        return score_search(os.fspath(index), flags.from_keywords(flags.search_flags(), with_paths))


def mine(model: str | os.PathLike[str], data: Any, output: str | os.PathLike[str], **keywords: Any) -> Path | str:
    """Writes pairs with hard negatives, which a model or "bm25" finds, to the file `output`, and returns that."""
    with like_a_command(), as_files(keywords | {"train": data, "output": output}) as with_paths:
        given = flags.from_keywords(without_job(flags.model_flags("mine")), with_paths)
        flags.check_mine(os.fspath(model), given)
        from tfbert.commands.search.mine import mine

        mine(os.fspath(model), given, LocalCommunicator())
    return urls.join(given["output"]) if urls.is_url(given["output"]) else Path(given["output"])
