"""The order of a blend and of phases, against counting one sample at a time."""

import collections

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxmp.data.batches import Batches
from jaxmp.data.blend import Blend
from jaxmp.data.objectives import NextToken
from jaxmp.data.phases import Phase, Phases

GENERATOR = np.random.default_rng(0)
WEIGHTS = {
    "one large, many equal": [99, *[1] * 99],
    "a hundred at random": GENERATOR.random(100).tolist(),
    "twelve orders apart": [10.0**-n for n in range(12)],
    "Fibonacci, the deepest tree": [1, 1, 2, 3, 5, 8, 13, 21, 34, 55, 89],
    "with zeros": [0, 0.7, 0, 0.3],
    "extreme": [1e308, 5e-324],
}


@pytest.mark.parametrize("start", [0, 10**9, 10**18])
@pytest.mark.parametrize("name", WEIGHTS)
def test_every_stretch_has_each_corpus_near_its_share_and_in_turn(name, start):
    blend, weights = Blend(WEIGHTS[name]), np.array(WEIGHTS[name])
    counts, taken = blend.counts(start), np.zeros((3001, len(weights)))
    for n in range(3000):
        corpus, number = blend.locate(start + n)
        assert number == counts[corpus]
        counts[corpus] += 1
        taken[n + 1, corpus] = 1
    assert counts == blend.counts(start + 3000)
    assert not taken[:, weights == 0].any()
    ahead = taken.cumsum(0) - np.arange(3001)[:, None] * (
        weights / weights.max() / sum(weights / weights.max())
    )
    assert np.ptp(ahead, axis=0).max() < 3.36  # This bounds the stretches of every length.


def test_the_same_shares_are_the_same_blend():
    first, second = Blend([0.1, 0.2, 0.3, 0.4]), Blend([10, 20, 30, 40])
    assert [*map(first.locate, range(50))] == [*map(second.locate, range(50))]


@st.composite
def phase_lists(draw):
    phases, corpora = [], 1
    for step in sorted(draw(st.sets(st.integers(1, 15), max_size=3)) | {0}):
        corpora += draw(st.integers(0, 1))
        weights = draw(st.lists(st.integers(0, 3), min_size=corpora, max_size=corpora).filter(any))
        ramp = sorted(
            draw(st.dictionaries(st.integers(1, 18), st.integers(1, 3), max_size=2)).items()
        )
        sizes, steps = [size for _, size in ramp], [last for last, _ in ramp]
        phases.append(Phase(step, draw(st.integers(3, 5)), sizes, steps, weights))
    return phases


@given(phase_lists())
def test_phases_neither_repeat_nor_skip_a_sample_nor_change_the_past(phases):
    whole, counts, sample = Phases(phases), collections.Counter(), 0
    for step in range(20):
        begun = [phase for phase in phases if phase.step <= step]
        now, so_far = begun[-1], Phases(begun)
        ramp = zip(now.ramp_batches, now.ramp_steps, strict=True)
        size = next((size for size, last in ramp if step + 1 <= last), now.global_batch)
        assert (whole.batch(step), whole.samples(step)) == (size, sample)
        assert (whole.steps_for(sample), whole.steps_for(sample + 1)) == (step, step + 1)
        assert whole.taken(step) == [counts[n] for n in range(len(phases[-1].data_weights))]
        for _ in range(size):
            corpus, number = whole.locate(sample)
            assert (corpus, number) == so_far.locate(sample) == (corpus, counts[corpus])
            assert now.data_weights[corpus]
            counts[corpus], sample = counts[corpus] + 1, sample + 1


def test_a_corpus_in_a_blend_has_the_order_that_it_has_alone_on_any_rows():
    corpora = [NextToken(1000 * n + np.arange(length), 1) for n, length in enumerate((14, 46, 10))]
    phases = Phases([Phase(0, 6, [2], [3], [1, 2]), Phase(7, 4, data_weights=[1, 0, 1])])
    options = {"val_fraction": 0.2, "seed": 3}
    blend = Batches(*corpora, size=4, phases=phases, **options)
    drawn = np.concatenate([blend.training(step)["ids"][:, 0] for step in range(14)])
    for number, corpus in enumerate(corpora):
        own = drawn[drawn // 1000 == number]
        assert len(own) == phases.taken(14)[number] > 10
        np.testing.assert_array_equal(
            own, Batches(corpus, size=len(own), **options).training(0)["ids"][:, 0]
        )
    np.testing.assert_array_equal(
        blend.training(5, [4, 1])["ids"], blend.training(5)["ids"][[4, 1]]
    )
