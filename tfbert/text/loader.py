"""Reads a vocabulary from files. The files decide the kind of tokenizer, and the model's family never does.

transformers' classes rebuild parts of a tokenizer.json from their settings, and so the same is done here.
"""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tfbert import files, limits
from tfbert.errors import UserError
from tfbert.readers.lines import read_text
from tfbert.text.tokenizer_files import (
    BERT,
    MPNET,
    PLAIN,
    ROBERTA,
    ROLES,
    XLM_ROBERTA,
    TokenizerFiles,
    added_token,
    cannot_reproduce,
    expecting_known_shapes,
    no_tokenizer,
)
from tfbert.text.tokenizer_json import CONTINUATION, in_order_of_ids, numbered, parts_of
from tfbert.text.vocabulary import (
    BERT_NAMES,
    CLS,
    LONGEST_WORD,
    SEP,
    SPECIAL_TOKENS,
    Normalization,
    Vocabulary,
    looks_cased,
    read_tokens,
    wordpiece_content,
)

Json = dict[str, Any]

_JSON_START = re.compile(rb'\s*\{\s*"\w+"\s*:')
_ROBERTA_NAMES = dict(zip(ROLES, ("<pad>", "<unk>", "<s>", "</s>", "<mask>", "<s>", "</s>"), strict=True))
_USUAL_NAMES = {ROBERTA: _ROBERTA_NAMES, XLM_ROBERTA: _ROBERTA_NAMES, MPNET: _ROBERTA_NAMES | {"unk_token": "[UNK]"}}
_SETTINGS_OF_NORMALIZER = {  # Its keys in a tokenizer.json, and their names in tokenizer_config.json.
    "lowercase": "do_lower_case",
    "strip_accents": "strip_accents",
    "handle_chinese_chars": "tokenize_chinese_chars",
}


def read_vocabulary(path: Path, cased: bool | None = None) -> Vocabulary:
    """Reads a model folder, a tokenizer.json, or a file of one token a line. `cased` overrules BERT's settings."""
    if path.is_dir():
        with expecting_known_shapes(path):
            vocabulary = _from_folder(TokenizerFiles(path), cased)
    elif _is_json(path):
        vocabulary = Vocabulary.from_json(files.read_json(path), {}, str(path))
    else:
        vocabulary = Vocabulary.from_file(path, cased)
    if cased not in (None, vocabulary.cased):
        raise UserError(f"The tokenizer of {path} fixes its casing: leave out --{'cased' if cased else 'uncased'}.")
    return vocabulary


def _is_json(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return bool(_JSON_START.match(file.read(256).removeprefix(b"\xef\xbb\xbf")))


def _from_folder(found: TokenizerFiles, cased: bool | None) -> Vocabulary:
    names = _USUAL_NAMES.get(found.kind or "", BERT_NAMES) | found.names
    if _splits_as_bert(found):
        tokens, normalization = _read_wordpiece(found, cased)
        if BERT_NAMES.items() <= names.items() and found.added.keys() <= set(SPECIAL_TOKENS):
            return Vocabulary(tokens, normalization, f"The vocabulary of {found.folder}")
        content, settings = _as_bert_runs(found, names, tokens, normalization)
    else:
        content, settings = _as_its_class_runs(found, names)

    # Each special token is an added one too.
    ids = _ids_in(content["model"])
    names = {role: name for role, name in names.items() if name in ids or name in found.added}
    added = {}
    for role, name in names.items():
        usual = added_token(name, special=True, lstrip=role == "mask_token" and found.kind in (MPNET, ROBERTA))
        added[name] = found.added.get(name, usual) | {"special": True}
    others = [entry for name, entry in found.added.items() if name not in added]
    content = content | {"added_tokens": numbered([*added.values(), *others], ids)}
    extra = {"additional_special_tokens": list(dict.fromkeys(found.extra))} if found.extra else {}
    return Vocabulary.from_json(content, settings | names | extra, str(found.folder))


def _splits_as_bert(found: TokenizerFiles) -> bool:
    """Whether it is WordPiece, and its settings rather than a tokenizer.json say how text is normalised."""
    has_list = (found.folder / "vocab.txt").exists()
    model = found.content.get("model")
    if not isinstance(model, dict):
        return has_list
    if model.get("type", "WordPiece") != "WordPiece" or "merges" in model or isinstance(model.get("vocab"), list):
        return False
    steps = [(found.content.get(key) or {}).get("type") for key in ("normalizer", "pre_tokenizer")]
    prefix = model.get("continuing_subword_prefix", CONTINUATION)
    is_usual = steps == ["BertNormalizer", "BertPreTokenizer"] and prefix == CONTINUATION
    if found.kind == PLAIN:
        return is_usual and _has_berts_details(found.content)
    return is_usual or has_list


def _has_berts_details(content: Mapping[str, Any]) -> bool:
    """Whether a tokenizer.json frames a pair, cleans text and limits a word as BERT's class would."""
    processor = content.get("post_processor") or {"cls": [CLS], "sep": [SEP], "type": "BertProcessing"}
    pair = [(part["id"], part["type_id"]) for entry in processor.get("pair", ()) for part in entry.values()]
    if processor["type"] == "BertProcessing":
        pair = [(processor["cls"][0], 0), ("A", 0), (processor["sep"][0], 0), ("B", 1), (processor["sep"][0], 1)]
    return (
        pair == [(CLS, 0), ("A", 0), (SEP, 0), ("B", 1), (SEP, 1)]
        and content["normalizer"].get("clean_text", True)
        and content["model"].get("max_input_chars_per_word", LONGEST_WORD) == LONGEST_WORD
    )


def _read_wordpiece(found: TokenizerFiles, cased: bool | None) -> tuple[list[str], Normalization]:
    settings = found.settings
    if settings.get("do_basic_tokenize") is False:
        raise cannot_reproduce(found.folder, "sets do_basic_tokenize")
    if set(settings.get("never_split") or ()) - {*SPECIAL_TOKENS, *found.added}:
        raise cannot_reproduce(found.folder, "sets never_split")
    if (found.folder / "vocab.txt").exists():
        tokens = read_tokens(found.folder / "vocab.txt")
    else:  # transformers 5 writes no vocab.txt.
        tokens = in_order_of_ids(found.content["model"].get("vocab", {}))
        normalizer = found.content["normalizer"]
        settings = {
            name: normalizer[key] for key, name in _SETTINGS_OF_NORMALIZER.items() if key in normalizer
        } | settings
    if cased is None:
        cased = not settings["do_lower_case"] if "do_lower_case" in settings else looks_cased(tokens)
    strip_accents = not cased if settings.get("strip_accents") is None else settings["strip_accents"]
    return tokens, Normalization(not cased, strip_accents, settings.get("tokenize_chinese_chars", True))


def _as_bert_runs(
    found: TokenizerFiles, names: Mapping[str, str], tokens: list[str], normalization: Normalization
) -> tuple[Json, Json]:
    """The tokenizer.json that BERT's or MPNet's class builds, and the settings from which it builds the same again."""
    ids = {token: index for index, token in enumerate(tokens) if token}
    missing = [names[role] for role in ("unk_token", "cls_token", "sep_token") if names[role] not in ids]
    if missing:
        raise UserError(f"The vocabulary of {found.folder} lacks {', '.join(missing)}.")
    content = wordpiece_content(ids, normalization, names)
    if found.kind == MPNET:
        trimming = {"type": "RobertaProcessing", "trim_offsets": True, "add_prefix_space": False}
        content["post_processor"] = trimming | {end: content["post_processor"][end] for end in ("sep", "cls")}
    return content, {"tokenizer_class": MPNET if found.kind == MPNET else BERT, **normalization.as_settings()}


def _as_its_class_runs(found: TokenizerFiles, names: Mapping[str, str]) -> tuple[Json, Json]:
    """The tokenizer.json that any other class runs, and the settings from which it builds the same again."""
    content = found.content or _from_merges(found)
    model = content.get("model")
    if not isinstance(model, dict) or not isinstance(model.get("vocab"), dict | list):
        raise UserError(f"{found.folder / 'tokenizer.json'} has no model with a vocab. Fetch it again.")
    if found.kind == ROBERTA and "merges" in model and not content.get("normalizer"):
        own = {
            "add_prefix_space": found.settings.get("add_prefix_space", False),
            "trim_offsets": found.settings.get("trim_offsets", True),
        }
        ends = {end: [names[f"{end}_token"], _ids_in(model).get(names[f"{end}_token"])] for end in ("sep", "cls")}
        steps = {
            "pre_tokenizer": {"type": "ByteLevel", **own},
            "post_processor": {"type": "RobertaProcessing", **ends, **own},
        }
        return content | steps, {"tokenizer_class": ROBERTA, **own}
    if found.kind == XLM_ROBERTA and isinstance(model["vocab"], list):
        rules = [part for part in parts_of(content.get("normalizer")) if part["type"] == "Precompiled"]
        prefix = found.settings.get("add_prefix_space", True)
        metaspace = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always" if prefix else "never"}
        splitters = {"type": "Sequence", "pretokenizers": [{"type": "WhitespaceSplit"}, metaspace]}
        content = content | {"normalizer": rules[0] if rules else None, "pre_tokenizer": splitters}
        return content, {"tokenizer_class": XLM_ROBERTA, "add_prefix_space": prefix}
    return content, {}


def _from_merges(found: TokenizerFiles) -> Json:
    """The tokenizer.json that RoBERTa's vocab.json and merges.txt stand for."""
    vocab = found.folder / "vocab.json"
    merges = found.folder / "merges.txt"
    if not (found.kind == ROBERTA and vocab.is_file() and merges.is_file()):
        raise no_tokenizer(found.folder)
    lines = read_text(merges, limits.VOCABULARY_CHARACTERS).splitlines()
    pairs = [line for line in lines if not line.startswith("#version")]
    return {
        "model": {"type": "BPE", "vocab": files.read_json(vocab), "merges": pairs},
        "decoder": {"type": "ByteLevel"},
    }


def _ids_in(model: Mapping[str, Any]) -> Mapping[str, int]:
    listed = model["vocab"]
    return listed if isinstance(listed, dict) else {entry[0]: index for index, entry in enumerate(listed)}
