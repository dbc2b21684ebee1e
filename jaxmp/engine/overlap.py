"""A step's gradients: added up over microbatches, then reduced in buckets as they are finished."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxmp.engine.segments import Arrays, Call, Pullback
from jaxmp.mesh import DATA, PIPELINE, TENSOR, manual_size
from jaxmp.optim.layout import Axes, LeafLayout
from jaxmp.parallel.accumulation import Storage, add, as_array, store
from jaxmp.utils.trees import KeyPath, PyTree
from jaxmp_kernels.remainder import Gradient

_TRAVELS_ALONE = 32 * 2**20
"""Bytes from which an array fills the links by itself, and is not copied into a bucket."""
_EARLY_SHARE = 0.6
"""Of a stage's last gradients: a block's MLP, or the embedding."""


class ReduceSpec(NamedTuple):
    """The way of one parameter's gradient."""

    storage: Storage
    dtype: jnp.dtype
    """In which it is sent and returned."""
    layout: LeafLayout


class Totals(NamedTuple):
    running: dict[KeyPath, Gradient]
    reduced: Arrays
    """Those that do not fit in the place of their running total."""


@dataclasses.dataclass(frozen=True)
class Reducer:
    """Runs on each device, with all axes manual."""

    params: Arrays
    reduce_specs: Mapping[KeyPath, ReduceSpec]

    def zeros(self) -> Totals:
        """Running totals for a loop to carry."""
        return Totals(
            {
                path: store(jnp.zeros_like(self.params[path]), route.storage)
                for path, route in self.reduce_specs.items()
            },
            {},
        )

    def with_room_to_reduce(self, totals: Totals) -> Totals:
        """For a loop in which gradients are reduced."""
        paths = [path for path in self.reduce_specs if not self._reduces_in_place(path)]
        return totals._replace(reduced={path: self._zero_result(path) for path in paths})

    def backward(
        self,
        calls: Sequence[Call],
        pullbacks: Sequence[Pullback],
        grad: PyTree,
        totals: Totals,
        finished: Collection[KeyPath] = (),
    ) -> tuple[PyTree, Totals]:
        """Takes `grad` back through `calls`, and adds the parameters' gradients to `totals`.

        Each of `finished` is reduced after its last use, while the call before that runs.
        """
        running, reduced = dict(totals.running), dict(totals.reduced)
        last_use = {
            path: index
            for index, call in reversed(list(enumerate(calls)))
            for path in call.learned_paths
            if path in finished
        }
        done: Arrays = {}
        under_way: Arrays = {}
        tail: list[KeyPath] = []
        # An embedding has no products to hide a reduction behind, so its block's wait for it.
        tail_calls = 2 if calls[0].makes_stream else 1
        for index, call in reversed(list(enumerate(calls))):
            grads, grad = call.backward(pullbacks[index], grad)
            new = self._added(running, grads)
            due = [path for path in new if last_use.get(path) == index]
            # Without barriers XLA leaves all weight gradients, and their reductions, to the end.
            if finished and index >= tail_calls:
                grad, new, under_way = lax.optimization_barrier((grad, new, under_way))
                done |= under_way
                under_way = self._over_data({path: new[path] for path in due})
            elif finished:
                grad, under_way = lax.optimization_barrier((grad, under_way))
                tail += due
            running |= new
        done |= under_way | self._over_data_last({path: running[path] for path in tail})
        for path, x in done.items():
            (running if self._reduces_in_place(path) else reduced)[path] = x
        return grad, Totals(running, reduced)

    def results(self, totals: Totals) -> Arrays:
        """The gradients, from totals that are reduced over the data axis, if there is one."""
        found = totals.running | totals.reduced
        results = {
            path: as_array(found[path], route.dtype) if path in found else self._zero_result(path)
            for path, route in self.reduce_specs.items()
        }
        # A parameter that is whole on an axis has a term of its gradient on each of its ranks.
        by_axes: dict[Axes, Arrays] = defaultdict(dict)
        for path, x in results.items():
            divided = self.reduce_specs[path].layout.param_axes
            axes = tuple(a for a in (PIPELINE, TENSOR) if a not in divided and manual_size(a) > 1)
            by_axes[axes][path] = x
        for axes, arrays in by_axes.items():
            results |= _all_reduce(arrays, axes) if axes else {}
        return results

    def _added(self, running: Mapping[KeyPath, Gradient], grads: Arrays) -> dict[KeyPath, Gradient]:
        begun = [path for path in grads if path in running]
        sums = add([running[p] for p in begun], [grads[p] for p in begun], None)
        firsts = {
            path: store(grad, self.reduce_specs[path].storage)
            for path, grad in grads.items()
            if path not in running
        }
        return firsts | dict(zip(begun, sums, strict=True))

    def _over_data_last(self, totals: Mapping[KeyPath, Gradient]) -> Arrays:
        """No pass follows. So the largest go first, while the others' products run."""
        sizes = {path: self.params[path].size for path in totals}
        early: dict[KeyPath, Gradient] = {}
        room = _EARLY_SHARE * sum(sizes.values())
        for path in sorted(sizes, key=lambda path: -sizes[path]):
            if room > 0:
                early[path], room = totals[path], room - sizes[path]
        late = {path: x for path, x in totals.items() if path not in early}
        done, late = lax.optimization_barrier((self._over_data(early), late))
        return done | self._over_data(late)

    def _over_data(self, totals: Mapping[KeyPath, Gradient]) -> Arrays:
        sent = {
            path: as_array(total, self.reduce_specs[path].dtype) for path, total in totals.items()
        }
        layouts = {path: self.reduce_specs[path].layout for path in sent}
        scattered = {path: x for path, x in sent.items() if layouts[path].zero_axes}
        results = _all_reduce({p: x for p, x in sent.items() if p not in scattered}, (DATA,))
        for bucket in _buckets(scattered):
            rows = [_row_for_each_rank(sent[path], layouts[path]) for path in bucket]
            own = lax.psum_scatter(jnp.concatenate(rows, 1), DATA)
            shapes = {path: layouts[path].shard_shape(sent[path].shape) for path in bucket}
            results |= _unpack(own, shapes)
        return results

    def _reduces_in_place(self, path: KeyPath) -> bool:
        storage, dtype, layout = self.reduce_specs[path]
        return not layout.zero_axes and not isinstance(storage, str) and storage == dtype

    def _zero_result(self, path: KeyPath) -> jax.Array:
        route = self.reduce_specs[path]
        return jnp.zeros(route.layout.shard_shape(self.params[path].shape), route.dtype)


def finished_by(calls: Iterable[Call], earlier: Iterable[Call] = ()) -> frozenset[KeyPath]:
    """What the last backward pass through `calls` finishes, if that through `earlier` is to come.

    With one data rank there is nothing to reduce, so nothing counts.
    """
    paths = {path for call in calls for path in call.learned_paths}
    paths -= {path for call in earlier for path in call.learned_paths}
    return frozenset(paths if manual_size(DATA) > 1 else ())


def _buckets(arrays: Arrays) -> list[list[KeyPath]]:
    buckets: dict[Any, list[KeyPath]] = defaultdict(list)
    for path, x in arrays.items():
        buckets[path if x.size * x.dtype.itemsize >= _TRAVELS_ALONE else x.dtype].append(path)
    return list(buckets.values())


def _all_reduce(arrays: Arrays, axes: Axes) -> Arrays:
    results: Arrays = {}
    for bucket in _buckets(arrays):
        total = lax.psum(jnp.concatenate([arrays[path].ravel() for path in bucket]), axes)
        results |= _unpack(total, {path: arrays[path].shape for path in bucket})
    return results


def _row_for_each_rank(x: jax.Array, layout: LeafLayout) -> jax.Array:
    cut = x.reshape(*x.shape[: layout.dim], layout.num_shards, -1)
    return jnp.moveaxis(cut, layout.dim, 0).reshape(layout.num_shards, -1)


def _unpack(flat: jax.Array, shapes: Mapping[KeyPath, tuple[int, ...]]) -> Arrays:
    pieces = lax.split(flat, [math.prod(shape) for shape in shapes.values()])
    return {path: x.reshape(shapes[path]) for path, x in zip(shapes, pieces, strict=True)}
