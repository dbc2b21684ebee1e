"""Weights that have not been gathered yet, and the means to gather them at the right time.

A *lazy* weight is a `Sharded`, or a `Deferred` computation on such, like a weight's reshaped copy.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.custom_derivatives import SymbolicZero

from jaxmp.parallel.sharded import Sharded

_COSTLY = "dot_general", "conv_general_dilated", "pallas_call"


@functools.partial(
    jax.tree_util.register_dataclass, data_fields=("operands",), meta_fields=("program", "index")
)
@dataclasses.dataclass(frozen=True, eq=False)
class Deferred:
    """Stands for result `index` of a one-equation `program`, whose operands are weights."""

    operands: list[Any]
    program: Any
    index: int

    @property
    def shape(self) -> tuple[int, ...]:
        return self.program.outvars[self.index].aval.shape


def is_lazy(x: Any) -> bool:
    return isinstance(x, Sharded | Deferred)


def stages(values: Sequence[Any]) -> list[Any]:
    """Returns the weights among `values`, and all those from which they are computed."""
    found = list(filter(is_lazy, values))
    return found + [y for x in found if isinstance(x, Deferred) for y in stages(x.operands)]


def sources(values: Sequence[Any]) -> list[Sharded]:
    """Returns each shard that must be gathered for `values`, once."""
    return list({id(x.value): x for x in stages(values) if isinstance(x, Sharded)}.values())


def gathered_size(values: Sequence[Any]) -> int:
    return sum(x.size for x in sources(values))


def gather_all(values: Sequence[Any], ready: jax.Array | None = None) -> list[Any]:
    """Returns `values` as whole arrays. The gathers wait until `ready` has been computed."""

    @functools.cache
    def whole(x: Sharded | Deferred) -> jax.Array:
        if isinstance(x, Deferred):
            operands = [whole(y) if is_lazy(y) else y for y in x.operands]
            return jax.core.eval_jaxpr(x.program, (), *operands)[x.index]
        if ready is not None:
            everywhere, zeros = lax.full_like(x.value, ready, bool), lax.full_like(x.value, 0)
            x = dataclasses.replace(x, value=lax.select(everywhere, x.value, zeros))
        return x.gather()

    return [whole(x) if is_lazy(x) else x for x in values]


def true_after(x: jax.Array) -> jax.Array:
    """Returns True, which XLA knows only once it has computed `x`."""
    return lax.optimization_barrier((lax.stop_gradient(x), True))[1]


def gradients_together(operands: list[Any]) -> list[Any]:
    """Returns `operands`. The backward pass goes on only when all their gradients are complete."""
    shards = list({id(x): x for x in stages(operands) if isinstance(x, Sharded)}.values())
    arrays = {n: x for n, x in enumerate(operands) if isinstance(x, jax.core.Tracer)}
    sinks, arrays = _tangent_barrier(([x.sink for x in shards], arrays))
    new = {x: dataclasses.replace(x, sink=sink) for x, sink in zip(shards, sinks, strict=True)}

    def renew(x: Any) -> Any:
        if isinstance(x, Deferred):
            return dataclasses.replace(x, operands=list(map(renew, x.operands)))
        return new[x] if isinstance(x, Sharded) else x

    return [arrays[n] if n in arrays else renew(x) for n, x in enumerate(operands)]


@jax.custom_jvp
def _tangent_barrier(tree: Any) -> Any:
    return tree


@functools.partial(_tangent_barrier.defjvp, symbolic_zeros=True)
def _tangent_barrier_jvp(primals: Any, tangents: Any) -> Any:
    leaves, structure = jax.tree.flatten(tangents[0])
    given = {n: x for n, x in enumerate(leaves) if not isinstance(x, SymbolicZero)}
    given = lax.optimization_barrier(given)
    return primals[0], jax.tree.unflatten(
        structure, [given.get(n, x) for n, x in enumerate(leaves)]
    )


def without_weights(policy: Callable[..., bool], operands: list[Any]) -> Callable[..., bool]:
    """Narrows a checkpoint policy, so that it saves no gathered weight and no cast of one.

    A policy sees only types, so weights are known by their shapes. If an activation has such a
    shape too, a cheap operation on it is recomputed.
    """
    shapes = {x.shape for x in stages(operands)} | {x.value.shape for x in sources(operands)}

    def saves(primitive: Any, *types: Any, **params: Any) -> bool:
        on_weights = all(x.shape in shapes for x in types if getattr(x, "shape", ()))
        if primitive.name == "all_gather" or (on_weights and primitive.name not in _COSTLY):
            return False
        return policy(primitive, *types, **params)

    return saves
