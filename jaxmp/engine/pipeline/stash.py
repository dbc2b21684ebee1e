"""The ring buffers in which a stage's residuals wait for its backward pass.

A loop cannot carry a queue of pullbacks, only arrays of fixed shapes. So the forward pass writes a
pullback's activations into a slot of the ring, and the backward pass puts them into a new pullback.
`engine/residuals.py` explains that, and why a weight is never stored.

A buffer has the shape (slots, size) and is named by its dtype and size. Stages share buffers of the
same name, so the ring costs as much as the largest stage needs, not the sum of all stages.
"""

import collections
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxmp.engine import residuals
from jaxmp.engine.segments import Pullback, Segment
from jaxmp.parallel.accumulation import Arrays
from jaxmp.utils.trees import PyTree

type Ring = dict[str, jax.Array]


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
            sources = residuals.sources(segment, params, x, microbatch)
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
        saved = dict(zip(self._buffers[index], jax.tree.leaves(pullback), strict=True))
        return ring | {
            buffer.name: lax.dynamic_update_index_in_dim(ring[buffer.name], x.ravel(), slot, 0)
            for buffer, x in saved.items()
            if buffer
        }

    def get(self, ring: Ring, slot: jax.Array, index: int, pullback: Pullback) -> Pullback:
        """Returns `pullback`, which may be for any input, with the residuals stored in `slot`."""
        leaves, structure = jax.tree.flatten(pullback)
        saved = [
            lax.dynamic_index_in_dim(ring[buffer.name], slot, 0).reshape(x.shape) if buffer else x
            for buffer, x in zip(self._buffers[index], leaves, strict=True)
        ]
        return jax.tree.unflatten(structure, saved)
