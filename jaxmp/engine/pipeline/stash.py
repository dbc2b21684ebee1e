"""The ring buffers in which a stage's residuals wait for its backward pass.

A loop cannot carry a queue of pullbacks, only arrays of fixed shapes. But a pullback is a pytree
whose leaves are its residuals, so the forward pass writes those into a slot of the ring. The
backward pass traces the forward pass again, on zeros, to get a pullback of the same structure, and
replaces its leaves with the slot's. That second forward pass is then dead code, except for the
residuals that depend only on parameters, such as a cast weight, which are therefore never stored.

A buffer has the shape (slots, size) and is named by its dtype and size. Stages share buffers of the
same name, so the ring costs as much as the largest stage needs, not the sum of all stages.
"""

import collections
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import primitives

from jaxmp.engine.jaxpr.dataflow import depends_on
from jaxmp.engine.segments import Pullback, Segment
from jaxmp.parallel.accumulation import Arrays
from jaxmp.utils.trees import PyTree

type Ring = dict[str, jax.Array]

_VIEW_PRIMITIVES = (primitives.reshape_p, primitives.name_p)


class _Buffer(NamedTuple):
    name: str
    size: int
    dtype: Any


class Stash:
    """Assigns a buffer to each residual of one stage's `segments`, given their `inputs`."""

    def __init__(
        self, segments: Sequence[Segment], params: Arrays, inputs: Sequence[Any], microbatch: PyTree
    ) -> None:
        self._buffers: list[list[_Buffer | None]] = []
        taken: collections.Counter[str] = collections.Counter()
        for segment, x in zip(segments, inputs, strict=True):
            values = segment.values(params)
            trace = segment.function.vjp.trace(segment.trained, values, x, microbatch, jnp.int32(0))
            num_outputs = len(jax.tree.leaves(trace.out_info[0]))
            sources = _sources(trace.jaxpr, len(values))[num_outputs:]
            buffers = {}
            for source in dict.fromkeys(filter(None, sources)):
                size, dtype = source.aval.size, source.aval.dtype
                prefix = f"{dtype}[{size}]"
                taken[prefix] += 1
                buffers[source] = _Buffer(f"{prefix}{taken[prefix]}", size, dtype)
            self._buffers.append(list(map(buffers.get, sources)))

    def empty(self, slots: int) -> Ring:
        buffers = (buffer for segment in self._buffers for buffer in segment if buffer)
        return {name: jnp.zeros((slots, size), dtype) for name, size, dtype in buffers}

    def put(self, ring: Ring, slot: jax.Array, index: int, pullback: Pullback) -> Ring:
        """Stores the residuals of the stage's segment number `index`."""
        residuals = dict(zip(self._buffers[index], jax.tree.leaves(pullback), strict=True))
        return ring | {
            buffer.name: lax.dynamic_update_index_in_dim(ring[buffer.name], x.ravel(), slot, 0)
            for buffer, x in residuals.items()
            if buffer
        }

    def get(self, ring: Ring, slot: jax.Array, index: int, pullback: Pullback) -> Pullback:
        """Returns `pullback`, which may be for any input, with the residuals stored in `slot`."""
        leaves, structure = jax.tree.flatten(pullback)
        residuals = [
            lax.dynamic_index_in_dim(ring[buffer.name], slot, 0).reshape(x.shape) if buffer else x
            for buffer, x in zip(self._buffers[index], leaves, strict=True)
        ]
        return jax.tree.unflatten(structure, residuals)


def _sources(jaxpr: Any, num_params: int) -> list[Any]:
    """Returns the variable that each output is a view of, or None if only parameters affect it.

    Several reshapes of one activation thus share a buffer.
    """
    viewed: dict[int, Any] = {}
    for equation in jaxpr.eqns:
        if equation.primitive in _VIEW_PRIMITIVES and not equation.params.get("dimensions"):
            operand, result = equation.invars[0], equation.outvars[0]
            viewed[id(result)] = viewed.get(id(operand), operand)
    varies = depends_on(jaxpr, [i >= num_params for i in range(len(jaxpr.invars))])
    return [
        viewed.get(id(x), x) if is_activation else None
        for x, is_activation in zip(jaxpr.outvars, varies, strict=True)
    ]
