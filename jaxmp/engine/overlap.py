"""Runs the backward pass, and overlaps the data axis's gradient reductions with it.

This is Megatron's `--overlap-grad-reduce`. In the last microbatch, a block's gradients are final
once its backward pass is done, so they can be reduced while the block before it computes:

    compute   backward 3 | backward 2 | backward 1 | backward 0, embedding
    network              | reduce 3   | reduce 2   | reduce 1            | reduce the tail

From ZeRO-2 on, every microbatch is reduced in this way, and the accumulators are shards.

Left alone, XLA would put off all weight gradients, and so all reductions, until the end. An
`optimization_barrier` at each | holds this order. `parallel/reducer.py` makes the collectives.
"""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxmp.engine.segments import Pullback, Segment
from jaxmp.mesh import DATA, PIPELINE, TENSOR, manual_size
from jaxmp.parallel import accumulation, reducer
from jaxmp.parallel.accumulation import Accumulators, Arrays, Storage
from jaxmp.parallel.reducer import ReduceSpec
from jaxmp.utils.trees import KeyPath, PyTree

_EARLY_FRACTION = 0.6
"""This fraction of the last gradients is reduced first: roughly an MLP's, or the embedding's."""

type PullbackSource = Callable[[int, PyTree], tuple[PyTree, Pullback]]
"""This takes a segment's index and its output's gradient, and returns that with the pullback.

The gradient passes through it so that gathering the segment's weights can wait for its turn.
"""


class GradBuffers(NamedTuple):
    """A reduced gradient replaces its accumulator, unless it has another shape or dtype."""

    accumulators: Accumulators
    reduced: Arrays

    def latest(self) -> Accumulators:
        return self.accumulators | self.reduced


@dataclasses.dataclass(frozen=True)
class BackwardPass:
    """Accumulates and reduces the gradients of one device's `params`, with all axes manual."""

    params: Arrays
    specs: Mapping[KeyPath, ReduceSpec]

    @functools.cached_property
    def storage(self) -> dict[KeyPath, Storage]:
        return {path: spec.storage for path, spec in self.specs.items()}

    @property
    def accumulator_shapes(self) -> Arrays:
        """Has an array of each accumulator's shape."""
        return self.params

    def final_paths(
        self, segments: Iterable[Segment], to_come: Iterable[Segment] = ()
    ) -> frozenset[KeyPath]:
        """Returns the gradients to reduce during the last microbatch's pass through `segments`.

        It leaves out those that the segments `to_come` still add to. One data rank reduces none.
        """
        paths = {path for segment in segments for path in segment.trained_paths}
        paths -= {path for segment in to_come for path in segment.trained_paths}
        return frozenset(paths if manual_size(DATA) > 1 else ())

    def buffers(self, accumulators: Accumulators) -> GradBuffers:
        """Adds a buffer for each reduced gradient that cannot replace its accumulator."""
        paths = [p for p in self.specs if p in accumulators and not self._reduces_in_place(p)]
        return GradBuffers(accumulators, {path: self._zero_gradient(path) for path in paths})

    def run(
        self,
        segments: Sequence[Segment],
        pullback_of: PullbackSource,
        grad: PyTree,
        buffers: GradBuffers,
        final: Collection[KeyPath] = (),
    ) -> tuple[PyTree, GradBuffers]:
        """Takes `grad` back through `segments`, and accumulates the parameters' gradients.

        Those in `final` get nothing more in this step, so each is reduced after its last segment.
        """
        accumulators, reduced = dict(buffers.accumulators), dict(buffers.reduced)
        backwards = list(enumerate(segments))[::-1]
        last_use = {p: i for i, segment in backwards for p in segment.trained_paths if p in final}
        done: Arrays = {}
        in_flight: Arrays = {}
        tail: list[KeyPath] = []
        # An embedding has no matmul to overlap a reduction with, so block 0 joins it in the tail.
        tail_segments = 2 if segments[0].is_first else 1
        for index, segment in backwards:
            grad, pullback = pullback_of(index, grad)
            grads, grad = segment.backward(pullback, grad)
            sums = accumulation.add(accumulators, grads, self.storage)
            ready = [path for path in sums if last_use.get(path) == index]
            if final and index >= tail_segments:
                grad, sums, in_flight = lax.optimization_barrier((grad, sums, in_flight))
                done |= in_flight
                in_flight = self._reduce({path: sums[path] for path in ready})
            elif final:
                grad, in_flight = lax.optimization_barrier((grad, in_flight))
                tail += ready
            elif buffers.accumulators:
                # XLA would make several blocks' gradients before it adds any of them.
                grad, sums = lax.optimization_barrier((grad, sums))
            accumulators |= sums
        done |= in_flight | self._reduce_tail({path: accumulators[path] for path in tail})
        for path, x in done.items():
            (accumulators if self._reduces_in_place(path) else reduced)[path] = x
        return grad, GradBuffers(accumulators, reduced)

    def finalize(self, grads: Accumulators) -> Arrays:
        """Sums the partial gradients of parameters that the pipeline or tensor ranks replicate.

        `grads` are already reduced over the data axis. A parameter that they lack gets zeros.
        """
        arrays = {
            path: reducer.as_array(grads[path], dtype)
            if path in grads
            else self._zero_gradient(path)
            for path, (_, dtype, _) in self.specs.items()
        }
        axes = tuple(axis for axis in (PIPELINE, TENSOR) if manual_size(axis) > 1)
        return reducer.reduce(arrays, self.specs, axes)

    def _reduce(self, accumulators: Accumulators) -> Arrays:
        return reducer.reduce(accumulators, self.specs, (DATA,))

    def _reduce_tail(self, tail: Accumulators) -> Arrays:
        """No segment follows, so the largest gradients overlap with the others' matmuls."""
        sizes = {path: self.params[path].size for path in tail}
        early: Accumulators = {}
        room = _EARLY_FRACTION * sum(sizes.values())
        for path in sorted(sizes, key=lambda path: -sizes[path]):
            if room > 0:
                early[path], room = tail[path], room - sizes[path]
        late = {path: x for path, x in tail.items() if path not in early}
        done, late = lax.optimization_barrier((self._reduce(early), late))
        return done | self._reduce(late)

    def _reduces_in_place(self, path: KeyPath) -> bool:
        storage, dtype, layout = self.specs[path]
        return not layout.zero_axes and not isinstance(storage, str) and storage == dtype

    def _zero_gradient(self, path: KeyPath) -> jax.Array:
        _, dtype, layout = self.specs[path]
        return jnp.zeros(layout.shard_shape(self.params[path].shape), dtype)


@dataclasses.dataclass(frozen=True)
class ShardedBackwardPass(BackwardPass):
    """Reduce-scatters every microbatch's gradients, and accumulates the shards (ZeRO-2 and 3)."""

    already_reduced: Collection[KeyPath] = ()
    """The segments return these gradients as summed shards."""

    @property
    def accumulator_shapes(self) -> Arrays:
        return {path: self._zero_gradient(path) for path in self.specs}

    def final_paths(
        self, segments: Iterable[Segment], to_come: Iterable[Segment] = ()
    ) -> frozenset[KeyPath]:
        return frozenset()  # The last microbatch is like any other.

    def run(
        self,
        segments: Sequence[Segment],
        pullback_of: PullbackSource,
        grad: PyTree,
        buffers: GradBuffers,
        final: Collection[KeyPath] = (),
    ) -> tuple[PyTree, GradBuffers]:
        accumulators = dict(buffers.accumulators)
        in_flight: Arrays = {}
        for index, segment in reversed(list(enumerate(segments))):
            grad, pullback = pullback_of(index, grad)
            grads, grad = segment.backward(pullback, grad)
            grads = {p: reducer.as_array(x, self.specs[p].dtype) for p, x in grads.items()}
            sums = accumulation.add(accumulators, in_flight, self.storage)
            grad, grads, sums = lax.optimization_barrier((grad, grads, sums))
            accumulators |= sums
            whole: Accumulators = {p: x for p, x in grads.items() if p not in self.already_reduced}
            in_flight = grads | self._reduce(whole)
        accumulators |= accumulation.add(accumulators, in_flight, self.storage)
        return grad, GradBuffers(accumulators, {})
