import jax
import jax.numpy as jnp
import numpy as np
import pytest

from helpers import assert_same_bits, bf16, f32
from jaxmp import join, split

ANY_DEVICE = [False, pytest.param(True, marks=pytest.mark.gpu)]


def from_bits(*bits):
    return np.array(bits, np.uint32).view(np.float32)


@pytest.mark.parametrize("on_gpu", ANY_DEVICE)
def test_known_halves(on_gpu):
    x = from_bits(0x3F804000, 0x3F808000, 0xBF808000, 0x3DCCCCCD)
    high, remainder = jax.jit(split)(x)
    assert np.asarray(high).view(np.uint16).tolist() == [0x3F80, 0x3F81, 0xBF81, 0x3DCD]
    assert remainder.tolist() == [16384, -32768, -32768, -13107]
    assert_same_bits(jax.jit(lambda x: join(*split(x)))(x), x)


def test_every_upper_half_survives_with_the_awkward_lower_ones():
    upper = np.arange(2**16, dtype=np.uint32)[:, None] << 16
    x = (upper | np.uint32([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF])).view(np.float32)
    pair = split(x)
    back, is_nan = np.asarray(join(*pair)), np.isnan(x)
    assert_same_bits(back[~is_nan], x[~is_nan])
    assert np.isnan(back[is_nan]).all()
    assert np.isnan(np.asarray(pair.high).astype(np.float32)[is_nan]).all()


@pytest.mark.parametrize(
    ("high", "remainder"), [(0.0, -1), (-0.0, -1), (0.0, -32768), (np.inf, 1), (-np.inf, 32767)]
)
def test_a_stale_remainder_makes_no_nan(high, remainder):
    assert join(jnp.asarray(high, bf16), jnp.int16(remainder)) == high


def test_wrong_arguments_are_named():
    with pytest.raises(TypeError, match="float32, but got bfloat16"):
        split(jnp.ones(2, bf16))
    with pytest.raises(TypeError, match="float32, but got float64"):
        split(np.ones(2))
    with pytest.raises(TypeError, match="`high` in bfloat16"):
        join(jnp.ones(2, f32), jnp.ones(2, jnp.int16))
    with pytest.raises(TypeError, match="`remainder` in int16"):
        join(jnp.ones(2, bf16), jnp.ones(2, jnp.int32))
    with pytest.raises(ValueError, match="one shape"):
        join(jnp.ones(2, bf16), jnp.ones(1, jnp.int16))
