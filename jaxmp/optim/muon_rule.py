"""Muon's step on one device's shards, for which each matrix is orthogonalized on one device.

The momentum and the master weights stay sharded as Adam's are. But orthogonalizing needs a whole
matrix. So matrices of one shape are stacked, and an all-to-all trades each device's shard of all of
them for all the shards of some. A second one brings the results back. With four on two devices:

    device 0    A0 B0 C0 D0    ->    A0+A1  B0+B1    ->    A0' B0' C0' D0'
    device 1    A1 B1 C1 D1    ->    C0+C1  D0+D1    ->    A1' B1' C1' D1'

Devices that hold copies of a shard split the stack without communicating, and all-gather the
results. Reordering rows or columns commutes with the iteration, and rows of zeros stay zero, so
neither the order of the shards nor ZeRO's padding matters.
"""

import dataclasses
import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec as P

from jaxmp.mesh import PIPELINE
from jaxmp.optim import clipping, master, shards
from jaxmp.optim.layout import Axes, LeafLayout
from jaxmp.optim.newton_schulz import NewtonSchulz
from jaxmp.optim.program import Shard
from jaxmp_kernels import AdamLeaf, AdamRule
from jaxmp_kernels import sum_squares as squared_norm
from jaxmp_kernels.adam import unfused_product
from jaxmp_kernels.moments import read_moment, write_moment
from jaxmp_kernels.remainder import Gradient, widen
from jaxmp_kernels.scaled import values_of
from jaxmp_kernels.tiles import ArrayTile

BATCH_ELEMENTS = 2**27
"""A device orthogonalizes this many at a time, or one matrix, which bounds its workspace."""


class Matrix(NamedTuple):
    """Says how a parameter is read as matrices. Its other dimensions number those.

    `fan_in` and `fan_out` are the lengths of the `inputs` and `outputs` dimensions, unsharded and
    without padding. In a pipeline's stack, each pipeline rank holds another parameter.
    """

    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    fan_in: int
    fan_out: int
    is_stack: bool


class MuonScalars(NamedTuple):
    """`scale` multiplies the result of the iteration's `steps`. `AdamScalars` has the others."""

    scale: jax.typing.ArrayLike
    steps: jax.typing.ArrayLike
    learning_rate: jax.typing.ArrayLike
    weight_decay: jax.typing.ArrayLike
    b1: jax.typing.ArrayLike
    one_minus_b1: jax.typing.ArrayLike
    eps: jax.typing.ArrayLike
    mu_weight: jax.typing.ArrayLike
    grad_weight: jax.typing.ArrayLike
    grad_scale: jax.typing.ArrayLike
    skip: jax.typing.ArrayLike
    seed: jax.typing.ArrayLike


@dataclasses.dataclass(frozen=True)
class MuonOnShards:
    """Is Muon's `Rule` for parameters that are alike as `matrix`. It has the `options` of Adam."""

    matrix: Matrix
    iteration: NewtonSchulz
    options: AdamRule

    def __call__(
        self, parts: list[Shard], scalars: MuonScalars, *, sum_squares: bool
    ) -> tuple[list[AdamLeaf], jax.Array | None]:
        alike, new = defaultdict(list), dict[int, AdamLeaf]()
        for i, part in enumerate(parts):
            alike[part.leaf.param.shape, part.layout.state_dims].append(i)
        for (shape, dims), indices in alike.items():
            exchange = _Exchange.over(dims, except_for=(PIPELINE,) * self.matrix.is_stack)
            whole = math.prod(shape) * exchange.num_shards
            size = max(BATCH_ELEMENTS // whole, 1) * exchange.devices
            for batch in itertools.batched(indices, size):
                stepped = self._step([parts[i] for i in batch], scalars, exchange)
                new.update(zip(batch, stepped, strict=True))
        gradients = [part.gradient for part in parts]
        squares = squared_norm(gradients, scalars.grad_scale) if sum_squares else None
        return [new[i] for i in range(len(parts))], squares

    def _step(self, parts: list[Shard], s: MuonScalars, exchange: "_Exchange") -> list[AdamLeaf]:
        advanced = [self._advance_momentum(part.leaf, part.gradient, s) for part in parts]
        leaves, directions = zip(*advanced, strict=True)
        orthogonalize = functools.partial(self._orthogonalize, s=s)
        updates = exchange.on_whole_arrays(orthogonalize, jnp.stack(directions))
        return [self._apply(leaf, updates[i], s) for i, leaf in enumerate(leaves)]

    @functools.partial(jax.jit, static_argnums=0)
    def _advance_momentum(
        self, leaf: AdamLeaf, gradient: Gradient, s: MuonScalars
    ) -> tuple[AdamLeaf, jax.Array]:
        """Returns `leaf` with its new momentum, and the direction to orthogonalize."""
        tile, grad = ArrayTile(leaf.param), unfused_product(s.grad_scale, widen(gradient))
        if not self.options.decoupled:
            grad += unfused_product(s.weight_decay, self._weight(leaf))
        mu = read_moment(leaf.mu, tile.blocks, signed=True)
        mu = unfused_product(s.b1, mu) + unfused_product(s.one_minus_b1, grad)
        direction = unfused_product(s.mu_weight, mu)
        if self.options.nesterov:
            direction += unfused_product(s.grad_weight, grad)
        dtype = values_of(leaf.mu).dtype
        stored = write_moment(mu, dtype, tile.blocks, tile.indices, s.seed, signed=True)
        return leaf._replace(mu=clipping.unless_skipped(s.skip, leaf.mu, stored)), direction

    def _orthogonalize(self, stack: jax.Array, s: MuonScalars) -> jax.Array:
        sides = [[dim + 1 for dim in dims] for dims in (self.matrix.inputs, self.matrix.outputs)]
        # The iteration multiplies by a square matrix, which is to have the shorter side.
        rows, columns = sides[::-1] if self.matrix.fan_in > self.matrix.fan_out else sides
        order = [dim for dim in range(stack.ndim) if dim not in rows + columns] + rows + columns
        x = stack.transpose(order)
        lengths = (math.prod(stack.shape[dim] for dim in dims) for dims in (rows, columns))
        result = self.iteration(x.reshape(len(x), -1, *lengths), s.eps, s.steps)
        return result.reshape(x.shape).transpose([*map(order.index, range(stack.ndim))])

    @functools.partial(jax.jit, static_argnums=0)
    def _apply(self, leaf: AdamLeaf, update: jax.Array, s: MuonScalars) -> AdamLeaf:
        weight, update = self._weight(leaf), unfused_product(s.scale, update.astype(jnp.float32))
        if self.options.decoupled:
            update += unfused_product(s.weight_decay, weight)
        delta = unfused_product(0.0 - s.learning_rate, update)
        old = leaf.param, leaf.remainder, leaf.master
        param, remainder, copy = master.add(weight, delta, old, s.skip, self.options.as_updates)
        return leaf._replace(param=param, remainder=remainder, master=copy)

    def _weight(self, leaf: AdamLeaf) -> jax.Array:
        return master.read((leaf.param, leaf.remainder, leaf.master), self.options.resets_stale)


class _Exchange(NamedTuple):
    """Deals a stack of shards out over the mesh, inside a `shard_map`.

    `dims` has the axes that shard each dimension. `copies` are those that replicate the shards.
    """

    dims: tuple[Axes, ...]
    copies: Axes

    @classmethod
    def over(cls, dims: tuple[Axes, ...], except_for: Axes) -> "_Exchange":
        mesh = jax.sharding.get_abstract_mesh()
        axes = [x for x in mesh.manual_axes if mesh.shape[x] > 1 and x not in except_for]
        dims = tuple(tuple(x for x in entry if x in axes) for entry in dims)
        return cls(dims, tuple(x for x in axes if not any(x in entry for entry in dims)))

    @property
    def num_shards(self) -> int:
        return math.prod(map(lax.axis_size, itertools.chain(*self.dims)))

    @property
    def devices(self) -> int:
        return self.num_shards * math.prod(map(lax.axis_size, self.copies))

    def on_whole_arrays(
        self, function: Callable[[jax.Array], jax.Array], stack: jax.Array
    ) -> jax.Array:
        """Returns this device's shards of `function(whole stack)`. Each device computes a part."""
        among_copies = LeafLayout(P(), P(), (), self.copies, 0, self.devices // self.num_shards)
        sharded = [(dim, axes) for dim, axes in enumerate(self.dims, 1) if axes]
        x = shards.take(shards.pad(stack, 0, -len(stack) % self.devices), among_copies)
        for dim, axes in sharded:
            x = lax.all_to_all(x, axes, 0, dim, tiled=True)
        x = function(x)
        for dim, axes in reversed(sharded):
            x = lax.all_to_all(x, axes, dim, 0, tiled=True)
        return shards.gather(x, among_copies)[: len(stack)]
