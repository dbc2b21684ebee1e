"""Dropout whose masks depend on the sample and the position, not on the mesh or the microbatch.

Layers take `keys`, one for each sample, or None for no dropout. A caller folds a different number
into them for each layer that it calls.
"""

import jax
import jax.numpy as jnp

from jaxmp.mesh import TENSOR, manual_index, manual_size
from jaxmp.parallel.collectives import own_part, splits_positions


def sample_keys(key: jax.Array, samples: jax.Array) -> jax.Array:
    """One key for each of `samples`, the samples' numbers in the global batch."""
    return jax.vmap(jax.random.fold_in, (None, 0))(key, samples)


def fold_keys(keys: jax.Array | None, site: jax.typing.ArrayLike) -> jax.Array | None:
    return None if keys is None else jax.vmap(jax.random.fold_in, (0, None))(keys, site)


def dropout(
    x: jax.Array, rate: float, keys: jax.Array | None, *, split: int | None = None
) -> jax.Array:
    """Drops elements of `x`, of shape (samples, positions, ...), and scales up the rest.

    Between a column and a row layer, `split` names the dimension that the tensor ranks divide.
    """
    check_rate(rate, "The dropout rate")
    if keys is None or rate == 0:
        return x
    if split is None and splits_positions():
        split = 1
    dim = None if split is None or manual_size(TENSOR) == 1 else split % x.ndim
    positions = jnp.arange(x.shape[1]) + (manual_index(TENSOR) * x.shape[1] if dim == 1 else 0)
    whole = [n * manual_size(TENSOR) if d == dim else n for d, n in enumerate(x.shape)][2:]

    def sample_mask(key: jax.Array) -> jax.Array:
        position_keys = sample_keys(key, positions)
        return jax.vmap(lambda k: jax.random.bernoulli(k, 1 - rate, whole))(position_keys)

    mask = jax.vmap(sample_mask)(keys)
    if dim is not None and dim > 1:
        mask = own_part(mask, dim)
    # In fp32: 1 / 0.9 rounded to bf16 would shrink every activation by 0.16%.
    scaled = (x.astype(jnp.float32) / (1 - rate)).astype(x.dtype)
    return jnp.where(mask, scaled, 0)


def check_rate(rate: float, name: str) -> None:
    if not 0 <= rate < 1:
        raise ValueError(f"{name} must be at least 0 and below 1, not {rate}.")
