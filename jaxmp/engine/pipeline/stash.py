"""Ring buffers in which a stage's residuals wait for its backward pass."""

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import primitives

from jaxmp.engine.jaxpr.dataflow import depends_on
from jaxmp.engine.segments import Arrays, Call, Pullback
from jaxmp.utils.trees import PyTree

type Ring = dict[str, jax.Array]

_SAME_VALUES = (primitives.reshape_p, primitives.name_p)


@dataclasses.dataclass(frozen=True)
class _Place:
    buffer: str
    shape: tuple[int, ...]
    dtype: Any


class Stash:
    """Where the residuals of one stage's calls go.

    Buffers are named by dtype and size, so that stages share them: the ring costs as much as the
    largest stage, not as all. A residual that only depends on the parameters is not stored.
    """

    def __init__(
        self, calls: Sequence[Call], params: Arrays, streams: Sequence[PyTree], microbatch: PyTree
    ) -> None:
        self._places: list[list[_Place | None]] = []
        taken: collections.Counter[str] = collections.Counter()
        for call, stream in zip(calls, streams, strict=True):
            values = call.values(params)
            trace = call.part.forward.trace(call.learned, values, stream, microbatch, jnp.int32(0))
            outputs = len(jax.tree.leaves(trace.out_info[0]))
            sources = _sources(trace.jaxpr, len(values))[outputs:]
            places = {}
            for source in dict.fromkeys(filter(None, sources)):
                kind = f"{source.aval.dtype}[{source.aval.size}]"
                taken[kind] += 1
                places[source] = _Place(
                    f"{kind}{taken[kind]}", (source.aval.size,), source.aval.dtype
                )
            self._places.append(list(map(places.get, sources)))

    def empty(self, slots: int) -> Ring:
        places = (place for call in self._places for place in call if place)
        return {place.buffer: jnp.zeros((slots, *place.shape), place.dtype) for place in places}

    def put(self, ring: Ring, slot: jax.Array, index: int, pullback: Pullback) -> Ring:
        """Stores the residuals of the stage's call number `index`."""
        residuals = dict(zip(self._places[index], jax.tree.leaves(pullback), strict=True))
        return ring | {
            place.buffer: lax.dynamic_update_index_in_dim(
                ring[place.buffer], x.reshape(place.shape), slot, 0
            )
            for place, x in residuals.items()
            if place
        }

    def get(self, ring: Ring, slot: jax.Array, index: int, blank: Pullback) -> Pullback:
        """Fills `blank`, the call's pullback for any input. JAX drops the work that made it."""
        leaves, structure = jax.tree.flatten(blank)
        return jax.tree.unflatten(
            structure,
            (
                lax.dynamic_index_in_dim(ring[place.buffer], slot, 0).reshape(x.shape)
                if place
                else x
                for place, x in zip(self._places[index], leaves, strict=True)
            ),
        )


def _sources(jaxpr: Any, parameters: int) -> list[Any]:
    """For each output, the variable that it is a view of; None if no microbatch changes it."""
    viewed: dict[int, Any] = {}
    for equation in jaxpr.eqns:
        if equation.primitive in _SAME_VALUES and not equation.params.get("dimensions"):
            viewed[id(equation.outvars[0])] = viewed.get(id(x := equation.invars[0]), x)
    changes = depends_on(jaxpr, [i >= parameters for i in range(len(jaxpr.invars))])
    return [
        viewed.get(id(x), x) if changing else None
        for x, changing in zip(jaxpr.outvars, changes, strict=True)
    ]
