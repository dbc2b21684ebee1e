"""Master weights: which form a parameter's takes, and reading and writing them from outside."""

from collections.abc import Callable, Mapping
from typing import Literal

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding

from jaxmp.optim import updates
from jaxmp.optim.state import State, is_state, require_states
from jaxmp.policy import is_float
from jaxmp.utils import trees
from jaxmp.utils.trees import KeyPath, PyTree
from jaxmp_kernels.adam import read_master, write_master

type MasterMode = Literal["auto", "remainder", "full", "none"]
type Stored = tuple[jax.Array | None, jax.Array | None]
"""A parameter's remainder and its full master. At least one is None."""


def check_mode(mode: object) -> None:
    if mode not in ("auto", "remainder", "full", "none"):
        raise ValueError(f'Unknown master {mode!r}. Use "auto", "remainder", "full" or "none".')


def choose_forms(params: Mapping[KeyPath, jax.Array], mode: MasterMode) -> list[MasterMode]:
    """The form of each parameter's master. An fp32 parameter is its own."""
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

    def form(param: jax.Array) -> MasterMode:
        if param.dtype == jnp.float32:
            return "none"
        if mode == "auto":
            return "remainder" if param.dtype == jnp.bfloat16 else "full"
        return mode

    return [form(param) for param in params.values()]


def initial(shard: jax.Array, form: MasterMode) -> Stored:
    return (
        jnp.zeros_like(shard, jnp.int16) if form == "remainder" else None,
        shard.astype(jnp.float32) if form == "full" else None,
    )


def follow_param(shard: jax.Array, stored: Stored) -> Stored:
    """Resets an fp32 copy to its parameter wherever it no longer rounds to that parameter.

    Optax lets a wrapper such as `optax.lookahead` move the parameters, and a stale copy would move
    them back. A remainder is relative to its parameter, and so follows it without help.
    """
    full = stored[1]
    if full is None:
        return stored
    rounded, _, _ = write_master(full, shard, None, full)
    # The bits are compared, since XLA may leave out a rounding whose result it widens again.
    unchanged = updates.value_bits(rounded) == updates.value_bits(shard)
    return None, jnp.where(unchanged, full, shard.astype(jnp.float32))


def master_params(params: PyTree, state: PyTree) -> PyTree:
    """The fp32 weights that `params` stand for, sharded as the optimizer's state is.

    `state` may be that of any chain or wrapper around a jaxmp optimizer.
    """
    leaves = trees.by_path(params)
    stored = _stored(leaves, state)
    for path, param in leaves.items():
        if is_float(param):
            remainder, master = stored.get(path, (None, None))
            param = param if remainder is None else _shard_like(param, remainder)
            leaves[path] = read_master(param, remainder, master)
    return trees.rebuild(params, leaves)


def set_master_params(params: PyTree, state: PyTree, weights: PyTree) -> tuple[PyTree, PyTree]:
    """Returns `params` and `state` holding fp32 `weights`, low bits included.

    This is the inverse of `master_params`. Dtypes, shardings and moments stay as they are.

    >>> import jaxmp
    >>> params = jnp.zeros(1, jnp.bfloat16)
    >>> state = jaxmp.adamw(1e-3).init(params)
    >>> params, state = set_master_params(params, state, jnp.float32([0.1]))
    >>> master_params(params, state)
    Array([0.1], dtype=float32)
    """
    leaves, values = trees.by_path(params), trees.by_path(weights)
    trees.check_same_paths(values, leaves, "weights", "Pass one fp32 array for each parameter.")
    stored = _stored(leaves, state)
    written: dict[KeyPath, jax.Array] = {}
    for path, param in leaves.items():
        weight, wanted = values[path], jnp.float32 if is_float(param) else param.dtype
        if (weight.shape, weight.dtype) != (param.shape, wanted):
            raise ValueError(
                f"The weight {trees.name(path)} is {weight.dtype}{list(weight.shape)}. Pass it as "
                f"{jnp.dtype(wanted)}{list(param.shape)}."
            )
        remainder, master = stored.get(path, (None, None))
        home = master if remainder is None else remainder
        weight = _shard_like(weight, param if home is None else home)
        high, remainder, master = write_master(weight, param, remainder, master)
        leaves[path] = _shard_like(high, param) if home is None else _gather_like(high, param)
        if home is not None:
            # A copy, so that donating the state leaves the caller's weights alone.
            written[path] = jnp.copy(master) if remainder is None else remainder  # type: ignore[arg-type]

    def rewrite(node: State) -> State:
        if not is_state(node):
            return node
        if node.checksum is not None:
            checksum = _checksum(leaves, node)
            node = node._replace(checksum=jax.tree.map(lambda _: checksum, node.checksum))
        return node._replace(
            remainder=trees.rebuild(node.remainder, written),
            master=trees.rebuild(node.master, written),
        )

    return trees.rebuild(params, leaves), jax.tree.map(rewrite, state, is_leaf=is_state)


def step_masters(
    step: Callable[[PyTree, PyTree], tuple[PyTree, PyTree]], params: PyTree, state: PyTree
) -> tuple[PyTree, PyTree]:
    """Runs `step(weights, state)` on the fp32 weights, and returns the new parameters and state.

    `step` gets the state that the optimizers would have for fp32 parameters, and returns new
    weights and a new state. Under ZeRO the weights stay sharded, and only 16 bits are gathered.
    """
    leaves = trees.by_path(params)

    def take_masters(node: State) -> State:
        if not is_state(node):
            return node
        return node._replace(
            remainder=trees.rebuild(node.remainder, {}),
            master=trees.rebuild(node.master, {}),
            checksum=jax.tree.map(jnp.zeros_like, node.checksum),
        )

    def return_masters(node: State, old: State) -> State:
        if not is_state(node):
            return node
        if old.checksum is not None:
            # The check gives zero, which is added so that the compiler keeps it.
            zero = updates.require_match(_checksum(leaves, old), old.checksum)
            node = node._replace(count=node.count + zero)
        return node._replace(remainder=old.remainder, master=old.master)

    weights, new = step(
        master_params(params, state), jax.tree.map(take_masters, state, is_leaf=is_state)
    )
    new = jax.tree.map(return_masters, new, state, is_leaf=is_state)
    return set_master_params(params, new, weights)


def _checksum(params: Mapping[KeyPath, jax.Array], state: State) -> jax.Array:
    own = [params[path] for path in trees.by_path(state.remainder) | trees.by_path(state.master)]
    return updates.checksum(own, [()] * len(own))


def _stored(params: Mapping[KeyPath, jax.Array], state: PyTree) -> dict[KeyPath, Stored]:
    stored: dict[KeyPath, Stored] = {}
    for node in require_states(state):
        stored |= {path: (x, None) for path, x in trees.by_path(node.remainder).items()}
        stored |= {path: (None, x) for path, x in trees.by_path(node.master).items()}
    fix = "Pass the parameters that this state belongs to, outside any shard_map."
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
    """Shards a 16-bit array as `param` is. It travels as integers, which XLA does not widen."""
    if jax.typeof(shards).sharding == jax.typeof(param).sharding:
        return _shard_like(shards, param)
    bits = _shard_like(lax.bitcast_convert_type(shards, jnp.uint16), param)
    return lax.bitcast_convert_type(bits, shards.dtype)


def _shard_like(x: jax.Array, like: jax.Array) -> jax.Array:
    if not isinstance(like, jax.core.Tracer) and not isinstance(x, jax.core.Tracer):
        return jax.device_put(x, getattr(like, "sharding", None))
    sharding: NamedSharding = jax.typeof(like).sharding
    return jax.reshard(x, sharding) if sharding.mesh.explicit_axes else jnp.asarray(x)
