"""The 1F1B schedule, as NumPy tables of what each pipeline rank runs at each tick.

In a tick a rank runs at most one forward pass and then at most one backward pass, and what it sends
arrives for the next tick. For two ranks and three microbatches:

    tick      0     1        2        3        4
    rank 0    F0    F1       F2 B0    B1       B2
    rank 1          F0 B0    F1 B1    F2 B2

A rank thus holds the residuals of only a few microbatches, however many there are. With P ranks
and several virtual stages (chunks) on each, stage s is chunk s // P of rank s % P. That is the
interleaved schedule of Narayanan et al., 2021.
"""

from typing import NamedTuple

import numpy as np

IDLE = -1


class PassTable(NamedTuple):
    """Lists the forward or the backward passes, in arrays of shape (ticks, ranks).

    `stage` is IDLE where a rank has no pass. `slot` is where the residuals wait in the stash.
    """

    stage: np.ndarray
    microbatch: np.ndarray
    slot: np.ndarray


class Schedule(NamedTuple):
    """`cooldown` is the tick of the last forward pass, from which on gradients become final."""

    forward: PassTable
    backward: PassTable
    slots: int
    cooldown: int


def one_forward_one_backward(ranks: int, chunks: int, microbatches: int) -> Schedule:
    """Returns the schedule. Microbatches go through all the chunks in groups of `ranks`.

    >>> one_forward_one_backward(2, 1, 3).backward.stage.T.tolist()
    [[-1, -1, 0, 0, 0], [-1, 1, 1, 1, -1]]
    """
    events, stages = [], ranks * chunks
    for microbatch, stage in np.ndindex(microbatches, stages):
        group, offset = divmod(microbatch, ranks)
        start = group * stages + offset
        forward_tick, backward_tick = start + stage, start + 2 * (stages - 1) - stage
        events += [(forward_tick, 0, stage, microbatch), (backward_tick, 1, stage, microbatch)]
    events.sort()

    table = np.zeros((2, len(PassTable._fields), events[-1][0] + 1, ranks), np.int32)
    table[:, 0] = IDLE
    slots_by_rank: list[dict[tuple[int, int], int]] = [{} for _ in range(ranks)]
    for tick, is_backward, stage, microbatch in events:
        taken = slots_by_rank[stage % ranks]
        if is_backward:
            slot = taken.pop((stage, microbatch))
        else:
            slot = taken[stage, microbatch] = min(set(range(len(taken) + 1)) - set(taken.values()))
        table[is_backward, :, tick, stage % ranks] = stage, microbatch, slot
    forward, backward = PassTable(*table[0]), PassTable(*table[1])
    cooldown = max(tick for tick, is_backward, *_ in events if not is_backward)
    return Schedule(forward, backward, int(forward.slot.max()) + 1, cooldown)
