"""Divides samples among sequences of a fixed length, with little padding and no sorting.

The usual method, best fit decreasing, sorts by length, so a sequence holds samples of one length
and often of one topic. Here a sequence takes samples in their shuffled order until it is nearly
full. Only its last few are chosen for their length, from later in the order, to close the gap.

Samples of equal length are interchangeable. So the plan is made from a count for each length, in
one pass, and the samples are matched to it afterwards.
"""

import numpy as np

_GAPS = (1, 4, 16)
"""The gap is this many median lengths. A wider one is tried if lengths differ too little."""
_CLOSE_ENOUGH = 1.015


def fill_bins(lengths: np.ndarray, capacity: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the indices of `lengths` in the order of the bins, and how many each bin holds.

    The lengths must be shuffled already, and lie between 1 and `capacity`. Stored runs resume with
    this plan, so its result must never change.

    >>> fill_bins(np.array([6, 7, 3, 4]), 10)
    (array([0, 3, 1, 2]), array([2, 2]))
    """
    fewest, plans = -(-int(lengths.sum()) // capacity), []
    for samples in _GAPS:
        plans.append(_plan(lengths, capacity, samples * int(np.median(lengths))))
        if len(plans[-1][1]) <= fewest * _CLOSE_ENOUGH:
            break
    planned, sizes = min(plans, key=lambda plan: len(plan[1]))
    order = np.empty(len(lengths), np.int64)
    order[np.argsort(planned, kind="stable")] = np.argsort(lengths, kind="stable")
    return order, sizes


class _Stock:
    """Counts the samples of each length that no bin holds yet."""

    def __init__(self, lengths: np.ndarray) -> None:
        counts = np.bincount(lengths)
        self._counts, self._has = counts.tolist(), bytearray((counts > 0).tobytes())

    def take(self, length: int) -> None:
        self._counts[length] -= 1
        if not self._counts[length]:
            self._has[length] = 0

    def take_for_gap(self, gap: int) -> list[int]:
        """Takes the samples that close `gap` better: the longest that fit, or ones of even size."""
        longest = self._fill(gap, evenly=False)
        if sum(longest) == gap:
            return longest
        self._put_back(longest)
        if sum(even := self._fill(gap, evenly=True)) > sum(longest):
            return even
        self._put_back(even)
        return self._fill(gap, evenly=False)

    def _fill(self, gap: int, *, evenly: bool) -> list[int]:
        taken = []
        while length := self._longest(gap):
            if evenly:
                parts = -(-gap // length)
                length = self._longest(gap // parts) or length
            self.take(length)
            taken.append(length)
            gap -= length
        return taken

    def _longest(self, limit: int) -> int:
        """Returns the greatest length in stock that is at most `limit`, or 0."""
        return max(self._has.rfind(1, 0, limit + 1), 0)

    def _put_back(self, lengths: list[int]) -> None:
        for length in lengths:
            self._counts[length] += 1
            self._has[length] = 1


def _plan(lengths: np.ndarray, capacity: int, gap: int) -> tuple[list[int], np.ndarray]:
    """Returns the lengths in the order of the bins, and how many each bin holds.

    A bin takes its first sample in turn, and further ones as long as they leave room of `gap`.
    """
    stock, taken_early = _Stock(lengths), [0] * (int(lengths.max()) + 1)
    planned: list[int] = []
    starts, room = [0], capacity
    for length in lengths.tolist():
        if not taken_early[length] and room < capacity and room - length < gap:
            for filler in stock.take_for_gap(room):
                planned.append(filler)
                taken_early[filler] += 1
            starts.append(len(planned))
            room = capacity
        if taken_early[length]:
            taken_early[length] -= 1
        else:
            stock.take(length)
            planned.append(length)
            room -= length
    return planned, np.diff(np.unique([*starts, len(planned)]))
