"""A served model's signatures, and requests that exercise them."""

import functools
import random
from collections.abc import Callable, Iterator, Mapping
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

_LONGEST_SAMPLE = 512
Signatures = Mapping[str, tf.types.experimental.ConcreteFunction]


class WarmUpRequest(NamedTuple):
    """The inputs for one call of a signature."""

    signature: str
    inputs: dict[str, np.ndarray]


def make_signatures(served: Served) -> Signatures:
    """Traces a SavedModel's signatures, by their names."""
    token_ids = _from_ids(functools.partial(served.pipeline.logits, served.model), served)
    embedder = served.embedder()
    if served.modules and served.asks_for_prompt:
        embed = _from_texts(embedder._replace(pipeline=EmbeddingByPromptName(served.modules)))
    elif served.settings.tokenizer:
        embed = _from_texts(embedder)
    else:
        embed = _from_ids(lambda rows: {"embedding": embedder.pipeline.forward(embedder.model, rows)}, served)
    if served.pipeline.task == embedder.pipeline.task:
        default = embed
    else:
        default = _from_texts(served) if served.settings.tokenizer else token_ids
    signatures = {"serving_default": default, "token_ids": token_ids, "embed": embed}
    if served.settings.tokenizer and served.modules and served.modules.has_roles:
        for role in ROLES:
            signatures[f"embed_{role}"] = _from_texts(served._replace(modules=served.modules.as_role(role)).embedder())
    return signatures


def _from_texts(served: Served) -> Any:
    """A signature from strings to the pipeline's answers."""
    names = served.pipeline.inputs
    tokenizer = Tokenizer(served.vocabulary, portable=True)
    limits = dict.fromkeys(names, served.settings.max_characters) | {PROMPT_NAME: None}

    def serve(**strings: tf.Tensor) -> Tensors:
        sizes = [tf.size(strings[name]) for name in names]
        alike = tf.debugging.assert_equal(sizes, sizes[0], f"{' and '.join(names)} must have equally many strings.")
        with tf.control_dependencies([alike]):
            texts = [Texts(tf.identity(strings[name]), tokenizer, limits[name]) for name in names]
        return {
            name: tf.cast(values, tf.float32) if values.dtype.is_floating else values
            for name, values in served.answer(*texts).items()
            if name not in ("rows", *served.pipeline.unserved)
        }

    return _traced(serve, {name: tf.TensorSpec([None], tf.string, name) for name in names})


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

    return _traced(serve, {name: tf.TensorSpec([None, None], tf.int32, name) for name in TOKEN_INPUTS})


def _before_padding(ids: tf.Tensor, first_id: int) -> tf.Tensor:
    """1 up to a row's last token that is not `first_id`, and 0 after it.

    With `pad_variable_length_inputs` a server pads each input with its first value: the ids with [CLS], and the mask
    with 1.
    """
    is_own = (ids != first_id) | (tf.range(tf.shape(ids)[1]) == 0)
    return tf.minimum(tf.cumsum(tf.cast(is_own, tf.int32), 1, reverse=True), 1)


def _traced(serve: Callable[..., Tensors], inputs: Mapping[str, tf.TensorSpec]) -> Any:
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
