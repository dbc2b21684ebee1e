"""What each pipeline rank does at each tick.

With P ranks and V virtual stages (chunks) on each, stage s is chunk s // P of rank s % P.
"""

import dataclasses

import numpy as np

IDLE = -1


@dataclasses.dataclass(frozen=True)
class Table:
    """The forward or the backward passes, as arrays of shape (ticks, ranks)."""

    stage: np.ndarray
    """IDLE where the rank has none."""
    microbatch: np.ndarray
    slot: np.ndarray
    """Where the pass's residuals wait."""


@dataclasses.dataclass(frozen=True)
class Schedule:
    forward: Table
    backward: Table
    slots: int
    cooldown: int
    """The tick of the last forward pass. From it on, stages finish their gradients."""


def one_forward_one_backward(ranks: int, chunks: int, microbatches: int) -> Schedule:
    """1F1B, interleaved if there are several chunks.

    In a tick each rank runs a forward pass and then a backward pass. What it sends arrives for
    the next tick. Microbatches travel in groups of `ranks`, each group through all the chunks.
    """
    events = []
    for microbatch, chunk, rank in np.ndindex(microbatches, chunks, ranks):
        group, place = divmod(microbatch, ranks)
        start, stage = group * ranks * chunks + place, chunk * ranks + rank
        back = start + 2 * (ranks * chunks - 1) - stage
        events += [(start + stage, 0, stage, microbatch), (back, 1, stage, microbatch)]
    events.sort()

    table = np.zeros((2, 3, events[-1][0] + 1, ranks), np.int32)
    table[:, 0] = IDLE
    waiting: list[dict[tuple[int, int], int]] = [{} for _ in range(ranks)]
    for tick, is_backward, stage, microbatch in events:
        held = waiting[stage % ranks]
        if is_backward:
            slot = held.pop((stage, microbatch))
        else:
            slot = held[stage, microbatch] = min(set(range(len(held) + 1)) - set(held.values()))
        table[is_backward, :, tick, stage % ranks] = stage, microbatch, slot
    cooldown = max(tick for tick, is_backward, *_ in events if not is_backward)
    return Schedule(Table(*table[0]), Table(*table[1]), int(table[:, 2].max()) + 1, cooldown)
