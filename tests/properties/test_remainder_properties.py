"""Checks `split` and `join`, which work on bits, against float64 arithmetic on the values."""

import jax
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

import jaxmp
from helpers import assert_same_bits, bf16
from properties.seeded import seeded

split, join = jax.jit(jaxmp.split), jax.jit(jaxmp.join)


def bits(count):
    """Draws any value, but often one at which a carry starts or stops."""
    top = 2**count - 1
    edges = [0, 1, top // 2, top // 2 + 1, top // 2 + 2, top - 1, top]
    return st.lists(st.integers(0, top), min_size=3, max_size=3).map(lambda drawn: edges + drawn)


@st.composite
def patterns(draw):
    """Draws every combination of some signs, exponents, bf16 fractions and lower halves."""
    fields = np.meshgrid([0, 1], draw(bits(8)), draw(bits(7)), draw(bits(16)))
    return np.tensordot([2**31, 2**23, 2**16, 1], fields, 1).ravel().astype(np.uint32)


def numbers_in(patterns):
    x = patterns.view(np.float32)
    return np.where(np.isnan(x), np.float32(0), x)


@seeded(50)
@given(patterns())
def test_split_gives_the_nearest_bf16_with_ties_outward_and_the_distance_from_it(patterns):
    x = numbers_in(patterns)
    size = np.minimum(np.abs(x.astype(np.float64)), 2.0**128)  # Infinity is the next number.
    spacing = 2.0 ** (np.frexp(np.maximum(size, 2.0**-126))[1] - 8)
    nearest = np.floor(size / spacing + 0.5) * spacing
    high, remainder = split(x)
    assert_same_bits(
        high, np.copysign(np.where(nearest < 2.0**128, nearest, np.inf), x).astype(bf16)
    )
    np.testing.assert_array_equal(remainder, (size - nearest) / spacing * 2**16)


@seeded(50)
@given(patterns())
def test_join_undoes_split_and_a_nan_stays_one(patterns):
    x = patterns.view(np.float32)
    pair, is_nan = split(x), np.isnan(x)
    back = np.asarray(join(*pair))
    assert_same_bits(back[~is_nan], x[~is_nan])
    assert np.isnan(back[is_nan]).all()
    assert np.isnan(np.asarray(pair.high).astype(np.float32)[is_nan]).all()


@seeded(50)
@given(patterns())
def test_any_pair_joins_to_its_value_and_a_stale_remainder_is_dropped(patterns):
    wide, remainder = numbers_in(patterns & 0xFFFF0000), patterns.astype(np.int16)
    size = np.minimum(np.abs(wide.astype(np.float64)), 2.0**128)
    # Inward of a power of two, fp32's places are half as far apart.
    side = np.where(remainder < 0, np.nextafter(size, 0), size)
    place = 2.0 ** (np.frexp(np.maximum(side, 2.0**-126))[1] - 24)
    value = np.maximum(size + remainder * place, 0)
    expected = np.copysign(np.where(value < 2.0**128, value, np.inf), wide).astype(np.float32)
    assert_same_bits(join(wide.astype(bf16), remainder), expected)
