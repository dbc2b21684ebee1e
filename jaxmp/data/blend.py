"""Interleaves corpora by their weights, with no index: any sample is found by arithmetic.

Megatron builds an array with an entry for each sample of the run. Here the corpora are the leaves
of a binary tree. Of the first n samples that reach a node, round(n x share) go left, as in
Bresenham's line algorithm. So each node is within one sample of its share over any stretch. The
tree is Huffman's, in which weights grow toward the root at least as the Fibonacci numbers do. The
errors along a path therefore sum to less than 1 + 1 + 1/2 + 1/3 + 1/5 + ... = 3.36 samples.

>>> blend = Blend([3, 1])
>>> [blend.locate(n)[0] for n in range(8)], blend.counts(10**9)
([0, 1, 0, 0, 0, 1, 0, 0], [750000000, 250000000])
"""

import heapq
import itertools
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple


class _Node(NamedTuple):
    """`first` is a leaf's corpus, or the lowest below a node. It also breaks ties in weight."""

    weight: int
    first: int
    children: tuple["_Node", ...] = ()

    def going_left(self, samples: int) -> int:
        return (2 * samples * self.children[0].weight + self.weight) // (2 * self.weight)


class Blend:
    """Runs store only the weights, so the order that follows from them must never change."""

    def __init__(self, weights: Sequence[float]) -> None:
        fractions = shares(weights)
        self._corpora, unit = len(weights), math.lcm(*(x.denominator for x in fractions))
        nodes = sorted(_Node(int(x * unit), corpus) for corpus, x in enumerate(fractions) if x)
        while len(nodes) > 1:
            pair = heapq.heappop(nodes), heapq.heappop(nodes)
            parent = _Node(sum(x.weight for x in pair), min(x.first for x in pair), pair)
            heapq.heappush(nodes, parent)
        [self._root] = nodes

    def locate(self, number: int) -> tuple[int, int]:
        """Returns the corpus of a sample, and how many earlier samples came from that corpus."""
        node = self._root
        while node.children:
            left = node.going_left(number)
            is_left = node.going_left(number + 1) > left
            node, number = (
                (node.children[0], left) if is_left else (node.children[1], number - left)
            )
        return node.first, number

    def counts(self, samples: int) -> list[int]:
        """Returns how many of the first `samples` come from each corpus."""
        counts, pending = [0] * self._corpora, [(self._root, samples)]
        while pending:
            node, count = pending.pop()
            if node.children:
                left = node.going_left(count)
                pending += zip(node.children, (left, count - left), strict=True)
            else:
                counts[node.first] = count
        return counts


def shares(weights: Sequence[float], corpora: int = 0) -> list[Fraction]:
    """Returns the weights as exact shares of 1, with zeros after them for up to `corpora`."""
    # The decimal text is read, so that 0.3 and 0.1 are the same blend as 3 and 1.
    exact = [Fraction(str(x)) for x in weights]
    total = sum(exact)
    return [*(x / total for x in exact), *itertools.repeat(Fraction(0), corpora - len(exact))]
