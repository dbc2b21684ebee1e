"""Computes which samples are held out, and the order in which an epoch takes the others.

Megatron shuffles an array of all sample numbers and caches it on disk. Here the n-th sample of an
epoch is a pure function of the seed, the epoch and n. So a run resumes from its step number alone,
on any mesh, and the order takes no memory however large the corpus is.

The shuffle is a Feistel network, as in a block cipher: whatever its keys, it maps the numbers below
a power of 4 onto themselves one to one. A result beyond the sample count goes through the network
again until it is in range, which is known as cycle walking.
"""

import bisect
import functools
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import numpy as np

type Shuffle = Literal["computed", "table"]
"""New runs compute a Feistel permutation. Those of format 1 keep each epoch's in memory."""

_ROUNDS = 12


class Split:
    """Holds out evenly spaced samples for validation, and numbers both splits from 0."""

    def __init__(self, count: int, val_fraction: float) -> None:
        self._count = count
        self.held_out = max(round(count * val_fraction), 1) if val_fraction else 0
        self.kept = count - self.held_out

    def validation_sample(self, index: int) -> int:
        return spaced(index, self.held_out, self._count)

    def training_sample(self, index: int) -> int:
        # The key is the number of training samples that precede validation sample n.
        held = range(self.held_out)
        return index + bisect.bisect(held, index, key=lambda n: self.validation_sample(n) - n)


class SplitInTwo(NamedTuple):
    """Holds out the samples that follow the first `kept`."""

    kept: int
    held_out: int

    def validation_sample(self, index: int) -> int:
        return self.kept + index

    def training_sample(self, index: int) -> int:
        return index


type Splitting = Split | SplitInTwo


def spaced(index: int, chosen: int, total: int) -> int:
    """Returns the `index`-th of `chosen` evenly spaced numbers below `total`: 2, 7 for 2 of 10."""
    return (2 * index + 1) * total // (2 * chosen)


def at_most(total: int, most: int | None) -> Sequence[int]:
    """Returns the numbers below `total`, or `most` evenly spaced ones if there are more."""
    if most is None or most >= total:
        return range(total)
    return [spaced(index, most, total) for index in range(most)]


def permutation(
    count: int, seed: int, epoch: int, shuffle: Shuffle
) -> Callable[[np.ndarray], np.ndarray]:
    """Returns a function that maps the numbers below `count` onto themselves, one to one."""
    if shuffle == "table":
        return _table(count, seed, epoch).__getitem__
    keys = np.random.SeedSequence([seed, epoch]).generate_state(_ROUNDS, np.uint64)
    half_bits = max(((count - 1).bit_length() + 1) // 2, 2)

    def permute(indices: np.ndarray) -> np.ndarray:
        x = _feistel(indices.astype(np.uint64), keys, half_bits)
        while (outside := x >= count).any():
            x[outside] = _feistel(x[outside], keys, half_bits)
        return x.astype(np.int64)

    return permute


@functools.lru_cache(maxsize=2)
def _table(count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(count)


def _feistel(x: np.ndarray, keys: np.ndarray, half_bits: int) -> np.ndarray:
    mask = (1 << half_bits) - 1
    left, right = x >> half_bits, x & mask
    for key in keys:
        mixed = (right + key) * 0xBF58476D1CE4E5B9  # The multipliers are SplitMix64's.
        mixed = (mixed ^ (mixed >> 31)) * 0x94D049BB133111EB
        left, right = right, (left + (mixed >> 32)) & mask
    return left << half_bits | right
