"""Which samples are held out, and in which order an epoch takes the others."""

import bisect
import functools
from collections.abc import Callable
from typing import Literal

import numpy as np

type Shuffle = Literal["computed", "table"]
"""With "table" the whole order is drawn and kept, as it was in runs of format 1."""

_ROUNDS = 12


class Split:
    """Holds out evenly spaced samples of `count`. Nothing here takes memory for each sample."""

    def __init__(self, count: int, val_fraction: float) -> None:
        self._count = count
        self.held_out = max(round(count * val_fraction), 1) if val_fraction else 0
        self.kept = count - self.held_out

    def validation_sample(self, place: int) -> int:
        return spaced(place, self.held_out, self._count)

    def training_sample(self, place: int) -> int:
        def kept_before(held: int) -> int:
            return self.validation_sample(held) - held

        return place + bisect.bisect(range(self.held_out), place, key=kept_before)


def spaced(place: int, chosen: int, total: int) -> int:
    """Number `place` of `chosen` different numbers below `total`, which are evenly spaced."""
    return (2 * place + 1) * total // (2 * chosen)


@functools.lru_cache(maxsize=2)
def permutation(
    count: int, seed: int, epoch: int, shuffle: Shuffle
) -> Callable[[np.ndarray], np.ndarray]:
    """Maps the numbers below `count` to themselves, one to one."""
    if shuffle == "table":
        return np.random.default_rng([seed, epoch]).permutation(count).__getitem__
    keys = np.random.SeedSequence([seed, epoch]).generate_state(_ROUNDS, np.uint64)
    half = max(-(-(count - 1).bit_length() // 2), 2)

    def permute(places: np.ndarray) -> np.ndarray:
        # A Feistel network permutes a power of 4. Results beyond the count go through it again.
        x = _feistel(places.astype(np.uint64), keys, half)
        while (outside := x >= count).any():
            x[outside] = _feistel(x[outside], keys, half)
        return x.astype(np.int64)

    return permute


def _feistel(x: np.ndarray, keys: np.ndarray, half: int) -> np.ndarray:
    mask = (1 << half) - 1
    left, right = x >> half, x & mask
    for key in keys:
        mixed = (right + key) * 0xBF58476D1CE4E5B9  # SplitMix64's multipliers.
        mixed = (mixed ^ (mixed >> 31)) * 0x94D049BB133111EB
        left, right = right, (left + (mixed >> 32)) & mask
    return left << half | right
