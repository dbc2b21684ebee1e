"""Implements dropout whose masks do not depend on the mesh or on the microbatch size.

Layers take `keys`: one JAX random key per sample, or None for no dropout. A caller folds a
different number into them for each layer that it calls. Each token then derives two 32-bit seeds
from its sample's key and its global position, and an element is kept if a hash of those seeds and
its global feature index reaches `rate * 2**32`. No step refers to a device, so every sharding gives
the same mask, without the per-rank generator states that Megatron tracks.
The hash is in `jaxmp_kernels.dropout`, so that a kernel drops the same elements.
"""

import functools
from contextlib import AbstractContextManager
from typing import Literal

import jax
import jax.numpy as jnp
from jax import lax

from jaxmp.mesh import TENSOR, manual_index, manual_size
from jaxmp.parallel.collectives import is_sequence_parallel, local_shard
from jaxmp.utils.ranges import RATE
from jaxmp_kernels.dropout import is_kept

# Runs that began in checkpoint format 1 or 2 keep the slower "drawn" masks, from JAX's generator.
type Masks = Literal["hashed", "drawn"]

_masks = jax.make_user_context("hashed")
LACKS_DRAWN_MASKS = "lacks the dropout masks of runs that began in checkpoint format 1 or 2"
"""This is why no kernel applies dropout unless `has_hashed_masks()`."""


def use_masks(masks: Masks) -> AbstractContextManager[None]:
    return _masks(masks)


def has_hashed_masks() -> bool:
    """Returns whether a kernel can compute this run's masks."""
    return bool(_masks.value == "hashed")


def sample_keys(key: jax.Array, samples: jax.Array) -> jax.Array:
    """Returns one key for each of `samples`, which are indices into the global batch."""
    return jax.vmap(jax.random.fold_in, (None, 0))(key, samples)


def fold_keys(keys: jax.Array | None, site: jax.typing.ArrayLike) -> jax.Array | None:
    """Returns new `keys` for a dropout `site`, a number that no other site has. None stays None."""
    return None if keys is None else jax.vmap(jax.random.fold_in, (0, None))(keys, site)


def dropout(
    x: jax.Array, rate: float, keys: jax.Array | None, *, split: int | None = None
) -> jax.Array:
    """Drops elements of `x`, of shape (batch, sequence, ...), and scales up the rest.

    `keys` come from `sample_keys`, one per sample. With None, `x` is returned as it is.
    Between a column and a row layer, `split` names the dimension that the tensor axis shards.
    """
    RATE.check("rate", rate, "The dropout rate")
    if keys is None or rate == 0:
        return x
    dim = _split_dim(x.ndim, split)
    if not has_hashed_masks():
        return _scaled_where(_drawn_mask(x, rate, keys, dim), x, rate)
    features = jnp.zeros(x.shape[2:], jnp.uint32)
    for d, length in enumerate(x.shape[2:], 2):
        ranks, rank = (manual_size(TENSOR), manual_index(TENSOR)) if d == dim else (1, 0)
        local = lax.broadcasted_iota(jnp.uint32, features.shape, d - 2)
        index = local + jnp.uint32(rank * length)
        features = features * (length * ranks) + index
    return _drop(rate, x, token_seeds(keys, x.shape, split=split), features)


def token_seeds(keys: jax.Array, shape: tuple[int, ...], *, split: int | None = None) -> jax.Array:
    """Returns the seeds, (batch, sequence, 2), that `dropout` hashes for an array of `shape`."""
    if len(keys) not in (1, shape[0]):
        raise ValueError(f"Dropout got {len(keys)} keys for {shape[0]} samples. Give one for each.")
    positions = _positions(shape, _split_dim(len(shape), split))

    def seeds_of(key: jax.Array) -> jax.Array:
        return jax.vmap(lambda k: jax.random.bits(k, (2,), jnp.uint32))(sample_keys(key, positions))

    # Without the barrier, XLA runs JAX's costly generator again for every element.
    return jnp.broadcast_to(lax.optimization_barrier(jax.vmap(seeds_of)(keys)), (*shape[:2], 2))


def _split_dim(ndim: int, split: int | None) -> int | None:
    """Returns the dimension that the tensor axis shards, or None if the array is whole."""
    if split is None and is_sequence_parallel():
        split = 1
    return None if split is None or manual_size(TENSOR) == 1 else split % ndim


def _positions(shape: tuple[int, ...], dim: int | None) -> jax.Array:
    return jnp.arange(shape[1]) + (manual_index(TENSOR) * shape[1] if dim == 1 else 0)


@functools.partial(jax.checkpoint, static_argnums=0)
def _drop(rate: float, x: jax.Array, seeds: jax.Array, features: jax.Array) -> jax.Array:
    """Hashes `seeds`, (batch, sequence, 2), with the global feature indices, and masks `x`."""
    first, second = (lax.expand_dims(seeds[..., i], range(2, x.ndim)) for i in range(2))
    return _scaled_where(is_kept(rate, first, second, features[None, None]), x, rate)


def _drawn_mask(x: jax.Array, rate: float, keys: jax.Array, dim: int | None) -> jax.Array:
    positions = _positions(x.shape, dim)
    shape = [n * manual_size(TENSOR) if d == dim else n for d, n in enumerate(x.shape)][2:]
    draw = jax.vmap(lambda key: jax.random.bernoulli(key, 1 - rate, shape))
    mask = jax.vmap(lambda key: draw(sample_keys(key, positions)))(keys)
    return local_shard(mask, dim) if dim is not None and dim > 1 else mask


def _scaled_where(mask: jax.Array, x: jax.Array, rate: float) -> jax.Array:
    # This is fp32 because 1 / 0.9 rounded to bf16 would shrink every activation by 0.16%.
    scaled = (x.astype(jnp.float32) / (1 - rate)).astype(x.dtype)
    return jnp.where(mask, scaled, 0)
