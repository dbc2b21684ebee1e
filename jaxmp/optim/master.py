"""Master weights: the fp32 values that the optimizer updates, and rounds to 16-bit parameters.

A bf16 number has 8 significant bits, so adding 1e-4 to a weight of 1 changes nothing. The usual fix
is an fp32 copy of each parameter (`master="full"`), which fp16 needs. But bf16 is the high 16 bits
of fp32, so for bf16 it is enough to keep the low 16 bits, the *remainder*. The parameter and its
int16 remainder together are the exact fp32 weight, for 2 extra bytes instead of 4. Apex's
`DistributedFusedAdam` calls this `store_param_remainders`.
"""

from collections.abc import Callable, Mapping
from typing import Literal

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding

from jaxmp.optim import updates
from jaxmp.optim.clipping import unless_skipped
from jaxmp.optim.state import State, map_states, require_states
from jaxmp.policy import is_float
from jaxmp.utils import trees
from jaxmp.utils.trees import KeyPath, PyTree
from jaxmp_kernels.adam import read_master, reset_if_stale, write_master
from jaxmp_kernels.updates import NO_CHANGE, reachable_remainder

type MasterMode = Literal["auto", "remainder", "full", "none"]
type StoredMaster = tuple[jax.Array | None, jax.Array | None]
"""This pair is a parameter's remainder and its fp32 copy, of which at least one is None."""
type Stored = tuple[jax.Array, jax.Array | None, jax.Array | None]
"""This is a parameter, followed by its `StoredMaster`."""


def resolve_modes(params: Mapping[KeyPath, jax.Array], mode: MasterMode) -> list[MasterMode]:
    """Returns each parameter's mode, with "auto" resolved. An fp32 parameter needs no master."""
    if mode == "remainder":
        unfit = [path for path, x in params.items() if x.dtype == jnp.float16]
        if not any(x.dtype == jnp.bfloat16 for x in params.values()):
            unfit = list(params)
        if unfit:
            raise ValueError(
                f'master="remainder" needs bfloat16 parameters, the upper half of float32, but '
                f'{trees.name(unfit[0])} is {params[unfit[0]].dtype}. Use master="full" for fp16, '
                'or master="auto".'
            )

    def resolve(param: jax.Array) -> MasterMode:
        if param.dtype == jnp.float32:
            return "none"
        if mode == "auto":
            return "remainder" if param.dtype == jnp.bfloat16 else "full"
        return mode

    return [resolve(param) for param in params.values()]


def initial(shard: jax.Array, mode: MasterMode) -> StoredMaster:
    return (
        jnp.zeros_like(shard, jnp.int16) if mode == "remainder" else None,
        shard.astype(jnp.float32) if mode == "full" else None,
    )


def read(stored: Stored, may_be_stale: bool) -> jax.Array:
    """Returns the fp32 weight, after resetting a copy that `may_be_stale` to its parameter."""
    param, remainder, master = stored
    if may_be_stale and master is not None:
        return reset_if_stale(param, master)
    return read_master(param, remainder, master)


def add(
    weight: jax.Array, delta: jax.Array, old: Stored, skip: jax.typing.ArrayLike, as_updates: bool
) -> Stored:
    """Stores the fp32 `weight + delta` as `old` is stored, or with `skip` returns `old`.

    With `as_updates`, an fp32 parameter is replaced by its change, for Optax to add.
    """
    delta = jnp.where(skip, NO_CHANGE, delta)
    param, remainder, master = unless_skipped(skip, old, write_master(weight + delta, *old))
    if as_updates and param.dtype == jnp.float32:
        param = delta
    if as_updates and remainder is not None:
        remainder = reachable_remainder(old[0], param, remainder)
    return param, remainder, master


def master_params(params: PyTree, state: PyTree) -> PyTree:
    """Returns the fp32 master weights of `params`, sharded as the optimizer's state is.

    `state` may belong to any chain or wrapper around a jaxmp optimizer. Take both arguments of a
    training step's state from `step.unstack(state)`, which has no stacks and no padding.
    """
    leaves = trees.by_path(params)
    stored = _find_masters(leaves, state)
    for path, param in leaves.items():
        if is_float(param):
            remainder, master = stored.get(path, (None, None))
            param = param if remainder is None else _shard_like(param, remainder)
            leaves[path] = read_master(param, remainder, master)
    return trees.rebuild(params, leaves)


def set_master_params(params: PyTree, state: PyTree, weights: PyTree) -> tuple[PyTree, PyTree]:
    """Returns `params` and `state` with the fp32 `weights` as their master weights.

    This is the inverse of `master_params`. Use it to change weights between steps, or to start from
    fp32 weights without losing their low bits. Dtypes, shardings and moments stay as they are.

    >>> import jaxmp
    >>> params = jnp.zeros(1, jnp.bfloat16)
    >>> state = jaxmp.adamw(1e-3).init(params)
    >>> params, state = set_master_params(params, state, jnp.float32([0.1]))
    >>> master_params(params, state)
    Array([0.1], dtype=float32)
    """
    leaves, values = trees.by_path(params), trees.by_path(weights)
    trees.check_same_paths(values, leaves, "weights", "Pass one fp32 array for each parameter.")
    stored = _find_masters(leaves, state)
    written: dict[KeyPath, jax.Array] = {}
    for path, param in leaves.items():
        weight, wanted = values[path], jnp.float32 if is_float(param) else param.dtype
        if (weight.shape, weight.dtype) != (param.shape, wanted):
            raise ValueError(
                f"The weight {trees.name(path)} is {weight.dtype}{list(weight.shape)}. Pass it as "
                f"{jnp.dtype(wanted)}{list(param.shape)}. If the parameters are a training step's, "
                "stacked or padded, take them and the state from step.unstack(state)."
            )
        remainder, master = stored.get(path, (None, None))
        state_array = master if remainder is None else remainder
        weight = _shard_like(weight, param if state_array is None else state_array)
        high, remainder, master = write_master(weight, param, remainder, master)
        if state_array is None:
            leaves[path] = _shard_like(high, param)
        else:
            leaves[path] = _gather_like(high, param)
            # Copy, so that donating the state does not delete the caller's weights.
            written[path] = jnp.copy(master) if remainder is None else remainder  # type: ignore[arg-type]

    def rewrite(node: State) -> State:
        if node.checksum is not None:
            checksum = _checksum(leaves, node)
            node = node._replace(checksum=jax.tree.map(lambda _: checksum, node.checksum))
        return node._replace(
            remainder=trees.rebuild(node.remainder, written),
            master=trees.rebuild(node.master, written),
        )

    return trees.rebuild(params, leaves), map_states(rewrite, state)


def step_masters(
    step: Callable[[PyTree, PyTree], tuple[PyTree, PyTree]], params: PyTree, state: PyTree
) -> tuple[PyTree, PyTree]:
    """Runs `step(weights, state)` on the fp32 weights, and returns the new parameters and state.

    `step` gets the state that the optimizers would have for fp32 parameters, and returns new
    weights and a new state. Under ZeRO the weights stay sharded, and only 16 bits are gathered.
    """
    leaves = trees.by_path(params)

    def drop_masters(node: State) -> State:
        return node._replace(
            remainder=trees.rebuild(node.remainder, {}),
            master=trees.rebuild(node.master, {}),
            checksum=jax.tree.map(jnp.zeros_like, node.checksum),
        )

    def restore_masters(node: State, old: State) -> State:
        if old.checksum is not None:
            # The check gives zero, which is added so that the compiler keeps it.
            zero = updates.require_match(_checksum(leaves, old), old.checksum)
            node = node._replace(count=node.count + zero)
        return node._replace(remainder=old.remainder, master=old.master)

    weights, new = step(master_params(params, state), map_states(drop_masters, state))
    return set_master_params(params, map_states(restore_masters, new, state), weights)


def _checksum(params: Mapping[KeyPath, jax.Array], state: State) -> jax.Array:
    paths = trees.by_path(state.remainder) | trees.by_path(state.master)
    return updates.checksum(((), params[path]) for path in paths)


def _find_masters(
    params: Mapping[KeyPath, jax.Array], state: PyTree
) -> dict[KeyPath, StoredMaster]:
    stored: dict[KeyPath, StoredMaster] = {}
    for node in require_states(state):
        stored |= {path: (x, None) for path, x in trees.by_path(node.remainder).items()}
        stored |= {path: (None, x) for path, x in trees.by_path(node.master).items()}
    fix = (
        "Pass the parameters that this state belongs to, outside any shard_map. For a training "
        "step, take both from step.unstack(state)."
    )
    trees.check_same_paths({*stored, *params}, params, "optimizer state", fix)
    for path, pair in stored.items():
        [array] = jax.tree.leaves(pair)
        if array.shape != params[path].shape:
            raise ValueError(
                f"The parameter {trees.name(path)} has shape {params[path].shape}, but its state "
                f"has {array.shape}. {fix}"
            )
    return stored


def _gather_like(shards: jax.Array, param: jax.Array) -> jax.Array:
    """Reshards a 16-bit array like `param`, as integers, which XLA does not upcast to send."""
    if jax.typeof(shards).sharding == jax.typeof(param).sharding:
        return _shard_like(shards, param)
    bits = _shard_like(lax.bitcast_convert_type(shards, jnp.uint16), param)
    return lax.bitcast_convert_type(bits, shards.dtype)


def _shard_like(x: jax.Array, like: jax.Array) -> jax.Array:
    if not isinstance(like, jax.core.Tracer) and not isinstance(x, jax.core.Tracer):
        return jax.device_put(x, getattr(like, "sharding", None))
    sharding: NamedSharding = jax.typeof(like).sharding
    return jax.reshard(x, sharding) if sharding.mesh.explicit_axes else jnp.asarray(x)
