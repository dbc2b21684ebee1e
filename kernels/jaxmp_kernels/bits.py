"""Converts between floating-point numbers and their bits, as int32."""

import jax
import jax.numpy as jnp
from jax import lax

SIGN = -0x80000000
MAGNITUDE = 0x7FFFFFFF
INFINITY = 0x7F800000  # It is also the exponent's mask.
QUIET_NAN = 0x7FC00000


def float_bits(x: jax.Array) -> jax.Array:
    """Returns the bits of fp32 `x`, with every NaN replaced by one that stays NaN when rounded."""
    bits = lax.bitcast_convert_type(x, jnp.int32)
    return jnp.where((bits & MAGNITUDE) > INFINITY, jnp.int32(QUIET_NAN), bits)


def from_bits(bits: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(bits, jnp.float32)


def upper_half(bits: jax.Array) -> jax.Array:
    """Returns the bf16 array that is held in the upper half of int32 `bits`."""
    return lax.bitcast_convert_type((bits >> 16).astype(jnp.int16), jnp.bfloat16)


def half_bits(x: jax.Array) -> jax.Array:
    """Returns the bits of a 16-bit array, extended by their sign."""
    return lax.bitcast_convert_type(x, jnp.int16).astype(jnp.int32)


def value_bits(x: jax.Array) -> jax.Array:
    """Returns the bits of a 16-bit array, with those of 0 in place of those of -0."""
    return jnp.where(half_bits(x) == -0x8000, 0, half_bits(x))
