"""Dropout whose masks depend on the sample and the position, not on the mesh or the microbatch.

Layers take `keys`, one for each sample, or None for no dropout. A caller folds a different number
into them for each layer that it calls. A position's key seeds a quick hash of each feature.
"""

import functools
from contextlib import AbstractContextManager
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmp.mesh import TENSOR, manual_index, manual_size
from jaxmp.parallel.collectives import is_sequence_parallel, local_shard
from jaxmp.utils.ranges import RATE

type Masks = Literal["hashed", "drawn"]
"""Runs that began in format 1 or 2 draw every element from the key, which is slower."""

_masks = jax.make_user_context("hashed")


def use_masks(masks: Masks) -> AbstractContextManager[None]:
    return _masks(masks)


def sample_keys(key: jax.Array, samples: jax.Array) -> jax.Array:
    """One key for each of `samples`, the samples' numbers in the global batch."""
    return jax.vmap(jax.random.fold_in, (None, 0))(key, samples)


def fold_keys(keys: jax.Array | None, site: jax.typing.ArrayLike) -> jax.Array | None:
    """New `keys` for one `site` of dropout, a number that no other site has. None stays None."""
    return None if keys is None else jax.vmap(jax.random.fold_in, (0, None))(keys, site)


def dropout(
    x: jax.Array, rate: float, keys: jax.Array | None, *, split: int | None = None
) -> jax.Array:
    """Drops elements of `x`, of shape (samples, positions, ...), and scales up the rest.

    `keys` come from `sample_keys`, one for each sample. With None, `x` is returned as it is.
    Between a column and a row layer, `split` names the dimension that the tensor ranks divide.
    """
    RATE.check("rate", rate, "The dropout rate")
    if keys is None or rate == 0:
        return x
    if split is None and is_sequence_parallel():
        split = 1
    dim = None if split is None or manual_size(TENSOR) == 1 else split % x.ndim
    positions = jnp.arange(x.shape[1]) + (manual_index(TENSOR) * x.shape[1] if dim == 1 else 0)
    if _masks.value == "drawn":
        return _scaled_where(_drawn_mask(x, rate, keys, positions, dim), x, rate)

    def seeds_of(key: jax.Array) -> jax.Array:
        return jax.vmap(lambda k: jax.random.bits(k, (2,), jnp.uint32))(sample_keys(key, positions))

    # Or XLA runs the keys' costly generator again for every element.
    seeds = lax.optimization_barrier(jax.vmap(seeds_of)(keys))
    features = jnp.zeros(x.shape[2:], jnp.uint32)
    for d, length in enumerate(x.shape[2:], 2):
        ranks, rank = (manual_size(TENSOR), manual_index(TENSOR)) if d == dim else (1, 0)
        own = lax.broadcasted_iota(jnp.uint32, features.shape, d - 2) + jnp.uint32(rank * length)
        features = features * (length * ranks) + own
    return _drop(rate, x, seeds, features)


# The backward pass makes the mask again, which is quicker than to store it.
@functools.partial(jax.checkpoint, static_argnums=0)
def _drop(rate: float, x: jax.Array, seeds: jax.Array, features: jax.Array) -> jax.Array:
    """`seeds` are (samples, positions, 2), and `features` numbers the elements of a position."""
    first, second = (lax.expand_dims(seeds[..., i], range(2, x.ndim)) for i in range(2))
    bits = features[None, None] * np.uint32(0x9E3779B9) + first
    bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B) + second
    bits = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
    return _scaled_where(bits >= np.uint32(rate * 2**32), x, rate)


def _drawn_mask(
    x: jax.Array, rate: float, keys: jax.Array, positions: jax.Array, dim: int | None
) -> jax.Array:
    whole = [n * manual_size(TENSOR) if d == dim else n for d, n in enumerate(x.shape)][2:]
    draw = jax.vmap(lambda key: jax.random.bernoulli(key, 1 - rate, whole))
    mask = jax.vmap(lambda key: draw(sample_keys(key, positions)))(keys)
    return local_shard(mask, dim) if dim is not None and dim > 1 else mask


def _scaled_where(mask: jax.Array, x: jax.Array, rate: float) -> jax.Array:
    # In fp32: 1 / 0.9 rounded to bf16 would shrink every activation by 0.16%.
    scaled = (x.astype(jnp.float32) / (1 - rate)).astype(x.dtype)
    return jnp.where(mask, scaled, 0)
