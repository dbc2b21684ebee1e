"""Stochastic rounding to bf16, from a hash of an element's position and a seed."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxmp_kernels.remainder import float_bits, upper_half


def mix(x: jax.Array) -> jax.Array:
    """Scrambles int32 `x` one to one, so that every input bit reaches every output bit."""
    for _ in range(2):
        x = (x ^ lax.shift_right_logical(x, jnp.int32(16))) * 0x45D9F3B
    return x ^ lax.shift_right_logical(x, jnp.int32(16))


def round_stochastically(x: jax.Array, noise: jax.Array) -> jax.Array:
    """Rounds fp32 `x` to a bf16 neighbour, without bias, by the low 16 bits of `noise`."""
    return upper_half(float_bits(x) + (noise & 0xFFFF))
