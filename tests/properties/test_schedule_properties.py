"""Schedule tables, played by a model of the ranks; and the division of layers among stages."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxmp.engine.pipeline.schedule import IDLE, one_forward_one_backward
from jaxmp.engine.pipeline.stages import divide_layers, divide_model
from properties.seeded import seeded


@st.composite
def pipelines(draw):
    ranks = draw(st.integers(1, 12))
    return ranks, draw(st.integers(1, 4 if ranks > 1 else 1))


def play(schedule, ranks, stages):
    """Fails if a pass lacks its input or its residuals. Returns the passes, and the most held."""
    rings, passes, most = [[None] * schedule.slots for _ in range(ranks)], [], 0
    arrived = set()
    for tick in range(len(schedule.forward.stage)):
        sent = set()
        for rank, way in itertools.product(range(ranks), (1, -1)):
            table, ring = schedule.forward if way == 1 else schedule.backward, rings[rank]
            stage, microbatch, slot = (
                int(x[tick, rank]) for x in (table.stage, table.microbatch, table.slot)
            )
            if stage == IDLE:
                continue
            assert stage % ranks == rank
            if 0 <= stage - way < stages:
                arrived.remove((way, stage, microbatch))
            if 0 <= stage + way < stages:
                sent.add((way, stage + way, microbatch))
            assert slot >= 0
            assert ring[slot] == (None if way == 1 else (stage, microbatch))
            ring[slot] = (stage, microbatch) if way == 1 else None
            passes.append((way, stage, microbatch))
            most = max(most, len(ring) - ring.count(None))
        assert not arrived  # The next message overwrites one that was not read.
        arrived = sent
    assert not arrived
    return passes, most


@seeded(100)
@given(pipelines(), st.integers(1, 40))
def test_every_pass_runs_once_with_its_input_and_its_residuals(pipeline, microbatches):
    ranks, chunks = pipeline
    stages, schedule = ranks * chunks, one_forward_one_backward(ranks, chunks, microbatches)
    passes, most = play(schedule, ranks, stages)
    assert sorted(passes) == list(itertools.product((-1, 1), range(stages), range(microbatches)))
    assert schedule.slots == most <= 2 * stages - 1
    assert schedule.cooldown == np.nonzero(schedule.forward.stage != IDLE)[0].max()
    if chunks == 1 or microbatches % ranks == 0:
        assert len(schedule.forward.stage) == microbatches * chunks + stages + ranks - 2


def sizes_of(stages, layers):
    assert list(itertools.chain(*stages)) == list(range(layers))
    return [len(stage) for stage in stages]


@seeded(100)
@given(pipelines(), st.integers(1, 150))
def test_layers_are_divided_in_order_and_evenly_or_refused(pipeline, layers):
    count = pipeline[0] * pipeline[1]
    if layers < count:
        with pytest.raises(ValueError, match=f"cannot fill {count} stages"):
            divide_layers(layers, *pipeline)
        return
    sizes = sizes_of(divide_layers(layers, *pipeline), layers)
    assert len(sizes) == count
    assert max(sizes) - 1 <= min(sizes) == sizes[-1]


@seeded(100)
@given(st.lists(st.integers(-1, 6), min_size=1, max_size=5), st.sampled_from([0, 0, 0, 1]))
def test_given_counts_are_kept_or_refused(counts, missing):
    layers = max(sum(counts), 0) + missing
    if missing or min(counts) < 0 or 0 in counts[1:-1]:
        with pytest.raises(ValueError, match="do not divide"):
            divide_layers(layers, len(counts), 1, counts)
    else:
        assert sizes_of(divide_layers(layers, len(counts), 1, counts), layers) == counts


@seeded(100)
@given(pipelines().filter(lambda pipeline: pipeline[0] > 1), st.data())
def test_no_stage_holds_both_encoder_and_decoder_and_none_is_empty(pipeline, data):
    count = pipeline[0] * pipeline[1]
    layers = count + data.draw(st.integers(0, 40), label="spare layers")
    encoder = data.draw(st.integers(1, layers - 1), label="encoder")
    split_rank = data.draw(st.none() | st.integers(0, count), label="split rank")
    fit = [n for n in range(1, count) if n <= encoder and count - n <= layers - encoder]
    if split_rank not in [None, *fit]:
        with pytest.raises(ValueError, match=f"cannot be {split_rank}.* Use {fit[0]}"):
            divide_model(layers, encoder, *pipeline, split_rank=split_rank)
        return
    stages = divide_model(layers, encoder, *pipeline, split_rank=split_rank)
    sizes, found = sizes_of(stages, layers), [stage.start for stage in stages].index(encoder)
    assert len(sizes) == count
    for part in (sizes[:found], sizes[found:]):
        assert min(part) >= max(max(part) - 1, 1)
    wanted = count * encoder / layers if split_rank is None else split_rank
    assert abs(found - wanted) == min(abs(n - wanted) for n in fit)
