"""Loads weights from the host, so that each device reads only its own shard.

The host never holds a whole model. Weights are memory maps, or are computed when they are asked
for, and their readers take them one at a time.
"""

import math
import typing
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np

from jaxmp.utils.trees import KeyPath

type Shapes = Mapping[KeyPath, tuple[int, ...]]
type Weights = Mapping[KeyPath, np.ndarray]
"""These have the model's paths and no vocabulary padding, and may be memory maps."""

_CHUNK = 2**22  # This many elements are cast or compared at a time.


class LazyWeights(Mapping[KeyPath, np.ndarray]):
    """Calls `read(path)` each time that a weight is asked for, and keeps none."""

    def __init__(self, paths: Iterable[KeyPath], read: Callable[[KeyPath], np.ndarray]) -> None:
        self._paths, self._read = dict.fromkeys(paths), read

    def __getitem__(self, path: KeyPath) -> np.ndarray:
        if path not in self._paths:
            raise KeyError(path)
        return self._read(path)

    def __contains__(self, path: object) -> bool:
        return path in self._paths

    def __iter__(self) -> Iterator[KeyPath]:
        return iter(self._paths)

    def __len__(self) -> int:
        return len(self._paths)


# As a pytree they are a dict, all of which is read.
jax.tree_util.register_pytree_node(
    LazyWeights,
    lambda weights: ([weights[path] for path in sorted(weights)], tuple(sorted(weights))),
    lambda paths, values: typing.cast(Any, dict(zip(paths, values, strict=True))),
)


def joined(first: Weights, second: Weights) -> Weights:
    """Returns the weights of both, and those of `second` where both have one. It reads none."""
    return LazyWeights([*first, *second], lambda path: (second if path in second else first)[path])


def without(weights: Weights, modules: Collection[str]) -> Weights:
    """Returns the weights outside the top-level `modules`. It reads none."""
    return LazyWeights((path for path in weights if path[0] not in modules), weights.__getitem__)


@runtime_checkable
class PretrainedWeights(Protocol):
    """The training step needs only this of the result of `jaxmp.open_pretrained`."""

    def weights_for(self, model: Any) -> Weights:
        """Returns the stored weights of `model`, or raises if it cannot take them."""


def shard_weight(
    weights: Weights,
    path: KeyPath,
    like: Any,
    convert: Callable[[np.ndarray], np.ndarray] | None = None,
) -> jax.Array:
    """Returns the weight with the shape, dtype and sharding of `like`, padded with zero rows.

    `convert` makes some of a shard's rows from their fp32 values, in place of a cast.
    """
    weight, shards = weights[path], dict[Any, np.ndarray]()

    def read(index: Any) -> np.ndarray:
        if index not in shards:  # Replicas ask for the same shard.
            stored = weight[index]
            shards[index] = np.zeros(like.sharding.shard_shape(like.shape), like.dtype)
            for rows in row_chunks(stored.shape):
                x = cast(stored[rows], np.float32, path)
                shards[index][rows] = cast(x, like.dtype, path) if convert is None else convert(x)
        return shards[index]

    return jax.make_array_from_callback(like.shape, like.sharding, read, dtype=like.dtype)


def row_chunks(shape: tuple[int, ...]) -> list[slice]:
    """Divides an array's first axis into slices that each take a few megabytes."""
    step = max(_CHUNK // max(math.prod(shape[1:]), 1), 1)
    return [slice(start, min(start + step, shape[0])) for start in range(0, shape[0], step)]


def groups_within[K](sizes: Mapping[K, int], limit: int) -> list[list[K]]:
    """Divides the keys, in order, into groups of at most `limit` in size. A larger key is alone."""
    groups: list[list[K]] = []
    room = -1
    for key, size in sizes.items():
        if size > room:
            groups.append([])
            room = limit
        groups[-1].append(key)
        room -= size
    return groups


def cast(x: np.ndarray, dtype: Any, path: Collection[str]) -> np.ndarray:
    """Casts the weight `x`, and raises if a value is not finite in `dtype`."""
    with np.errstate(over="ignore"):
        result = x.astype(dtype, order="C", copy=False)
    if not np.isfinite(result).all():
        value = x[~np.isfinite(result)][0]
        fix = "Use a wider dtype" if np.isfinite(value) else "The weights are damaged: use others"
        raise ValueError(
            f"The weight {'.'.join(path)} holds {float(value):g}, which is not finite in "
            f"{jnp.dtype(dtype)}. {fix}."
        )
    return result
