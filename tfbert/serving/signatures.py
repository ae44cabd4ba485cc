"""A served model's signatures, and requests that exercise them."""

import functools
import random
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfbert.backends import Inference
from tfbert.modeling.encoder import TOKEN_INPUTS
from tfbert.serving.chunks import Tensors
from tfbert.serving.embedding import PROMPT_NAME, ROLES, EmbeddingByPromptName
from tfbert.serving.served import Served
from tfbert.serving.texts import Texts
from tfbert.text import Tokenizer, Vocabulary

DEFAULT = "serving_default"
_LONGEST_SAMPLE = 512
Signatures = Mapping[str, tf.types.experimental.ConcreteFunction]


class WarmUpRequest(NamedTuple):
    """The inputs for one call of a signature."""

    signature: str
    inputs: dict[str, np.ndarray]


def make_signatures(served: Served) -> Signatures:
    """Traces a SavedModel's signatures, by their names."""
    return {name: trace() for name, trace in signature_tracers(served).items()}


def signature_tracers(served: Served) -> dict[str, Callable[[], Any]]:
    """For each signature, a function that gives it, and traces it if that has not been done."""
    embedder = served.embedder()
    task = served.pipeline.task
    tracers: dict[str, Callable[[], Any]] = {
        "token_ids": lambda: _from_ids(functools.partial(served.pipeline.logits, served.model), served),
        "embed": lambda: _from_ids(lambda rows: {"embedding": embedder.pipeline.forward(embedder.model, rows)}, served),
    }
    tracers |= {name: functools.partial(_from_texts, own) for name, own in text_signatures(served).items()}
    if DEFAULT not in tracers:
        whole = task if task in tracers else "token_ids"
        tracers[DEFAULT] = lambda: _without(served.pipeline.extras, tracers[whole]())
    tracers = {name: functools.cache(tracers[name]) for name in [DEFAULT, *tracers]}
    return tracers


def text_signatures(served: Served) -> dict[str, Served]:
    """What each signature from strings serves. One with the name of the task also stands for the default one."""
    if not served.settings.tokenizer:
        return {}
    found = {"embed": served.embedder()}
    if served.modules and served.asks_for_prompt:
        found["embed"] = found["embed"]._replace(pipeline=EmbeddingByPromptName(served.modules))
    if served.modules and served.modules.has_roles:
        found |= {f"embed_{role}": served._replace(modules=served.modules.as_role(role)).embedder() for role in ROLES}
    return {served.pipeline.task if served.pipeline.extras else DEFAULT: served} | found


def _from_texts(served: Served) -> Any:
    """A signature from strings to the pipeline's answers."""
    return traced(lambda **strings: as_outputs(served, served.answer(*texts_in(served, strings))), text_inputs(served))


def text_inputs(served: Served) -> dict[str, tf.TensorSpec]:
    return {name: tf.TensorSpec([None], tf.string, name) for name in served.pipeline.inputs}


def texts_in(served: Served, strings: Tensors) -> list[Texts]:
    """A signature's `text_inputs`, as its pipeline takes them."""
    names = served.pipeline.inputs
    tokenizer = Tokenizer(served.vocabulary, portable=True)
    limits = dict.fromkeys(names, served.settings.max_characters) | {PROMPT_NAME: None}
    sizes = [tf.size(strings[name]) for name in names]
    alike = tf.debugging.assert_equal(sizes, sizes[0], f"{' and '.join(names)} must have equally many strings.")
    with tf.control_dependencies([alike]):
        return [Texts(tf.identity(strings[name]), tokenizer, limits[name]) for name in names]


def as_outputs(served: Served, answers: Tensors) -> Tensors:
    return {
        name: tf.cast(values, tf.float32) if values.dtype.is_floating else values
        for name, values in answers.items()
        if name not in ("rows", *served.pipeline.unserved)
    }


def _without(outputs: Collection[str], signature: Any) -> Any:
    if signature.structured_outputs.keys().isdisjoint(outputs):
        return signature

    def serve(**inputs: tf.Tensor) -> Tensors:
        return {name: values for name, values in signature(**inputs).items() if name not in outputs}

    return traced(serve, signature.structured_input_signature[1])


def _from_ids(function: Callable[[Tensors], Tensors], served: Served) -> Any:
    """A signature that checks token ids, and gives what `function` makes of them."""
    config = served.encoder.config
    template = served.vocabulary.template

    def serve(**rows: tf.Tensor) -> Tensors:
        ids, mask, types = (rows[name] for name in TOKEN_INPUTS)
        shape = tf.shape(ids)
        most = config.max_length
        # Without these, a GPU would look up zeros for a wrong id, and a wrong shape might be broadcast.
        rules = {
            "All inputs must have the same shape.": tf.stack([tf.shape(mask), tf.shape(types)]) == shape,
            f"A sequence must have 1 to {most} tokens.": (shape[1] > 0) & (shape[1] <= most),
            f"input_ids must be 0 to {config.vocab_size - 1}.": (ids >= 0) & (ids < config.vocab_size),
            f"token_type_ids must be 0 to {config.type_vocab_size - 1}.": (types >= 0)
            & (types < config.type_vocab_size),
        }
        checks = [tf.debugging.Assert(tf.reduce_all(held), [rule]) for rule, held in rules.items()]
        with tf.control_dependencies(checks):
            checked = {name: tf.identity(values) for name, values in rows.items()}
        if template.after[-1:] != template.before[:1]:
            checked["attention_mask"] *= _before_padding(checked["input_ids"], template.before[0])
        with Inference(skips_padding=False).attached_to(served.model):
            return function(checked)

    return traced(serve, {name: tf.TensorSpec([None, None], tf.int32, name) for name in TOKEN_INPUTS})


def _before_padding(ids: tf.Tensor, first_id: int) -> tf.Tensor:
    """1 up to a row's last token that is not `first_id`, and 0 after it.

    With `pad_variable_length_inputs` a server pads each input with its first value: the ids with [CLS], and the mask
    with 1.
    """
    is_own = (ids != first_id) | (tf.range(tf.shape(ids)[1]) == 0)
    return tf.minimum(tf.cumsum(tf.cast(is_own, tf.int32), 1, reverse=True), 1)


def traced(serve: Callable[..., Tensors], inputs: Mapping[str, tf.TensorSpec]) -> Any:
    return tf.function(serve, autograph=False).get_concrete_function(**inputs)


def input_names(signature: Any) -> list[str]:
    return list(signature.structured_input_signature[1])


def sample_requests(signatures: Signatures, vocabulary: Vocabulary, max_length: int) -> Iterator[WarmUpRequest]:
    """For each signature a short request, and a batch that has an empty text and one longer than a sequence.

    A server answers them all before it takes any other, so they stay short even where sequences may be long.
    """
    max_length = min(max_length, _LONGEST_SAMPLE)
    draw = random.Random(0)
    mask_token = vocabulary.tokens[vocabulary.mask_id]
    words = [token for token in vocabulary.spellings if token.isalpha()] or ["a"]

    def sample(name: str, length: int) -> str:
        if name == PROMPT_NAME:
            return draw.choice(ROLES)
        return " ".join([mask_token, *draw.choices(words, k=length)]) if length else ""

    for name, signature in signatures.items():
        names = input_names(signature)
        for lengths in ([8], [0, max_length // 3, max_length + 8]):
            if names[0] not in TOKEN_INPUTS:
                yield WarmUpRequest(name, {key: np.array([sample(key, n) for n in lengths], object) for key in names})
                continue
            kept = np.clip(lengths, 2, min(max_length, 64))  # A masked LM's logits are large.
            mask = (np.arange(kept.max()) < kept[:, None]).astype(np.int32)
            ids = np.array(draw.choices(range(len(vocabulary)), k=mask.size), np.int32).reshape(mask.shape)
            yield WarmUpRequest(name, dict(zip(TOKEN_INPUTS, (ids, mask, 0 * mask), strict=True)))
