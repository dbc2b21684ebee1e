"""`Sharded` stands for a whole array, of which each device inside a `shard_map` holds a shard.

Gathering it is differentiable: the backward pass reduce-scatters the gradient, as in FSDP. The
`shard_map` must have `check_vma=False`.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.sharding import PartitionSpec as P

from jaxmp.optim import shards
from jaxmp.optim.layout import Axes, LeafLayout, as_axes, restrict


@dataclasses.dataclass(frozen=True)
class Cut:
    """These manual axes shard one dimension, to which `padding` rows of zeros were added first."""

    axes: Axes = ()
    padding: int = 0
    auto_axes: Axes = ()
    """These shard the dimension too. An array's type shows only the Explicit axes that do."""

    @property
    def count(self) -> int:
        return lax.axis_size(self.axes)


@functools.partial(
    jax.tree_util.register_dataclass, data_fields=("value", "sink"), meta_fields=("cuts", "dtype")
)
@dataclasses.dataclass(frozen=True, eq=False)
class Sharded:
    """Holds this device's shard of an array, with a `Cut` for each dimension.

    `value` is sent in its own dtype, and the gathered array is then widened to `dtype`. The
    gradient is summed over the devices in the dtype of `sink`, which receives it and is never read.
    """

    value: jax.Array
    sink: jax.Array
    cuts: tuple[Cut, ...]
    dtype: jnp.dtype

    @classmethod
    def of(
        cls,
        value: jax.Array,
        spec: P,
        *,
        padding: int = 0,
        sink: jax.Array | None = None,
        dtype: Any = None,
    ) -> Self:
        """Describes a shard by the whole array's spec. By default `value` is its own sink."""
        mesh, cuts = jax.sharding.get_abstract_mesh(), []
        for entry in [*spec, *[None] * (value.ndim - len(spec))]:
            axes = [axis for axis in as_axes(entry) if mesh.shape[axis] > 1]
            manual = tuple(axis for axis in axes if axis in mesh.manual_axes)
            auto = tuple(axis for axis in axes if axis in mesh.auto_axes)
            cuts.append(Cut(manual, padding if manual else 0, auto))
        dtype = jnp.dtype(value.dtype if dtype is None else dtype)
        return cls(value, value if sink is None else sink, tuple(cuts), dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        """Returns the shape of the whole array."""
        pairs = zip(self.value.shape, self.cuts, strict=True)
        return tuple(length * cut.count - cut.padding for length, cut in pairs)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def axes(self) -> Axes:
        return tuple(axis for cut in self.cuts for axis in cut.axes)

    def gather(self) -> jax.Array:
        """Returns the whole array."""
        return _gather(self.cuts, self.dtype, self.sink.dtype, self.value, self.sink)

    def local(self) -> jax.Array:
        """Returns the shard in `dtype`. Its gradient goes to the sink."""
        return _gather((), self.dtype, self.sink.dtype, self.value, self.sink)

    def matching_shard(self, whole: jax.Array) -> jax.Array:
        """Returns this device's shard of another array of the same shape."""
        return functools.reduce(shards.take, _layouts(self.cuts), whole)

    def map(self, function: Callable[[jax.Array], jax.Array], cuts: Any = None) -> Self:
        """Rearranges the shard's elements with `function`, after which it has these `cuts`."""
        cuts = self.cuts if cuts is None else tuple(cuts)
        return type(self)(function(self.value), function(self.sink), cuts, self.dtype)

    def whole_along(self, dim: int) -> Self | None:
        """Shards another dimension in place of `dim`, by an all-to-all. Returns None if none can.

        A stack of layers needs this if each device holds some whole layers.
        """
        cut, shape = self.cuts[dim], self.value.shape
        if not cut.axes:
            return self
        free = [d for d, other in enumerate(self.cuts) if not other.axes and shape[d] > 1]
        if not free:
            return None
        model_spec = jax.typeof(self.value).sharding.spec
        free = [d for d in free if not model_spec[d] and not self.cuts[d].auto_axes] or free
        target = max(free, key=lambda d: (shape[d] % cut.count == 0, shape[d]))
        cuts = list(self.cuts)
        cuts[dim], cuts[target] = Cut(), Cut(cut.axes, -shape[target] % cut.count)

        def exchange(x: jax.Array) -> jax.Array:
            x = shards.pad(x, target, cuts[target].padding)
            x = lax.all_to_all(x, cut.axes, target, dim, tiled=True)
            return lax.slice_in_dim(x, 0, self.shape[dim], axis=dim)

        return self.map(exchange, cuts)


def _layouts(cuts: tuple[Cut, ...]) -> Iterator[LeafLayout]:
    for dim, cut in enumerate(cuts):
        if cut.axes:
            yield LeafLayout(P(), P(), (), cut.axes, dim, cut.count, padding=cut.padding)


def _per_device(
    collective: Callable[[jax.Array], jax.Array], cuts: tuple[Cut, ...], x: jax.Array
) -> jax.Array:
    """Runs `collective` with all axes manual, where XLA would first gather `x` over the others."""
    mesh = jax.sharding.get_abstract_mesh()
    if not cuts or mesh.are_all_axes_manual:
        return collective(x)
    typed, entries = jax.typeof(x).sharding.spec, []
    for length, cut, entry in zip(x.shape, cuts, typed, strict=True):
        axes = as_axes(entry) + cut.auto_axes
        # Pieces of a dimension that both kinds of axes shard would be gathered out of order.
        fits = not cut.axes and length % math.prod(mesh.shape[axis] for axis in axes) == 0
        entries.append(axes if fits else None)
    spec, others = P(*entries), set(mesh.axis_names) - set(mesh.manual_axes)
    mapped = jax.shard_map(
        collective, in_specs=spec, out_specs=spec, axis_names=others, check_vma=False
    )
    if not mesh.explicit_axes:
        return mapped(x)
    return jax.reshard(mapped(jax.reshard(x, restrict(spec, mesh.explicit_axes))), typed)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _gather(
    cuts: tuple[Cut, ...], dtype: Any, sink_dtype: Any, value: jax.Array, sink: jax.Array
) -> jax.Array:
    def gather(x: jax.Array) -> jax.Array:
        return functools.reduce(shards.gather, _layouts(cuts), x)

    return _per_device(gather, cuts, value).astype(dtype)


def _gather_forward(cuts: Any, dtype: Any, sink_dtype: Any, value: Any, sink: Any) -> Any:
    # This drops the sink, which a checkpointed block would save as an array of zeros.
    return _gather(cuts, dtype, sink_dtype, value.value, value.value), None


def _reduce_scatter(cuts: Any, dtype: Any, sink_dtype: Any, _: None, gradient: Any) -> Any:
    if isinstance(gradient, SymbolicZero):
        return None, None

    def scatter(x: jax.Array) -> jax.Array:
        for layout in _layouts(cuts):
            x = shards.reduce_scatter(x, layout.zero_axes, layout)
        return x

    with jax.named_scope("reduce_gradients"):
        return None, _per_device(scatter, cuts, gradient.astype(sink_dtype))


_gather.defvjp(_gather_forward, _reduce_scatter, symbolic_zeros=True)
