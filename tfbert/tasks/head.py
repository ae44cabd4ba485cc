"""A task's head: what config.json says of it, and the model that puts it on an encoder."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

import tensorflow as tf

from tfbert.modeling.architecture import EncoderConfig
from tfbert.modeling.dropout import dropout, fold
from tfbert.modeling.families import family_of
from tfbert.modeling.layers import Dense, pool
from tfbert.training import Objective
from tfbert.training.objective import Batch

_TRANSFORMERS_OWN = ("architectures", "problem_type")  # Fields that transformers reads, under these very names.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Head:
    """What a model must remember of its head and of the data that trained it. A task's subclass adds its own fields.

    In config.json a field `x` is `tfbert_x`, and one that is None is left out. So all must be values of JSON.
    """

    # Fields that change no prepared row, and so are no part of a store's fingerprint.
    of_training: ClassVar[tuple[str, ...]] = ("task", "known_labels")

    task: str | None = None
    architectures: Sequence[str] | None = None  # The model's class in transformers.
    labels: tuple[str, ...] = ()  # Stored as `id2label` and `label2id`.
    known_labels: Sequence[int] | None = None  # The numbers of those whose weights came from the starting model.
    max_length: int | None = None
    settings: Mapping[str, Any] | None = None  # Those of the task's settings with which the model is to be used.

    @classmethod
    def from_config(cls, content: Mapping[str, Any]) -> Self:
        names = content.get("id2label", {})
        stored = {name: content[key] for name, key in cls._keys().items() if key in content}
        return cls(labels=tuple(str(names.get(str(number))) for number in range(len(names))), **stored)

    def to_config(self) -> dict[str, Any]:
        content = {key: getattr(self, name) for name, key in self._keys().items() if getattr(self, name) is not None}
        if self.labels:
            content["id2label"] = {str(number): name for number, name in enumerate(self.labels)}
            content["label2id"] = {name: number for number, name in enumerate(self.labels)}
        return content

    @classmethod
    def _keys(cls) -> dict[str, str]:
        """Each field's key in config.json."""
        names = (field.name for field in dataclasses.fields(cls) if field.name != "labels")
        return {name: name if name in _TRANSFORMERS_OWN else f"tfbert_{name}" for name in names}

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def with_labels(self, labels: Sequence[str]) -> Self:
        return self.replace(labels=tuple(labels))

    def continues(self, before: Self) -> bool:
        """Whether training can go on from all the weights of that head."""
        return self.labels == before.labels


class HeadModel(Objective):
    """An encoder with one linear head. A subclass's `call` gives float32 logits, which `sum_losses` passes on.

    Args:
        config, seed, dtype: As for the encoder.
        head_name: The head's name in the weights' file.
        outputs: The number of logits for each vector that the head reads.
        description: What config.json is to say of the head.
        kind: Names one of the family's heads, which may have a layer before the last, and a dropout rate of its own.
    """

    def __init__(
        self,
        config: EncoderConfig,
        seed: int,
        dtype: str,
        head_name: str,
        outputs: int,
        description: Head,
        kind: str | None = None,
    ) -> None:
        super().__init__(name="finetuning", dtype=dtype)
        family = family_of(config)
        layout = family.head(kind) if kind else None
        self.description = description
        self.encoder = family.encoder(config, seed, dtype)
        self.head = Dense(
            config.hidden_size, outputs, True, config.head_range, config=config, name=head_name, seed=seed, dtype=dtype
        )
        self._before_head = layout.layer(config, seed, dtype) if layout and layout.layer else None
        self._drops_twice = bool(layout and layout.drops_input)
        self._rate = config.head_dropout(kind or "token")
        self.built = True

    def head_config(self) -> dict[str, Any]:
        return self.description.to_config()

    def project(self, vectors: tf.Tensor, inputs: Batch, with_dropout: bool) -> tf.Tensor:
        """From the encoder's vectors [rows, n, hidden] to logits [rows, n, outputs]."""
        shape = tf.shape(vectors)
        logits = self.head(self.head_inputs(vectors, inputs, with_dropout))
        return tf.reshape(tf.cast(logits, tf.float32), [shape[0], shape[1], self.head.weight.shape[0]])

    def vectors(self, inputs: Batch, training: bool = False) -> tf.Tensor:
        """What the last layer reads of a whole sequence, [rows, hidden]."""
        if self.encoder.config.classifier_pooling == "mean":
            mask = inputs.get("attention_mask", tf.ones_like(inputs["input_ids"]))
            pooled = pool(self.encoder(inputs, training=training), mask, "mean")[:, None]
        else:
            pooled = self.encoder(inputs, positions=tf.zeros_like(inputs["input_ids"][:, :1]), training=training)
        return self.head_inputs(pooled, inputs, training)

    def head_inputs(self, vectors: tf.Tensor, inputs: Batch, with_dropout: bool) -> tf.Tensor:
        """What the last layer reads of them, [rows x n, hidden]."""
        shape = tf.shape(vectors)
        x = tf.cast(tf.reshape(vectors, [-1, self.encoder.config.hidden_size]), self.compute_dtype)
        keys = None
        if with_dropout and self._rate:
            keys = tf.reshape(fold(self.encoder.row_keys(inputs)[:, None], tf.range(shape[1])), [-1])
        if self._before_head is not None:
            if self._drops_twice:
                x = dropout(x, keys, self._before_head.name, self._rate)
            x = self._before_head(x)
        return dropout(x, keys, self.head.name, self._rate)
