"""Reads and writes one of Adam's moments, whatever its storage format."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxmp_kernels import rounding, scaled
from jaxmp_kernels.scaled import Blocks, Moment, ScaledArray


def read_moment(moment: Moment, blocks: Blocks, *, signed: bool) -> jax.Array:
    """Returns the moment in fp32. The first moment is `signed`, and the second is not."""
    if isinstance(moment, ScaledArray):
        return scaled.decode(moment, blocks, signed=signed)
    return moment.astype(jnp.float32)


def write_moment(
    x: jax.Array,
    dtype: jnp.dtype,
    blocks: Blocks,
    indices: Callable[[], jax.Array],
    seed: jax.typing.ArrayLike,
    *,
    signed: bool,
) -> Moment:
    """Stores fp32 `x` in `dtype`, rounding stochastically so that a slow average keeps moving."""
    if dtype == jnp.float32:
        return x
    noise = rounding.noise(indices(), 2 * jnp.asarray(seed, jnp.int32) + int(signed))
    if dtype == jnp.bfloat16:
        return rounding.round_stochastically(x, noise)
    return scaled.encode(x, dtype, noise, blocks, signed=signed)
