"""Entities in a sequence of tags, and their precision, recall and F1."""

import functools
import re
from collections.abc import Collection, Sequence, Set
from typing import NamedTuple

import numpy as np

CONTINUING = "IMEL"  # The places in an entity that may continue one.
OPEN = "BIM"  # The places after which it may go on.
_SPLIT = {"S": "BE", "U": "BL", "E": "IE", "L": "IL"}  # The first and last part of a word that ends an entity.


class Entity(NamedTuple):
    label: str
    first: int  # Its first word.
    last: int


@functools.lru_cache(4096)
def split_tag(tag: str) -> tuple[str, str]:
    """A word's place in its entity, as a letter, and the entity's label."""
    if tag in ("B", "I"):  # Data with one kind of entity may leave it unnamed.
        return tag, "ENTITY"
    match = re.fullmatch(r"([BIMESLU])[-_](.+)", tag)
    return (match[1], match[2]) if match else ("B", tag)


def find_entities(tags: Sequence[str]) -> list[Entity]:
    """Reads IOB1, IOB2, BIOES, BILOU and BMES as CoNLL's scorer does: an I- tag that continues nothing begins one.

    A tag without a prefix, such as a part of speech, begins an entity of that label.
    """
    entities: list[Entity] = []
    open_label = None
    for index, tag in enumerate(tags):
        if tag == "O" and open_label is None:
            continue
        place, label = split_tag(tag)
        if place in CONTINUING and label == open_label:
            entities[-1] = entities[-1]._replace(last=index)
        elif tag != "O":
            entities.append(Entity(label, index, index))
        open_label = label if place in OPEN and tag != "O" else None
    return entities


def to_iob2(tags: Sequence[str]) -> list[str]:
    """The same entities, each as one B- tag and then I- tags. Tags without a prefix stay as they are."""
    converted = list(tags)
    for label, first, last in find_entities(tags):
        if tags[first] != label:
            converted[first : last + 1] = [f"B{tags[first][1:]}"] + [f"I{tags[first][1:]}"] * (last - first)
    return converted


def holds_iob2(labels: Collection[str]) -> bool:
    """Whether a model with these labels could have been trained on IOB2."""
    has_beginnings = all(tag in labels for label in labels for tag in to_iob2([label]))
    return has_beginnings and all(split_tag(label)[1] == label or label[0] in "BI" for label in labels)


def tags_of_parts(tag: str, count: int) -> list[str]:
    """For a word that is split into so many parts, the tags that keep them in its entity."""
    if count == 1 or tag == "O":
        return [tag] * count
    place, label = split_tag(tag)
    suffix = f"-{tag}" if label == tag else tag[1:]
    ends = _SPLIT.get(place, "II")
    return [tag if place == "B" else ends[0] + suffix, *[f"I{suffix}"] * (count - 2), ends[1] + suffix]


def score_entities(found: Sequence[Set[object]], wanted: Sequence[Set[object]]) -> dict[str, float]:
    """Precision, recall and F1, from each text's sets of entities. One is right if its label and both its ends are."""
    right = sum(len(ours & theirs) for ours, theirs in zip(found, wanted, strict=True))
    predicted = sum(map(len, found))
    gold = sum(map(len, wanted))
    return {
        "precision": 100 * right / max(predicted, 1),
        "recall": 100 * right / max(gold, 1),
        "f1": 200 * right / max(predicted + gold, 1),
    }


def entity_f1_terms(found: Sequence[Set[object]], wanted: Sequence[Set[object]]) -> np.ndarray:
    """What each text adds to the numerator and to the denominator of F1, as [2, texts]."""
    pairs = zip(found, wanted, strict=True)
    return np.transpose([(2 * len(ours & theirs), len(ours) + len(theirs)) for ours, theirs in pairs])
