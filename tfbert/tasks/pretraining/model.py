"""The encoder with the masked-LM and next-sentence heads."""

from typing import Any

import tensorflow as tf

from tfbert.modeling.architecture import EncoderConfig
from tfbert.modeling.families import family_of
from tfbert.modeling.layers import Dense
from tfbert.training import Losses, Objective
from tfbert.training.objective import Batch

_LABELS = {"mlm": ("masked_lm_ids", "masked_lm_weights"), "nsp": ("next_sentence_labels", "next_sentence_weights")}


class PretrainingModel(Objective):
    def __init__(self, config: EncoderConfig, nsp: bool = True, seed: int = 0, dtype: str = "float32") -> None:
        super().__init__(name="pretraining", dtype=dtype)
        self.terms = ("mlm", "nsp") if nsp else ("mlm",)
        family = family_of(config)
        layout = family.head("masked_lm")
        assert layout.layer
        self.encoder = family.encoder(config, seed, dtype)
        self.masked_lm = layout.layer(config, seed, dtype)
        if nsp:
            layout = family.head("next_sentence")
            self.pooler = layout.layer(config, seed, dtype) if layout.layer else tf.identity
            self.next_sentence = Dense(config.hidden_size, 2, config=config, name=layout.name, seed=seed, dtype=dtype)
        self._architecture = layout.architecture
        self.built = True

    def call(self, inputs: Batch, training: bool = False) -> dict[str, tf.Tensor]:
        """Float32 logits: "mlm" [rows, slots, vocabulary] at `masked_lm_positions` only, and "nsp" [rows, 2].

        For a packed batch, "mlm" has one row, of the `packed_slots`.
        """
        return {term: tf.cast(logits, tf.float32) for term, logits in self._logits(inputs, training).items()}

    def _logits(self, inputs: Batch, training: bool) -> dict[str, tf.Tensor]:
        """They stay in the model's precision, as they are the largest tensor of a step."""
        config = self.encoder.config
        logits = {}
        if config.type_vocab_size == 1:  # TFRecords have two segments even without next-sentence prediction.
            inputs = {name: values for name, values in inputs.items() if name != "token_type_ids"}
        shape = tf.shape(inputs["input_ids"])
        firsts = tf.range(shape[0])[:, None] * shape[1]
        wanted = masked = _in_slots(inputs, tf.cast(inputs["masked_lm_positions"], tf.int32) + firsts)
        if "nsp" in self.terms:
            firsts = tf.reshape(firsts, [tf.shape(masked)[0], -1])
            wanted = tf.concat([firsts, masked], 1)
        vectors = self.encoder.vectors(inputs, tf.reshape(wanted, [-1]), training)
        if "nsp" in self.terms:
            vectors = tf.reshape(vectors, [tf.shape(wanted)[0], -1, config.hidden_size])
            first, vectors = (
                tf.reshape(part, [-1, config.hidden_size])
                for part in tf.split(vectors, [tf.shape(firsts)[1], tf.shape(masked)[1]], axis=1)
            )
            logits["nsp"] = self.next_sentence(self.pooler(first))
        words = self.encoder.embeddings.words
        flat = self.backend.stage("masked LM", self.masked_lm, [self.masked_lm], vectors, words)
        return logits | {"mlm": tf.reshape(flat, [tf.shape(masked)[0], tf.shape(masked)[1], config.vocab_size])}

    def count_labels(self, batch: Batch) -> dict[str, tf.Tensor]:
        return {term: tf.math.count_nonzero(batch[_LABELS[term][1]]) for term in self.terms}

    def sum_losses(self, batch: Batch, training: bool) -> Losses:
        sums = {}
        hits_by_row = {}
        # Scoring calls the model as any user does, so that an 8-bit file can answer in its place.
        by_term = self._logits(batch, training) if training else self(batch, training=False)
        for term, logits in by_term.items():
            labels, weights = (
                _in_slots(batch, batch[name]) if term == "mlm" else batch[name] for name in _LABELS[term]
            )
            losses = self.backend.stage("cross-entropy", self.backend.cross_entropy, [], labels, logits)
            sums[term] = tf.reduce_sum(losses * weights)
            if not training:  # A second pass over the logits is not worth its time in every step.
                hits_by_row[term] = tf.where(tf.argmax(logits, -1, tf.int32) == labels, weights, 0.0)
        hits = {term: tf.reduce_sum(own) for term, own in hits_by_row.items()}
        return Losses(sums, hits, outputs=hits_by_row.get("mlm"))

    def head_config(self) -> dict[str, Any]:
        return {"architectures": [self._architecture]}


def _in_slots(batch: Batch, values: tf.Tensor) -> tf.Tensor:
    """Values [rows, slots] as they are, or in a packed batch those of the used slots, and then zeros, in one row."""
    if (slots := batch.get("packed_slots")) is None:
        return values
    return tf.gather(tf.pad(tf.reshape(values, [-1]), [[1, 0]]), slots + 1)[None]
