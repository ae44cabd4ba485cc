"""BM25, on Tantivy's inverted index. That lies on a disk, so memory does not grow with the texts."""

import contextlib
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Self

import tantivy

from tfbert.errors import TfbertError
from tfbert.readers.records import plain_text

_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"  # Each character counts as a word.
_WORD = rf"[{_UNSPACED}]|[\p{{L}}\p{{N}}\p{{M}}--{_UNSPACED}]+"
_WRITER_BYTES = 2**25
_QUERY_WORDS = 1024
_DIGITS = 4  # Beyond them, a score depends on the order in which its terms were added.


def _analyzer() -> tantivy.TextAnalyzer:
    words = tantivy.TextAnalyzerBuilder(tantivy.Tokenizer.regex(_WORD))
    return words.filter(tantivy.Filter.remove_long(100)).filter(tantivy.Filter.stemmer("english")).build()


def _searchable(text: str) -> str:
    return plain_text(text).encode(errors="replace").decode()


class Bm25Writer:
    """Fills an empty folder. The texts are numbered from 0, and each may keep some bytes."""

    def __init__(self, folder: Path) -> None:
        schema = tantivy.SchemaBuilder()
        schema.add_text_field("text", tokenizer_name="words", index_option="freq")
        schema.add_unsigned_field("number", indexed=True, fast=True)
        schema.add_bytes_field("kept", stored=True)
        folder.mkdir(exist_ok=True)
        index = tantivy.Index(schema.build(), str(folder))
        index.register_tokenizer("words", _analyzer())
        self._writer = index.writer(_WRITER_BYTES, num_threads=1)
        self._folder = folder
        self.count = 0

    def add(self, text: str, kept: bytes = b"") -> None:
        document = tantivy.Document(text=_searchable(text))
        document.add_unsigned("number", self.count)
        document.add_bytes("kept", kept)
        with self._writing():
            self._writer.add_document(document)
        self.count += 1

    def finish(self) -> None:
        with self._writing():
            self._writer.commit()
            self._writer.wait_merging_threads()

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except ValueError as error:  # Tantivy's for any failure, such as a full disk.
            raise TfbertError(f"Cannot write in {self._folder}: {error}") from error


class Bm25:
    """Searches what a `Bm25Writer` has written."""

    def __init__(self, folder: Path) -> None:
        index = tantivy.Index.open(str(folder))
        self._schema = index.schema
        self._searcher = index.searcher()
        self._analyzer = _analyzer()

    @classmethod
    @contextlib.contextmanager
    def of(cls, texts: Iterable[str]) -> Iterator[Self]:
        """An index of these texts, in a temporary folder."""
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            writer = Bm25Writer(Path(folder))
            for text in texts:
                writer.add(text)
            writer.finish()
            yield cls(Path(folder))

    def search(self, query: str, count: int, among: Sequence[int] | None = None) -> list[tuple[int, float]]:
        """The best texts that have a word of the query, or `among` some, with scores. A tie goes to the earlier."""
        words = self._analyzer.analyze(_searchable(query))[:_QUERY_WORDS]
        clauses = [(tantivy.Occur.Should, tantivy.Query.term_query(self._schema, "text", one, "freq")) for one in words]
        if among is not None:
            clauses.append((tantivy.Occur.Must, tantivy.Query.const_score_query(self._numbered(among), 1)))
        asked = tantivy.Query.boolean_query(clauses)
        depth = count + 1
        while True:  # Until all texts that tie with the last are there.
            hits = self._searcher.search(asked, depth, count=False).hits
            costs = [-round(score, _DIGITS) for score, _ in hits]
            if len(hits) < depth or costs[-1] > costs[count - 1]:
                break
            depth *= 4
        numbers: list = self._searcher.fast_field_values("number", [address for _, address in hits])
        return [(number, -cost) for cost, number in sorted(zip(costs, numbers, strict=True))[:count]]

    def __len__(self) -> int:
        return self._searcher.num_docs

    def kept(self, numbers: Sequence[int]) -> list[bytes]:
        """What these texts keep, in no particular order."""
        hits = self._searcher.search(self._numbered(numbers), len(numbers), count=False).hits
        return [bytes(self._searcher.doc(address)["kept"][0]) for _, address in hits]

    def _numbered(self, numbers: Sequence[int]) -> tantivy.Query:
        return tantivy.Query.term_set_query(self._schema, "number", list(numbers))
