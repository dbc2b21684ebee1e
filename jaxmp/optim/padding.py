"""Finds out whether an optimizer can be given parameters that end in rows of zeros.

ZeRO pads a matrix that the data ranks do not divide. The padding's gradient is zero, so it changes
nothing that works elementwise or through a sum over a whole array, such as a norm. It does change a
mean, a factored moment, a matmul or random numbers. So the update is traced with and without the
padding, and must hold only the first kind of operation, with the same constants in both traces.
"""

import warnings
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.extend import core
from jax.extend.core import primitives
from jax.sharding import PartitionSpec as P

from jaxmp.optim import chains
from jaxmp.optim.elementwise import is_elementwise
from jaxmp.optim.layout import ReplicatedStateWarning
from jaxmp.policy import is_float
from jaxmp.utils import trees
from jaxmp.utils.trees import KeyPath, PyTree
from jaxmp_kernels.scaled import is_scaled, values_of

_SUMS = primitives.reduce_sum_p, primitives.reduce_and_p, primitives.reduce_or_p


def ignores_padding(tx: optax.GradientTransformation, params: PyTree, padded: PyTree) -> bool:
    """Takes the abstract parameters on their mesh, without and with the padding."""
    try:
        (plain_update, plain_state), (update, state) = _trace(tx, params), _trace(tx, padded)
    except Exception:
        # It may hold an array of a parameter's shape. The step's own trace reports any other fault.
        return False
    grown = _grown(params, padded)
    shapes = {x.shape for x in grown.values()}
    return (
        all(_is_unaffected(equation, shapes) for equation in _equations(update))
        and list(_constants(update)) == list(_constants(plain_update))
        and _grown(plain_state, state).keys() == find_mirrors(state, grown).keys()
    )


def find_mirrors(state: PyTree, params: dict[KeyPath, Any]) -> dict[KeyPath, KeyPath]:
    """Maps each array of `state` to the one of `params` whose path and shape it has, if any."""
    mirrors: dict[KeyPath, KeyPath] = {}
    for path, x in trees.by_path(state, is_scaled).items():
        endings = (path[n:] for n in range(len(path) + 1))
        for ending in filter(params.__contains__, endings):
            if values_of(x).shape == params[ending].shape:
                mirrors.setdefault(path, ending)
    return mirrors


def _grown(before: PyTree, after: PyTree) -> dict[KeyPath, Any]:
    shapes = {path: values_of(x).shape for path, x in trees.by_path(before, is_scaled).items()}
    leaves = trees.by_path(after, is_scaled).items()
    return {path: x for path, x in leaves if values_of(x).shape != shapes.get(path)}


def _trace(tx: optax.GradientTransformation, params: PyTree) -> tuple[core.Jaxpr, PyTree]:
    """Returns the update's jaxpr and the state, for fp32 parameters that are replicated."""

    def update(params: PyTree) -> Any:
        chain, state = optax.with_extra_args_support(tx), tx.init(params)
        with chains.caller(chains.CallContext(is_train_step=True)):
            return chain.update(params, state, params, value=jnp.float32(0))[0], state

    def replicated(x: Any) -> Any:
        dtype = jnp.float32 if is_float(x) else x.dtype
        return x.update(dtype=dtype, sharding=x.sharding.update(spec=P()))

    with warnings.catch_warnings(action="ignore", category=ReplicatedStateWarning):
        traced = jax.jit(update).trace(jax.tree.map(replicated, params))
    return traced.jaxpr, traced.out_info[1]


def _is_unaffected(equation: Any, shapes: set[tuple[int, ...]]) -> bool:
    touched = {getattr(x.aval, "shape", ()) for x in (*equation.invars, *equation.outvars)}
    is_sum = equation.primitive in _SUMS and equation.outvars[0].aval.size == 1
    return is_sum or is_elementwise(equation) or not touched & shapes


def _constants(jaxpr: core.Jaxpr) -> Iterator[bytes]:
    for equation in _equations(jaxpr):
        literals = (x for x in equation.invars if isinstance(x, core.Literal))
        yield from (np.asarray(x.val).tobytes() for x in literals)


def _equations(jaxpr: core.Jaxpr) -> Iterator[Any]:
    """Yields all equations but the `shard_map`s, which are jaxmp's own and take padding."""
    for equation in jaxpr.eqns:
        if equation.primitive.name != "shard_map":
            yield equation
            for inner in core.jaxprs_in_params(equation.params):
                yield from _equations(inner)
