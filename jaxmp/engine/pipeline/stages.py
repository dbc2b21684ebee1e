"""Divides a model's layers among the pipeline stages."""

import itertools
from collections.abc import Sequence

import numpy as np

from jaxmp.optim.hyperparams import check_count


def divide_layers(
    layers: int, ranks: int, chunks: int = 1, counts: Sequence[int] | None = None
) -> list[range]:
    """Returns each stage's layers. Without `counts`, spare ones go to the middle stages first.

    >>> divide_layers(10, 4)
    [range(0, 2), range(2, 5), range(5, 8), range(8, 10)]
    """
    check_count("virtual_stages", chunks)
    if chunks > 1 and ranks == 1:
        raise ValueError(
            f"{chunks} virtual stages need a pipeline of 2 or more, but it has 1. Use 1 virtual "
            "stage, or a longer pipeline."
        )
    stages = ranks * chunks
    target = f"{stages} stages (pipeline {ranks} x {chunks} virtual)"
    if counts is None:
        if layers < stages and stages > 1:
            if layers >= ranks:
                fewer = f"{layers // ranks} virtual stage(s)"
            elif chunks > 1:
                fewer = f"pipeline {max(layers, 1)} with 1 virtual stage"
            else:
                fewer = f"pipeline {max(layers, 1)}"
            raise ValueError(
                f"{layers} layer(s) cannot fill {target}. Use {stages} layers or more, or {fewer}."
            )
        # The first stage also embeds, and the last has the heavier head.
        with_spare = [*range(1, stages - 1), 0][: layers % stages]
        counts = [layers // stages + (stage in with_spare) for stage in range(stages)]
    elif len(counts) != stages or sum(counts) != layers or not _are_valid(counts):
        fix = f"Give {stages} numbers that add up to {layers}, with 0 only first or last"
        if layers >= stages:
            even = divide_layers(layers, ranks, chunks)
            fix += ", such as " + " ".join(str(len(stage)) for stage in even)
        raise ValueError(
            f"The stage layers {list(counts)} do not divide {layers} layers among {target}. {fix}."
        )
    bounds = itertools.accumulate(counts, initial=0)
    return [range(start, end) for start, end in itertools.pairwise(bounds)]


def divide_model(
    layers: int,
    encoder: int,
    ranks: int,
    chunks: int = 1,
    counts: Sequence[int] | None = None,
    split_rank: int | None = None,
) -> list[range]:
    """Works as `divide_layers`, but a decoder after `encoder` layers starts a new stage.

    >>> divide_model(8, 6, 4)
    [range(0, 2), range(2, 4), range(4, 6), range(6, 8)]
    >>> divide_model(8, 6, 4, split_rank=2)
    [range(0, 3), range(3, 6), range(6, 7), range(7, 8)]
    """
    stages = divide_layers(layers, ranks, chunks, counts)
    if split_rank is not None and not encoder:
        raise ValueError(
            "A split rank says where a decoder follows an encoder, but this model is not an "
            "encoder-decoder. Leave it out."
        )
    if split_rank is None and (not encoder or counts is not None or len(stages) == 1):
        return stages
    # The decoder starts at a stage that leaves both sides at least one layer per stage.
    count, decoder = len(stages), layers - encoder
    lowest, highest = max(count - decoder, 1), min(encoder, count - 1)
    if split_rank is None:
        split_rank = min(max(round(count * encoder / layers), lowest), highest)
    if reason := _why_not_split_at(split_rank, count, encoder, decoder):
        possible = f"{lowest}" if lowest == highest else f"{lowest} to {highest}"
        fix = f"Use {possible}, or leave it out" if count > 1 else "Leave it out, or add a pipeline"
        raise ValueError(f"The split rank cannot be {split_rank}: {reason}. {fix}.")
    if counts is not None:
        if stages[split_rank].start != encoder:
            raise ValueError(
                f"The stage layers {list(counts)} put {stages[split_rank].start} layers before the "
                f"split rank {split_rank}, but the encoder has {encoder}. Give only one of the two."
            )
        return stages
    before, after = divide_layers(encoder, split_rank), divide_layers(decoder, count - split_rank)
    return before + [range(encoder + stage.start, encoder + stage.stop) for stage in after]


def _why_not_split_at(split_rank: int, stages: int, encoder: int, decoder: int) -> str | None:
    if not isinstance(split_rank, int | np.integer):
        return "it must be a whole number"
    if split_rank < 1:
        return "the encoder would have no stage"
    if split_rank >= stages:
        return f"of {stages} stage(s), the decoder would have none"
    if split_rank > encoder:
        return f"{encoder} encoder layer(s) cannot fill {split_rank} stages"
    if stages - split_rank > decoder:
        return f"{decoder} decoder layer(s) cannot fill {stages - split_rank} stages"
    return None


def _are_valid(counts: Sequence[int]) -> bool:
    return all(isinstance(n, int | np.integer) and n >= 0 for n in counts) and all(counts[1:-1])
