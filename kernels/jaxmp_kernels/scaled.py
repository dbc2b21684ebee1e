"""Stores Adam's moments as fp16 or int8, with a 16-bit scale for each block of 32 elements.

Moments span far more orders of magnitude than fp16 or int8 can, but neighbouring elements are
alike, so each block gets its own scale, as in the 8-bit optimizers of Dettmers et al. Here both
formats shift low bits off the fp32 bit pattern. The values that they can hold therefore lie on a
grid that does not move with the scale, stochastic rounding has no bias, and a scale has all of
fp32's range. The same functions run inside the kernels.

- In fp16, the values are multiplied by a power of two, whose upper 16 bits are the scale.
- In int8, the values count equal steps through the fp32 bit patterns, which is nearly a logarithmic
  code. The steps end at the block's largest magnitude, rounded up, whose upper bits are the scale.
  The scale's last three bits give the step: the finest, from a 1024th of an octave to an eighth,
  that still reaches down to the block's smallest magnitude.
"""

from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jaxmp_kernels.bits import INFINITY, MAGNITUDE, QUIET_NAN, SIGN, from_bits

BLOCK = 32
_FINEST, _COARSEST = 13, 20  # These bound the number of bits that int8 shifts off.
_LEAST_NORMAL, _FP16_LEAST_NORMAL = 0x800000, 0x400
_FP16_SHIFT, _FP16_BIAS = 13, 15
_FP16_TOP = 14  # A block's largest value gets this exponent, which rounding may raise by one.


class ScaledArray(NamedTuple):
    """Holds a moment in fp16 or int8. `jaxmp.moments` decodes it.

    `values` has the parameter's shape. `scales` has one int16 bit pattern for each block of the
    last dimension, whose last block may be incomplete.
    """

    values: jax.Array
    scales: jax.Array


type Moment = jax.Array | ScaledArray


class Blocks(Protocol):
    """Reduces an int32 array to one number per block, and broadcasts such numbers back."""

    def largest(self, x: jax.Array) -> jax.Array: ...

    def least(self, x: jax.Array) -> jax.Array: ...

    def broadcast(self, x: jax.Array) -> jax.Array: ...


class RowBlocks(NamedTuple):
    """Implements `Blocks` in XLA, for rows of `length` elements."""

    length: int

    def largest(self, x: jax.Array) -> jax.Array:
        if rest := -self.length % BLOCK:
            x = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, rest)], constant_values=SIGN)
        return x.reshape(*x.shape[:-1], -1, BLOCK).max(-1)

    def least(self, x: jax.Array) -> jax.Array:
        return ~self.largest(~x)

    def broadcast(self, x: jax.Array) -> jax.Array:
        repeated = lax.broadcast_in_dim(x, (*x.shape, BLOCK), range(x.ndim))
        return repeated.reshape(*x.shape[:-1], -1)[..., : self.length]


def is_scaled(node: object) -> bool:
    return isinstance(node, ScaledArray)


def values_of(moment: Moment) -> jax.Array:
    return moment.values if isinstance(moment, ScaledArray) else moment


def scales_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (*shape[:-1], -(-shape[-1] // BLOCK))


def decode(x: ScaledArray, blocks: Blocks, *, signed: bool) -> jax.Array:
    """Returns the fp32 array. Values and scales of zero stand for zeros."""
    scales = x.scales.astype(jnp.int32)
    if x.values.dtype == jnp.float16:
        return x.values.astype(jnp.float32) * blocks.broadcast(from_bits(scales << 16))
    bottom, shift = _grid(scales, signed)
    code = x.values.astype(jnp.int32)
    steps = code & _steps(signed)
    bits = blocks.broadcast(bottom) + steps * blocks.broadcast(1 << shift)
    return from_bits(jnp.where(steps == 0, 0, bits) | (code & SIGN) if signed else bits)


def encode(
    x: jax.Array, dtype: DTypeLike, noise: jax.Array, blocks: Blocks, *, signed: bool
) -> ScaledArray:
    """Rounds fp32 `x` to a neighbour, without bias, by the high bits of int32 `noise`.

    A value too small for its block becomes zero if `signed`, and otherwise the least number
    that the block holds. Either way Adam's step shrinks, and never grows.
    """
    bits = lax.bitcast_convert_type(x, jnp.int32)
    magnitude = jnp.minimum(bits & MAGNITUDE, QUIET_NAN)
    largest = blocks.largest(magnitude)
    if dtype == jnp.float16:
        power = jnp.maximum((largest & INFINITY) - (_FP16_TOP << 23), _LEAST_NORMAL)
        zero = power - (_FP16_BIAS << 23)  # Here fp16's exponent would be 0.
        above = magnitude - blocks.broadcast(zero) + _high_bits(noise, 32 - _FP16_SHIFT)
        code = above >> _FP16_SHIFT
        if signed:
            underflows = (code < _FP16_LEAST_NORMAL) | (magnitude < _LEAST_NORMAL)
            code = jnp.where(underflows, 0, code) | ((bits >> 16) & 0x8000)
        else:
            code = jnp.maximum(code, _FP16_LEAST_NORMAL)
        values = lax.bitcast_convert_type(code.astype(jnp.int16), jnp.float16)
        scales = jnp.where(largest == 0, 0, jnp.where(largest < INFINITY, power, largest) >> 16)
        return ScaledArray(values, scales.astype(jnp.int16))

    top = (largest + (2**_COARSEST - 1)) & -(2**_COARSEST)
    span = top - blocks.least(magnitude)
    # The span grows by a 32nd, because 7 or 8 bits count one step fewer than a power of two.
    shift = 32 - _steps(signed).bit_length() - lax.clz(span + (span >> 5))
    scales = (top >> 16) | (jnp.minimum(jnp.maximum(shift, _FINEST), _COARSEST) - _FINEST)
    bottom, shift = _grid(scales, signed)
    above = magnitude - blocks.broadcast(bottom) + _high_bits(noise, blocks.broadcast(32 - shift))
    code = jnp.maximum(above, 0) >> blocks.broadcast(shift)
    code = code | ((bits >> 24) & 0x80) if signed else code
    return ScaledArray(code.astype(jnp.int8), scales.astype(jnp.int16))


def _steps(signed: bool) -> int:
    return 127 if signed else 255


def _grid(scales: jax.Array, signed: bool) -> tuple[jax.Array, jax.Array]:
    """Returns the fp32 bit pattern at which int8's steps start, and the log2 of a step."""
    shift = (scales & 7) + _FINEST
    return jnp.maximum(((scales & ~7) << 16) - (_steps(signed) << shift), 0), shift


def _high_bits(noise: jax.Array, dropped: jax.Array | int) -> jax.Array:
    return lax.shift_right_logical(noise, jnp.asarray(dropped, jnp.int32))
