"""Divides samples among sequences of a fixed length, with little padding and no sorting.

The usual method, best fit decreasing, sorts by length, so a sequence holds samples of one length
and often of one topic. Here a sequence takes samples in their shuffled order until it is nearly
full. Only its last few are chosen for their length, from later in the order, to close the gap.

Samples of equal length are interchangeable. So the plan is made from a count for each length, in
one pass, and the samples are matched to it afterwards.
"""

import numpy as np


def fill_bins(lengths: np.ndarray, capacity: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the indices of `lengths` in the order of the bins, and how many each bin holds.

    The lengths must be shuffled already, and lie between 1 and `capacity`. Stored runs resume with
    this plan, so its result must never change.

    >>> fill_bins(np.array([6, 7, 3, 4]), 10)
    (array([0, 3, 1, 2]), array([2, 2]))
    """
    planned, sizes = _plan(lengths, capacity)
    order = np.empty(len(lengths), np.int64)
    order[np.argsort(planned, kind="stable")] = np.argsort(lengths, kind="stable")
    return order, np.array(sizes)


class _Stock:
    """Counts the samples of each length that no bin holds yet."""

    def __init__(self, lengths: np.ndarray) -> None:
        counts = np.bincount(lengths)
        self._counts, self._has = counts.tolist(), bytearray((counts > 0).tobytes())

    def longest(self, limit: int) -> int:
        """Returns the greatest length in stock that is at most `limit`, or 0."""
        return max(self._has.rfind(1, 0, limit + 1), 0)

    def take(self, length: int) -> None:
        self._counts[length] -= 1
        if not self._counts[length]:
            self._has[length] = 0

    def take_for_gap(self, gap: int) -> int:
        """Takes the next sample for closing `gap`, and returns its length, or 0 if none fits."""
        length, half = self.longest(gap), self.longest(gap // 2)
        if half + self.longest(gap - half) > length + self.longest(gap - length):
            length = half  # Two of middling length close this gap better.
        if length:
            self.take(length)
        return length


def _plan(lengths: np.ndarray, capacity: int) -> tuple[list[int], list[int]]:
    """Returns the lengths in the order of the bins, and how many each bin holds."""
    stock, typical = _Stock(lengths), int(np.median(lengths))
    taken_early = [0] * (int(lengths.max()) + 1)
    planned: list[int] = []
    starts, room = [0], capacity
    for length in lengths.tolist():
        # A gap of the typical length or more is easy to close exactly, and a smaller one is not.
        if not taken_early[length] and room < capacity and room - length < typical:
            while filler := stock.take_for_gap(room):
                planned.append(filler)
                taken_early[filler] += 1
                room -= filler
            starts.append(len(planned))
            room = capacity
        if taken_early[length]:
            taken_early[length] -= 1
        else:
            stock.take(length)
            planned.append(length)
            room -= length
    return planned, np.diff(np.unique([*starts, len(planned)])).tolist()
