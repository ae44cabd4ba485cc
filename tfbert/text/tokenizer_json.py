"""A tokenizer.json, the one form in which tfbert holds the rules of any tokenizer.

The `tokenizers` library is asked only for ids, which its versions 0.23 and 1.x both give. 1.x has no offsets, trainers
or steps that run alone, and writes a format that transformers cannot read.
"""

import decimal
import functools
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import tokenizers

from tfbert.errors import UserError
from tfbert.text.characters import BYTE_TOKENS
from tfbert.text.framing import Template
from tfbert.text.tokenizer_files import XLM_ROBERTA, cannot_reproduce, damaged, expecting_known_shapes

CONTINUATION = "##"

_LIBRARY_COMPILES = not tokenizers.__version__.startswith("0.")
_STEPS = ("normalizer", "pre_tokenizer", "post_processor", "decoder")
_NORMALIZERS = {"BertNormalizer", "Lowercase", "NFC", "NFD", "NFKC", "NFKD", "Nmt", "Precompiled", "StripAccents"}
_WORD_SPLITTERS = {"BertPreTokenizer", "Metaspace", "Whitespace", "WhitespaceSplit"}
_UTF8_TOKENS = {*BYTE_TOKENS[:0xC0], *BYTE_TOKENS[0xC2:0xF5]}  # The other bytes are in no text.
_UNSUPPORTED_SETTINGS = {
    "BPE": ("dropout", "continuing_subword_prefix", "end_of_word_suffix", "byte_fallback", "ignore_merges"),
    "Unigram": ("byte_fallback",),
    "WordPiece": (),
}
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


class TokenizerJson:
    """A tokenizer.json that tfbert's graph can reproduce. Any other is refused.

    Attributes:
        content: The file's content, `completed`.
        settings: What stands beside it in tokenizer_config.json: the class, its arguments and the special tokens.
        source: What messages call the tokenizer's owner.
        scored: A unigram model's tokens, with the scores that transformers gives them.
        trims_offsets: Whether a token's offsets leave out its spaces.
    """

    def __init__(self, content: Mapping[str, Any], settings: Mapping[str, Any], source: str = "the model") -> None:
        if content.get("version", "1.0") != "1.0":
            raise UserError(
                f"The tokenizer.json of {source} has format {content['version']}, and tfbert reads 1.0, as "
                "transformers does. Use the file that it was made from."
            )
        self.settings = settings
        self.source = source
        with expecting_known_shapes(source):
            self.content = completed(content)
            self.model = self.content["model"]
            for feature in self._unsupported():
                raise cannot_reproduce(source, feature)
            # Rounding decides ties, and one class of transformers' takes the scores as they are.
            read = float if settings.get("tokenizer_class") == XLM_ROBERTA else score_as_read
            listed = self.model["vocab"] if self.model["type"] == "Unigram" else []
            self.scored = [(token, read(score)) for token, score in listed]
            self.trims_offsets = any(part.get("trim_offsets") for part in self.parts("post_processor"))

    def parts(self, step: str) -> list[Mapping[str, Any]]:
        """The settings of each part of the "normalizer", the "pre_tokenizer" or the "post_processor"."""
        return parts_of(self.content[step])

    def essentials(self) -> list[Any]:
        """What decides the ids, without what a later version of the library may add. Runs store a digest of it."""
        parts = [*self.parts("normalizer"), *self.parts("pre_tokenizer"), *self.content["added_tokens"], self.model]
        return [{key: part[key] for key in part.keys() & _DECISIVE_KEYS} for part in parts]

    def _unsupported(self) -> Iterator[str]:
        """Each thing about this tokenizer that the graph cannot reproduce, in words."""
        model = self.model
        kind = model["type"]
        if kind not in _UNSUPPORTED_SETTINGS:
            yield f"is a {kind} model"
        yield from (f"sets {key}" for key in _UNSUPPORTED_SETTINGS[kind] if model.get(key))
        normalizers = [part["type"] for part in self.parts("normalizer")]
        yield from (f"has a {name} normalizer" for name in normalizers if name not in _NORMALIZERS)
        splitters = [part["type"] for part in self.parts("pre_tokenizer")]
        splitters_fit = splitters == ["ByteLevel"] if kind == "BPE" else _WORD_SPLITTERS.issuperset(splitters)
        if not splitters_fit:
            yield f"is {kind} with {' and '.join(splitters) or 'no'} pre-tokenizer"
        for part in self.parts("pre_tokenizer"):
            yield from (f"turns {key} off" for key in ("use_regex", "split") if part.get(key) is False)
        if kind == "Unigram" and model["unk_id"] is None:
            yield "has no unknown token"
        if kind == "WordPiece" and model["unk_token"] not in model["vocab"]:
            yield f"lacks its unknown token {model['unk_token']}"
        if kind == "BPE":
            keeps_unknown_bytes = model["unk_token"] in model["vocab"] and not model["fuse_unk"]
            if not (keeps_unknown_bytes or model["vocab"].keys() >= _UTF8_TOKENS):
                yield "drops or fuses the bytes that it has no token for"
            made = {first + second: rank for rank, (first, second) in enumerate(model["merges"])}
            if any(made.get(half, -1) > rank for rank, halves in enumerate(model["merges"]) for half in halves):
                yield "has merges that come before those of their halves"

    @property
    def library_splits_alike(self) -> bool:
        """Whether `ids` may be asked. 1.x refuses some pre-tokenizers, and gives BERT's more punctuation."""
        match self.model["type"], self.parts("pre_tokenizer"):
            case ("BPE", [{"type": "ByteLevel"}]) | ("Unigram", [{"type": "Metaspace"}]):
                return True
            case "Unigram", [{"type": "WhitespaceSplit"}, {"type": "Metaspace", "prepend_scheme": "always"}]:
                return True
        return False

    @property
    def parts_words_at_spaces(self) -> bool:
        """Whether no step reaches from a word into the space after it, as in BERT's and most byte-level BPEs."""
        splitters = [part["type"] for part in self.parts("pre_tokenizer") if part.get("use_regex", True)]
        normalizers = {part["type"] for part in self.parts("normalizer")}
        added = self.content["added_tokens"]
        spaced = [entry["content"] for entry in added if any(map(str.isspace, entry["content"]))]
        if len(self.parts("pre_tokenizer")) != 1 or any(entry["rstrip"] or entry["single_word"] for entry in added):
            return False
        if splitters == ["BertPreTokenizer"]:
            return normalizers <= {"BertNormalizer"} and not spaced and not any(entry["normalized"] for entry in added)
        return splitters == ["ByteLevel"] and normalizers <= {"NFC"} and not "".join(spaced).strip()

    @functools.cached_property
    def _library(self) -> Any:
        content = self.content if self.library_splits_alike else self.content | {"pre_tokenizer": None}
        try:
            return _load(content, self.scored)
        except Exception as error:  # The library raises nothing narrower.
            raise damaged(self.source, error) from error

    def ids(self, texts: Sequence[str]) -> list[list[int]]:
        """The library's ids for each text, without the special tokens around it."""
        assert self.library_splits_alike
        return _encode(self._library, texts)

    def tokens(self) -> list[str]:
        """All tokens in the order of their ids, added ones included. An id that no token has gets ""."""
        ids = self._library.get_vocab()
        for entry in self.content["added_tokens"]:
            if ids.get(entry["content"]) != entry["id"]:
                raise cannot_reproduce(self.source, f"gives the added token {entry['content']!r} an id out of turn")
        return in_order_of_ids(ids)

    def normalize(self, texts: Sequence[str]) -> list[str]:
        """What the normaliser makes of each text."""
        library = _library_of_bytes(normalizer=self.content["normalizer"])
        return [bytes(ids).decode() for ids in _encode(library, texts)]

    def template(self, pad: int) -> Template:
        """Has the library frame a text and a pair, which must fit one template."""
        library = _library_of_bytes(post_processor=self.content["post_processor"])
        single, pair, other = library.encode_batch(["a", ("a", "a"), ("b", "b")])
        holes = [place for place, ids in enumerate(zip(pair.ids, other.ids, strict=True)) if ids[0] != ids[1]]
        if len(holes) == 2:
            first, second = holes
            before = pair.ids[:first]
            between = pair.ids[first + 1 : second]
            after = pair.ids[second + 1 :]
            types = [0] * second + [pair.type_ids[-1]] * (1 + len(after))
            if before and single.ids == [*before, ord("a"), *after] and pair.type_ids == types:
                return Template(tuple(before), tuple(between), tuple(after), pad, types[-1])
        raise cannot_reproduce(self.source, "does not frame texts and pairs alike, after a first special token")


def _load(content: Mapping[str, Any], scored: Sequence[tuple[str, float]] = ()) -> Any:
    library: Any = tokenizers.Tokenizer.from_str(json.dumps(content))
    if scored:
        library.model = tokenizers.models.Unigram(scored, content["model"]["unk_id"])
    return library.compile() if _LIBRARY_COMPILES else library


def _encode(library: Any, texts: Sequence[str]) -> list[list[int]]:
    encode = library.encode_batch if _LIBRARY_COMPILES else library.encode_batch_fast
    return [found.ids for found in encode(texts, add_special_tokens=False)]


def _library_of_bytes(**steps: Any) -> Any:
    """A tokenizer whose ids are a text's bytes, which shows what these steps do alone."""
    model = {"vocab": {token: byte for byte, token in enumerate(BYTE_TOKENS)}, "merges": []}
    splitter = {"type": "ByteLevel", "add_prefix_space": False}
    return _load(completed({"model": model, "pre_tokenizer": splitter, **steps}))


def parts_of(step: Mapping[str, Any] | None) -> list[Mapping[str, Any]]:
    """A normaliser, pre-tokenizer or post-processor as a list of parts, with its sequences laid out flat."""
    if not step or step["type"] != "Sequence":
        return [step] if step else []
    return [part for key in step.keys() - {"type"} for inner in step[key] for part in parts_of(inner)]


def completed(content: Mapping[str, Any]) -> dict[str, Any]:
    """The content with every default filled in, in today's spelling, and without truncation or padding."""
    model = {"type": _kind_of(content["model"]), **content["model"]}
    if model["type"] == "BPE":
        merges = [tuple(merge.split(" ") if isinstance(merge, str) else merge) for merge in model["merges"]]
        last_first = dict.fromkeys(reversed(merges))  # Of two alike, the later counts.
        model["merges"] = [list(merge) for merge in reversed(last_first)]
    return {
        "version": content.get("version", "1.0"),
        "truncation": None,
        "padding": None,
        "added_tokens": sorted(content.get("added_tokens", ()), key=lambda entry: entry["id"]),
        **{name: content.get(name) and _completed_step(content[name]) for name in _STEPS},
        "model": _completed_step(model),
    }


def _kind_of(model: Mapping[str, Any]) -> str:
    """The type of a model, which older files do not name."""
    if "merges" in model:
        return "BPE"
    if isinstance(model["vocab"], list):
        return "Unigram"
    return "WordPiece" if "continuing_subword_prefix" in model else "WordLevel"


def _completed_step(step: Mapping[str, Any]) -> dict[str, Any]:
    if step["type"] == "Sequence":
        return {key: value if key == "type" else list(map(_completed_step, value)) for key, value in step.items()}
    if step["type"] == "Metaspace":
        own = {key: value for key, value in step.items() if key not in ("add_prefix_space", "str_rep")}
        step = own if step.get("add_prefix_space", True) else own | {"prepend_scheme": "never"}
    return {"type": step["type"], **_DEFAULTS.get(step["type"], {}), **step}


def score_as_read(score: float) -> float:
    """A unigram's score as transformers reads it from the file: it rounds the digits, and then their quotient."""
    written = decimal.Decimal(repr(score))
    exponent = int(written.as_tuple().exponent)
    digits = float(written.scaleb(-exponent))
    scale = float(f"1e{abs(exponent)}")
    return digits / scale if exponent < 0 else digits * scale


def in_order_of_ids(ids: Mapping[str, int]) -> list[str]:
    """The token of each id, and "" for an id that none has."""
    by_id = {index: token for token, index in ids.items()}
    return [by_id.get(index, "") for index in range(max(by_id, default=0) + 1)]


def numbered(entries: Iterable[Mapping[str, Any]], ids: Mapping[str, int]) -> list[dict[str, Any]]:
    """Added tokens in the order of their ids. One without an id takes that of the model's token, or the next free."""
    found = [{**entry, "id": ids.get(entry["content"]) if entry["id"] is None else entry["id"]} for entry in entries]
    last = max([*ids.values(), *(entry["id"] or 0 for entry in found)], default=-1)
    for index, entry in enumerate([entry for entry in found if entry["id"] is None], last + 1):
        entry["id"] = index
    return sorted(found, key=lambda entry: entry["id"])
