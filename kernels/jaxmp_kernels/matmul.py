"""Multiplies 16-bit matrices on Hopper, and runs an epilogue on each tile before storing it.

The kernel is persistent and warp-specialized, like CUTLASS's ping-pong GEMM. Each thread block
stays on its multiprocessor and has three warpgroups. The producer loads operands into ring buffers
in shared memory. Two consumers take output tiles in turn, so that one's epilogue runs while the
other has the tensor cores. The two partner blocks of a cluster take tiles of the same columns, and
share the loads of the right operand by multicast.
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
_FITS_IN_L2 = 16 * 2**20
_SUBTILES = [(row, column) for row in range(0, TILE, SUBTILE) for column in range(0, TILE, SUBTILE)]
_LAYOUT = plgpu.Layout.WGMMA
_ROW_LAYOUT = _LAYOUT.reduce(0)
_SWIZZLED = (plgpu.TilingTransform((8, SUBTILE)), plgpu.SwizzleTransform(128))  # type: ignore[abstract]
# Shared memory holds both operands' rings, and one output tile for each consumer.
_BUFFER_BYTES = 2 * (2 * _STAGES * TILE * SUBTILE + _CONSUMERS * TILE * TILE)
_SHARED_MEMORY = _BUFFER_BYTES + hardware.RESERVED_SHARED_MEMORY

# Only Hopper has the wgmma instruction.
KERNEL = hardware.Kernel("the MLP", (9, 0), (9, 0), _SHARED_MEMORY, in_layer=True)

# It maps a subtile of the fp32 `a @ b + bias`, and one of `operand`, to subtiles of the results.
type Epilogue = Callable[[jax.Array, Any], Sequence[jax.Array]]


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


def with_epilogue(
    a: jax.Array,
    b: jax.Array,
    epilogue: Epilogue,
    *,
    name: str,
    results: int = 1,
    transpose: bool = False,
    bias: jax.Array | None = None,
    operand: jax.Array | None = None,
    column_sums: bool = False,
) -> list[jax.Array]:
    """Returns the `results` arrays that `epilogue` makes of `a @ b`, or `a @ b.T`, in `a`'s dtype.

    `operand` has the shape of `a @ b`, and needs `results=1`. With `column_sums`, the first
    result's column sums follow in fp32.
    """
    (rows, depth), columns = a.shape, b.shape[0 if transpose else 1]
    grid = rows // (TILE * _CLUSTER), columns // TILE
    plan = _Plan(
        grid,
        clusters=min(grid[0] * grid[1], launch.multiprocessors() // _CLUSTER),
        k_steps=depth // SUBTILE,
        band=1 if b.size * b.dtype.itemsize <= _FITS_IN_L2 else 8,
        transpose=transpose,
        epilogue=epilogue,
    )

    def kernel(inputs: _Inputs, *outputs: Any, **shared: Any) -> None:
        _Block(plan, inputs, outputs[:results], outputs[results:], **shared).run()

    def buffers(*shape: int) -> Any:
        return plgpu.SMEM(shape, a.dtype, transforms=_SWIZZLED)

    out_types = [jax.ShapeDtypeStruct((rows, columns), a.dtype) for _ in range(results)]
    if column_sums:
        out_types.append(jax.ShapeDtypeStruct((rows // TILE, columns), jnp.float32))
    outputs = launch.launch(
        kernel,
        _Inputs(a, b, bias, operand),
        out_types,
        name=name,
        grid=(plan.clusters,),
        grid_names=("cluster",),
        cluster=(_CLUSTER,),
        cluster_names=("partner",),
        num_threads=_CONSUMERS + 1,
        thread_name="warpgroup",
        scratch_types={
            "a_ring": buffers(_STAGES, TILE, SUBTILE),
            "b_ring": buffers(_STAGES, *((TILE, SUBTILE) if transpose else (SUBTILE, TILE))),
            "subtiles": buffers(_CONSUMERS, len(_SUBTILES), SUBTILE, SUBTILE),
            # Each consumer has its own, because a waiter must see every phase of a barrier.
            "filled": plgpu.Barrier(num_arrivals=2, num_barriers=_CONSUMERS * _STAGES),
            "freed": plgpu.ClusterBarrier(collective_axes=("partner",), num_barriers=_STAGES),
            "has_operand": plgpu.Barrier(num_arrivals=len(_SUBTILES), num_barriers=_CONSUMERS),
            "may_sum": plgpu.Barrier(num_barriers=_CONSUMERS),
        },
    )
    return [*outputs[:results], *(sums.sum(0) for sums in outputs[results:])]


class _Inputs(NamedTuple):
    a: Any
    b: Any
    bias: Any
    operand: Any


class _Plan(NamedTuple):
    grid: tuple[int, int]  # It counts pairs of tiles down the output, and tiles across.
    clusters: int
    k_steps: int
    band: int  # The grid is walked in bands of this many rows, each of which reads all of `b`.
    transpose: bool
    epilogue: Epilogue


@dataclasses.dataclass
class _Block:
    """Holds one thread block's program and buffers. The block computes one output tile per turn."""

    plan: _Plan
    inputs: _Inputs
    results: Sequence[Any]
    sums: Sequence[Any]
    a_ring: Any
    b_ring: Any
    subtiles: Any
    filled: Any
    freed: Any
    has_operand: Any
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
        (row, column), (a, b, *_) = self._tile_origin(turn), self.inputs

        @pl.loop(0, self.plan.k_steps)
        def load_step(step: jax.Array) -> None:
            slot, was_used = self._slot(turn, step), turn * self.plan.k_steps + step >= _STAGES
            pl.when(was_used)(lambda: plgpu.barrier_wait(self.freed.at[slot]))
            filled = self.filled.at[lax.rem(turn, _CONSUMERS) * _STAGES + slot]
            k_range, across = pl.ds(step * SUBTILE, SUBTILE), pl.ds(column, TILE)
            plgpu.copy_gmem_to_smem(a.at[pl.ds(row, TILE), k_range], self.a_ring.at[slot], filled)
            b_tile = b.at[across, k_range] if self.plan.transpose else b.at[k_range, across]
            plgpu.copy_gmem_to_smem(b_tile, self.b_ring.at[slot], filled, collective_axes="partner")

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
        (row, column), (*_, bias, operand) = self._tile_origin(turn), self.inputs
        windows = [(pl.ds(row + r, SUBTILE), pl.ds(column + c, SUBTILE)) for r, c in _SUBTILES]
        subtiles, has_operand = self.subtiles.at[self.group], self.has_operand.at[self.group]
        if operand is not None:
            # The operand arrives during the matmul, in the buffer from which the result will leave.
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            for number, window in enumerate(windows):
                plgpu.copy_gmem_to_smem(operand.at[window], subtiles.at[number], has_operand)
        biases = {
            c: plgpu.load(bias.at[pl.ds(column + c, SUBTILE)], layout=_ROW_LAYOUT, optimized=False)
            for c in (range(0, TILE, SUBTILE) if bias is not None else ())
        }
        multiply = functools.partial(self._multiply, turn)
        tile = pl.run_scoped(multiply, plgpu.ACC((TILE, TILE), jnp.float32))
        if operand is not None:
            plgpu.barrier_wait(has_operand)
        by_column: dict[int, jax.Array] = {}
        for number, ((r, c), window) in enumerate(zip(_SUBTILES, windows, strict=True)):
            x = tile[r : r + SUBTILE, c : c + SUBTILE]
            if biases:
                bias_rows = lax.broadcast_in_dim(biases[c].astype(jnp.float32), x.shape, (1,))
                x += plgpu.layout_cast(bias_rows, _LAYOUT)
            loaded = None if operand is None else plgpu.load(subtiles.at[number], layout=_LAYOUT)
            values = self.plan.epilogue(x, loaded)
            self._store(number, window, values)
            by_column[c] = by_column[c] + values[0] if c in by_column else values[0]
        for sums in self.sums:
            # Mosaic gives both consumers the same scratch memory for a sum, so they take turns.
            pl.when(turn > 0)(lambda: plgpu.barrier_wait(self.may_sum.at[self.group]))
            for c, rows in by_column.items():
                launch.store(sums.at[lax.div(row, TILE), pl.ds(column + c, SUBTILE)], rows.sum(0))
            is_awaited = turn + 1 < self.turns
            pl.when(is_awaited)(lambda: plgpu.barrier_arrive(self.may_sum.at[1 - self.group]))

    def _store(self, number: int, window: Any, values: Sequence[jax.Array]) -> None:
        slots = [(number * len(values) + i) % len(_SUBTILES) for i in range(len(values))]
        if self.inputs.operand is None:
            plgpu.wait_smem_to_gmem(len(_SUBTILES) - len(values), wait_read_only=True)
        for slot, value in zip(slots, values, strict=True):
            self.subtiles[self.group, slot] = value.astype(self.subtiles.dtype)
        plgpu.commit_smem()
        for slot, result in zip(slots, self.results, strict=True):
            plgpu.copy_smem_to_gmem(self.subtiles.at[self.group, slot], result.at[window])
