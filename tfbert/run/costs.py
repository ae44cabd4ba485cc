"""Estimates of a step's time and memory.

Those of time go by the whole run and by constants for a small CPU, so that a resumed run chooses alike.
"""

import math
from typing import NamedTuple, Self

import numpy as np

from tfbert import resources
from tfbert.config import BatchSettings
from tfbert.data import Buckets
from tfbert.data.examples import Examples, Features
from tfbert.data.layout import Division, PackedLayout
from tfbert.modeling.architecture import EncoderConfig
from tfbert.modeling.segments import LONG, WIDE

_SHAPE_FLOPS = 4e11  # What a CPU could compute in the time that it takes to compile one shape.
_BFLOAT16_FACTOR = 3  # So many times as many, on the newer processors that train in bfloat16.
_XLA_GAIN = 0.4  # The share of a step's time that compiling saves, for a model so small that the choice is open.
_FEWEST_SHAPES = 3
_LAYERS_A_SHAPE = 4  # Without XLA every layer is traced and optimized, and so many take as long as compiling a shape.
_ATTENTION_SLOWNESS = 2  # Its small products and its softmax take so many times as long for a FLOP.
_ROUNDING = 1.2  # Attention within a sequence pads it to one of a few widths.
_CLEAR_GAIN = 0.98
_COPIES_OF_WEIGHTS = 6  # Themselves, two moments, a micro-batch's gradient, their sum, and that on its way to others.
_LARGEST_TRIAL = 256  # Sequences. Larger batches pack better still.


class Costs(NamedTuple):
    config: EncoderConfig
    mask_prob: float = 0.0
    shape_flops: float = _SHAPE_FLOPS

    @property
    def of_token(self) -> float:
        """The FLOPs of one token, forward and backward, without attention."""
        config = self.config
        layer = config.hidden_size * (4 * config.hidden_size + 2 * config.intermediate_size)
        return 6 * (config.num_hidden_layers * layer + self.mask_prob * config.vocab_size * config.hidden_size)

    @property
    def of_score(self) -> float:
        """The FLOPs of one attention score, weighted by how much longer they take."""
        return 12 * _ATTENTION_SLOWNESS * self.config.num_hidden_layers * self.config.hidden_size

    def in_bfloat16(self) -> Self:
        return self._replace(shape_flops=_BFLOAT16_FACTOR * _SHAPE_FLOPS)

    def xla_pays(self, buckets: Buckets, steps: int) -> bool:
        """Whether the run is long enough to win back the time of compiling a few shapes."""
        tokens = sum(buckets.tokens) * steps / buckets.steps_per_epoch
        shapes = _FEWEST_SHAPES - self.config.num_hidden_layers // _LAYERS_A_SHAPE
        return _XLA_GAIN * tokens * self.of_token > shapes * self.shape_flops

    def shape_price(self, steps: int) -> float:
        """By how many positions a further shape must cut the mean padding of a rank's step, to earn its compiling."""
        return self.shape_flops / self.of_token / steps

    def packing_pays(self, examples: Examples, buckets: Buckets, steps: int) -> bool:
        """Whether packing is clearly faster than these buckets. It depends on no worker, accumulation or device."""
        width = buckets.keys[-1]
        histogram = examples.histogram
        if width > LONG or not self.xla_pays(buckets, steps):
            return False
        keys = np.array(buckets.keys, float)
        rows = np.multiply(buckets.steps, buckets.batch_sizes)
        padded = rows @ (keys * self.of_token + keys**2 * self.of_score)
        trial = BatchSettings(batching="pack", total_batch_size=min(buckets.batch_sizes[0], _LARGEST_TRIAL))
        whole = Division(ranks=1, accumulate=1, budget=0, shape_price=0)
        padding = PackedLayout(examples, Buckets.for_lengths(histogram, trial, width), whole).padding_fraction()
        positions = sum(buckets.tokens) / (1 - padding)
        lengths = np.arange(len(histogram), dtype=float)
        scores = positions * width if width <= WIDE else _ROUNDING * (histogram @ np.maximum(lengths, 64) ** 2)
        return bool(positions * self.of_token + scores * self.of_score < _CLEAR_GAIN * padded)

    def plainly_fits(self, blank: Features, parameters: int, ranks_on_host: int) -> bool:
        """Whether a step in stages on such a share needs less than half of this rank's part of the free memory."""
        config = self.config
        rows, length = blank["input_ids"].shape[1:]
        positions = blank["packed_tokens"].shape[1] if "packed_tokens" in blank else rows * length
        slots = blank.get("packed_slots", blank.get("masked_lm_positions", np.zeros((1, 0))))
        logits = math.prod(slots.shape[1:]) * config.vocab_size
        activations = positions * self._activations(length)
        floats = activations + 3 * logits + 4 * parameters  # With their gradients, and the optimizer's moments.
        return 4 * floats * ranks_on_host < resources.free_memory() / 2

    def positions_within(self, memory: int, length: int) -> int:
        """The positions of a micro-batch that leave a GPU of so many bytes a quarter to spare, as a power of two."""
        return 2 ** int(math.log2(max(self.most_positions(0.75 * memory, length), length)))

    def most_positions(self, memory: float, length: int) -> float:
        """The positions of the largest micro-batch with which a step fits in so many bytes."""
        config = self.config
        layer = config.hidden_size * (4 * config.hidden_size + 3 * config.intermediate_size)  # If it is gated.
        parameters = config.num_hidden_layers * layer + config.vocab_size * config.hidden_size
        floats = memory / 4 - _COPIES_OF_WEIGHTS * parameters
        return floats / (self._activations(length) + 3 * self.mask_prob * config.vocab_size)

    def _activations(self, length: int) -> int:
        """The floats that a position keeps for the backward pass, which also needs a few layers' room to work in."""
        config = self.config
        layer = 8 * config.hidden_size + 2 * config.intermediate_size + config.num_attention_heads * min(length, LONG)
        return (config.num_hidden_layers + 4) * layer
