"""What a tokenizer.json may hold, if the graph is to give what the `tokenizers` library gives."""

import decimal
from collections.abc import Iterator, Mapping
from typing import Any

from tfbert.errors import UserError
from tfbert.text.byte_tokens import UTF8_TOKENS

_NORMALIZERS = {"BertNormalizer", "Lowercase", "NFC", "NFD", "NFKC", "NFKD", "Nmt", "Precompiled", "StripAccents"}
_WORD_SPLITTERS = {"BertPreTokenizer", "Metaspace", "Whitespace", "WhitespaceSplit"}
_UNSUPPORTED_SETTINGS = {
    "BPE": ("dropout", "continuing_subword_prefix", "end_of_word_suffix", "byte_fallback", "ignore_merges"),
    "Unigram": ("byte_fallback",),
    "WordPiece": (),
}
_STEPS = ("normalizer", "pre_tokenizer", "post_processor", "decoder")
_DEFAULTS: dict[str, dict[str, Any]] = {
    "BertNormalizer": {"strip_accents": None},
    "ByteLevel": {"add_prefix_space": True, "trim_offsets": True, "use_regex": True},
    "Metaspace": {"prepend_scheme": "always", "split": True},
    "BPE": {
        **dict.fromkeys(("dropout", "unk_token", "continuing_subword_prefix", "end_of_word_suffix")),
        **dict.fromkeys(("fuse_unk", "byte_fallback", "ignore_merges"), False),
    },
    "Unigram": {"unk_id": None, "byte_fallback": False},
}
_DECISIVE_KEYS = {
    *("type", "clean_text", "handle_chinese_chars", "strip_accents", "lowercase", "precompiled_charsmap"),
    *("add_prefix_space", "replacement", "prepend_scheme"),
    *("id", "content", "single_word", "lstrip", "rstrip", "normalized"),
    *("vocab", "merges", "unk_id", "unk_token", "continuing_subword_prefix", "max_input_chars_per_word"),
}


def parts_of(step: Mapping[str, Any] | None) -> list[Mapping[str, Any]]:
    """A normaliser, pre-tokenizer or post-processor, with its sequences laid out flat."""
    if not step or step["type"] != "Sequence":
        return [step] if step else []
    return [part for key in step.keys() - {"type"} for inner in step[key] for part in parts_of(inner)]


def completed(content: Mapping[str, Any]) -> dict[str, Any]:
    """With every default filled in, in today's spelling, and without truncation or padding."""
    model = {"type": _kind_of(content["model"]), **content["model"]}
    if model["type"] == "BPE":
        merges = [tuple(merge.split(" ") if isinstance(merge, str) else merge) for merge in model["merges"]]
        model["merges"] = [*map(list, dict.fromkeys(reversed(merges)))][::-1]  # Of two alike, the later counts.
    return {
        "version": content.get("version", "1.0"),
        "truncation": None,
        "padding": None,
        "added_tokens": sorted(content.get("added_tokens", ()), key=lambda entry: entry["id"]),
        **{name: content.get(name) and _completed_step(content[name]) for name in _STEPS},
        "model": _completed_step(model),
    }


def _kind_of(model: Mapping[str, Any]) -> str:
    """For a file from before models were named."""
    if "merges" in model:
        return "BPE"
    if isinstance(model["vocab"], list):
        return "Unigram"
    return "WordPiece" if "continuing_subword_prefix" in model else "WordLevel"


def _completed_step(step: Mapping[str, Any]) -> dict[str, Any]:
    if step["type"] == "Sequence":
        return {key: value if key == "type" else [*map(_completed_step, value)] for key, value in step.items()}
    if step["type"] == "Metaspace":
        own = {key: value for key, value in step.items() if key not in ("add_prefix_space", "str_rep")}
        step = own if step.get("add_prefix_space", True) else own | {"prepend_scheme": "never"}
    return {"type": step["type"], **_DEFAULTS.get(step["type"], {}), **step}


def as_read(score: float) -> float:
    """A unigram's score as transformers reads it from the file: it rounds the digits, and then their quotient."""
    written = decimal.Decimal(repr(score))
    exponent = int(written.as_tuple().exponent)
    digits, scale = float(written.scaleb(-exponent)), float(f"1e{abs(exponent)}")
    return digits / scale if exponent < 0 else digits * scale


def cannot_reproduce(source: object, what: str) -> UserError:
    return UserError(f"The tokenizer of {source} {what}, which tfbert cannot reproduce. Use another model.")


def essentials(content: Mapping[str, Any]) -> list[Any]:
    """What decides the ids, without what a later version of the library may add. A run knows its tokenizer by this."""
    parts = [*parts_of(content["normalizer"]), *parts_of(content["pre_tokenizer"]), *content["added_tokens"]]
    return [{key: part[key] for key in part.keys() & _DECISIVE_KEYS} for part in [*parts, content["model"]]]


def check_supported(content: Mapping[str, Any], source: str) -> None:
    """`content` has been `completed`."""
    for what in _unsupported(content):
        raise cannot_reproduce(source, what)


def _unsupported(content: Mapping[str, Any]) -> Iterator[str]:
    model, splitters = content["model"], parts_of(content["pre_tokenizer"])
    if (kind := model["type"]) not in _UNSUPPORTED_SETTINGS:
        yield f"is a {kind} model"
    yield from (f"sets {key}" for key in _UNSUPPORTED_SETTINGS[kind] if model.get(key))
    normalizers = (part["type"] for part in parts_of(content["normalizer"]))
    yield from (f"has a {name} normalizer" for name in normalizers if name not in _NORMALIZERS)
    names = [part["type"] for part in splitters]
    if names != ["ByteLevel"] if kind == "BPE" else not _WORD_SPLITTERS.issuperset(names):
        yield f"is {kind} with {' and '.join(names) or 'no'} pre-tokenizer"
    yield from (f"turns {key} off" for part in splitters for key in ("use_regex", "split") if part.get(key) is False)
    if kind == "Unigram" and model["unk_id"] is None:
        yield "has no unknown token"
    if kind == "WordPiece" and model["unk_token"] not in model["vocab"]:
        yield f"lacks its unknown token {model['unk_token']}"
    if kind == "BPE":
        yield from _unsupported_merges(model)


def _unsupported_merges(model: Mapping[str, Any]) -> Iterator[str]:
    if not model["vocab"].keys() >= set(UTF8_TOKENS) and (
        model["unk_token"] not in model["vocab"] or model["fuse_unk"]
    ):
        yield "drops or fuses the bytes that it has no token for"
    made = {first + second: rank for rank, (first, second) in enumerate(model["merges"])}
    if any(made.get(half, -1) > rank for rank, halves in enumerate(model["merges"]) for half in halves):
        yield "has merges that come before those of their halves"
