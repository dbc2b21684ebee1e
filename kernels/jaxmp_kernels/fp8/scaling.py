"""Defines a matrix in FP8, and chooses its scale."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

E4M3, E5M2 = jnp.dtype(jnp.float8_e4m3fn), jnp.dtype(jnp.float8_e5m2)

_MANTISSA_BITS = 23
# The largest number of both formats is 1.75 times a power of two. Added to the bits of an fp32
# number, this carries into the exponent if the mantissa exceeds 1.75.
_CARRY = 2**21 - 1


class Quantized(NamedTuple):
    """Stands for `matrix * scale`.

    FP8 tensor cores read both operands along the contracted axis, so a matrix that enters two
    matmuls is also stored `transposed`. A copy that no matmul reads is None.
    """

    matrix: Any
    transposed: Any
    scale: jax.Array

    @property
    def T(self) -> "Quantized":
        return Quantized(self.transposed, self.matrix, self.scale)


class Copies(NamedTuple):
    """Says in which format to quantize a matrix, and which fields of `Quantized` to write."""

    dtype: jnp.dtype
    matrix: bool = False
    transposed: bool = False


def amax(x: jax.Array, axis: int | None = None) -> jax.Array:
    """Returns the largest magnitude in `x` as fp32. It is NaN if any element is."""
    return jnp.abs(x).max(axis, initial=0).astype(jnp.float32)


def scale_for(largest: jax.Array, dtype: jnp.dtype) -> jax.Array:
    """Returns the least power of two that brings the magnitude `largest` into the range of `dtype`.

    A GPU's cast clips infinity to a finite number. So where `largest` is not finite the scale is
    NaN, which makes every product NaN, and the optimizer skips the step.

    >>> scale_for(jnp.array([448, 449, 1, jnp.inf]), E4M3).tolist()
    [1.0, 2.0, 0.00390625, nan]
    """
    exponent = (lax.bitcast_convert_type(largest, jnp.int32) + _CARRY) >> _MANTISSA_BITS
    # The least exponent keeps the scale of zeros a normal number, whose reciprocal is finite.
    exponent = jnp.maximum(exponent - (jnp.finfo(dtype).maxexp - 1), 1)
    scale = lax.bitcast_convert_type(exponent << _MANTISSA_BITS, jnp.float32)
    return jnp.where(jnp.isfinite(largest), scale, jnp.nan)
