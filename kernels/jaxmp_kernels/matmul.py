"""Multiplies 16-bit matrices on Hopper, and runs an epilogue on each tile before storing it.

The kernel is persistent and warp-specialized, like CUTLASS's ping-pong GEMM. Each thread block
stays on its multiprocessor and has three warpgroups. The producer loads operands into ring buffers
in shared memory. Two consumers take output tiles in turn, so that one's epilogue runs while the
other has the tensor cores. The two partner blocks of a cluster take tiles of the same columns, and
share the loads of the right operand by multicast.

An epilogue may also read other arrays. Those as large as the output pass through shared memory a
subtile at a time, as the results do, which leaves most of that memory to the rings.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxmp_kernels import hardware, launch

TILE = 128
SUBTILE = 64  # An epilogue takes squares of this side. It is also the depth of one step along K.
_CONSUMERS = 2
_CLUSTER = 2
_STAGES = 5
_SLOTS = 4  # Each consumer has buffers for this many subtiles.
_FITS_IN_L2 = 16 * 2**20
_SUBTILES = [(row, column) for row in range(0, TILE, SUBTILE) for column in range(0, TILE, SUBTILE)]
_LAYOUT = plgpu.Layout.WGMMA
_SWIZZLED = (plgpu.TilingTransform((8, SUBTILE)), plgpu.SwizzleTransform(128))  # type: ignore[abstract]
_BUFFER_BYTES = 2 * (2 * _STAGES * TILE * SUBTILE + _CONSUMERS * _SLOTS * SUBTILE * SUBTILE)
_SHARED_MEMORY = _BUFFER_BYTES + hardware.RESERVED_SHARED_MEMORY

# Only Hopper has the wgmma instruction.
KERNEL = hardware.Kernel("the MLP", (9, 0), (9, 0), _SHARED_MEMORY, in_layer=True)

# It maps a subtile of the fp32 product, and that of each extra, to those of the results.
type Epilogue = Callable[[jax.Array, Any], Sequence[jax.Array]]
type Pair = tuple[jax.Array, jax.Array]


def unsupported(rows: int, weight_shape: tuple[int, ...], dtype: Any) -> str | None:
    if jnp.dtype(dtype).itemsize != 2:
        return f"needs a 16-bit dtype, not {jnp.dtype(dtype)}"
    is_empty = 0 in (rows, *weight_shape)
    if is_empty or rows % (_CLUSTER * TILE) or any(n % TILE for n in weight_shape):
        return (
            f"needs a multiple of {_CLUSTER * TILE} rows and of {TILE} features, not {rows} rows "
            f"and a weight of shape {weight_shape}"
        )
    return None


def reference(
    pairs: Sequence[Pair],
    epilogue: Epilogue,
    extras: Any = (),
    *,
    transpose: bool = False,
    column_sums: bool = False,
) -> list[jax.Array]:
    """Computes what `with_epilogue` does, in XLA."""
    products = (
        jnp.dot(a, b.T if transpose else b, preferred_element_type=jnp.float32) for a, b in pairs
    )
    values = epilogue(functools.reduce(jnp.add, products), extras)
    results = [value.astype(pairs[0][0].dtype) for value in values]
    return [*results, values[0].sum(0)] if column_sums else results


def with_epilogue(
    pairs: Sequence[Pair],
    epilogue: Epilogue,
    extras: Any = (),
    *,
    name: str,
    transpose: bool = False,
    column_sums: bool = False,
    in_place: bool = False,
) -> list[jax.Array]:
    """Returns the arrays `epilogue(product, extras)`, in the dtype of the operands.

    The product is the sum of `a @ b`, or of `a @ b.T`, over the `pairs`. So LoRA's low-rank term
    only lengthens the loop over K. `extras` is a pytree of rows (1, n), columns (m, 1) and at most
    two matrices (m, n) of the operands' dtype. With `in_place`, the first results overwrite those
    matrices. With `column_sums`, the first result's column sums follow the results, in fp32.
    """
    pairs = [(_padded(a, 1), _padded(b, int(transpose))) for a, b in pairs]
    a, b = pairs[0]
    shape = len(a), b.shape[0 if transpose else 1]
    leaves, structure = jax.tree.flatten(extras)
    matrices = [x for x in leaves if x.shape == shape]
    grid = shape[0] // (TILE * _CLUSTER), shape[1] // TILE
    plan = _Plan(
        grid,
        clusters=min(grid[0] * grid[1], launch.multiprocessors() // _CLUSTER),
        k_steps=sum(a.shape[1] for a, _ in pairs) // SUBTILE,
        band=1 if b.size * b.dtype.itemsize <= _FITS_IN_L2 else 8,
        transpose=transpose,
        epilogue=lambda product, leaves: epilogue(product, jax.tree.unflatten(structure, leaves)),
        vector_axes=[None if x.shape == shape else int(len(x) == 1) for x in leaves],
        ahead=_SLOTS // 2 // max(len(matrices), 1),
    )
    product = jax.ShapeDtypeStruct(shape, jnp.float32)
    count = len(jax.eval_shape(epilogue, product, jax.tree.map(_type_of, extras)))
    out_types = [jax.ShapeDtypeStruct(shape, a.dtype)] * (count - in_place * len(matrices))
    if column_sums:
        out_types.append(jax.ShapeDtypeStruct((shape[0] // TILE, shape[1]), jnp.float32))

    def kernel(matrices: Any, inputs: Any, *outputs: Any, **shared: Any) -> None:
        outputs = (*matrices, *outputs) if in_place else outputs
        pairs, vectors = inputs
        _Block(plan, pairs, vectors, matrices, outputs[:count], outputs[count:], **shared).run()

    def buffers(*shape: int) -> Any:
        return plgpu.SMEM(shape, a.dtype, transforms=_SWIZZLED)

    options: dict[str, Any] = {
        "name": name,
        "grid": (plan.clusters,),
        "grid_names": ("cluster",),
        "cluster": (_CLUSTER,),
        "cluster_names": ("partner",),
        "num_threads": _CONSUMERS + 1,
        "thread_name": "warpgroup",
        "scratch_types": {
            "a_ring": buffers(_STAGES, TILE, SUBTILE),
            "b_ring": buffers(_STAGES, *((TILE, SUBTILE) if transpose else (SUBTILE, TILE))),
            "subtiles": buffers(_CONSUMERS, _SLOTS, SUBTILE, SUBTILE),
            # Each consumer has its own, because a waiter must see every phase of a barrier.
            "filled": plgpu.Barrier(num_arrivals=2, num_barriers=_CONSUMERS * _STAGES),
            "freed": plgpu.ClusterBarrier(collective_axes=("partner",), num_barriers=_STAGES),
            "fetched": plgpu.Barrier(
                num_arrivals=max(len(matrices), 1), num_barriers=_CONSUMERS * plan.ahead
            ),
            "may_sum": plgpu.Barrier(num_barriers=_CONSUMERS),
        },
    }
    inputs = pairs, [x.ravel() for x in leaves if x.shape != shape]
    if in_place:
        *outputs, first = launch.launch(kernel, inputs, out_types, overwritten=matrices, **options)
        outputs = [*first, *outputs]
    else:
        outputs = launch.launch(
            lambda both, *outputs, **shared: kernel(*both, *outputs, **shared),
            (matrices, inputs),
            out_types,
            **options,
        )
    return [*outputs[:count], *(sums.sum(0) for sums in outputs[count:])]


def _padded(x: jax.Array, axis: int) -> jax.Array:
    """Pads the contracted `axis` with zeros to whole steps along K."""
    missing = -x.shape[axis] % SUBTILE
    return jnp.pad(x, [(0, missing * (dim == axis)) for dim in range(2)]) if missing else x


def _type_of(x: jax.Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, x.dtype)


class _Plan(NamedTuple):
    grid: tuple[int, int]  # It counts pairs of tiles down the output, and tiles across.
    clusters: int
    k_steps: int
    band: int  # The grid is walked in bands of this many rows, each of which reads all of `b`.
    transpose: bool
    epilogue: Epilogue
    vector_axes: list[int | None]  # It is the axis along which each extra runs; None for a matrix.
    ahead: int  # The matrices are fetched this many subtiles before the epilogue reads them.


@dataclasses.dataclass
class _Block:
    """Holds one thread block's program and buffers. The block computes one output tile per turn."""

    plan: _Plan
    pairs: Sequence[Any]
    vectors: Sequence[Any]
    matrices: Sequence[Any]
    results: Sequence[Any]
    sums: Sequence[Any]
    a_ring: Any
    b_ring: Any
    subtiles: Any
    filled: Any
    freed: Any
    fetched: Any
    may_sum: Any

    def __post_init__(self) -> None:
        self.group, self.cluster = lax.axis_index("warpgroup"), lax.axis_index("cluster")
        self.partner = lax.axis_index("partner")
        (down, across), clusters = self.plan.grid, self.plan.clusters
        self.turns = lax.div(down * across - self.cluster + clusters - 1, clusters)

    def run(self) -> None:
        @pl.when(self.group == _CONSUMERS)
        def _() -> None:
            plgpu.set_max_registers(40, action="decrease")
            pl.loop(0, self.turns)(self._produce)
            # The partner still signals to this block's barriers, so this block must wait for it.
            used = jnp.minimum(self.turns * self.plan.k_steps, _STAGES)
            pl.loop(0, used)(lambda slot: plgpu.barrier_wait(self.freed.at[slot]))

        @pl.when(self.group < _CONSUMERS)
        def _() -> None:
            plgpu.set_max_registers(232, action="increase")
            consumer_turns = lax.div(self.turns - self.group + _CONSUMERS - 1, _CONSUMERS)
            pl.loop(0, consumer_turns)(lambda i: self._consume(i * _CONSUMERS + self.group))
            plgpu.wait_smem_to_gmem(0)

    def _tile_origin(self, turn: jax.Array) -> tuple[jax.Array, jax.Array]:
        index = turn * self.plan.clusters + self.cluster
        row, column = plgpu.planar_snake(index, self.plan.grid, 0, self.plan.band)
        return (row * _CLUSTER + self.partner) * TILE, column * TILE

    def _slot(self, turn: jax.Array, step: Any) -> jax.Array:
        return lax.rem(turn * self.plan.k_steps + step, _STAGES)

    def _produce(self, turn: jax.Array) -> None:
        row, column = self._tile_origin(turn)

        def load_step(a: Any, b: Any, earlier_steps: int, k: jax.Array) -> None:
            step = earlier_steps + k
            slot, was_used = self._slot(turn, step), turn * self.plan.k_steps + step >= _STAGES
            pl.when(was_used)(lambda: plgpu.barrier_wait(self.freed.at[slot]))
            filled = self.filled.at[lax.rem(turn, _CONSUMERS) * _STAGES + slot]
            k_range, across = pl.ds(k * SUBTILE, SUBTILE), pl.ds(column, TILE)
            plgpu.copy_gmem_to_smem(a.at[pl.ds(row, TILE), k_range], self.a_ring.at[slot], filled)
            b_tile = b.at[across, k_range] if self.plan.transpose else b.at[k_range, across]
            plgpu.copy_gmem_to_smem(b_tile, self.b_ring.at[slot], filled, collective_axes="partner")

        earlier_steps = 0
        for a, b in self.pairs:
            pl.loop(0, a.shape[1] // SUBTILE)(functools.partial(load_step, a, b, earlier_steps))
            earlier_steps += a.shape[1] // SUBTILE

    def _multiply(self, turn: jax.Array, acc: Any) -> jax.Array:
        def free(step: Any) -> None:
            plgpu.barrier_arrive(self.freed.at[self._slot(turn, step)])

        @pl.loop(0, self.plan.k_steps)
        def multiply_step(step: jax.Array) -> None:
            slot = self._slot(turn, step)
            plgpu.barrier_wait(self.filled.at[self.group * _STAGES + slot])
            left, right = self.a_ring.at[slot], self.b_ring.at[slot]
            plgpu.wgmma(acc, left, right.transpose((1, 0)) if self.plan.transpose else right)
            plgpu.wgmma_wait(1)
            pl.when(step > 0)(lambda: free(step - 1))

        tile = acc[...]
        free(self.plan.k_steps - 1)
        return tile

    def _consume(self, turn: jax.Array) -> None:
        origin = row, column = self._tile_origin(turn)
        windows = [(pl.ds(row + r, SUBTILE), pl.ds(column + c, SUBTILE)) for r, c in _SUBTILES]
        for number in range(self.plan.ahead):
            self._fetch(number, windows[number])
        axes = [axis for axis in self.plan.vector_axes if axis is not None]
        vectors = [_load_vector(*item, origin) for item in zip(self.vectors, axes, strict=True)]
        multiply = functools.partial(self._multiply, turn)
        tile = pl.run_scoped(multiply, plgpu.ACC((TILE, TILE), jnp.float32))
        by_column: dict[int, jax.Array] = {}
        for number, (r, c) in enumerate(_SUBTILES):
            loaded, spread = iter(self._read(number)), (vector(r, c) for vector in vectors)
            if (later := number + self.plan.ahead) < len(windows):
                self._fetch(later, windows[later])
            extras = [next(loaded if axis is None else spread) for axis in self.plan.vector_axes]
            values = self.plan.epilogue(tile[r : r + SUBTILE, c : c + SUBTILE], extras)
            self._store(number, windows[number], values)
            by_column[c] = by_column[c] + values[0] if c in by_column else values[0]
        for sums in self.sums:
            # Mosaic gives both consumers the same scratch memory for a sum, so they take turns.
            pl.when(turn > 0)(lambda: plgpu.barrier_wait(self.may_sum.at[self.group]))
            for c, rows in by_column.items():
                launch.store(sums.at[lax.div(row, TILE), pl.ds(column + c, SUBTILE)], rows.sum(0))
            is_awaited = turn + 1 < self.turns
            pl.when(is_awaited)(lambda: plgpu.barrier_arrive(self.may_sum.at[1 - self.group]))

    def _inbox(self, number: int) -> tuple[list[Any], Any]:
        """Returns the buffers that receive the matrices' subtile `number`, and their barrier."""
        place, count = number % self.plan.ahead, len(self.matrices)
        buffers = [
            self.subtiles.at[self.group, _SLOTS - 1 - place * count - i] for i in range(count)
        ]
        return buffers, self.fetched.at[self.group * self.plan.ahead + place]

    def _fetch(self, number: int, window: Any) -> None:
        buffers, barrier = self._inbox(number)
        for matrix, buffer in zip(self.matrices, buffers, strict=True):
            plgpu.copy_gmem_to_smem(matrix.at[window], buffer, barrier)

    def _read(self, number: int) -> list[jax.Array]:
        buffers, barrier = self._inbox(number)
        if not buffers:
            return []
        plgpu.barrier_wait(barrier)
        loaded = [plgpu.load(buffer, layout=_LAYOUT) for buffer in buffers]
        plgpu.commit_smem()  # These reads must end before the next fetch overwrites the buffers.
        return loaded

    def _store(self, number: int, window: Any, values: Sequence[jax.Array]) -> None:
        slots = _SLOTS - self.plan.ahead * len(self.matrices)
        narrow = [value.astype(self.subtiles.dtype) for value in values]
        for i, (value, result) in enumerate(zip(narrow, self.results, strict=True)):
            slot = (number * len(values) + i) % slots
            plgpu.wait_smem_to_gmem(slots - 1, wait_read_only=True)
            self.subtiles[self.group, slot] = value
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(self.subtiles.at[self.group, slot], result.at[window])


def _load_vector(ref: Any, axis: int, origin: Sequence[jax.Array]) -> Callable[..., jax.Array]:
    """Loads a tile's part of a vector. The result broadcasts it over the subtile at a corner."""
    layout = _LAYOUT.reduce(1 - axis)
    parts = {
        start: plgpu.load(
            ref.at[pl.ds(origin[axis] + start, SUBTILE)], layout=layout, optimized=False
        )
        for start in range(0, TILE, SUBTILE)
    }

    def spread(*corner: int) -> jax.Array:
        square = lax.broadcast_in_dim(parts[corner[axis]], (SUBTILE, SUBTILE), (axis,))
        return plgpu.layout_cast(square, _LAYOUT)

    return spread
