"""Builds the index of a corpus, or goes on building it."""

import contextlib
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from tfbert import files, locks
from tfbert.commands.models import choose_precision
from tfbert.commands.search.building import build
from tfbert.commands.search.folder import IndexFolder
from tfbert.config import IndexSettings, TableSettings
from tfbert.console import log
from tfbert.distributed import Communicator
from tfbert.errors import UserError
from tfbert.formats.beir import find_corpus
from tfbert.modeling.folder import find_model
from tfbert.readers.documents import Document, cut, read_collection
from tfbert.readers.reading import Reading
from tfbert.retrieval.index import Passage
from tfbert.storage.paths import lasting_name, name_files, watching
from tfbert.streams import in_groups
from tfbert.tasks.embed.retriever import Retriever
from tfbert.tasks.embed.task import Embed, open_retriever
from tfbert.text import Tokenizer, as_tensor

_USUAL_LENGTH = 256
_CHARACTERS_AT_ONCE = 2**18
_CONTENT = re.compile("[0-9a-f]{16}")


def index(name: str, given: Mapping[str, Any], ranks: Communicator) -> dict[str, Any]:
    """Returns the numbers of the index's documents and passages. Until a new content is whole, the old one answers."""
    settings = IndexSettings.pick(given)
    folder = IndexFolder(settings.output)
    with ranks.together(patient=True):
        model = find_model(name)
        if not (settings.embed or Embed.has_head(model)):
            raise UserError(
                f"{name} was not trained to embed, and would find little. Train it with `tfbert finetune embed`, take "
                "one such as sentence-transformers/all-MiniLM-L6-v2, or give --embed."
            )
    retriever = open_retriever(model, choose_precision(given, model.config, ranks))
    length = settings.passage_length or min(retriever.served.max_length, _USUAL_LENGTH)
    if length > retriever.served.max_length:
        raise UserError(f"{name} reads {retriever.served.max_length} tokens. Lower --passage-length.", True)
    of_model = {"model": f"{name.partition('@')[0]}@{model.commit}" if model.commit else lasting_name(name)}
    of_model["model_digest"] = retriever.digest()
    reading = Reading(settings)
    counts = {"documents": 0, "passages": 0}

    with contextlib.ExitStack() as stack:
        paths = []
        with ranks.together(patient=True):
            if ranks.rank == 0:
                paths = find_corpus(settings.corpus)
                _claim(folder, of_model, stack)
        how = [TableSettings.pick(given).values(), settings.text_column, length]
        content = ranks.on_rank_zero(
            lambda: files.digest([how, [[str(path), files.remembered_digest(path)] for path in paths]])[:16], True
        )
        record = ranks.on_rank_zero(folder.read)
        if record.get("content") == content and ranks.on_rank_zero((folder.path / content).is_dir):
            log.info(f"The index in {folder.path} is up to date.")
            ranks.on_rank_zero(lambda: _switch(folder, record | of_model))
            return {key: record[key] for key in counts}

        log.info("Cutting the documents into passages, and embedding those.")

        def passages() -> Iterator[Passage]:
            with watching(paths):
                documents = read_collection(paths, settings, reading, settings.text_column)
                for passage in _passages(documents, retriever, length):
                    counts["documents"] = passage.document + 1
                    yield passage
            if not counts["documents"]:
                raise UserError(f"There are no documents in {name_files(paths)}.")
            reading.tell_total()

        with ranks.together():
            partial = stack.enter_context(files.hidden_folder(folder.path / "new")) if paths else folder.path
        counts["passages"], probes = build(partial, passages(), retriever, folder.parts, ranks)

        def publish() -> dict[str, int]:
            files.publish(partial, folder.path / content, replace=True)
            _switch(folder, {**of_model, **counts, "passage_length": length, "probes": probes, "content": content})
            log.info(f"The index in {folder.path} has {counts['passages']:,} passages.")
            return counts

        return ranks.on_rank_zero(publish, patient=True)


def _claim(folder: IndexFolder, of_model: dict[str, str], stack: contextlib.ExitStack) -> None:
    """Keeps other builders out of the folder, and other models' vectors."""
    folder.require_room()
    try:
        stack.enter_context(locks.lock(folder.path / ".lock", timeout=0))
    except locks.Taken:
        raise UserError(f"Another command is building the index in {folder.path}.") from None
    files.remove_partials(folder.path, "new")
    record = folder.read()
    if not ("content" in record or any(folder.parts.glob("*.npy"))):
        folder.write(of_model)
    elif record["model_digest"] != of_model["model_digest"]:
        raise UserError(
            f"{folder.path} holds the vectors of another model: {record['model']}, as it was then. "
            "Choose another --output, or delete that folder."
        )
    folder.parts.mkdir(exist_ok=True)


def _switch(folder: IndexFolder, record: dict[str, Any]) -> None:
    folder.write(record)
    for path in list(folder.path.iterdir()):
        if path == folder.parts or (_CONTENT.fullmatch(path.name) and path.name != record["content"]):
            shutil.rmtree(path)


def _passages(documents: Iterable[Document], retriever: Retriever, length: int) -> Iterator[Passage]:
    """Passages that the model reads whole, with their prompt and their title. A title may take half of the room."""
    tokenizer = Tokenizer(retriever.served.vocabulary)
    prompt = retriever.modules.as_role("document").default_prompt
    room = retriever.served.vocabulary.template.room(length, pair=False)
    for group in in_groups(enumerate(documents), _CHARACTERS_AT_ONCE, lambda one: 100 + len(one[1].text)):
        before = tokenizer.tokenize(as_tensor(prompt + document.title for _, document in group)).row_lengths().numpy()
        _, starts, _ = tokenizer.tokenize_with_offsets(as_tensor(document.text for _, document in group))
        for (number, document), taken, own in zip(group, before.tolist(), starts.to_list(), strict=True):
            for part in cut(document.text, own, max(room - taken, room // 2)):
                text = document.text[part].rstrip()
                yield Passage(number, document.id, document.title, document.start + part.start, text)
