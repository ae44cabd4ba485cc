"""A vocabulary: a tokenizer's tokens, its rules, and the roles of its special tokens."""

import dataclasses
import functools
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from tfbert import files, limits
from tfbert.errors import UserError
from tfbert.readers.lines import read_text
from tfbert.storage import on_disk
from tfbert.text import characters
from tfbert.text.tokenizer_files import BERT, MPNET, PLAIN, ROLES, added_token
from tfbert.text.tokenizer_json import CONTINUATION, TokenizerJson, numbered

SPECIAL_TOKENS = PAD, UNK, CLS, SEP, MASK = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")
BERT_NAMES = dict(zip(ROLES, SPECIAL_TOKENS, strict=False))
LONGEST_WORD = 100  # Characters. To BERT, a longer word is unknown.
_USUAL_NAMES = {"pad_token": (PAD, "<pad>"), "unk_token": (UNK, "<unk>"), "mask_token": (MASK, "<mask>")}


@dataclasses.dataclass(frozen=True)
class Normalization:
    """The settings of BERT's normaliser. With a list of tokens, they make a whole tokenizer."""

    lowercase: bool = True
    strip_accents: bool = True
    split_chinese: bool = True

    @classmethod
    def for_casing(cls, cased: bool) -> Self:
        return cls(lowercase=not cased, strip_accents=not cased)

    def as_settings(self) -> dict[str, Any]:
        """These settings as tokenizer_config.json holds them."""
        return {
            "do_lower_case": self.lowercase,
            # null makes accents follow the casing, also where a later run overrides that.
            "strip_accents": None if self.strip_accents == self.lowercase else self.strip_accents,
            "tokenize_chinese_chars": self.split_chinese,
        }


class Vocabulary:
    """All that decides a text's ids: WordPiece, byte-level BPE or unigram. `read_vocabulary` reads one from files.

    Args:
        tokens: In the order of their ids. Of two equal tokens the later one counts, as in transformers.
        rules: A `Normalization` makes BERT's own tokenizer, which is saved as a vocab.txt. For any other tokenizer,
            see `from_json`.
        source: What messages call it.

    Attributes:
        json: The rules as a tokenizer.json, however they were given.
        normalization: The rules of BERT's own tokenizer, and None for any other.
        special_ids: The ids that are never masked, nor drawn as a random token.
        template: Where the special tokens stand around a text or a pair.
        keeps_spaces: Whether a space before a text changes its ids.
    """

    def __init__(
        self, tokens: Sequence[str], rules: Normalization | TokenizerJson, source: str = "The vocabulary"
    ) -> None:
        self.tokens = tuple(tokens)
        self.ids = {token: index for index, token in enumerate(self.tokens) if token}
        self.normalization = rules if isinstance(rules, Normalization) else None
        self.json = _berts_own(self.ids, rules, source) if isinstance(rules, Normalization) else rules
        self.is_berts_own = self.normalization is not None
        self.cased = self.json.normalize(["A"]) == ["A"]
        self.keeps_spaces = self.json.model["type"] == "BPE"

        names = self._special_names()
        self.pad_id = self.ids[names["pad_token"]]
        self.mask_id = self.ids[names["mask_token"]]
        self.unk_id = self.ids[names.get("unk_token", names["pad_token"])]
        self.template = template = self.json.template(self.pad_id)
        self.cls_id = template.before[0]
        self.sep_id = (template.after or template.before)[-1]
        marked = [entry["id"] for entry in self.json.content["added_tokens"] if entry["special"]]
        framing = [*template.before, *template.between, *template.after]
        self.special_ids = tuple(sorted({self.pad_id, self.unk_id, self.mask_id, *marked, *framing}))
        names |= {"cls_token": self.tokens[self.cls_id], "sep_token": self.tokens[self.sep_id]}
        self.settings = {"tokenizer_class": PLAIN, **self.json.settings, **names}

    def _special_names(self) -> dict[str, str]:
        """The padding, mask and unknown tokens by their roles. A byte-level tokenizer needs no unknown one."""
        names = {}
        for role, usual in _USUAL_NAMES.items():
            known = [name for name in (self.json.settings.get(role), *usual) if name in self.ids]
            if known:
                names[role] = str(known[0])
            elif role != "unk_token":
                raise UserError(
                    f"The tokenizer of {self.json.source} has no {role}. "
                    "Name one of its tokens so in tokenizer_config.json."
                )
        return names

    @classmethod
    def from_json(cls, content: Mapping[str, Any], settings: Mapping[str, Any], source: str = "the model") -> Self:
        """The vocabulary of a tokenizer.json's content, and of the settings in a tokenizer_config.json."""
        rules = TokenizerJson(content, settings, source)
        return cls(rules.tokens(), rules)

    @classmethod
    def from_file(cls, path: str | Path, cased: bool | None = None) -> Self:
        """Reads one token a line. Unless `cased` says otherwise, a vocabulary is cased if it holds capitals."""
        tokens = read_tokens(on_disk(path))
        return cls(tokens, Normalization.for_casing(looks_cased(tokens) if cased is None else cased), str(path))

    @classmethod
    def made_up(cls, size: int) -> Self:
        """A vocabulary of numbers, for random examples."""
        return cls([*SPECIAL_TOKENS, *map(str, range(len(SPECIAL_TOKENS), size))], Normalization())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Vocabulary) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    def __len__(self) -> int:
        return len(self.tokens)

    @functools.cached_property
    def digest(self) -> str:
        """A digest of all that decides a text's ids. Runs store it, so its recipe never changes."""
        if self.normalization:
            return files.digest([self.tokens, dataclasses.asdict(self.normalization)])
        roles = [self.template, self.special_ids, self.unk_id, self.mask_id, self.settings["tokenizer_class"]]
        return files.digest([self.json.essentials(), roles, self.json.trims_offsets])

    @functools.cached_property
    def spellings(self) -> tuple[str, ...]:
        """Each token as an answer shows it."""
        return self.tokens if self.is_berts_own else tuple(text.strip() or text for text in self._texts())

    @functools.cached_property
    def continues_word(self) -> np.ndarray:
        """For each id, whether its token goes on with the word before it. An added token never does."""
        if self.json.model["type"] == "WordPiece":
            prefix = self.json.model["continuing_subword_prefix"]
            continues = np.array([token.startswith(prefix) for token in self.tokens])
        else:
            solitary = set(map(chr, characters.solitary()))
            firsts = [text[:1] for text in self._texts(completion=b"\x80\x80\x80")]
            continues = np.array([not first.isspace() and first not in solitary for first in firsts])
        continues[[entry["id"] for entry in self.json.content["added_tokens"]]] = False
        return continues

    def _texts(self, completion: bytes = b"") -> list[str]:
        """Each token as text. `completion` follows the bytes of each, which may end within a character."""
        if not self.keeps_spaces:
            spaces = {
                ord(part["replacement"]): " " for part in self.json.parts("pre_tokenizer") if "replacement" in part
            }
            return [token.translate(spaces) for token in self.tokens]
        texts = [(characters.bytes_of(token) + completion).decode(errors="replace") for token in self.tokens]
        for entry in self.json.content["added_tokens"]:
            texts[entry["id"]] = entry["content"]
        return texts

    def save_tokens(self, path: Path) -> None:
        """Writes the one file that `--vocab` takes."""
        if self.is_berts_own:
            self._write_list(path)
        else:
            self._write_json(path)

    def save(self, folder: Path, max_length: int, with_json: bool = False) -> None:
        """Writes what transformers' AutoTokenizer loads. BERT's own gets a tokenizer.json only `with_json`."""
        if self.normalization and not with_json:
            settings = {"tokenizer_class": BERT, **self.normalization.as_settings()}
        else:
            settings = self.settings
            self._write_json(folder / "tokenizer.json")
        if settings["tokenizer_class"] in (BERT, MPNET):
            self._write_list(folder / "vocab.txt")
        files.write_json(folder / "tokenizer_config.json", settings | {"model_max_length": max_length})

    def _write_list(self, path: Path) -> None:
        without_added = self.tokens[: max(self.json.model["vocab"].values()) + 1]
        files.write_text(path, "".join(f"{token}\n" for token in without_added))

    def _write_json(self, path: Path) -> None:
        files.write_text(path, json.dumps(self.json.content, ensure_ascii=False) + "\n")


def _berts_own(ids: Mapping[str, int], normalization: Normalization, source: str) -> TokenizerJson:
    missing = [token for token in SPECIAL_TOKENS if token not in ids]
    if missing:
        raise UserError(
            f"{source} lacks {', '.join(missing)}. A BERT vocabulary has one token a line; `tfbert vocab` learns one."
        )
    content = wordpiece_content(ids, normalization, BERT_NAMES)
    content["added_tokens"] = numbered([added_token(token, special=True) for token in SPECIAL_TOKENS], ids)
    return TokenizerJson(content, {"tokenizer_class": BERT, **normalization.as_settings(), **BERT_NAMES})


def wordpiece_content(ids: Mapping[str, int], normalization: Normalization, names: Mapping[str, str]) -> dict[str, Any]:
    """BERT's tokenizer as a tokenizer.json without added tokens. `names` are the special tokens by their roles."""
    ends = {end: [names[f"{end}_token"], ids[names[f"{end}_token"]]] for end in ("sep", "cls")}
    return {
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": bool(normalization.split_chinese),
            "strip_accents": bool(normalization.strip_accents),
            "lowercase": normalization.lowercase,
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {"type": "BertProcessing", **ends},
        "decoder": {"type": "WordPiece", "prefix": CONTINUATION, "cleanup": True},
        "model": {
            "type": "WordPiece",
            "unk_token": names["unk_token"],
            "continuing_subword_prefix": CONTINUATION,
            "max_input_chars_per_word": LONGEST_WORD,
            "vocab": ids,
        },
    }


def read_tokens(path: Path) -> list[str]:
    """The tokens of a file that has one a line."""
    text = read_text(path, limits.VOCABULARY_CHARACTERS).rstrip(" \t\n")
    # Not splitlines(): published vocabularies hold tokens such as U+2028, at which it would split and shift the ids.
    return [line.rstrip(" \t") for line in text.split("\n")]


def looks_cased(tokens: Sequence[str]) -> bool:
    """Whether an uncased tokenizer could not reach some of the tokens. Markers such as [CLS] and <S> do not count."""
    pieces = [token.removeprefix(CONTINUATION) for token in tokens]
    if any(piece != piece.lower() and piece.isalpha() for piece in pieces):
        return True
    # Scripts without capitals show it by their combining marks, which an uncased tokenizer strips.
    accents = set(map(chr, characters.members("accents")))
    return not accents.isdisjoint(pieces)
