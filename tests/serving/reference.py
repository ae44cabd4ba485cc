"""From a record to its prediction in plain Python, one sequence at a time, as the docs describe it."""

import functools
import math
import statistics

import numpy as np
import tensorflow as tf
from scipy import special

from tests.support import VOCABULARY
from tfbert.scoring.entities import find_entities
from tfbert.text import Tokenizer

TOKENIZER = Tokenizer(VOCABULARY)


def predict(served, record):
    return {"classify": classify, "tag": tag, "qa": answer}[served.pipeline.task](served, **record)


def tokens(text):
    return [part.to_list()[0] for part in TOKENIZER([text])]


@functools.cache
def graph_of(model):
    row = tf.TensorSpec([1, None], tf.int32)
    return tf.function(lambda ids, types: model({"input_ids": ids, "token_type_ids": types}), [row, row], False)


def logits(served, first, second=None):
    ids = [VOCABULARY.cls_id, *first, VOCABULARY.sep_id, *([] if second is None else [*second, VOCABULARY.sep_id])]
    types = [int(place > len(first) + 1) for place in range(len(ids))]
    return graph_of(served.model)([ids], [types]).numpy()[0].astype(float)


def windows(length, room):
    """They overlap by half."""
    start = 0
    while start + room < length:
        yield start, start + room
        start += room - room // 2
    yield start, length


def classify(served, text, text_pair=None):
    first, second = tokens(text)[0], [] if text_pair is None else tokens(text_pair)[0]
    room = served.max_length - (2 if text_pair is None else 3)
    cut = {"truncated": len(first) + len(second) > room}
    while len(first) + len(second) > room:
        (first if len(first) > len(second) else second).pop()
    if len(first) == len(second) + 1 and len(tokens(text)[0]) <= len(tokens(text_pair or "")[0]) and second:
        first, second = first[:-1], tokens(text_pair)[0][: len(second) + 1]  # The longer text gets the odd token.
    found, labels = logits(served, first, None if text_pair is None else second), served.pipeline.details["labels"]
    if len(labels) == 1:
        return {"value": found[0]} | cut
    probabilities = dict(zip(labels, special.softmax(found).tolist(), strict=True))
    return {"label": labels[found.argmax()], "score": max(probabilities.values()), "probabilities": probabilities} | cut


def tag(served, text):
    ids, starts, ends = tokens(text)
    room, probabilities = served.max_length - 2, {}
    for start, end in windows(len(ids), room):  # A later window takes over in the middle of the overlap.
        found = special.softmax(logits(served, ids[start:end])[1:-1], axis=1)
        probabilities |= dict(list(enumerate(found, start))[room // 4 if start else 0 :])
    firsts = [place for place, token in enumerate(ids) if not VOCABULARY.tokens[token].startswith("##")]
    tags, entities = [served.pipeline.details["labels"][probabilities[place].argmax()] for place in firsts], []
    for label, first, last in find_entities(tags):
        start, end = starts[firsts[first]], ends[[*firsts, len(ids)][last + 1] - 1]
        score = statistics.fmean(probabilities[place].max() for place in firsts[first : last + 1])
        entities.append({"label": label, "start": start, "end": end, "text": text[start:end], "score": score})
    return {"entities": entities, "truncated": False}


def answer(served, question, context, n_best=3):
    asked, (ids, starts, ends) = tokens(question)[0][: (served.max_length - 3) // 2], tokens(context)
    spans, no_answer = {}, math.inf
    for start, end in windows(len(ids), served.max_length - 3 - len(asked)):
        found = logits(served, asked, ids[start:end])
        none, *logs = special.log_softmax(np.concatenate([found[:1], found[len(asked) + 2 : -1]]), axis=0)
        no_answer = min(no_answer, none.sum())
        for first in range(start, end):
            for last in range(first, min(first + 30, end)):
                span, score = (starts[first], ends[last]), logs[first - start][0] + logs[last - start][1]
                spans[span] = max(score, spans.get(span, score))

    def show(span, score):
        return {"answer": context[span[0] : span[1]], "score": math.exp(score), "start": span[0], "end": span[1]}

    best = sorted(spans.items(), key=lambda entry: -entry[1])[:n_best]
    answers = best and no_answer - best[0][1] <= served.pipeline.details["no_answer_threshold"]
    more = {"n_best": [show(*entry) for entry in best], "truncated": asked != tokens(question)[0]}
    return (show(*best[0]) if answers else show((0, 0), no_answer)) | more
