"""What a folder's files say of its tokenizer. Each version of transformers has kept these facts elsewhere."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tfbert import files
from tfbert.errors import UserError

NAMES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.txt", "vocab.json", "merges.txt"),
)
BERT = "BertTokenizer"
MPNET = "MPNetTokenizer"
ROBERTA = "RobertaTokenizer"
XLM_ROBERTA = "XLMRobertaTokenizer"
PLAIN = "PreTrainedTokenizerFast"  # It runs a tokenizer.json as it is.
ROLES = ("pad_token", "unk_token", "cls_token", "sep_token", "mask_token", "bos_token", "eos_token")
_CLASSES = {  # transformers' classes, by one that tokenizes as they do.
    BERT: r"((Distil|Mobile|Conv|Squeeze|Retri)?Bert|Electra|LayoutLM|Lxmert|Realm|DPR\w+)Tokenizer(Fast)?",
    PLAIN: r"PreTrainedTokenizer(Fast)?|TokenizersBackend",
    **{name: f"{name}(Fast)?" for name in (MPNET, ROBERTA, XLM_ROBERTA)},
}
_CLASS_OF_MODEL = {"mpnet": MPNET, "roberta": ROBERTA, "xlm-roberta": XLM_ROBERTA}


def no_tokenizer(source: object) -> UserError:
    return UserError(
        f"{source} has no vocab.txt or tokenizer.json. Save the model's tokenizer there too, as transformers' "
        "`AutoTokenizer.from_pretrained(MODEL).save_pretrained(FOLDER)` does."
    )


def cannot_reproduce(source: object, what: str) -> UserError:
    return UserError(f"The tokenizer of {source} {what}, which tfbert cannot reproduce. Use another model.")


def damaged(source: object, reason: object) -> UserError:
    return UserError(f"The tokenizer of {source} is damaged, or of an unknown kind: {reason}")


@contextlib.contextmanager
def expecting_known_shapes(source: object) -> Iterator[None]:
    """Turns a failure of code that takes the files' JSON apart into a message for the user."""
    try:
        yield
    except UserError:
        raise
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise damaged(source, repr(error)) from error


def added_token(content: str, special: bool = False, **flags: Any) -> dict[str, Any]:
    """An entry of a tokenizer.json's `added_tokens`. Its id may be left open."""
    entry = {"id": None, "single_word": False, "lstrip": False, "rstrip": False, "normalized": not special}
    return {key: flags.get(key, usual) for key, usual in entry.items()} | {"content": content, "special": special}


class TokenizerFiles:
    """The tokenizer's files in a model folder.

    Attributes:
        settings, content: All of tokenizer_config.json and of tokenizer.json; empty where there is none.
        kind: The class of transformers' that runs it, or None if no file names one.
        names: The special tokens that are named, by their roles.
        extra: The further special tokens.
        added: All added tokens by their text, special ones included.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.settings = self._read("tokenizer_config.json")
        self.content = self._read("tokenizer.json")
        self.kind = self._class()
        with expecting_known_shapes(folder):
            older = {} if "added_tokens_decoder" in self.settings else self._read("special_tokens_map.json")
            listings = [self.settings, older]
            keys = ("additional_special_tokens", "extra_special_tokens")
            self.names = {role: _content(found[role]) for found in listings for role in ROLES if found.get(role)}
            self.extra = [_content(entry) for found in listings for key in keys for entry in _listed(found.get(key))]
            self.added = self._added()

    def _read(self, name: str) -> dict[str, Any]:
        return files.read_json(self.folder / name) if (self.folder / name).exists() else {}

    def _class(self) -> str | None:
        config = self._read("config.json")
        named = self.settings.get("tokenizer_class") or config.get("tokenizer_class")
        if not named:
            return _CLASS_OF_MODEL.get(str(config.get("model_type")))
        for kind, pattern in _CLASSES.items():
            if re.fullmatch(pattern, str(named)):
                return kind
        raise cannot_reproduce(self.folder, f"is a {named}")

    def _added(self) -> dict[str, dict[str, Any]]:
        """The added tokens of all files. Of two files that list a token, the newer kind counts."""
        special = {*self.names.values(), *self.extra}
        entries = [added_token(name, special=True) for name in self.extra]
        oldest = self._read("added_tokens.json")
        entries += [added_token(name, name in special, id=int(index)) for name, index in oldest.items()]
        entries += [added_token(**entry) for entry in self.content.get("added_tokens") or ()]
        decoder = self.settings.get("added_tokens_decoder") or {}
        entries += [added_token(**entry | {"id": int(index)}) for index, entry in decoder.items()]
        return {entry["content"]: entry for entry in entries}


def _content(entry: str | dict[str, Any]) -> str:
    return entry if isinstance(entry, str) else str(entry["content"])


def _listed(entries: Any) -> list[Any]:
    return list(entries.values() if isinstance(entries, dict) else entries or ())
