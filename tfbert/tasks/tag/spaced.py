"""The training data of a run that began before taggers read texts as written. It must go on with the same rows.

Its spans are widened to whole words, and its words have spaces between them.
"""

from collections.abc import Iterable, Iterator, Sequence

from tfbert.formats.conll import TaggedSentence
from tfbert.items.spans import Span, SpannedText, without_overlaps
from tfbert.items.tagged import Tagged
from tfbert.scoring.entities import tags_of_parts
from tfbert.streams import in_groups
from tfbert.tasks.tag.texts import TaggedText, as_text, is_within_word, words_around
from tfbert.text import Tokenizer, Vocabulary, as_tensor


def as_sentences(items: Iterable[Tagged], vocabulary: Vocabulary, label_word_parts: bool) -> Iterator[TaggedSentence]:
    """The sentences from which such a run has collected its labels."""
    sentences = map(as_sentence, items)
    return _with_word_parts(sentences, vocabulary) if label_word_parts else sentences


def as_texts(items: Sequence[Tagged], tokenizer: Tokenizer, label_word_parts: bool) -> list[TaggedText]:
    """The texts on which such a run trains."""
    sentences = [as_sentence(item) for item in items]
    if not label_word_parts:
        sentences = _with_unknown_for_empty(sentences, tokenizer)
    return [as_text(sentence, " ".join) for sentence in sentences]


def as_sentence(item: Tagged) -> TaggedSentence:
    if not isinstance(item, SpannedText):
        return TaggedSentence(item.lines, item.words, item.tags)
    words = words_around(item, without_overlaps({_widened(item.text, span) for span in as_text(item).entities}))
    spelt = [item.text[word.start : word.end] for word in words]
    return TaggedSentence([item.line] * len(words), spelt, [word.tag for word in words])


def _widened(text: str, span: Span) -> Span:
    start, end, label = span
    while is_within_word(text, start):
        start -= 1
    while is_within_word(text, end):
        end += 1
    return Span(start, end, label)


def _with_word_parts(sentences: Iterable[TaggedSentence], vocabulary: Vocabulary) -> Iterator[TaggedSentence]:
    """The sentences, and then the parts of each tagged word that is split, as a sentence of their own."""
    for group in in_groups(sentences, 512):
        yield from group
        tagged = [found for sentence in group for found in zip(*sentence, strict=True) if found[2] != "O"]
        words = as_tensor(" " * vocabulary.keeps_spaces + word for _, word, _ in tagged)
        all_beginnings = Tokenizer(vocabulary).tokenize_with_spans(words, signs_apart=True).begins_word.to_list()
        for (line, word, tag), beginnings in zip(tagged, all_beginnings, strict=True):
            parts = max(sum(beginnings), 1)
            if added := [part for part in tags_of_parts(tag, parts) if part != tag]:
                yield TaggedSentence([line] * len(added), [word] * len(added), added)


def _with_unknown_for_empty(sentences: Sequence[TaggedSentence], tokenizer: Tokenizer) -> list[TaggedSentence]:
    """A word that has no tokens becomes the unknown one."""
    unknown = tokenizer.vocabulary.tokens[tokenizer.vocabulary.unk_id]
    ids = iter(tokenizer.ids(word for sentence in sentences for word in sentence.words))
    return [found._replace(words=[word if next(ids) else unknown for word in found.words]) for found in sentences]
