"""Rounds stochastically, with noise that is computed from an element's index and a seed.

Adding uniform noise to the bits that are about to be cut off rounds up with a probability equal to
their fraction, so the result has no bias. Rounding to nearest would instead lose every change of
less than half a unit, such as `0.001 * nu` in bf16.
"""

import jax
import jax.numpy as jnp
from jax import lax

from jaxmp_kernels.bits import float_bits, upper_half

_GOLDEN = -0x61C88647  # This is 2^32 over the golden ratio, as an int32.


def mix(x: jax.Array) -> jax.Array:
    """Scrambles int32 `x` one to one, so that every input bit reaches every output bit."""
    for _ in range(2):
        x = (x ^ lax.shift_right_logical(x, jnp.int32(16))) * 0x45D9F3B
    return x ^ lax.shift_right_logical(x, jnp.int32(16))


def noise(indices: jax.Array, seed: jax.Array) -> jax.Array:
    """Returns int32 whose high bits are independent between seeds, and uniform over `indices`.

    Only the seed is hashed, so an element costs one instruction.
    """
    return indices * _GOLDEN + mix(seed + _GOLDEN)


def flat_indices(like: jax.Array) -> jax.Array:
    flat = jnp.zeros_like(like, jnp.int32)
    for axis, length in enumerate(flat.shape):
        flat = flat * length + lax.broadcasted_iota(jnp.int32, flat.shape, axis)
    return flat


def round_stochastically(x: jax.Array, noise: jax.Array) -> jax.Array:
    """Rounds fp32 `x` to a bf16 neighbour, without bias, by the high 16 bits of `noise`."""
    return upper_half(float_bits(x) + lax.shift_right_logical(noise, jnp.int32(16)))
