"""Puts several samples or documents in one sequence.

A packed sample has "segment_ids" beside "ids", "targets" and "mask". The model restarts attention
and positions wherever that number changes, so each segment has the loss that it would have alone.
Padding is a last segment with no loss.
"""

import numpy as np

from jaxmp.data.bin_packing import fill_bins
from jaxmp.data.corpus import Corpus
from jaxmp.data.objectives import NextToken, Objective, Sample, padded
from jaxmp.data.order import SplitInTwo, Splitting, permutation
from jaxmp.data.supervised import Supervised

_POOL = 2**18
"""This many shuffled samples are planned at a time, which bounds the planner's memory."""


class PackedDocuments(NextToken):
    """Cuts each window of the token stream at its documents' boundaries."""

    description = "next-token prediction, packed by document with no padding"

    def __init__(self, corpus: Corpus, length: int) -> None:
        super().__init__(corpus, length)
        self._corpus = corpus

    def sample(self, number: int, rng: np.random.Generator) -> Sample:
        start = number * self._width
        is_first = np.zeros(self._width, bool)
        is_first[self._corpus.document_starts(start + 1, start + self._width) - start] = True
        # Nothing in a document tells how the next begins, so that token has no loss.
        segments = {"segment_ids": is_first[:-1].cumsum(dtype=np.int32), "mask": ~is_first[1:]}
        return super().sample(number, rng) | segments


class PackedSamples(Objective):
    """Fills each sequence with whole samples. `count` is the number of sequences.

    The samples are split before they are packed, so validation has those that it would have
    unpacked. The seed decides which training samples share a sequence, once for the whole run.
    """

    def __init__(self, samples: Supervised, *, val_fraction: float, seed: int) -> None:
        self._samples = samples
        split = samples.split(val_fraction)
        positions = np.concatenate([(x - 1).astype(np.int32) for x, _ in samples.sizes()])
        is_held_out = np.zeros(samples.count, bool)
        is_held_out[[*map(split.validation_sample, range(split.held_out))]] = True
        # Validation takes no seed, so that runs with different seeds evaluate the same batches.
        training = _plan(np.flatnonzero(~is_held_out), positions, samples.length, seed)
        pools = training + _plan(np.flatnonzero(is_held_out), positions, samples.length, 0)
        self._order = np.concatenate([order for order, _ in pools])
        self._starts = np.concatenate([[0], *(sizes for _, sizes in pools)]).cumsum()
        self.count, kept = len(self._starts) - 1, sum(len(sizes) for _, sizes in training)
        self._split = SplitInTwo(kept, self.count - kept)
        self.padding = 1 - int(positions.sum(where=~is_held_out)) / (kept * samples.length)
        self.description = (
            f"{samples.description}; {split.kept:,} training sample(s) are packed into {kept:,} "
            f"sequence(s), with {self.padding:.1%} padding"
        )

    def split(self, val_fraction: float) -> Splitting:
        """Returns the split that the plan was made for."""
        return self._split

    def sample(self, number: int, rng: np.random.Generator) -> Sample:
        numbers = self._order[self._starts[number] : self._starts[number + 1]]
        ids, is_trained = zip(*map(self._samples.tokens, numbers.tolist()), strict=True)
        length, ends = self._samples.length, np.cumsum([len(x) - 1 for x in ids])
        return {
            "ids": padded(np.concatenate([x[:-1] for x in ids]), length),
            "targets": padded(np.concatenate([x[1:] for x in ids]), length),
            "mask": padded(np.concatenate([x[1:] for x in is_trained]), length).astype(bool),
            "segment_ids": np.searchsorted(ends, np.arange(length), "right").astype(np.int32),
        }

    def shortage(self, needed: int) -> str:
        return self._samples.shortage(needed)


def _plan(
    numbers: np.ndarray, positions: np.ndarray, length: int, seed: int
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Returns, for each pool, the samples in their sequences' order, and how many each holds."""
    # Epochs count from 0, and no run reaches this one.
    shuffle = permutation(len(numbers), seed, 2**63, "computed")
    pools, dtype = [], np.min_scalar_type(len(positions))
    for first in range(0, len(numbers), _POOL):
        pool = numbers[shuffle(np.arange(first, min(first + _POOL, len(numbers))))]
        order, sizes = fill_bins(positions[pool], length)
        pools.append((pool[order].astype(dtype), sizes))
    return pools
