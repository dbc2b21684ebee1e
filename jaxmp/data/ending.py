"""The token that closes a document or a sample."""

from typing import NamedTuple

import numpy as np


class Ending(NamedTuple):
    token: int
    is_single: bool = True
    """Whether it takes the place of the end tokens with which a text itself ends."""

    def trailing(self, tokens: np.ndarray) -> int:
        """Returns how many of the last `tokens` it takes the place of."""
        count = 0
        while self.is_single and count < len(tokens) and tokens[-1 - count] == self.token:
            count += 1
        return count

    def closed(self, tokens: np.ndarray) -> np.ndarray:
        return np.append(tokens[: len(tokens) - self.trailing(tokens)], self.token)
