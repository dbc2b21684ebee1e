import numpy as np
import pytest

from jaxmp.engine.pipeline.schedule import IDLE, one_forward_one_backward
from jaxmp.engine.pipeline.stages import divide_layers, divide_model


def ticks_of(passes, ranks):
    """Returns the tick and the slot of each (stage, microbatch)."""
    found = {}
    for tick, rank in zip(*np.nonzero(passes.stage != IDLE), strict=True):
        key = passes.stage[tick, rank], passes.microbatch[tick, rank]
        assert key[0] % ranks == rank
        assert key not in found
        found[key] = tick, passes.slot[tick, rank]
    return found


@pytest.mark.parametrize("ranks", [2, 3, 4])
@pytest.mark.parametrize("chunks", [1, 2, 3])
def test_every_pass_runs_once_just_after_its_input_is_sent(ranks, chunks):
    stages = ranks * chunks
    for microbatches in range(1, 3 * ranks + 1):
        schedule = one_forward_one_backward(ranks, chunks, microbatches)
        forward, backward = ticks_of(schedule.forward, ranks), ticks_of(schedule.backward, ranks)
        assert set(forward) == set(backward) == set(np.ndindex(stages, microbatches))
        for stage, microbatch in forward:
            (start, slot), (end, same) = forward[stage, microbatch], backward[stage, microbatch]
            assert slot == same < schedule.slots
            if stage == stages - 1:
                assert end == start
            else:
                assert forward[stage + 1, microbatch][0] == start + 1
                assert backward[stage + 1, microbatch][0] == end - 1
            for (other, _), (tick, taken) in forward.items():
                assert not (
                    other % ranks == stage % ranks and taken == slot and start < tick <= end
                )
        last_ones = [backward[stage, microbatches - 1][0] for stage in range(stages)]
        assert sorted(last_ones) == list(range(schedule.cooldown, schedule.cooldown + stages))


@pytest.mark.parametrize(("ranks", "chunks"), [(2, 1), (4, 1), (2, 2), (4, 3)])
def test_slots_and_idle_ticks_do_not_grow_with_the_microbatches(ranks, chunks):
    for microbatches in (8, 32, 256):
        schedule = one_forward_one_backward(ranks, chunks, microbatches)
        assert schedule.slots == ranks * chunks + ranks - 1
        assert len(schedule.forward.stage) == microbatches * chunks + ranks * chunks + ranks - 2


def test_left_over_layers_spare_the_last_stage_and_then_the_first():
    counts = [[len(stage) for stage in divide_layers(layers, 4)] for layers in (8, 9, 10, 11)]
    assert counts == [[2, 2, 2, 2], [2, 3, 2, 2], [2, 3, 3, 2], [3, 3, 3, 2]]
    assert divide_layers(4, 3, 1, [0, 3, 1]) == [range(0), range(3), range(3, 4)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((3, 4), "3 layer.* cannot fill 4 stages.*Use 4 layers or more, or pipeline 3"),
        ((5, 2, 3), "Use 6 layers or more, or 2 virtual"),
        ((4, 1, 2), "need a pipeline of 2"),
        ((4, 2, 0), "virtual_stages must be at least 1"),
        ((6, 2, 1, [3, 2]), "2 numbers that add up to 6.*such as 3 3"),
        ((6, 2, 2, [3, 3]), "4 numbers that add up to 6.*such as 1 2 2 1"),
        ((6, 3, 1, [3, 0, 3]), "0 only first or last"),
        ((6, 2, 1, [7, -1]), "such as 3 3"),
    ],
)
def test_layers_that_do_not_fit_are_refused_with_some_that_do(arguments, message):
    with pytest.raises(ValueError, match=message):
        divide_layers(*arguments)


@pytest.mark.parametrize(
    ("encoder", "decoder", "options", "sizes"),
    [
        (12, 12, {"ranks": 4}, [6, 6, 6, 6]),
        (6, 2, {"ranks": 2}, [6, 2]),
        (1, 11, {"ranks": 3}, [1, 6, 5]),
        (12, 12, {"ranks": 4, "split_rank": 1}, [12, 4, 4, 4]),
        (3, 2, {"ranks": 2, "chunks": 2}, [2, 1, 1, 1]),
        (3, 2, {"ranks": 2, "counts": [2, 3]}, [2, 3]),
        (3, 2, {"ranks": 1}, [5]),
    ],
)
def test_the_decoder_starts_at_the_split_rank(encoder, decoder, options, sizes):
    stages = divide_model(encoder + decoder, encoder, **options)
    assert [len(stage) for stage in stages] == sizes
    assert [layer for stage in stages for layer in stage] == list(range(encoder + decoder))


@pytest.mark.parametrize(
    ("encoder", "options", "message"),
    [
        (2, {"split_rank": 0}, "the encoder would have no stage. Use 1 to 2"),
        (2, {"split_rank": 4}, "of 4 stage.s., the decoder would have none"),
        (2, {"split_rank": 3}, "2 encoder layer.s. cannot fill 3 stages"),
        (5, {"split_rank": 2}, "1 decoder layer.s. cannot fill 2 stages. Use 3,"),
        (2, {"split_rank": 1, "ranks": 1}, "or add a pipeline"),
        (2, {"split_rank": 1, "counts": [1, 1, 2, 2]}, "put 1 layers before the split rank 1"),
        (0, {"split_rank": 1}, "is not an encoder-decoder"),
    ],
)
def test_an_impossible_split_rank_is_refused_with_the_reason(encoder, options, message):
    with pytest.raises(ValueError, match=message):
        divide_model(6, encoder, **{"ranks": 4} | options)
