"""Stores an fp32 number exactly as its nearest bf16 and a signed 16-bit remainder.

A bf16 is the upper half of an fp32. So a bf16 parameter needs only 16 more bits to be its own fp32
master weight, where a separate master takes 32. Apex's distributed Adam calls this
`store_param_remainders`. The upper half is rounded to nearest, because the model computes with it,
and the remainder is then negative whenever it was rounded away from zero:

    bits(x) == (bits(high) << 16) + remainder

Everything here is integer arithmetic, because XLA on a GPU may drop a cast to bf16 and back.
The same functions run inside the kernels.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxmp_kernels.bits import INFINITY, MAGNITUDE, float_bits, from_bits, upper_half


class SplitArray(NamedTuple):
    """Holds an fp32 array as two halves.

    `high` is the nearest bf16, with ties away from zero. `remainder` is the int16 distance from it,
    in units of the last fp32 place.
    """

    high: jax.Array
    remainder: jax.Array


type Gradient = jax.Array | SplitArray


def split(x: jax.Array) -> SplitArray:
    """Splits fp32 into (bf16, int16). `join` undoes it bit for bit; a NaN stays a NaN.

    The bf16 half is the nearest value. Ties round away from zero, unlike a cast.

    >>> high, remainder = split(jnp.float32(0.1))
    >>> float(high), int(remainder)
    (0.10009765625, -13107)
    """
    return _split(_checked("split", "x", x, jnp.float32))


@jax.jit(inline=True)
def _split(x: jax.Array) -> SplitArray:
    bits = float_bits(x)
    return SplitArray(upper_half(bits + 0x8000), bits.astype(jnp.int16))


def join(high: jax.Array, remainder: jax.Array) -> jax.Array:
    """Returns the fp32 array that `split` took apart into bf16 `high` and int16 `remainder`.

    A stale remainder that would carry `high` past zero or infinity is dropped.

    >>> bool(join(*split(jnp.float32(0.1))) == jnp.float32(0.1))
    True
    """
    high = _checked("join", "high", high, jnp.bfloat16)
    remainder = _checked("join", "remainder", remainder, jnp.int16)
    if high.shape != remainder.shape:
        raise ValueError(
            f"join needs halves of one shape, but got {high.shape} and {remainder.shape}. "
            "Pass the pair that split returned."
        )
    return _join(high, remainder)


@jax.jit(inline=True)
def _join(high: jax.Array, remainder: jax.Array) -> jax.Array:
    bits = lax.bitcast_convert_type(high, jnp.int16).astype(jnp.int32) << 16
    magnitude, low = bits & MAGNITUDE, remainder.astype(jnp.int32)
    # A half that was overwritten with zero or infinity must not become NaN by a stale remainder.
    stale = ((magnitude == 0) & (low < 0)) | ((magnitude == INFINITY) & (low > 0))
    return from_bits(jnp.where(stale, bits, bits + low))


def widen(x: Gradient) -> jax.Array:
    """Returns the fp32 value of an array or of a pair."""
    return join(*x) if isinstance(x, SplitArray) else x.astype(jnp.float32)


def _checked(function: str, name: str, x: jax.Array, dtype: jax.typing.DTypeLike) -> jax.Array:
    found = x.dtype if hasattr(x, "dtype") else jnp.result_type(x)
    if found != dtype:
        wanted = jnp.dtype(dtype).name
        raise TypeError(
            f"{function} needs `{name}` in {wanted}, but got {found}. "
            f"Convert it with .astype(jnp.{wanted})."
        )
    return jnp.asarray(x)
