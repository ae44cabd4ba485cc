"""All that is asked of the `tokenizers` library: ids, which 0.23 and 1.x both give for a tokenizer.json of format 1.0.

1.x has no offsets, trainers or steps that run alone, and writes a format that transformers cannot read.
"""

import itertools
import json
from collections.abc import Mapping, Sequence
from typing import Any

import tokenizers

from tfbert.text.byte_tokens import BYTE_TOKENS
from tfbert.text.json_format import cannot_reproduce, completed, parts_of
from tfbert.text.template import Template

_IS_COMPILED = not tokenizers.__version__.startswith("0.")


class Library:
    """A tokenizer.json at work. A unigram model has exactly the `scored` tokens, where they are given.

    Attributes:
        can_split: Whether `ids` may be asked. 1.x refuses some pre-tokenizers, and gives BERT's more punctuation.
    """

    def __init__(self, content: Mapping[str, Any], scored: Sequence[tuple[str, float]] = ()) -> None:
        self.can_split = _splits_alike(content)
        loaded: Any = tokenizers.Tokenizer.from_str(
            json.dumps(content if self.can_split else {**content, "pre_tokenizer": None})
        )
        if scored:
            loaded.model = tokenizers.models.Unigram(scored, content["model"]["unk_id"])
        self._tokenizer = loaded.compile() if _IS_COMPILED else loaded

    def ids_by_token(self) -> dict[str, int]:
        return self._tokenizer.get_vocab()

    def ids(self, texts: Sequence[str]) -> list[list[int]]:
        """Without the special tokens around a text."""
        assert self.can_split
        encode = self._tokenizer.encode_batch if _IS_COMPILED else self._tokenizer.encode_batch_fast
        return [found.ids for found in encode(texts, add_special_tokens=False)]

    def framed(self, inputs: Sequence[str | tuple[str, str]]) -> list[Any]:
        """The `ids` and `type_ids` of each text or pair."""
        return self._tokenizer.encode_batch(inputs)


def _splits_alike(content: Mapping[str, Any]) -> bool:
    match content["model"]["type"], parts_of(content["pre_tokenizer"]):
        case ("BPE", [{"type": "ByteLevel"}]) | ("Unigram", [{"type": "Metaspace"}]):
            return True
        case "Unigram", [{"type": "WhitespaceSplit"}, {"type": "Metaspace", "prepend_scheme": "always"}]:
            return True
    return False


def _of_bytes(**steps: Any) -> Library:
    """A tokenizer whose ids are a text's bytes."""
    model = {"vocab": dict(zip(BYTE_TOKENS, itertools.count())), "merges": []}
    splitter = {"type": "ByteLevel", "add_prefix_space": False}
    return Library(completed({"model": model, "pre_tokenizer": splitter, **steps}))


def normalized(content: Mapping[str, Any], texts: Sequence[str]) -> list[str]:
    """What the normaliser of a tokenizer.json makes of each text."""
    return [bytes(ids).decode() for ids in _of_bytes(normalizer=content["normalizer"]).ids(texts)]


def template_of(content: Mapping[str, Any], pad: int, source: str) -> Template:
    """Has the library frame a text and a pair, which must fit one template."""
    framing = _of_bytes(post_processor=content["post_processor"])
    single, pair, other = framing.framed(["a", ("a", "a"), ("b", "b")])
    holes = [place for place, ids in enumerate(zip(pair.ids, other.ids, strict=True)) if ids[0] != ids[1]]
    if len(holes) == 2:
        first, second = holes
        before, between, after = pair.ids[:first], pair.ids[first + 1 : second], pair.ids[second + 1 :]
        types = [0] * second + [pair.type_ids[-1]] * (1 + len(after))
        if before and single.ids == [*before, ord("a"), *after] and pair.type_ids == types:
            return Template(tuple(before), tuple(between), tuple(after), pad, types[-1])
    raise cannot_reproduce(source, "does not frame texts and pairs alike, after a first special token")
