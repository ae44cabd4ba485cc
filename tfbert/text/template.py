"""Where a tokenizer's special tokens stand around a text or a pair."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np


class Template(NamedTuple):
    """A text is `before`, its ids, `after`. A pair has `between` and the second text's ids in front of `after`.

    A head reads a whole sequence at its first token, so `before` is not empty. Lengths are numbers, arrays or tensors.
    """

    before: tuple[int, ...]
    between: tuple[int, ...]
    after: tuple[int, ...]
    pad: int
    second_type: int = 1  # The token type of a second text. 0 for a model without types.

    def added(self, pair: Any = False) -> Any:
        """The number of special tokens."""
        return len(self.before) + pair * len(self.between) + len(self.after)

    def room(self, max_length: int, pair: Any = False) -> Any:
        """The tokens that are left for text."""
        return max_length - self.added(pair)

    @property
    def first_start(self) -> int:
        return len(self.before)

    def second_start(self, first: Any) -> Any:
        """After a first text of so many tokens."""
        return self.first_start + first + len(self.between)

    def frame(self, ids: Any, place: Any, first: Any, second: Any, where: Callable[..., Any] = np.where) -> Any:
        """The model's inputs, each [rows, length]. `where` is NumPy's or TensorFlow's.

        Args:
            ids: [rows, length], with the texts' ids from `first_start` and `second_start` on.
            place: [length], counting from 0.
            first, second: [rows, 1]: the texts' lengths; -1 where there is no second text.
        """
        first_end = self.first_start + first
        end = where(second < 0, first_end, self.second_start(first) + second)
        for start, specials in ((0, self.before), (first_end, self.between), (end, self.after)):
            for offset, special in enumerate(specials):
                ids = where(place == start + offset, special, ids)
        real = place < end + len(self.after)
        in_second = real & (second >= 0) & (place >= self.second_start(first))
        return {
            "input_ids": where(real, ids, self.pad),
            "attention_mask": where(real, 1, 0),
            "token_type_ids": where(in_second, self.second_type, 0),
        }
