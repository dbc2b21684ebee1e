"""Divides arrays of any size among kernel launches and thread blocks. It needs no JAX."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

THREADS = 128
TILE = 1024
VECTOR = 4
_LEAVES_PER_LAUNCH = 24
_LAUNCH_COST = 0.5  # Saving a launch is worth compiling this many more leaves.
PREFETCH_AHEAD = 512  # This counts tiles. With many more, L2 evicts them before they are used.
SMALL = 64 * TILE
_LONGEST_SPAN = 2**30  # Offsets within a span are int32.


class Span(NamedTuple):
    """Covers `tiles` tiles of `width` elements from `start` on. One thread block takes each."""

    start: int
    tiles: int
    width: int

    @property
    def stop(self) -> int:
        return self.start + self.tiles * self.width

    @property
    def vector(self) -> int:
        """Returns the number of elements that a thread moves in one access."""
        return math.gcd(self.width // THREADS, VECTOR)


def spans(size: int) -> list[Span]:
    """Covers `size` elements exactly: with full tiles, then narrow ones, then single elements."""
    widths = [TILE, THREADS, 1]
    if size < SMALL and size % THREADS == 0:
        widths = [math.gcd(size, TILE)]  # One span is less code, and speed hardly counts here.
    result, start = [], 0
    for width in widths:
        while tiles := min(size - start, _LONGEST_SPAN) // width:
            result.append(Span(start, tiles, width))
            start += tiles * width
    return result


def launches(signatures: Sequence[Hashable]) -> list[list[int]]:
    """Groups the indices of leaves into launches, most of which get the same shapes and dtypes.

    A launch for every leaf idles the GPU between small leaves, and one launch for all takes long
    to compile. Equal launches compile once, so a transformer gets about one launch per layer.
    """
    by_signature: dict[Hashable, list[int]] = defaultdict(list)
    for index, signature in enumerate(signatures):
        by_signature[signature].append(index)
    groups = list(by_signature.values())

    def cost(rounds: int) -> float:
        leaves_to_compile = sum(sum(divmod(len(group), rounds)) for group in groups)
        return leaves_to_compile + _LAUNCH_COST * rounds

    rounds = min(range(1, max(map(len, groups), default=1) + 1), key=cost)
    assigned: list[list[int]] = [[] for _ in range(rounds + 1)]
    for group in groups:
        even = len(group) // rounds * rounds
        for rank, index in enumerate(group):
            assigned[rank % rounds if rank < even else rounds].append(index)
    return [
        launch[first : first + _LEAVES_PER_LAUNCH]
        for launch in assigned
        for first in range(0, len(launch), _LEAVES_PER_LAUNCH)
    ]
