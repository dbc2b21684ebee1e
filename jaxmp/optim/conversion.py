"""Reads moments as fp32, and converts a state to other moment dtypes or another master mode."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh

from jaxmp.optim.layout import named_sharding
from jaxmp.optim.master import master_params, set_master_params
from jaxmp.optim.moment_storage import by_parameter
from jaxmp.optim.state import AdamState, is_state, map_states, require_states
from jaxmp.utils import trees
from jaxmp.utils.trees import PyTree
from jaxmp_kernels.moments import read_moment, write_moment
from jaxmp_kernels.scaled import Moment, ScaledArray, is_scaled, values_of
from jaxmp_kernels.tiles import ArrayTile

_SEED = 2**24  # Steps use the seeds below this one for their stochastic rounding.


def moments(state: PyTree) -> tuple[PyTree, PyTree]:
    """Returns Adam's first and second moments, `mu` and `nu`, in fp32 however they are stored.

    `state` may belong to any chain or wrapper around one `jaxmp.adamw` or `jaxmp.muon`, whose
    matrices have None for `nu`. Call this outside any `shard_map`.

    >>> import jaxmp
    >>> tx, ones = jaxmp.adamw(1e-3, b1=0.5, mu_dtype="int8"), jnp.ones((1, 2))
    >>> mu, nu = moments(tx.step(ones, tx.init(ones), ones)[1])
    >>> print(mu)
    [[0.5 0.5]]
    """
    found = [node for node in require_states(state) if isinstance(node, AdamState)]
    if len(found) != 1:
        raise ValueError(
            f"moments reads the state of one jaxmp.adamw, but this holds {len(found)}. Pass the "
            "part of the state that belongs to one."
        )

    def read(x: Moment, *, signed: bool) -> Moment:
        values = values_of(x)
        like = jax.ShapeDtypeStruct(values.shape, jnp.float32, sharding=named_sharding(values))
        return convert_moment(x, like, signed=signed)

    mu = jax.tree.map(functools.partial(read, signed=True), found[0].mu, is_leaf=is_scaled)
    nu = jax.tree.map(functools.partial(read, signed=False), found[0].nu, is_leaf=is_scaled)
    return mu, nu


def convert_state(
    params: PyTree, state: PyTree, tx: optax.GradientTransformation
) -> tuple[PyTree, PyTree]:
    """Returns `params` and `state` converted for a `tx` with other moment dtypes or `master` mode.

    Counters, the loss scale and the rest of a chain carry over. Moments are rounded as a step
    rounds them, and `master="none"` drops the bits that the parameters do not hold. The results
    may share arrays with the arguments.

    >>> import jaxmp
    >>> params = jnp.ones((2, 64), jnp.bfloat16)
    >>> state = jaxmp.adamw(1e-3).init(params)
    >>> params, state = convert_state(params, state, jaxmp.adamw(1e-3, nu_dtype="int8"))
    >>> state.nu.values.dtype, state.nu.scales.shape
    (dtype('int8'), (2, 2))
    """
    weights, fresh, state = master_params(params, state), tx.init(params), trees.bare(state)
    if _structure(state) != _structure(fresh):
        raise ValueError(
            "convert_state changes moment dtypes and the master mode, but tx differs from the "
            "state's optimizer in more: in its chain, its rule, its parameters or having a loss "
            "scale. Use the same, or call tx.init."
        )

    def carry(old: Any, new: Any) -> Any:
        fields = {name: getattr(new, name) for name in ("remainder", "master", "checksum")}
        if isinstance(old, AdamState):
            for name in ("mu", "nu"):
                convert = functools.partial(convert_moment, signed=name == "mu")
                both = getattr(old, name), getattr(new, name)
                fields[name] = jax.tree.map(convert, *both, is_leaf=is_scaled)
        return old._replace(**fields)

    return set_master_params(params, map_states(carry, state, fresh), weights)


def convert_moment(x: Moment, like: Any, *, signed: bool) -> Moment:
    """Returns the global array `x` with the dtype and sharding of `like`, which may be abstract."""
    old, shardings = (tuple(map(named_sharding, jax.tree.leaves(tree))) for tree in (x, like))
    dtype = values_of(like).dtype
    if dtype == values_of(x).dtype and shardings == old:
        return x
    return _recoder(dtype, signed, shardings)(x)


@functools.lru_cache(256)
def _recoder(dtype: jnp.dtype, signed: bool, flat: tuple[Any, ...]) -> Callable[[Moment], Moment]:
    def recode(x: Moment) -> Moment:
        if values_of(x).dtype == dtype:
            return x
        tile = ArrayTile(values_of(x))
        fp32 = read_moment(x, tile.blocks, signed=signed)
        return write_moment(fp32, dtype, tile.blocks, tile.indices, _SEED, signed=signed)

    if flat[0] is None:
        return jax.jit(recode)
    mesh, shardings = flat[0].mesh, ScaledArray(*flat) if flat[1:] else flat[0]
    # Devices may share a block and its scale, so XLA must partition the work.
    axes = mesh.explicit_axes
    sharded = jax.sharding.auto_axes(recode, axes=axes, out_sharding=shardings) if axes else recode
    return jax.jit(sharded, out_shardings=shardings if isinstance(mesh, Mesh) else None)


def _structure(state: PyTree) -> Any:
    """Returns what a conversion cannot change: the tree, the shapes, and having a loss scale."""

    def describe(node: Any) -> Any:
        if not is_state(node):
            return jnp.shape(node)
        both = by_parameter((node.mu, node.nu)) if isinstance(node, AdamState) else {}
        shapes = {path: values_of(x).shape for path, x in both.items()}
        return type(node), node.loss_scale is None, shapes

    nodes, structure = jax.tree.flatten(state, is_state)
    return structure, list(map(describe, nodes))
