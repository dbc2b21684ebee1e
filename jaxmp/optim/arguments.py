"""Reads a step's parameters, gradients and state, and checks them against each other."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxmp.optim.clipping import ClipSettings
from jaxmp.optim.layout import Layout, LeafLayout
from jaxmp.optim.master import StoredMaster
from jaxmp.policy import FLOAT_DTYPES, is_frozen
from jaxmp.utils import trees
from jaxmp.utils.trees import KeyPath, PyTree
from jaxmp_kernels import SplitArray
from jaxmp_kernels.remainder import Gradient


class Inputs(NamedTuple):
    """Holds a step's arguments. The lists follow `paths`, the trainable leaves of `tree`."""

    tree: PyTree
    paths: list[KeyPath]
    layout: Layout
    params: list[jax.Array]
    grads: list[Gradient]
    masters: list[StoredMaster]
    clip_settings: ClipSettings
    may_be_stale: bool = False
    """An Optax wrapper may have moved the parameters away from their fp32 copies."""


def trainable(tree: PyTree) -> dict[KeyPath, jax.Array]:
    """Returns the leaves to train by path. It leaves out integer, empty and frozen ones."""
    params, variables = {}, trees.variables_by_path(tree)
    for path, leaf in trees.by_path(tree).items():
        leaf = leaf if hasattr(leaf, "dtype") else jnp.asarray(leaf)
        is_inexact = jnp.issubdtype(leaf.dtype, jnp.inexact)
        if is_inexact and leaf.size and not is_frozen(variables.get(path)):
            _check_dtype(leaf, "The parameter", path)
            params[path] = leaf if isinstance(leaf, jax.Array) else jnp.asarray(leaf)
    return params


def read_gradients(
    grads: PyTree, tree: PyTree, params: dict[KeyPath, jax.Array], layout: Layout
) -> list[Gradient]:
    """Returns a gradient for each of `params`, in the shape of the parameter or of its shard."""
    given = trees.by_path(grads)
    untrained = trees.by_path(tree).keys() - params.keys()
    fix = "Differentiate with respect to the same tree that you pass as params."
    trees.check_same_paths(given.keys() - untrained, params, "gradient", fix)
    gradients = []
    for (path, param), leaf in zip(params.items(), layout.leaves, strict=True):
        gradient = given[path]
        if not isinstance(gradient, SplitArray) and not hasattr(gradient, "dtype"):
            gradient = jnp.asarray(gradient)
        if isinstance(gradient, SplitArray) and gradient.remainder.dtype != jnp.int16:
            raise TypeError(
                f"The gradient of {trees.name(path)} is a bf16 + int16 pair that another "
                "transformation has changed. Give pairs straight to the jaxmp optimizer, or ask "
                "value_and_grad for reduce_dtype=jnp.float32."
            )
        array = gradient.high if isinstance(gradient, SplitArray) else gradient
        _check_dtype(array, "The gradient of", path)
        if array.shape not in (param.shape, _state_shape(param, leaf, layout)):
            raise ValueError(
                f"The gradient of {trees.name(path)} has shape {array.shape}, but the parameter "
                f"has {param.shape}. {fix}"
            )
        gradients.append(gradient)
    return gradients


def read_state(inputs: Inputs, field: PyTree, name: str, dtypes: Sequence[Any]) -> list[Any]:
    """Returns a state field's array for each parameter, or None where its entry in `dtypes` is."""
    arrays, layout = trees.by_path(field), inputs.layout
    fix = "Use the state that this optimizer's init made from these parameters."
    expected = [path for path, dtype in zip(inputs.paths, dtypes, strict=True) if dtype is not None]
    trees.check_same_paths(arrays, expected, f"state's {name}", fix)
    if layout.mesh.manual_axes:
        fix += (
            " Give the shard_map the state's own specs, and pass the parameters as they came in, "
            "not cast to varying."
        )
    for path, param, leaf, dtype in zip(
        inputs.paths, inputs.params, layout.leaves, dtypes, strict=True
    ):
        shape = _state_shape(param, leaf, layout)
        if dtype is not None and (arrays[path].shape, arrays[path].dtype) != (shape, dtype):
            raise ValueError(
                f"The state's {name} for {trees.name(path)} is {arrays[path].dtype}"
                f"{list(arrays[path].shape)}, but {jnp.dtype(dtype)}{list(shape)} is needed. {fix}"
            )
    return [arrays.get(path) for path in inputs.paths]


def _check_dtype(array: jax.Array, what: str, path: KeyPath) -> None:
    if array.dtype not in FLOAT_DTYPES.values():
        raise TypeError(
            f"{what} {trees.name(path)} is {array.dtype}. Cast it to float32, bfloat16 or float16."
        )


def _state_shape(param: jax.Array, leaf: LeafLayout, layout: Layout) -> tuple[int, ...]:
    """Returns the shard's shape inside the caller's `shard_map`, and elsewhere the global one."""
    inside = set(leaf.zero_axes) & set(layout.mesh.manual_axes)
    return leaf.shard_shape(param.shape) if inside else param.shape
