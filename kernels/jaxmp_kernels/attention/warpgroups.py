"""Holds what both attention kernels do in registers: loads, broadcasts, masks and matmuls.

Pallas's interpreter has no matmul from registers and no atomic addition. In that mode the functions
here do the same arithmetic with plain loads and stores, so that the rest of a kernel is tested.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxmp_kernels import backend
from jaxmp_kernels.attention.schedule import Grid, Tile

ROWS = 64  # A warpgroup's matmul has this many rows.
CONSUMERS = 2
BLOCK = CONSUMERS * ROWS
MATRIX = plgpu.Layout.WGMMA
PER_ROW, PER_COLUMN = MATRIX.reduce(1), MATRIX.reduce(0)
LOG2_E = math.log2(math.e)  # The GPU's exponential has base 2.


class Problem(NamedTuple):
    """Holds what a kernel is compiled for, beside its operands' padded shapes."""

    scale: float
    dropout_rate: float
    keys: int  # Dropout numbers the scores in rows of this length, which is without padding.
    has_diagonals: bool

    def bias_origin(self, grid: Grid, tile: Tile, column: jax.Array) -> tuple[Any, jax.Array]:
        """Returns where in the bias the tile's rows of scores begin, from `column` on.

        A bias by diagonals has one block of rows, which each later tile reads further to the left.
        """
        if self.has_diagonals:
            return 0, column + (grid.blocks - 1 - tile.block) * BLOCK
        return tile.block * BLOCK, column


def swizzled(shape: tuple[int, ...], dtype: Any) -> Any:
    """Returns shared memory in the layout that the tensor cores read."""
    tiling = plgpu.TilingTransform((8, 128 // jnp.dtype(dtype).itemsize))  # type: ignore[abstract]
    return plgpu.SMEM(shape, dtype, transforms=(tiling, plgpu.SwizzleTransform(128)))  # type: ignore[abstract]


def load(ref: Any, layout: Any) -> jax.Array:
    return plgpu.load(ref, layout=layout, optimized=False)


def full(shape: tuple[int, ...], value: float) -> jax.Array:
    """Returns a matrix of `value`, or one for each of its rows."""
    layout = MATRIX if len(shape) == 2 else PER_ROW
    return plgpu.layout_cast(jnp.full(shape, value, jnp.float32), layout)


def by_row(values: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return plgpu.layout_cast(lax.broadcast_in_dim(values, shape, (0,)), MATRIX)


def by_column(values: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return plgpu.layout_cast(lax.broadcast_in_dim(values, shape, (1,)), MATRIX)


def row_numbers(first: jax.Array) -> jax.Array:
    return plgpu.broadcasted_iota(jnp.int32, (ROWS,), 0, layout=PER_ROW) + first


def counting(starts: jax.Array, columns: int, stride: int = 1) -> jax.Array:
    """Returns a matrix whose rows count up from `starts`."""
    # From one wide iota, the compiler would keep every column's number in a register for good.
    shape, number = (ROWS, 8), starts.dtype.type
    iota = plgpu.broadcasted_iota(starts.dtype, shape, 1, layout=MATRIX)
    first = by_row(starts, shape) + iota * number(stride)
    return jnp.concatenate([first + number(c * stride) for c in range(0, columns, 8)], 1)


class Accumulator:
    """Sums asynchronous matmuls in fp32 registers."""

    def __init__(self, state: Any) -> None:
        self._state = state

    def add_product(self, a: Any, b: Any, *, transpose: str = "") -> None:
        """Starts to add `a @ b`. `transpose` names the operand, if any, to transpose first."""
        if backend.mode().interpret:
            a, b = (x[...] for x in (a, b))
        a = a.transpose((1, 0)) if transpose == "a" else a
        b = b.transpose((1, 0)) if transpose == "b" else b
        if backend.mode().interpret:
            self._state += jnp.dot(a, b, preferred_element_type=jnp.float32)
        else:
            plgpu.wgmma(self._state, a, b)

    def value(self, pending: int | None = 0) -> jax.Array:
        """Returns the sum once all but the `pending` newest of the warpgroup's matmuls are done."""
        if backend.mode().interpret:
            return self._state
        return plgpu.wgmma_accumulator_load(self._state, wait_n=pending)


def accumulating[T](*initial: jax.Array | tuple[int, int]) -> Callable[[Callable[..., T]], T]:
    """Runs the decorated function on accumulators that start as arrays, or as zeros of a shape."""

    def run(body: Callable[..., T]) -> T:
        if backend.mode().interpret:
            return body(
                *(Accumulator(jnp.zeros(x) if isinstance(x, tuple) else x) for x in initial)
            )

        def scoped(*refs: Any) -> T:
            for ref, x in zip(refs, initial, strict=True):
                if not isinstance(x, tuple):
                    ref[...] = x
            return body(*map(Accumulator, refs))

        shapes: Any = [x if isinstance(x, tuple) else x.shape for x in initial]
        return pl.run_scoped(scoped, *(plgpu.ACC(shape, jnp.float32) for shape in shapes))

    return run


def write(
    destination: Any, value: jax.Array, buffer: Any, *, add: bool = False, buffers: int = 1
) -> None:
    """Stores or atomically adds `value` to global memory, by way of a shared `buffer`.

    The warpgroup must use its `buffers` in turn.
    """
    if add and backend.mode().interpret:
        destination[...] += value
        return
    plgpu.wait_smem_to_gmem(buffers - 1, wait_read_only=True)
    buffer[...] = value.astype(buffer.dtype)
    plgpu.commit_smem()
    plgpu.copy_smem_to_gmem(buffer, destination, reduction_op="add" if add else None)


def within_range(scores: jax.Array, offsets: jax.Array, counts: jax.Array) -> jax.Array:
    """Hides the scores unless `0 <= offsets < counts`, which is one unsigned comparison."""
    return jnp.where(offsets.astype(jnp.uint32) < counts.astype(jnp.uint32), scores, -jnp.inf)


def only_if(condition: jax.Array, f: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
    return lax.cond(condition, f, lambda x: x, x)
