"""Gathers each segment's weights just before it runs, for ZeRO-3.

A device stores a shard of each weight. While one segment computes, the next one's weights are
all-gathered, and a segment's copy is freed when it is done. So two blocks are whole at a time:

    compute              | forward 0 | forward 1 | ... | backward 1 | backward 0
    network   gather 0   | gather 1  | gather 2  | ... | gather 0   |

An `optimization_barrier` at each | holds this order. Without it, XLA would start all gathers at
once, and would keep a forward pass's copy in place of gathering again for the backward pass.
"""

import collections
import dataclasses
import functools
from collections.abc import Iterable, Mapping

import jax
import jax.numpy as jnp
from jax import lax

from jaxmp.engine.segments import Segment
from jaxmp.optim import shards
from jaxmp.optim.layout import LeafLayout
from jaxmp.parallel.accumulation import Arrays
from jaxmp.utils.trees import KeyPath, PyTree


@dataclasses.dataclass(frozen=True)
class LocalParams:
    """Holds the arrays that one device stores. Those in `layouts` are shards over the data axis."""

    stored: Arrays
    layouts: Mapping[KeyPath, LeafLayout]

    @functools.cached_property
    def for_tracing(self) -> Arrays:
        """Has zeros of the whole weight's shape in place of each shard. No program reads them."""
        return self.stored | {
            path: jnp.zeros(layout.gathered_shape(self.stored[path].shape), self.stored[path].dtype)
            for path, layout in self.layouts.items()
        }


class Prefetcher:
    """Hands out the parameters for each of `segments` in turn. Unsharded ones cost nothing."""

    def __init__(self, params: LocalParams, segments: Iterable[Segment]) -> None:
        self._params = params
        self._upcoming = collections.deque(
            [path for path in segment.read_paths if path in params.layouts] for segment in segments
        )
        self._ready: Arrays | None = None

    def start(self, microbatch: PyTree) -> PyTree:
        """Starts the all-gather for the first segment, and returns `microbatch` for it to use.

        The weights are the same for every microbatch, so XLA would move this gather out of the loop
        over microbatches, and keep the gathered copy for the whole step. A barrier that also takes
        the microbatch keeps the gather inside the loop.
        """
        if self._params.layouts:
            first = {path: self._params.stored[path] for path in self._upcoming[0]}
            microbatch, first = lax.optimization_barrier((microbatch, first))
            self._ready = self._gather(first)
        return microbatch

    def next(self, hidden: PyTree) -> tuple[PyTree, Arrays]:
        """Takes the next segment's input, and returns it with parameters for that segment."""
        paths, stored = self._upcoming.popleft(), self._params.stored
        current = (
            self._gather({p: stored[p] for p in paths}) if self._ready is None else self._ready
        )
        if self._upcoming and self._params.layouts:
            # A weight that both segments read, such as a bias that all blocks share, is kept.
            missing = {path: stored[path] for path in self._upcoming[0] if path not in current}
            hidden, current, missing = lax.optimization_barrier((hidden, current, missing))
            kept = {path: current[path] for path in self._upcoming[0] if path in current}
            self._ready = kept | self._gather(missing)
        return hidden, self._params.for_tracing | current

    @jax.named_scope("gather_weights")
    def _gather(self, arrays: Arrays) -> Arrays:
        return {path: shards.gather(x, self._params.layouts[path]) for path, x in arrays.items()}
