"""Defines a matrix in FP8, and chooses its scale.

The scale is the least power of two that brings the largest magnitude into range. Finding that takes
a pass over memory, as long as the cast itself. So for a large matrix the scale is estimated from a
sample of its rows, with room for outliers. The cast then finds the true maximum, and starts again
with a larger scale if that did not fit. No value is ever clipped.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxmp_kernels import backend

E4M3, E5M2 = jnp.dtype(jnp.float8_e4m3fn), jnp.dtype(jnp.float8_e5m2)

type Elementwise = Callable[..., Sequence[jax.Array]]
"""It maps fp32 arrays to fp32 arrays. It must be hashable, as a key of the trace cache."""

_LARGE = 2**24  # Up to this many elements, a pass costs less than the launches that avoid it.
_STRIDE = 127  # A prime, so that the sample has tokens from all positions of a sequence.
# An estimate scales the mean magnitude to at most this. E4M3 then holds 896 times the mean, and
# keeps its full precision down to a sixteenth of it. E5M2 reaches much further both ways.
_SCALED_MEAN = 0.5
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


def identity(x: jax.Array) -> list[jax.Array]:
    return [x]


def is_sampled(inputs: Sequence[jax.Array]) -> bool:
    return sum(x.size for x in inputs) > _LARGE and backend.is_local(*inputs)


def estimate_scale(x: jax.Array, dtype: jnp.dtype) -> jax.Array:
    """Returns the scale of `x`, which may be too small only if `x` is sampled."""
    return estimate_scales(identity, [x], [dtype])[0]


def estimate_scales(
    function: Elementwise, inputs: Sequence[jax.Array], dtypes: Sequence[jnp.dtype]
) -> list[jax.Array]:
    """Returns what `estimate_scale` does for each result of `function(*inputs)`."""
    stride = _STRIDE if is_sampled(inputs) else 1
    results = function(*(x[::stride].astype(jnp.float32) for x in inputs))
    if not is_sampled(inputs):
        return list(map(scale_for, map(amax, results), dtypes))
    # One reduction for all maxima and sums spares XLA a dozen launches.
    magnitudes = [(jnp.abs(x),) * 2 for x in results]

    def combine(left: Any, right: Any) -> Any:
        return [(lax.max(a[0], b[0]), a[1] + b[1]) for a, b in zip(left, right, strict=True)]

    reduced = lax.reduce(magnitudes, [(jnp.float32(0),) * 2] * len(results), combine, (0, 1))
    scales = []
    for (largest, total), dtype in zip(reduced, dtypes, strict=True):
        room = total * (float(jnp.finfo(dtype).max) / _SCALED_MEAN / results[0].size)
        scales.append(scale_for(jnp.maximum(largest, room), dtype))
    return scales


def amax(x: jax.Array, axis: int | None = None) -> jax.Array:
    """Returns the largest magnitude in the fp32 array `x`, which is NaN if any element is."""
    # On a CPU the maximum of floats may lose a NaN. As an integer, NaN lies above infinity.
    bits = lax.bitcast_convert_type(jnp.abs(x), jnp.int32)
    return lax.bitcast_convert_type(bits.max(axis, initial=None if x.size else 0), jnp.float32)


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
    return jnp.where(largest < jnp.inf, scale, jnp.nan)
