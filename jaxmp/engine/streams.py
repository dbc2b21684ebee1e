"""Gives the random streams of Flax's layers, such as `nnx.Dropout`, their keys within a step.

Flax keeps a key and a counter in each stream, and advances the counter as the model runs. The step
stores neither. Before a segment runs, each of its streams gets a new key made from the segment's
per-sample keys, which follow from the seed, the step, the sample and the block.

Flax draws a whole microbatch's mask from one key, which would tie the masks to the mesh and the
microbatch size. So these keys have a generator of their own. Its state is one Threefry key for each
sample, and it draws each sample's part of an array from that sample's key:

    bernoulli(key, p, (samples, ...))  =  stack(bernoulli(k, p, (...)) for k in the samples' keys)

An array whose first dimension is no multiple of the samples comes from the first sample's key.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.extend.random import define_prng_impl

from jaxmp.mesh import TENSOR, manual_index, manual_size
from jaxmp.nn import fold_keys
from jaxmp.utils import trees

_SITE = 2**30
"""This lies beyond the positions and sites that `jaxmp.nn` folds into the same keys."""


def microbatch_key(keys: jax.Array | None, own_positions: int | None = None) -> jax.Array:
    """Returns one key that draws each sample's values from its own of `keys`.

    Under sequence parallelism, `own_positions` is the length of this rank's shard of the sequence.
    Evaluation has no `keys`, and gets the same key every time.
    """
    if keys is None:
        return jax.random.key(0)
    seeds = jax.vmap(lambda key: jax.random.bits(key, (2,), jnp.uint32))(fold_keys(keys, _SITE))
    rank = jnp.full((len(keys), 1), manual_index(TENSOR) if own_positions else 0, jnp.uint32)
    generator = _generator(len(keys), own_positions, manual_size(TENSOR))
    return jax.random.wrap_key_data(jnp.hstack([seeds, rank]), impl=generator)


def reseed(module: nnx.Module, key: jax.Array) -> None:
    """Starts each of the module's streams from its own fold of `key`, in place."""
    for number, x in enumerate(trees.variables_by_path(nnx.state(module, nnx.RngState)).values()):
        if isinstance(x, nnx.RngKey):  # Layers that `nnx.vmap` stacked have a stack of keys.
            x.set_value(jax.random.split(jax.random.fold_in(key, number), x.shape))
        else:
            x.set_value(jnp.zeros(x.shape, x.dtype))


def set_mode(module: nnx.Module, *, training: bool) -> None:
    """Turns dropout off for evaluation, and on for training where the model has left that open."""
    for _, layer in nnx.iter_modules(module):
        settings = vars(layer)
        if "deterministic" in settings and (not training or settings["deterministic"] is None):
            layer.deterministic = not training  # type: ignore[attr-defined]


@functools.cache
def _generator(samples: int, own_positions: int | None, ranks: int) -> Any:
    """A key's data has a row for each sample: the two words of its key, and the tensor rank."""

    def threefry(row: jax.Array) -> jax.Array:
        return jax.random.wrap_key_data(row[:2], impl="threefry2x32")

    def fold_row(row: jax.Array, number: jax.Array) -> jax.Array:
        folded = jax.random.key_data(jax.random.fold_in(threefry(row), number))
        return jnp.concatenate([folded, row[2:]])

    fold_in: Any = jax.vmap(fold_row, (0, None))

    def split(data: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        numbers = jnp.arange(math.prod(shape), dtype=jnp.uint32) + jnp.uint32(2**31)
        return jax.vmap(fold_in, (None, 0))(data, numbers).reshape(*shape, *data.shape)

    def random_bits(data: jax.Array, width: int, shape: tuple[int, ...]) -> jax.Array:
        def draw(row: jax.Array, shape: tuple[int, ...]) -> jax.Array:
            return jax.random.bits(threefry(row), shape, jnp.dtype(f"uint{width}"))

        if not shape or shape[0] % samples:
            return draw(data[0], shape)
        is_shard = len(shape) > 2 and shape[1] == own_positions
        whole = (shape[1] * ranks, *shape[2:]) if is_shard else shape[1:]
        bits = jax.vmap(lambda row: draw(row, (shape[0] // samples, *whole)))(data)
        if is_shard:
            bits = lax.dynamic_slice_in_dim(bits, data[0, 2] * shape[1], shape[1], 2)
        return bits.reshape(shape)

    def seed(_: jax.Array) -> jax.Array:
        raise TypeError("This generator's keys come from the training step, not from a seed.")

    name = f"samples{samples}" + (f"_{ranks}x{own_positions}" if own_positions else "")
    return define_prng_impl(
        key_shape=(samples, 3),
        seed=seed,
        split=split,
        random_bits=random_bits,
        fold_in=fold_in,
        name=name,
        tag=name,
    )
