"""Sums over many arrays in a way for which XLA needs few kernel launches."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jaxmp_kernels import backend, tiling
from jaxmp_kernels.remainder import Gradient, SplitArray, widen


def sum_squares(gradients: Sequence[Gradient], scale: jax.typing.ArrayLike = 1.0) -> jax.Array:
    """Returns the squared norm of `scale` times all of `gradients`, in fp32."""

    def squares(gradient: Gradient) -> jax.Array:
        return jnp.square(widen(gradient) * scale)

    if any(map(backend.is_partitioned, jax.tree.leaves(gradients))):
        # Concatenating shards would move them between devices.
        return jnp.stack([squares(gradient).sum() for gradient in gradients]).sum()
    arrays = [widen(x) if isinstance(x, SplitArray) else x for x in gradients]
    # XLA fuses a sum along rows with other work on the array.
    partial_sums = [squares(x).sum(-1) for x in arrays if x.size >= tiling.SMALL]
    if small := [x.astype(jnp.float32) for x in arrays if x.size < tiling.SMALL]:
        partial_sums.append(squares(_concatenate(small)).sum())
    return total(partial_sums)


def total(arrays: Sequence[jax.Array]) -> jax.Array:
    """Returns the sum of every element of a few small fp32 arrays."""
    return _concatenate(arrays).sum() if arrays else jnp.float32(0)


def _concatenate(arrays: Sequence[jax.Array]) -> jax.Array:
    # Without the barrier XLA goes back to one reduction per array.
    return lax.optimization_barrier(jnp.concatenate([x.ravel() for x in arrays]))
