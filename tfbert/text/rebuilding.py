"""A folder's tokenizer as one tokenizer.json. transformers' classes rebuild parts of it from their settings."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tfbert import files, limits
from tfbert.errors import UserError
from tfbert.readers.lines import read_text
from tfbert.text.json_format import parts_of
from tfbert.text.json_vocabulary import JsonVocabulary
from tfbert.text.tokenizer_files import (
    BERT,
    MPNET,
    PLAIN,
    ROBERTA,
    ROLES,
    XLM_ROBERTA,
    TokenizerFiles,
    added_token,
    no_tokenizer,
)
from tfbert.text.vocabulary import CLS, CONTINUATION, SEP, SPECIAL_TOKENS, Normalization, read_wordpiece

BERT_NAMES = dict(zip(ROLES, SPECIAL_TOKENS, strict=False))
_ROBERTA_NAMES = dict(zip(ROLES, ("<pad>", "<unk>", "<s>", "</s>", "<mask>", "<s>", "</s>"), strict=True))
_USUAL_NAMES = {ROBERTA: _ROBERTA_NAMES, XLM_ROBERTA: _ROBERTA_NAMES, MPNET: _ROBERTA_NAMES | {"unk_token": "[UNK]"}}


def splits_as_bert(found: TokenizerFiles) -> bool:
    """Whether it is WordPiece, and its settings rather than a tokenizer.json say how text is normalised."""
    has_tokens, model = (found.folder / "vocab.txt").exists(), found.content.get("model")
    if not isinstance(model, dict):
        return has_tokens
    if model.get("type", "WordPiece") != "WordPiece" or "merges" in model or isinstance(model.get("vocab"), list):
        return False
    steps = [(found.content.get(key) or {}).get("type") for key in ("normalizer", "pre_tokenizer")]
    prefix = model.get("continuing_subword_prefix", CONTINUATION)
    is_usual = steps == ["BertNormalizer", "BertPreTokenizer"] and prefix == CONTINUATION
    if found.kind != PLAIN:
        return is_usual or has_tokens
    return is_usual and _has_berts_details(found.content)


def _has_berts_details(content: Mapping[str, Any]) -> bool:
    processor = content.get("post_processor") or {"cls": [CLS], "sep": [SEP], "type": "BertProcessing"}
    pair = [(part["id"], part["type_id"]) for entry in processor.get("pair", ()) for part in entry.values()]
    if processor["type"] == "BertProcessing":
        pair = [(processor["cls"][0], 0), ("A", 0), (processor["sep"][0], 0), ("B", 1), (processor["sep"][0], 1)]
    details = (content["normalizer"].get("clean_text", True), content["model"].get("max_input_chars_per_word", 100))
    return pair == [(CLS, 0), ("A", 0), (SEP, 0), ("B", 1), (SEP, 1)] and details == (True, 100)


def names_in(found: TokenizerFiles) -> dict[str, str]:
    return _USUAL_NAMES.get(found.kind or "", BERT_NAMES) | found.names


def rebuild(found: TokenizerFiles, cased: bool | None) -> JsonVocabulary:
    names, source = names_in(found), str(found.folder)
    if splits_as_bert(found):
        kind = MPNET if found.kind == MPNET else BERT
        content, settings = wordpiece_content(*read_wordpiece(found, cased), names, kind, source)
    else:
        content, settings = _as_its_class_runs(found, names)
    ids = _ids_in(content["model"])
    names = {role: name for role, name in names.items() if name in ids or name in found.added}
    masks_word = found.kind in (MPNET, ROBERTA)
    special = [added_token(name, True, lstrip=masks_word and role == "mask_token") for role, name in names.items()]
    added = {entry["content"]: entry for entry in special} | found.added
    for name in names.values():
        added[name] = added[name] | {"special": True}
    extra = {"additional_special_tokens": [*dict.fromkeys(found.extra)]} if found.extra else {}
    vocabulary = JsonVocabulary(
        content | {"added_tokens": numbered(added.values(), ids)}, settings | names | extra, source
    )
    if cased not in (None, vocabulary.cased):
        raise UserError(f"The tokenizer of {source} fixes its casing: leave out --{'cased' if cased else 'uncased'}.")
    return vocabulary


def numbered(entries: Iterable[Mapping[str, Any]], ids: Mapping[str, int]) -> list[dict[str, Any]]:
    """In the order of their ids. One without an id takes that of the model's token, or else the next free one."""
    found = [{**entry, "id": ids.get(entry["content"]) if entry["id"] is None else entry["id"]} for entry in entries]
    last = max([*ids.values(), *(entry["id"] or 0 for entry in found)], default=-1)
    for index, entry in enumerate([entry for entry in found if entry["id"] is None], last + 1):
        entry["id"] = index
    return sorted(found, key=lambda entry: entry["id"])


def wordpiece_content(
    tokens: Sequence[str], normalization: Normalization, names: Mapping[str, str], kind: str, source: str
) -> tuple[dict[str, Any], dict[str, Any]]:
    """A tokenizer.json without its added tokens, and the settings from which the class makes the same."""
    ids = {token: index for index, token in enumerate(tokens) if token}
    if missing := [names[role] for role in ("unk_token", "cls_token", "sep_token") if names[role] not in ids]:
        raise UserError(f"The vocabulary of {source} lacks {', '.join(missing)}.")
    ends = {end: [names[f"{end}_token"], ids[names[f"{end}_token"]]] for end in ("sep", "cls")}
    trimming = {"type": "RobertaProcessing", "trim_offsets": True, "add_prefix_space": False}
    content = {
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": normalization.split_chinese,
            "strip_accents": normalization.strip_accents,
            "lowercase": normalization.lowercase,
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": (trimming if kind == MPNET else {"type": "BertProcessing"}) | ends,
        "decoder": {"type": "WordPiece", "prefix": CONTINUATION, "cleanup": True},
        "model": {
            "type": "WordPiece",
            "unk_token": names["unk_token"],
            "continuing_subword_prefix": CONTINUATION,
            "max_input_chars_per_word": 100,
            "vocab": ids,
        },
    }
    return content, {"tokenizer_class": kind, **normalization.as_settings()}


def _as_its_class_runs(found: TokenizerFiles, names: Mapping[str, str]) -> tuple[dict[str, Any], dict[str, Any]]:
    content, settings = found.content or _from_merges(found), found.settings
    if not isinstance(content.get("model"), dict) or not isinstance(content["model"].get("vocab"), dict | list):
        raise UserError(f"{found.folder / 'tokenizer.json'} has no model with a vocab. Fetch it again.")
    ids, is_scored = _ids_in(content["model"]), isinstance(content["model"]["vocab"], list)
    if found.kind == ROBERTA and "merges" in content["model"] and not content.get("normalizer"):
        own = {key: settings.get(key, usual) for key, usual in (("add_prefix_space", False), ("trim_offsets", True))}
        ends = {end: [names[f"{end}_token"], ids.get(names[f"{end}_token"])] for end in ("sep", "cls")}
        steps = {
            "pre_tokenizer": {"type": "ByteLevel", **own},
            "post_processor": {"type": "RobertaProcessing", **ends, **own},
        }
        return content | steps, {"tokenizer_class": ROBERTA, **own}
    if found.kind == XLM_ROBERTA and is_scored:
        rules = [part for part in parts_of(content.get("normalizer")) if part["type"] == "Precompiled"]
        prefix = settings.get("add_prefix_space", True)
        metaspace = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always" if prefix else "never"}
        splitters = {"type": "Sequence", "pretokenizers": [{"type": "WhitespaceSplit"}, metaspace]}
        content = content | {"normalizer": rules[0] if rules else None, "pre_tokenizer": splitters}
        return content, {"tokenizer_class": XLM_ROBERTA, "add_prefix_space": prefix}
    return content, {}


def _from_merges(found: TokenizerFiles) -> dict[str, Any]:
    paths = [found.folder / name for name in ("vocab.json", "merges.txt")]
    if found.kind != ROBERTA or not all(path.is_file() for path in paths):
        raise no_tokenizer(found.folder)
    lines = read_text(paths[1], limits.VOCABULARY_CHARACTERS).splitlines()
    merges = [line for line in lines if not line.startswith("#version")]
    model = {"type": "BPE", "vocab": files.read_json(paths[0]), "merges": merges}
    return {"model": model, "decoder": {"type": "ByteLevel"}}


def _ids_in(model: Mapping[str, Any]) -> Mapping[str, int]:
    listed = model["vocab"]
    return listed if isinstance(listed, dict) else {entry[0]: index for index, entry in enumerate(listed)}
