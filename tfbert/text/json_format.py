"""What a tokenizer.json may hold, if the graph is to give what the `tokenizers` library gives."""

from collections.abc import Iterator, Mapping
from typing import Any

import tokenizers

from tfbert.errors import UserError
from tfbert.text.byte_tokens import UTF8_TOKENS
from tfbert.text.template import Template

_NORMALIZERS = {"BertNormalizer", "Lowercase", "NFC", "NFD", "NFKC", "NFKD", "Nmt", "Precompiled", "StripAccents"}
_WORD_SPLITTERS = {"BertPreTokenizer", "Metaspace", "Whitespace", "WhitespaceSplit"}
_UNSUPPORTED_SETTINGS = {
    "BPE": ("dropout", "continuing_subword_prefix", "end_of_word_suffix", "byte_fallback", "ignore_merges"),
    "Unigram": ("byte_fallback",),
    "WordPiece": (),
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


def cannot_reproduce(source: object, what: str) -> UserError:
    return UserError(f"The tokenizer of {source} {what}, which tfbert cannot reproduce. Use another model.")


def essentials(content: Mapping[str, Any]) -> list[Any]:
    """What decides the ids, without what a later version of the library may add. A run knows its tokenizer by this."""
    parts = [*parts_of(content["normalizer"]), *parts_of(content["pre_tokenizer"]), *content["added_tokens"]]
    return [{key: part[key] for key in part.keys() & _DECISIVE_KEYS} for part in [*parts, content["model"]]]


def check_supported(content: Mapping[str, Any], source: str) -> None:
    """`content` is as the library writes it, with every default filled in."""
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


def template_of(library: tokenizers.Tokenizer, pad: int, source: str) -> Template:
    """Has the library frame a text and a pair, which must fit one template."""
    text = tokenizers.Encoding()
    text.pad(1, pad_id=(hole := 2**31 - 1))
    single, pair = library.post_process(text), library.post_process(text, text)
    if single.ids.count(hole) == 1 and pair.ids.count(hole) == 2:
        first, second = (place for place, index in enumerate(pair.ids) if index == hole)
        before, between, after = pair.ids[:first], pair.ids[first + 1 : second], pair.ids[second + 1 :]
        types = [0] * second + [pair.type_ids[-1]] * (1 + len(after))
        if before and single.ids == [*before, hole, *after] and pair.type_ids == types:
            return Template(tuple(before), tuple(between), tuple(after), pad, types[-1])
    raise cannot_reproduce(source, "does not frame texts and pairs alike, after a first special token")
