"""A 16-bit matrix product for Hopper, whose tiles go through an epilogue before they are stored.

A block stays on its multiprocessor and has three warpgroups. One only loads. The other two take
tiles in turn, so that one's epilogue runs while the other has the tensor cores. Two partner blocks
take tiles of the same columns, and share the loads of the right operand.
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
PIECE = 64
"""An epilogue works on squares of this side. It is also the depth of one step of the product."""
_WORKERS = 2
_PARTNERS = 2
_STAGES = 5
_STAYS_IN_L2 = 16 * 2**20
_PIECES = [(row, column) for row in range(0, TILE, PIECE) for column in range(0, TILE, PIECE)]
_LAYOUT = plgpu.Layout.WGMMA
_A_ROW = _LAYOUT.reduce(0)
_SWIZZLED = (plgpu.TilingTransform((8, PIECE)), plgpu.SwizzleTransform(128))  # type: ignore[abstract]
_BUFFERS = 2 * (2 * _STAGES * TILE * PIECE + _WORKERS * TILE * TILE)
"""The bytes of both operands' rings and of each worker's tile."""

# Only Hopper has the wgmma instruction.
KERNEL = hardware.Kernel(
    "the MLP", (9, 0), (9, 0), _BUFFERS + hardware.RESERVED_SHARED_MEMORY, in_layer=True
)

type Epilogue = Callable[[jax.Array, Any], Sequence[jax.Array]]
"""From a piece of the fp32 product, bias included, and of `operand`, to pieces of the results."""


def unsupported(rows: int, weight_shape: tuple[int, ...], dtype: Any) -> str | None:
    if jnp.dtype(dtype).itemsize != 2:
        return f"needs a 16-bit dtype, not {jnp.dtype(dtype)}"
    if (
        rows % (_PARTNERS * TILE)
        or any(n % TILE for n in weight_shape)
        or 0 in (rows, *weight_shape)
    ):
        return (
            f"needs a multiple of {_PARTNERS * TILE} rows and of {TILE} features, not {rows} rows "
            f"and a weight of shape {weight_shape}"
        )
    return None


def product(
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
    """The `results` of `epilogue` on `a @ b`, or `a @ b.T`, in the dtype of `a`.

    `operand` has the product's shape, and goes with one result. With `column_sums`, the fp32 sums
    down the first result's columns follow.
    """
    (rows, depth), columns = a.shape, b.shape[0 if transpose else 1]
    grid = rows // (TILE * _PARTNERS), columns // TILE
    plan = _Plan(
        grid,
        clusters=min(grid[0] * grid[1], launch.multiprocessors() // _PARTNERS),
        steps=depth // PIECE,
        band=1 if b.size * b.dtype.itemsize <= _STAYS_IN_L2 else 8,
        transpose=transpose,
        epilogue=epilogue,
    )

    def kernel(inputs: _Inputs, *outputs: Any, **shared: Any) -> None:
        _Block(plan, inputs, outputs[:results], outputs[results:], **shared).run()

    def buffers(*shape: int) -> Any:
        return plgpu.SMEM(shape, a.dtype, transforms=_SWIZZLED)

    types = [jax.ShapeDtypeStruct((rows, columns), a.dtype)] * results
    types += [jax.ShapeDtypeStruct((rows // TILE, columns), jnp.float32)] * column_sums
    found = launch.launch(
        kernel,
        _Inputs(a, b, bias, operand),
        types,
        name=name,
        grid=(plan.clusters,),
        grid_names=("cluster",),
        cluster=(_PARTNERS,),
        cluster_names=("partner",),
        num_threads=_WORKERS + 1,
        thread_name="warpgroup",
        scratch_types={
            "a_ring": buffers(_STAGES, TILE, PIECE),
            "b_ring": buffers(_STAGES, *((TILE, PIECE) if transpose else (PIECE, TILE))),
            "pieces": buffers(_WORKERS, len(_PIECES), PIECE, PIECE),
            # For each worker its own, since a waiter must see every phase of a barrier.
            "filled": plgpu.Barrier(num_arrivals=2, num_barriers=_WORKERS * _STAGES),
            "freed": plgpu.ClusterBarrier(collective_axes=("partner",), num_barriers=_STAGES),
            "has_operand": plgpu.Barrier(num_arrivals=len(_PIECES), num_barriers=_WORKERS),
            "may_sum": plgpu.Barrier(num_barriers=_WORKERS),
        },
    )
    return [*found[:results], *(sums.sum(0) for sums in found[results:])]


class _Inputs(NamedTuple):
    a: Any
    b: Any
    bias: Any
    operand: Any


class _Plan(NamedTuple):
    grid: tuple[int, int]
    """Pairs of tiles down, and tiles across."""
    clusters: int
    steps: int
    band: int
    """The grid is walked in bands of this many rows, each of which reads all of `b`."""
    transpose: bool
    epilogue: Epilogue


@dataclasses.dataclass
class _Block:
    """One block's program. A turn is one of its tiles."""

    plan: _Plan
    inputs: _Inputs
    results: Sequence[Any]
    sums: Sequence[Any]
    a_ring: Any
    b_ring: Any
    pieces: Any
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
        @pl.when(self.group == _WORKERS)
        def _() -> None:
            plgpu.set_max_registers(40, action="decrease")
            pl.loop(0, self.turns)(self._load)
            # The partner still signals to this block's barriers, so it may not end before.
            used = jnp.minimum(self.turns * self.plan.steps, _STAGES)
            pl.loop(0, used)(lambda slot: plgpu.barrier_wait(self.freed.at[slot]))

        @pl.when(self.group < _WORKERS)
        def _() -> None:
            plgpu.set_max_registers(232, action="increase")
            own_turns = lax.div(self.turns - self.group + _WORKERS - 1, _WORKERS)
            pl.loop(0, own_turns)(lambda i: self._work(i * _WORKERS + self.group))
            plgpu.wait_smem_to_gmem(0)

    def _corner(self, turn: jax.Array) -> tuple[jax.Array, jax.Array]:
        place = turn * self.plan.clusters + self.cluster
        row, column = plgpu.planar_snake(place, self.plan.grid, 0, self.plan.band)
        return (row * _PARTNERS + self.partner) * TILE, column * TILE

    def _slot(self, turn: jax.Array, step: Any) -> jax.Array:
        return lax.rem(turn * self.plan.steps + step, _STAGES)

    def _load(self, turn: jax.Array) -> None:
        (row, column), (a, b, *_) = self._corner(turn), self.inputs

        @pl.loop(0, self.plan.steps)
        def load_step(step: jax.Array) -> None:
            slot, was_used = self._slot(turn, step), turn * self.plan.steps + step >= _STAGES
            pl.when(was_used)(lambda: plgpu.barrier_wait(self.freed.at[slot]))
            filled = self.filled.at[lax.rem(turn, _WORKERS) * _STAGES + slot]
            along, across = pl.ds(step * PIECE, PIECE), pl.ds(column, TILE)
            plgpu.copy_gmem_to_smem(a.at[pl.ds(row, TILE), along], self.a_ring.at[slot], filled)
            part = b.at[across, along] if self.plan.transpose else b.at[along, across]
            plgpu.copy_gmem_to_smem(part, self.b_ring.at[slot], filled, collective_axes="partner")

    def _multiply(self, turn: jax.Array, total: Any) -> jax.Array:
        def free(step: Any) -> None:
            plgpu.barrier_arrive(self.freed.at[self._slot(turn, step)])

        @pl.loop(0, self.plan.steps)
        def multiply_step(step: jax.Array) -> None:
            slot = self._slot(turn, step)
            plgpu.barrier_wait(self.filled.at[self.group * _STAGES + slot])
            left, right = self.a_ring.at[slot], self.b_ring.at[slot]
            plgpu.wgmma(total, left, right.transpose((1, 0)) if self.plan.transpose else right)
            plgpu.wgmma_wait(1)
            pl.when(step > 0)(lambda: free(step - 1))

        tile = total[...]
        free(self.plan.steps - 1)
        return tile

    def _work(self, turn: jax.Array) -> None:
        (row, column), (*_, bias, operand) = self._corner(turn), self.inputs
        windows = [(pl.ds(row + r, PIECE), pl.ds(column + c, PIECE)) for r, c in _PIECES]
        pieces, has_operand = self.pieces.at[self.group], self.has_operand.at[self.group]
        if operand is not None:
            # It arrives during the product, in the place from which the result will leave.
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            for number, window in enumerate(windows):
                plgpu.copy_gmem_to_smem(operand.at[window], pieces.at[number], has_operand)
        biases = {
            c: plgpu.load(bias.at[pl.ds(column + c, PIECE)], layout=_A_ROW, optimized=False)
            for c in (range(0, TILE, PIECE) if bias is not None else ())
        }
        multiply = functools.partial(self._multiply, turn)
        tile = pl.run_scoped(multiply, plgpu.ACC((TILE, TILE), jnp.float32))
        if operand is not None:
            plgpu.barrier_wait(has_operand)
        by_column: dict[int, jax.Array] = {}
        for number, ((r, c), window) in enumerate(zip(_PIECES, windows, strict=True)):
            x = tile[r : r + PIECE, c : c + PIECE]
            if biases:
                spread = lax.broadcast_in_dim(biases[c].astype(jnp.float32), x.shape, (1,))
                x += plgpu.layout_cast(spread, _LAYOUT)
            given = None if operand is None else plgpu.load(pieces.at[number], layout=_LAYOUT)
            values = self.plan.epilogue(x, given)
            self._store(number, window, values)
            by_column[c] = by_column[c] + values[0] if c in by_column else values[0]
        for sums in self.sums:
            # Mosaic gives both workers the same scratch memory for a sum, so they take turns.
            pl.when(turn > 0)(lambda: plgpu.barrier_wait(self.may_sum.at[self.group]))
            for c, terms in by_column.items():
                launch.store(sums.at[lax.div(row, TILE), pl.ds(column + c, PIECE)], terms.sum(0))
            is_awaited = turn + 1 < self.turns
            pl.when(is_awaited)(lambda: plgpu.barrier_arrive(self.may_sum.at[1 - self.group]))

    def _store(self, number: int, window: Any, values: Sequence[jax.Array]) -> None:
        slots = [(number * len(values) + i) % len(_PIECES) for i in range(len(values))]
        if self.inputs.operand is None:
            plgpu.wait_smem_to_gmem(len(_PIECES) - len(values), wait_read_only=True)
        for slot, value in zip(slots, values, strict=True):
            self.pieces[self.group, slot] = value.astype(self.pieces.dtype)
        plgpu.commit_smem()
        for slot, result in zip(slots, self.results, strict=True):
            plgpu.copy_smem_to_gmem(self.pieces.at[self.group, slot], result.at[window])
