"""Weights that lie on the host, and how each device gets its shard of them."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np

from jaxmp.utils.trees import KeyPath

type Shapes = Mapping[KeyPath, tuple[int, ...]]
type Weights = Mapping[KeyPath, np.ndarray]
"""By the model's own paths, without the vocabulary's padding. They may be memory maps."""


@runtime_checkable
class PretrainedWeights(Protocol):
    """What the training step needs of the result of `jaxmp.open_pretrained`."""

    def weights_for(self, model: Any) -> Weights:
        """Returns the stored weights of `model`, or raises if it cannot take them."""


def shard_weight(
    weights: Weights,
    path: KeyPath,
    like: jax.ShapeDtypeStruct,
    convert: Callable[[np.ndarray], np.ndarray] | None = None,
) -> jax.Array:
    """An array of the type `like`. Each device's part is read on its own, and padded with zeros.

    `convert` makes a part from its fp32 values, in place of a cast.
    """

    def read(index: Any) -> np.ndarray:
        found = weights[path][index]
        part = np.zeros(like.sharding.shard_shape(like.shape), np.float32)
        part[: len(found)] = cast(found, np.float32, path)
        return cast(part, like.dtype, path) if convert is None else convert(part)

    return jax.make_array_from_callback(like.shape, like.sharding, read, dtype=like.dtype)


def cast(x: np.ndarray, dtype: Any, path: Collection[str]) -> np.ndarray:
    """Refuses what is not finite in `dtype`."""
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
