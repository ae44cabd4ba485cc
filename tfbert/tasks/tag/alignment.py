"""Between the data's words, which carry the tags, and the tokenizer's, which the model reads.

A sentence is read as its words with spaces between. Where the tokenizer splits one of them, as it does `Anna-Lena`,
its words are that word's parts. A row's `word_number` says to which of the data's words a part belongs.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tfbert.readers.conll import TaggedSentence
from tfbert.scoring.entities import find_entities, tags_of_parts
from tfbert.streams import in_groups
from tfbert.tasks.finetuning.labels import Labels
from tfbert.tasks.finetuning.rows import Counts, Row
from tfbert.text.loading import tokenizer_for
from tfbert.text.protocols import AnyTokenizer, AnyVocabulary
from tfbert.text.words import as_tensor


def with_word_parts(sentences: Iterator[TaggedSentence], vocabulary: AnyVocabulary) -> Iterator[TaggedSentence]:
    """The sentences, and then the parts of each tagged word that is split, as a sentence of their own."""
    for group in in_groups(sentences, 512):
        yield from group
        tagged = [found for sentence in group for found in zip(*sentence, strict=True) if found[2] != "O"]
        words = as_tensor(" " * vocabulary.keeps_spaces + word for _, word, _ in tagged)
        all_beginnings = tokenizer_for(vocabulary).tokenize_with_spans(words, signs_apart=True).begins_word.to_list()
        for (line, word, tag), beginnings in zip(tagged, all_beginnings, strict=True):
            parts = max(sum(beginnings), 1)
            if added := [part for part in tags_of_parts(tag, parts) if part != tag]:
                yield TaggedSentence([line] * len(added), [word] * len(added), added)


def with_unknown_for_empty(sentences: Sequence[TaggedSentence], tokenizer: AnyTokenizer) -> list[TaggedSentence]:
    """A word that has no tokens becomes the unknown one."""
    unknown = tokenizer.vocabulary.tokens[tokenizer.vocabulary.unk_id]
    ids = iter(tokenizer.ids(word for sentence in sentences for word in sentence.words))
    return [found._replace(words=[word if next(ids) else unknown for word in found.words]) for found in sentences]


def add_labels(sentence: TaggedSentence, rows: Sequence[Row], labels: Labels, word_parts: bool, counts: Counts) -> None:
    """Gives the rows `word_number`, `tags` and `is_read`, which marks the tokens that have a tag."""
    word_limits = np.cumsum([len(word) + 1 for word in sentence.words])
    for row in rows:
        row["word_number"] = np.searchsorted(word_limits, row["word_starts"], side="right")
    parts, ids = np.bincount(_at_parts(rows, "word_number"), minlength=len(sentence.words)).tolist(), []
    counts["words with nothing to tokenize"] += parts.count(0)
    for tag, line, count in zip(sentence.tags, sentence.lines, parts, strict=True):
        if word_parts and count > 1:  # Held-out data may split a kind of word that training never did.
            ids += [labels.ids.get(part, -1) for part in tags_of_parts(labels.names[labels.id(tag, line)], count)]
        else:
            ids += [labels.id(tag, line), *[-1] * count][:count]
    for row in rows:
        read, tags = row["word_ends"] > 0, np.full(len(row["input_ids"]), -1)
        tags[read], ids = ids[: read.sum()], ids[read.sum() :]
        row |= {"tags": np.maximum(tags, 0), "is_read": tags >= 0}


def gold_spans(sentence: TaggedSentence, rows: Sequence[Row]) -> set[tuple[Any, ...]]:
    """Each entity's label and characters, as a perfect model would serve it. One without tokens cannot be found."""
    numbers, starts, ends = (_at_parts(rows, name) for name in ("word_number", "word_starts", "word_ends"))
    spans: set[tuple[Any, ...]] = set()
    for entity in find_entities(sentence.tags):
        first, after = np.searchsorted(numbers, [entity.first, entity.last + 1])
        spans.add((entity.label, starts[first], ends[after - 1]) if first < after else (entity,))
    return spans


def hits(sentence: TaggedSentence, rows: Sequence[Row], names: Sequence[str]) -> Iterator[bool]:
    """For each of the data's words, whether its first part got its tag."""
    numbers, firsts, parts = np.unique(_at_parts(rows, "word_number"), return_index=True, return_counts=True)
    found = dict(zip(numbers, zip(_at_parts(rows, "tag")[firsts], parts, strict=True), strict=True))
    for number, tag in enumerate(sentence.tags):
        predicted, count = found.get(number, (None, 0))
        yield tag == "O" if predicted is None else names[predicted] in (tag, tags_of_parts(tag, count)[0])


def _at_parts(rows: Sequence[Row], name: str) -> np.ndarray:
    return np.concatenate([row[name][row["word_ends"] > 0] for row in rows])
