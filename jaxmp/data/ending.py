"""Appends the end token to a document or a sample."""

from typing import NamedTuple

import numpy as np


class Ending(NamedTuple):
    """Holds an end token. If `is_single`, it replaces those with which a text already ends."""

    token: int
    is_single: bool = True

    def trailing(self, tokens: np.ndarray) -> int:
        """Returns how many of the last `tokens` the end token replaces."""
        count = 0
        while self.is_single and count < len(tokens) and tokens[-1 - count] == self.token:
            count += 1
        return count

    def append_to(self, tokens: np.ndarray) -> np.ndarray:
        return np.concatenate([tokens[: len(tokens) - self.trailing(tokens)], [self.token]])
