"""The encoder with the masked-LM and next-sentence heads."""

from typing import Any

import tensorflow as tf

from tfbert.modeling import BertConfig, BertEncoder, MaskedLMHead, Pooler
from tfbert.modeling.layers import Dense
from tfbert.training import Losses, Objective
from tfbert.training.objective import Batch

_LABELS = {"mlm": ("masked_lm_ids", "masked_lm_weights"), "nsp": ("next_sentence_labels", "next_sentence_weights")}


class PretrainingModel(Objective):
    """transformers' BertForPreTraining, or without `nsp` its BertForMaskedLM."""

    def __init__(self, config: BertConfig, nsp: bool = True, seed: int = 0, dtype: str = "float32") -> None:
        super().__init__(name="pretraining", dtype=dtype)
        self.terms = ("mlm", "nsp") if nsp else ("mlm",)
        self.encoder = BertEncoder(config, seed, dtype)
        self.masked_lm = MaskedLMHead(config, seed, dtype)
        if nsp:
            self.pooler = Pooler(config, seed, dtype)
            self.next_sentence = Dense(
                config.hidden_size, 2, config=config, name="cls.seq_relationship", seed=seed, dtype=dtype
            )
        self.built = True

    def call(self, inputs: Batch, training: bool = False) -> dict[str, tf.Tensor]:
        """Float32 logits: "mlm" [rows, slots, vocabulary] at `masked_lm_positions` only, and "nsp" [rows, 2]."""
        positions = inputs["masked_lm_positions"]
        config, logits = self.encoder.config, {}
        if config.type_vocab_size == 1:  # TFRecords have two segments even without next-sentence prediction.
            inputs = {name: values for name, values in inputs.items() if name != "token_type_ids"}
        if "nsp" in self.terms:
            vectors = self.encoder(inputs, positions=tf.pad(positions, [[0, 0], [1, 0]]), training=training)
            logits["nsp"] = tf.cast(self.next_sentence(self.pooler(vectors[:, 0])), tf.float32)
            vectors = vectors[:, 1:]
        else:
            vectors = self.encoder(inputs, positions=positions, training=training)
        flat = self.masked_lm(tf.reshape(vectors, [-1, config.hidden_size]), self.encoder.embeddings.words.value)
        return logits | {"mlm": tf.reshape(flat, [tf.shape(positions)[0], tf.shape(positions)[1], config.vocab_size])}

    def count_labels(self, batch: Batch) -> dict[str, tf.Tensor]:
        return {term: tf.math.count_nonzero(batch[_LABELS[term][1]]) for term in self.terms}

    def sum_losses(self, batch: Batch, training: bool) -> Losses:
        sums, hits = {}, {}
        for term, logits in self(batch, training=training).items():
            labels, weights = (batch[name] for name in _LABELS[term])
            sums[term] = tf.reduce_sum(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits) * weights)
            if not training:  # A second pass over the logits is not worth its time in every step.
                hits[term] = tf.reduce_sum(tf.where(tf.argmax(logits, -1, tf.int32) == labels, weights, 0.0))
        return Losses(sums, hits)

    def head_config(self) -> dict[str, Any]:
        return {"architectures": ["BertForPreTraining" if "nsp" in self.terms else "BertForMaskedLM"]}
