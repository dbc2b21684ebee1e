"""Loads weights from the host, so that each device reads only its own shard."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np

from jaxmp.utils.trees import KeyPath

type Shapes = Mapping[KeyPath, tuple[int, ...]]
type Weights = Mapping[KeyPath, np.ndarray]
"""These have the model's paths and no vocabulary padding, and may be memory maps."""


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

    `convert` makes a shard from its fp32 values, in place of a cast.
    """

    def read(index: Any) -> np.ndarray:
        stored = weights[path][index]
        shard = np.zeros(like.sharding.shard_shape(like.shape), np.float32)
        shard[: len(stored)] = cast(stored, np.float32, path)
        return cast(shard, like.dtype, path) if convert is None else convert(shard)

    return jax.make_array_from_callback(like.shape, like.sharding, read, dtype=like.dtype)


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
