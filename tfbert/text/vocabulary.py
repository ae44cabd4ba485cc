"""A WordPiece vocabulary with its normalisation settings, and their files."""

import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from tfbert import files, limits
from tfbert.errors import UserError
from tfbert.readers.lines import read_text
from tfbert.storage import on_disk
from tfbert.text import characters
from tfbert.text.json_format import cannot_reproduce
from tfbert.text.template import Template
from tfbert.text.tokenizer_files import BERT, TokenizerFiles

SPECIAL_TOKENS = PAD, UNK, CLS, SEP, MASK = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")
CONTINUATION = "##"


@dataclasses.dataclass(frozen=True)
class Normalization:
    lowercase: bool = True
    strip_accents: bool = True
    split_chinese: bool = True

    @classmethod
    def for_casing(cls, cased: bool) -> Self:
        return cls(lowercase=not cased, strip_accents=not cased)

    def as_settings(self) -> dict[str, Any]:
        """For tokenizer_config.json. null makes accents follow the casing, also where a later run overrides that."""
        return {
            "do_lower_case": self.lowercase,
            "strip_accents": None if self.strip_accents == self.lowercase else self.strip_accents,
            "tokenize_chinese_chars": self.split_chinese,
        }


class Vocabulary:
    """Tokens in the order of their ids. Of two equal tokens the later one counts, as in transformers."""

    keeps_spaces = False

    def __init__(self, tokens: Sequence[str], normalization: Normalization, source: str = "The vocabulary") -> None:
        self.tokens = self.spellings = tuple(tokens)
        self.normalization = normalization
        self.ids = {token: index for index, token in enumerate(self.tokens)}
        if missing := [token for token in SPECIAL_TOKENS if token not in self.ids]:
            raise UserError(
                f"{source} lacks {', '.join(missing)}. A BERT vocabulary has one token a line; "
                "`tfbert vocab` learns one."
            )
        self.special_ids = tuple(self.ids[token] for token in SPECIAL_TOKENS)
        self.pad_id, self.unk_id, self.cls_id, self.sep_id, self.mask_id = self.special_ids
        self.template = Template((self.cls_id,), (self.sep_id,), (self.sep_id,), self.pad_id)
        self.cased = not normalization.lowercase

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Vocabulary) and (self.digest, self.template) == (other.digest, other.template)

    def __hash__(self) -> int:
        return hash(self.digest)

    def __len__(self) -> int:
        return len(self.tokens)

    @functools.cached_property
    def continues_word(self) -> np.ndarray:
        """For each id, whether its token is a `##` piece."""
        return np.array([token.startswith(CONTINUATION) for token in self.tokens])

    @functools.cached_property
    def digest(self) -> str:
        return files.digest([self.tokens, dataclasses.asdict(self.normalization)])

    @classmethod
    def made_up(cls, size: int) -> Self:
        """For random examples."""
        return cls([*SPECIAL_TOKENS, *map(str, range(len(SPECIAL_TOKENS), size))], Normalization())

    @classmethod
    def from_file(cls, path: str | Path, cased: bool | None = None) -> Self:
        """Reads one token a line. Unless `cased` says otherwise, a vocabulary is cased if it holds capitals."""
        tokens = _read_tokens(on_disk(path))
        return cls(tokens, Normalization.for_casing(_looks_cased(tokens) if cased is None else cased), str(path))

    @classmethod
    def from_folder(cls, folder: str | Path, cased: bool | None = None) -> Self:
        """Reads a model folder's vocab.txt, or else its tokenizer.json. `cased` overrules the folder's settings."""
        found = TokenizerFiles(on_disk(folder))
        if added := sorted(found.added.keys() - set(SPECIAL_TOKENS)):
            raise UserError(
                f"The tokenizer of {folder} has added tokens ({', '.join(map(repr, added[:5]))}), which a Vocabulary "
                "cannot hold. `ModelFolder.vocabulary` reads any tokenizer."
            )
        return cls.from_files(found, cased)

    @classmethod
    def from_files(cls, found: TokenizerFiles, cased: bool | None) -> Self:
        return cls(*read_wordpiece(found, cased), f"The vocabulary of {found.folder}")

    def save_tokens(self, path: Path) -> None:
        files.write_text(path, "".join(f"{token}\n" for token in self.tokens))

    def save(self, folder: Path, max_length: int, with_json: bool = False) -> None:
        """Writes what transformers' BertTokenizer loads."""
        self.save_tokens(folder / "vocab.txt")
        settings = {"tokenizer_class": BERT, **self.normalization.as_settings(), "model_max_length": max_length}
        files.write_json(folder / "tokenizer_config.json", settings)
        if with_json:
            from tfbert.text.rebuilding import rebuild

            (folder / "tokenizer.json").unlink(missing_ok=True)
            rebuild(TokenizerFiles(folder), self.cased).save(folder, max_length)


def read_wordpiece(found: TokenizerFiles, cased: bool | None) -> tuple[list[str], Normalization]:
    settings = found.settings
    if settings.get("do_basic_tokenize") is False:
        raise cannot_reproduce(found.folder, "sets do_basic_tokenize")
    if set(settings.get("never_split") or ()) - {*SPECIAL_TOKENS, *found.added}:
        raise cannot_reproduce(found.folder, "sets never_split")
    if (found.folder / "vocab.txt").exists():
        tokens = _read_tokens(found.folder / "vocab.txt")
    else:  # transformers 5 writes no vocab.txt.
        tokens, normalizer = _read_tokenizer_json(found.folder / "tokenizer.json")
        settings = normalizer | settings
    if cased is None:
        cased = not settings["do_lower_case"] if "do_lower_case" in settings else _looks_cased(tokens)
    strip, split_chinese = settings.get("strip_accents"), settings.get("tokenize_chinese_chars", True)
    return tokens, Normalization(not cased, not cased if strip is None else strip, split_chinese)


def _read_tokens(path: Path) -> list[str]:
    text = read_text(path, limits.VOCABULARY_CHARACTERS).rstrip(" \t\n")
    # Not splitlines(): published vocabularies hold tokens such as U+2028, at which it would split and shift the ids.
    return [line.rstrip(" \t") for line in text.split("\n")]


def _read_tokenizer_json(path: Path) -> tuple[list[str], dict[str, Any]]:
    """The tokens, and the normaliser's settings under their names in tokenizer_config.json."""
    content = files.read_json(path)
    model, normalizer = content.get("model") or {}, content.get("normalizer") or {}
    if (model.get("type", "WordPiece"), normalizer.get("type")) != ("WordPiece", "BertNormalizer"):
        raise UserError(f"{path} is not BERT's tokenizer: it has {model.get('type')} with {normalizer.get('type')}.")
    by_id = {index: token for token, index in model.get("vocab", {}).items()}
    names = {
        "lowercase": "do_lower_case",
        "strip_accents": "strip_accents",
        "handle_chinese_chars": "tokenize_chinese_chars",
    }
    settings = {name: normalizer[key] for key, name in names.items() if key in normalizer}
    return [by_id.get(index, "") for index in range(max(by_id, default=0) + 1)], settings


def _looks_cased(tokens: Sequence[str]) -> bool:
    """Whether an uncased tokenizer could not reach some tokens. Markers such as [CLS] and <S> do not count."""
    if any(token != token.lower() and token.removeprefix(CONTINUATION).isalpha() for token in tokens):
        return True
    # Scripts without capitals show it by their combining marks, which an uncased tokenizer strips.
    return not characters.accents().isdisjoint(token.removeprefix(CONTINUATION) for token in tokens)
