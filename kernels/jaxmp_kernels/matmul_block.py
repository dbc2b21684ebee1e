"""Holds the program of one thread block of the matmul kernel, which `matmul.py` launches.

The kernel is persistent and warp-specialized. Each thread block stays on its multiprocessor and
has three warpgroups. The producer loads operands into ring buffers in shared memory, and two
consumers multiply them. The two partner blocks of a cluster take tiles of the same columns, and
share the loads of the right operand by multicast. The consumers follow one of CUTLASS's schedules:

- Ping-pong: they take tiles of 128 x 128 in turn, so that one's epilogue runs while the other has
  the tensor cores. This hides an epilogue that waits for memory.
- Cooperative: each takes half of the rows of one tile, of two products at once. That loads a third
  less from the L2 cache, and the energy saved makes a GPU at its power limit faster. But the tensor
  cores idle during the epilogue.

Results, and the matrices that an epilogue reads, pass through shared memory a subtile at a time.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxmp_kernels import launch

TILE = 128
SUBTILE = 64  # An epilogue takes squares of this side. It is also the depth of one step along K.
CONSUMERS = 2
CLUSTER = 2
BUFFER_BYTES = 224 * 1024  # Both schedules fill this much shared memory.
_LAYOUT = plgpu.Layout.WGMMA
_SWIZZLED = (plgpu.TilingTransform((8, SUBTILE)), plgpu.SwizzleTransform(128))  # type: ignore[abstract]


class Schedule(NamedTuple):
    is_cooperative: bool
    stages: int  # The rings hold this many steps along K.
    slots: int  # Each consumer has buffers for this many subtiles.
    rows: int  # A consumer's accumulators have this many rows.
    products: int  # This many right operands share the left one, each with its own accumulator.


PING_PONG = Schedule(is_cooperative=False, stages=5, slots=4, rows=TILE, products=1)
COOPERATIVE = Schedule(is_cooperative=True, stages=4, slots=2, rows=TILE // CONSUMERS, products=2)


class Plan(NamedTuple):
    schedule: Schedule
    grid: tuple[int, int]  # It counts pairs of tiles down the output, and tiles across.
    clusters: int
    k_steps: int
    band: int  # The grid is walked in bands of this many rows, each of which reads all of `b`.
    transpose: bool
    epilogue: Callable[[list[jax.Array], list[jax.Array]], Sequence[jax.Array]]
    vector_axes: list[int | None]  # It is the axis along which each extra runs; None for a matrix.
    results: int

    @property
    def matrices(self) -> int:
        return self.vector_axes.count(None)

    @property
    def swaps(self) -> bool:
        """A lone matrix arrives during the matmul, in the buffers that a lone result takes."""
        return self.matrices == self.results == 1

    @property
    def ahead(self) -> int:
        """The matrices are fetched this many subtiles before the epilogue reads them."""
        return self.schedule.slots // (1 if self.swaps else 2 * max(self.matrices, 1))

    def scratch_types(self, dtype: Any) -> dict[str, Any]:
        def buffers(*shape: int) -> Any:
            return plgpu.SMEM(shape, dtype, transforms=_SWIZZLED)

        stages, readers = self.schedule.stages, CONSUMERS if self.schedule.is_cooperative else 1
        b_tile = (TILE, SUBTILE) if self.transpose else (SUBTILE, TILE)
        return {
            "a_ring": buffers(stages, TILE, SUBTILE),
            "b_ring": buffers(stages, self.schedule.products, *b_tile),
            "subtiles": buffers(CONSUMERS, self.schedule.slots, SUBTILE, SUBTILE),
            # Consumers that take turns have their own, because a waiter must see every phase.
            "filled": plgpu.Barrier(
                num_arrivals=1 + self.schedule.products, num_barriers=CONSUMERS // readers * stages
            ),
            "freed": plgpu.ClusterBarrier(
                collective_axes=("partner",), num_arrivals=readers, num_barriers=stages
            ),
            "fetched": plgpu.Barrier(
                num_arrivals=self.ahead if self.swaps else max(self.matrices, 1),
                num_barriers=CONSUMERS * (1 if self.swaps else self.ahead),
            ),
            "may_sum": plgpu.Barrier(num_barriers=CONSUMERS),
        }


@dataclasses.dataclass
class Block:
    """Holds one thread block's program and buffers. The block computes one output tile per turn."""

    plan: Plan
    terms: Sequence[Any]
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
        self.partner, self.schedule = lax.axis_index("partner"), self.plan.schedule
        (down, across), clusters = self.plan.grid, self.plan.clusters
        self.turns = lax.div(down * across - self.cluster + clusters - 1, clusters)

    def run(self) -> None:
        @pl.when(self.group == CONSUMERS)
        def _() -> None:
            plgpu.set_max_registers(40, action="decrease")
            pl.loop(0, self.turns)(self._produce)
            # The partner still signals to this block's barriers, so this block must wait for it.
            used = jnp.minimum(self.turns * self.plan.k_steps, self.schedule.stages)
            pl.loop(0, used)(lambda slot: plgpu.barrier_wait(self.freed.at[slot]))

        @pl.when(self.group < CONSUMERS)
        def _() -> None:
            plgpu.set_max_registers(232, action="increase")
            if self.schedule.is_cooperative:
                pl.loop(0, self.turns)(self._consume)
            else:
                own_turns = lax.div(self.turns - self.group + CONSUMERS - 1, CONSUMERS)
                pl.loop(0, own_turns)(lambda i: self._consume(i * CONSUMERS + self.group))
            plgpu.wait_smem_to_gmem(0)

    def _tile_origin(self, turn: jax.Array) -> tuple[jax.Array, jax.Array]:
        index = turn * self.plan.clusters + self.cluster
        row, column = plgpu.planar_snake(index, self.plan.grid, 0, self.plan.band)
        return (row * CLUSTER + self.partner) * TILE, column * TILE

    def _slot(self, turn: jax.Array, step: Any) -> jax.Array:
        return lax.rem(turn * self.plan.k_steps + step, self.schedule.stages)

    def _filled(self, consumer: jax.Array, slot: jax.Array) -> Any:
        is_shared = self.schedule.is_cooperative
        return self.filled.at[slot if is_shared else consumer * self.schedule.stages + slot]

    def _produce(self, turn: jax.Array) -> None:
        row, column = self._tile_origin(turn)

        def load_step(term: Sequence[Any], earlier_steps: int, k: jax.Array) -> None:
            (a, *bs), step = term, earlier_steps + k
            slot = self._slot(turn, step)
            was_used = turn * self.plan.k_steps + step >= self.schedule.stages
            pl.when(was_used)(lambda: plgpu.barrier_wait(self.freed.at[slot]))
            filled = self._filled(lax.rem(turn, CONSUMERS), slot)
            k_range, across = pl.ds(k * SUBTILE, SUBTILE), pl.ds(column, TILE)
            plgpu.copy_gmem_to_smem(a.at[pl.ds(row, TILE), k_range], self.a_ring.at[slot], filled)
            for i, b in enumerate(bs):
                tile = b.at[across, k_range] if self.plan.transpose else b.at[k_range, across]
                buffer = self.b_ring.at[slot, i]
                plgpu.copy_gmem_to_smem(tile, buffer, filled, collective_axes="partner")

        earlier_steps = 0
        for term in self.terms:
            steps = term[0].shape[1] // SUBTILE
            pl.loop(0, steps)(functools.partial(load_step, term, earlier_steps))
            earlier_steps += steps

    def _multiply(self, turn: jax.Array, *accumulators: Any) -> list[jax.Array]:
        def free(step: Any) -> None:
            plgpu.barrier_arrive(self.freed.at[self._slot(turn, step)])

        @pl.loop(0, self.plan.k_steps)
        def multiply_step(step: jax.Array) -> None:
            slot = self._slot(turn, step)
            plgpu.barrier_wait(self._filled(self.group, slot))
            left = self.a_ring.at[slot, pl.ds(self._first_row(), self.schedule.rows)]
            for i, acc in enumerate(accumulators):
                right = self.b_ring.at[slot, i]
                plgpu.wgmma(acc, left, right.transpose((1, 0)) if self.plan.transpose else right)
            plgpu.wgmma_wait(len(accumulators))
            pl.when(step > 0)(lambda: free(step - 1))

        tiles = [acc[...] for acc in accumulators]
        free(self.plan.k_steps - 1)
        return tiles

    def _first_row(self) -> Any:
        """Returns the row of the block's tile at which this consumer's accumulators begin."""
        return self.group * self.schedule.rows if self.schedule.is_cooperative else 0

    def _consume(self, turn: jax.Array) -> None:
        plan, (row, column) = self.plan, self._tile_origin(turn)
        row, shape = row + self._first_row(), (self.schedule.rows, TILE)
        corners = [(r, c) for r in range(0, shape[0], SUBTILE) for c in range(0, shape[1], SUBTILE)]
        windows = [(pl.ds(row + r, SUBTILE), pl.ds(column + c, SUBTILE)) for r, c in corners]
        if plan.swaps:
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        for number, window in enumerate(windows[: plan.ahead]):
            self._fetch(number, window)
        axes = [axis for axis in plan.vector_axes if axis is not None]
        vectors = [
            _load_vector(ref, axis, (row, column)[axis], shape[axis])
            for ref, axis in zip(self.vectors, axes, strict=True)
        ]
        accumulators = [plgpu.ACC(shape, jnp.float32)] * self.schedule.products
        tiles = pl.run_scoped(functools.partial(self._multiply, turn), *accumulators)
        by_column: dict[int, jax.Array] = {}
        for number, (r, c) in enumerate(corners):
            loaded, spread = iter(self._read(number)), iter([vector(r, c) for vector in vectors])
            if self.matrices and (later := number + plan.ahead) < len(windows):
                plgpu.commit_smem()  # The reads must end before the next fetch overwrites them.
                self._fetch(later, windows[later])
            extras = [next(loaded if axis is None else spread) for axis in plan.vector_axes]
            values = plan.epilogue([x[r : r + SUBTILE, c : c + SUBTILE] for x in tiles], extras)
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
        place, count = number % self.plan.ahead, self.plan.matrices
        first = self.schedule.slots - (self.plan.ahead - place) * count
        buffers = [self.subtiles.at[self.group, first + i] for i in range(count)]
        barrier = self.group if self.plan.swaps else self.group * self.plan.ahead + place
        return buffers, self.fetched.at[barrier]

    def _fetch(self, number: int, window: Any) -> None:
        buffers, barrier = self._inbox(number)
        for matrix, buffer in zip(self.matrices, buffers, strict=True):
            plgpu.copy_gmem_to_smem(matrix.at[window], buffer, barrier)

    def _read(self, number: int) -> list[jax.Array]:
        buffers, barrier = self._inbox(number)
        if buffers and not (self.plan.swaps and number):
            plgpu.barrier_wait(barrier)
        return [plgpu.load(buffer, layout=_LAYOUT) for buffer in buffers]

    def _store(self, number: int, window: Any, values: Sequence[jax.Array]) -> None:
        plan = self.plan
        slots = self.schedule.slots - (0 if plan.swaps else plan.ahead * plan.matrices)
        items = [
            ((number * len(values) + i) % slots, value, result)
            for i, (value, result) in enumerate(zip(values, self.results, strict=True))
        ]
        # Half of the buffers are written while the other half are on their way out.
        for batch in itertools.batched(items, slots // 2):
            if not plan.swaps:
                plgpu.wait_smem_to_gmem(slots - len(batch), wait_read_only=True)
            for slot, value, _ in batch:
                self.subtiles[self.group, slot] = value.astype(self.subtiles.dtype)
            plgpu.commit_smem()
            for slot, _, result in batch:
                plgpu.copy_smem_to_gmem(self.subtiles.at[self.group, slot], result.at[window])


def _load_vector(ref: Any, axis: int, first: jax.Array, length: int) -> Callable[..., jax.Array]:
    """Loads a tile's part of a vector. The result broadcasts it over the subtile at a corner."""
    load = functools.partial(plgpu.load, layout=_LAYOUT.reduce(1 - axis), optimized=False)
    parts = {i: load(ref.at[pl.ds(first + i, SUBTILE)]) for i in range(0, length, SUBTILE)}

    def spread(*corner: int) -> jax.Array:
        part = parts[corner[axis]]
        part = part.astype(jnp.float32) if jnp.issubdtype(part.dtype, jnp.floating) else part
        square = lax.broadcast_in_dim(part, (SUBTILE, SUBTILE), (axis,))
        return plgpu.layout_cast(square, _LAYOUT)

    return spread
