"""A 16-bit matrix product for Hopper, whose tiles go through an epilogue before they are stored.

A block stays on its multiprocessor and has three warpgroups. One only loads. The other two take
tiles in turn, so that one's epilogue runs while the other has the tensor cores.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxmp_kernels import launch

TILE = 128
PIECE = 64
"""An epilogue works on squares of this side. It is also the depth of one step of the product."""
_WORKERS = 2
_PIECES = [(row, column) for row in range(0, TILE, PIECE) for column in range(0, TILE, PIECE)]
_SWIZZLED = (plgpu.TilingTransform((8, PIECE)), plgpu.SwizzleTransform(128))  # type: ignore[abstract]
TUNE = {"stages": 5, "cluster": 2, "band": 8}

type Epilogue = Callable[[jax.Array, Any], Sequence[jax.Array]]
"""From a piece of the fp32 product, bias included, and of `operand`, to pieces of the results."""


def obstacle(rows: int, weight_shape: tuple[int, ...], dtype: Any) -> str | None:
    if jnp.dtype(dtype).itemsize != 2:
        return f"for products needs a 16-bit dtype, not {jnp.dtype(dtype)}"
    if rows % (2 * TILE) or any(n % TILE for n in weight_shape) or 0 in (rows, *weight_shape):
        return (
            f"for products needs a multiple of {2 * TILE} rows and of {TILE} features, not "
            f"{rows} rows and a weight of shape {weight_shape}"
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
    stages, cluster, steps = TUNE["stages"], TUNE["cluster"], depth // PIECE
    grid = rows // (TILE * cluster), columns // TILE
    clusters = min(grid[0] * grid[1], launch.multiprocessors() // cluster)
    shared: Any = {"collective_axes": "partner"} if cluster > 1 else {}

    def kernel(inputs: Any, *refs: Any, **scratch: Any) -> None:
        a_ref, b_ref, bias_ref, operand_ref = inputs
        group, first = lax.axis_index("warpgroup"), lax.axis_index("cluster")
        partner = lax.axis_index("partner")
        turns = lax.div(grid[0] * grid[1] - first + clusters - 1, clusters)
        a_ring, b_ring, pieces = scratch["a_ring"], scratch["b_ring"], scratch["pieces"]
        filled, freed, has_operand = scratch["filled"], scratch["freed"], scratch["has_operand"]
        may_sum = scratch["may_sum"]

        def corner(turn: jax.Array) -> tuple[jax.Array, jax.Array]:
            row, column = plgpu.planar_snake(turn * clusters + first, grid, 0, TUNE["band"])
            return (row * cluster + partner) * TILE, column * TILE

        def load(turn: jax.Array) -> None:
            row, column = corner(turn)

            @pl.loop(0, steps)
            def _(step: jax.Array) -> None:
                number = turn * steps + step
                slot = lax.rem(number, stages)
                pl.when(number >= stages)(lambda: plgpu.barrier_wait(freed.at[slot]))
                # A barrier for each worker, since a waiter must see every phase of its barrier.
                barrier = filled.at[lax.rem(turn, _WORKERS) * stages + slot]
                along, across = pl.ds(step * PIECE, PIECE), pl.ds(column, TILE)
                plgpu.copy_gmem_to_smem(a_ref.at[pl.ds(row, TILE), along], a_ring.at[slot], barrier)
                part = b_ref.at[across, along] if transpose else b_ref.at[along, across]
                plgpu.copy_gmem_to_smem(part, b_ring.at[slot], barrier, **shared)

        def multiply(turn: jax.Array, total: Any) -> jax.Array:
            def slot_of(step: Any) -> jax.Array:
                return lax.rem(turn * steps + step, stages)

            @pl.loop(0, steps)
            def _(step: jax.Array) -> None:
                slot = slot_of(step)
                plgpu.barrier_wait(filled.at[group * stages + slot])
                right = b_ring.at[slot].transpose((1, 0)) if transpose else b_ring.at[slot]
                plgpu.wgmma(total, a_ring.at[slot], right)
                plgpu.wgmma_wait(1)
                pl.when(step > 0)(lambda: plgpu.barrier_arrive(freed.at[slot_of(step - 1)]))

            result = total[...]
            plgpu.barrier_arrive(freed.at[slot_of(steps - 1)])
            return result

        def work(turn: jax.Array) -> None:
            row, column = corner(turn)
            windows = [(pl.ds(row + r, PIECE), pl.ds(column + c, PIECE)) for r, c in _PIECES]
            if operand_ref is not None:
                plgpu.wait_smem_to_gmem(0, wait_read_only=True)
                for number, window in enumerate(windows):
                    piece = pieces.at[group, number]
                    plgpu.copy_gmem_to_smem(operand_ref.at[window], piece, has_operand.at[group])
            biases = {
                c: plgpu.load(
                    bias_ref.at[pl.ds(column + c, PIECE)],
                    layout=plgpu.Layout.WGMMA.reduce(0),
                    optimized=False,
                )
                for c in (range(0, TILE, PIECE) if bias_ref is not None else ())
            }
            tile = pl.run_scoped(
                functools.partial(multiply, turn), plgpu.ACC((TILE, TILE), jnp.float32)
            )
            if operand_ref is not None:
                plgpu.barrier_wait(has_operand.at[group])
            sums: dict[int, jax.Array] = {}
            for number, ((r, c), window) in enumerate(zip(_PIECES, windows, strict=True)):
                x = tile[r : r + PIECE, c : c + PIECE]
                if biases:
                    spread = lax.broadcast_in_dim(biases[c], x.shape, (1,))
                    x += plgpu.layout_cast(spread, plgpu.Layout.WGMMA)
                given = None
                if operand_ref is not None:
                    given = plgpu.load(pieces.at[group, number], layout=plgpu.Layout.WGMMA)
                values = epilogue(x, given)
                sums[c] = sums[c] + values[0] if c in sums else values[0]
                slots = [(number * results + i) % len(_PIECES) for i in range(results)]
                if operand_ref is None:
                    plgpu.wait_smem_to_gmem(len(_PIECES) - results, wait_read_only=True)
                for slot, value in zip(slots, values, strict=True):
                    pieces[group, slot] = value.astype(a.dtype)
                plgpu.commit_smem()
                for slot, ref in zip(slots, refs, strict=False):
                    plgpu.copy_smem_to_gmem(pieces.at[group, slot], ref.at[window])
            if column_sums:
                # Mosaic gives both workers the same scratch memory for a sum, so they take turns.
                pl.when(turn > 0)(lambda: plgpu.barrier_wait(may_sum.at[group]))
                for c, total in sums.items():
                    launch.store(
                        refs[-1].at[lax.div(row, TILE), pl.ds(column + c, PIECE)], total.sum(0)
                    )
                pl.when(turn + 1 < turns)(lambda: plgpu.barrier_arrive(may_sum.at[1 - group]))

        @pl.when(group == _WORKERS)
        def _() -> None:
            plgpu.set_max_registers(40, action="decrease")
            pl.loop(0, turns)(load)
            # The partner still signals to this block's barriers, so it may not end before.
            used = jnp.minimum(turns * steps, stages)
            pl.loop(0, used)(lambda slot: plgpu.barrier_wait(freed.at[slot]))

        @pl.when(group < _WORKERS)
        def _() -> None:
            plgpu.set_max_registers(232, action="increase")
            own_turns = lax.div(turns - group + _WORKERS - 1, _WORKERS)
            pl.loop(0, own_turns)(lambda i: work(i * _WORKERS + group))
            plgpu.wait_smem_to_gmem(0)

    def ring(*shape: int) -> Any:
        return plgpu.SMEM(shape, a.dtype, transforms=_SWIZZLED)

    types = [jax.ShapeDtypeStruct((rows, columns), a.dtype)] * results
    types += [jax.ShapeDtypeStruct((rows // TILE, columns), jnp.float32)] * column_sums
    found = launch.launch(
        kernel,
        (a, b, bias, operand),
        types,
        name=name,
        grid=(clusters,),
        grid_names=("cluster",),
        cluster=(cluster,),
        cluster_names=("partner",),
        num_threads=_WORKERS + 1,
        thread_name="warpgroup",
        scratch_types={
            "a_ring": ring(stages, TILE, PIECE),
            "b_ring": ring(stages, TILE, PIECE) if transpose else ring(stages, PIECE, TILE),
            "pieces": ring(_WORKERS, len(_PIECES), PIECE, PIECE),
            "filled": plgpu.Barrier(num_arrivals=2, num_barriers=_WORKERS * stages),
            "freed": plgpu.ClusterBarrier(collective_axes=("partner",), num_barriers=stages)
            if cluster > 1
            else plgpu.Barrier(num_barriers=stages),
            "may_sum": plgpu.Barrier(num_barriers=_WORKERS),
            "has_operand": plgpu.Barrier(num_arrivals=len(_PIECES), num_barriers=_WORKERS),
        },
    )
    return [*found[:results], *(sums.sum(0) for sums in found[results:])]
