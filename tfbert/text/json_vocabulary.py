"""A tokenizer.json with the roles of its special tokens: WordPiece, byte-level BPE or unigram."""

import functools
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tfbert import files
from tfbert.errors import UserError
from tfbert.text import characters
from tfbert.text.byte_tokens import bytes_of
from tfbert.text.json_format import as_read, cannot_reproduce, check_supported, completed, essentials, parts_of
from tfbert.text.library import Library, normalized, template_of
from tfbert.text.tokenizer_files import BERT, MPNET, PLAIN, XLM_ROBERTA, expecting_known_shapes

_USUAL_NAMES = {"pad_token": ("[PAD]", "<pad>"), "unk_token": ("[UNK]", "<unk>"), "mask_token": ("[MASK]", "<mask>")}


class JsonVocabulary:
    """Its tokens are in the order of their ids, added ones included.

    Args:
        content: That of a tokenizer.json.
        settings: For tokenizer_config.json: the class, its arguments, and the special tokens' names.
        source: What to call it in messages.

    Attributes:
        library: The same tokenizer in the `tokenizers` library.
        scored: A unigram model's tokens, with the scores that transformers gives them.
    """

    def __init__(self, content: Mapping[str, Any], settings: Mapping[str, Any], source: str = "the model") -> None:
        if (version := content.get("version", "1.0")) != "1.0":
            raise UserError(
                f"The tokenizer.json of {source} has format {version}, and tfbert reads 1.0, as transformers does. "
                "Use the file that it was made from."
            )
        with expecting_known_shapes(source):
            self.content = completed(content)
            check_supported(self.content, source)
            self.scored = _scored(self.content["model"], settings)
            self.library = _load(self.content, self.scored, source)
        self.ids = ids = self.library.ids_by_token()
        for entry in content.get("added_tokens", ()):
            if ids.get(entry["content"]) != entry["id"]:
                raise cannot_reproduce(source, f"gives the added token {entry['content']!r} an id out of turn")
        by_id = {index: token for token, index in ids.items()}
        self.tokens = tuple(by_id.get(index, "") for index in range(max(by_id) + 1))

        names = {role: _name_of(role, settings, ids, source) for role in _USUAL_NAMES}
        self.pad_id, self.unk_id, self.mask_id = (ids[name or str(names["pad_token"])] for name in names.values())
        self.template = template = template_of(self.content, self.pad_id, source)
        self.cls_id, self.sep_id = template.before[0], (template.after or template.before)[-1]
        names |= {"cls_token": self.tokens[self.cls_id], "sep_token": self.tokens[self.sep_id]}
        self.settings = {"tokenizer_class": PLAIN, **settings, **{role: name for role, name in names.items() if name}}
        marked = [entry["id"] for entry in self.content["added_tokens"] if entry["special"]]
        framing = [*template.before, *template.between, *template.after]
        self.special_ids = tuple(sorted({self.pad_id, self.unk_id, self.mask_id, *marked, *framing}))
        self.cased = normalized(self.content, ["A"]) == ["A"]
        self.trims_offsets = any(part.get("trim_offsets") for part in parts_of(self.content["post_processor"]))
        roles = [self.template, self.special_ids, self.unk_id, self.mask_id, self.settings["tokenizer_class"]]
        self.digest = files.digest([essentials(self.content), roles, self.trims_offsets])

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.content, self.settings)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, JsonVocabulary) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def keeps_spaces(self) -> bool:
        return self.content["model"]["type"] == "BPE"

    @functools.cached_property
    def spellings(self) -> tuple[str, ...]:
        return tuple(text.strip() or text for text in self._texts())

    @functools.cached_property
    def continues_word(self) -> np.ndarray:
        """A token begins a word if it begins with a space or a sign, or is an added one."""
        model, solitary = self.content["model"], set(map(chr, characters.solitary()))
        if model["type"] == "WordPiece":
            continues = [token.startswith(model["continuing_subword_prefix"]) for token in self.tokens]
        else:
            firsts = [text[:1] for text in self._texts(completion=b"\x80\x80\x80")]
            continues = [not first.isspace() and first not in solitary for first in firsts]
        found = np.array(continues)
        found[[entry["id"] for entry in self.content["added_tokens"]]] = False
        return found

    def _texts(self, completion: bytes = b"") -> list[str]:
        """Each token as text. `completion` follows the bytes of each, which may end within a character."""
        if not self.keeps_spaces:
            signs = [part["replacement"] for part in parts_of(self.content["pre_tokenizer"]) if "replacement" in part]
            return [token.translate(dict.fromkeys(map(ord, signs), " ")) for token in self.tokens]
        texts = [(bytes_of(token) + completion).decode(errors="replace") for token in self.tokens]
        for entry in self.content["added_tokens"]:
            texts[entry["id"]] = entry["content"]
        return texts

    def save_tokens(self, path: Path) -> None:
        files.write_text(path, json.dumps(self.content, ensure_ascii=False) + "\n")

    def save(self, folder: Path, max_length: int, with_json: bool = False) -> None:
        """Writes what transformers' AutoTokenizer loads."""
        self.save_tokens(folder / "tokenizer.json")
        if self.settings["tokenizer_class"] in (BERT, MPNET):
            own = self.tokens[: max(self.content["model"]["vocab"].values()) + 1]
            files.write_text(folder / "vocab.txt", "".join(f"{token}\n" for token in own))
        files.write_json(folder / "tokenizer_config.json", self.settings | {"model_max_length": max_length})


def _scored(model: Mapping[str, Any], settings: Mapping[str, Any]) -> list[tuple[str, float]]:
    """Rounding decides ties. One class of transformers' takes the scores as they are."""
    read = float if settings.get("tokenizer_class") == XLM_ROBERTA else as_read
    return [(token, read(score)) for token, score in model["vocab"]] if model["type"] == "Unigram" else []


def _load(content: Mapping[str, Any], scored: list[tuple[str, float]], source: str) -> Library:
    try:
        return Library(content, scored)
    except Exception as error:  # The library raises nothing narrower.
        raise UserError(f"The tokenizer of {source} is damaged, or of an unknown kind: {error}") from error


def _name_of(role: str, settings: Mapping[str, Any], ids: Mapping[str, int], source: str) -> str | None:
    """Only the unknown token may be missing, as a byte-level tokenizer needs none."""
    name = next((name for name in (settings.get(role), *_USUAL_NAMES[role]) if name in ids), None)
    if name is None and role != "unk_token":
        raise UserError(f"The tokenizer of {source} has no {role}. Name one of its tokens so in tokenizer_config.json.")
    return name
