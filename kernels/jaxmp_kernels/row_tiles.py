"""Defines how a thread block holds complete rows of a matrix in its registers.

A formula that reduces along rows is written once, against `Rows`. XLA runs it on whole arrays, and
a kernel on one of the tiles here, which also load, store and keep sums down the columns.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxmp_kernels.tiling import THREADS

_WARP, _VECTOR = 32, 8
_MAX_PER_THREAD = 64  # A thread's registers hold this many elements of a row.


class Rows:
    """Broadcasts one number per row, or one per column, against `like`."""

    def per_row(self, values: jax.Array, like: jax.Array) -> jax.Array:
        return values[..., None]

    def per_column(self, values: jax.Array, like: jax.Array) -> jax.Array:
        return lax.broadcast_to_rank(values.astype(jnp.float32), like.ndim)


class Tile(Rows):
    """Holds a few rows. All threads divide the columns, so each has whole sums down its own."""

    def __init__(self, rows: int, width: int) -> None:
        self.rows, self.width = rows, width
        self.layout = plgpu.Layout.TILED(
            plgpu.Tiling(self._tiling()), warp_dims=(-3,), lane_dims=(-2,), vector_dim=-1
        )

    def _tiling(self) -> tuple[tuple[int, ...], ...]:
        vector = math.gcd(self.width // THREADS, _VECTOR)
        return (1, THREADS * vector), (_WARP * vector,), (vector,)

    def per_row(self, values: jax.Array, like: jax.Array) -> jax.Array:
        return plgpu.layout_cast(lax.broadcast_in_dim(values, like.shape, (0,)), self.layout)

    def per_column(self, values: jax.Array, like: jax.Array) -> jax.Array:
        columns = lax.broadcast_in_dim(values.astype(jnp.float32), like.shape, (1,))
        return plgpu.layout_cast(columns, self.layout)

    def window(self, ref: Any, number: jax.Array) -> Any:
        return ref.at[pl.ds(number * self.rows, self.rows)]

    def load(self, ref: Any, number: jax.Array) -> jax.Array:
        """Loads tile `number` of a matrix, or of a vector with one element for each row."""
        layout = self.layout if ref.ndim == 2 else self.layout.reduce(1)
        return plgpu.load(self.window(ref, number), layout=layout, optimized=False)

    def load_columns(self, ref: Any) -> jax.Array:
        return plgpu.load(ref, layout=self.layout.reduce(0), optimized=False)

    @property
    def thread_sums_type(self) -> tuple[tuple[int, ...], Any]:
        """Has the shape and the layout of `thread_sums`."""
        return (self.width,), self.layout.reduce(0)

    def thread_sums(self, x: jax.Array) -> jax.Array:
        """Sums down the columns as far as each thread can by itself."""
        return x.sum(0)


class _WarpRows(Tile):
    """Gives each warp a row of its own, for a width that the block's threads do not divide."""

    def _tiling(self) -> tuple[tuple[int, ...], ...]:
        vector = math.gcd(self.width // _WARP, _VECTOR)
        return (self.rows, _WARP * vector), (vector,)

    @property
    def thread_sums_type(self) -> tuple[tuple[int, ...], Any]:
        return (self.rows, self.width), self.layout

    def thread_sums(self, x: jax.Array) -> jax.Array:
        return x


class ShortRows(Tile):
    """Holds 16 rows of a multiple of 16 columns, each row in eight lanes of one warp."""

    ROWS = 16

    def __init__(self, width: int) -> None:
        self.rows, self.width = self.ROWS, width
        vector = math.gcd(width // 8, 4)  # Mosaic has too little scratch to sum longer ones.
        tiling = plgpu.Tiling(((self.rows, 8 * vector), (4, 8 * vector), (vector,)))
        self.layout = plgpu.Layout.TILED(tiling, warp_dims=(-5,), lane_dims=(-3, -2), vector_dim=-1)


class _OneRow(Tile):
    """Holds a single row as a vector, because Mosaic cannot store a tile of one element."""

    def __init__(self, width: int) -> None:
        self.rows, self.width = 1, width
        self.layout = plgpu.Layout.WG_STRIDED((width,), math.gcd(width // THREADS, _VECTOR))

    def per_row(self, values: jax.Array, like: jax.Array) -> jax.Array:
        return values

    def per_column(self, values: jax.Array, like: jax.Array) -> jax.Array:
        return values.astype(jnp.float32)

    def window(self, ref: Any, number: jax.Array) -> Any:
        return ref.at[number]

    def load(self, ref: Any, number: jax.Array) -> jax.Array:
        return self.load_columns(ref.at[number]) if ref.ndim == 2 else ref[number]

    def load_columns(self, ref: Any) -> jax.Array:
        return plgpu.load(ref, layout=self.layout, optimized=False)

    @property
    def thread_sums_type(self) -> tuple[tuple[int, ...], Any]:
        return (self.width,), self.layout

    def thread_sums(self, x: jax.Array) -> jax.Array:
        return x


def unsupported(shape: tuple[int, ...]) -> str | None:
    """Says why no tile fits an array of `shape`, in words that follow "The kernel"."""
    *rows, width = shape
    widest = _MAX_PER_THREAD * (_WARP if width % THREADS else THREADS)
    if width % _WARP or width > widest or math.prod(rows) % 8 or not math.prod(shape):
        return (
            f"needs a multiple of 8 rows, and a multiple of {THREADS} features up to "
            f"{_MAX_PER_THREAD * THREADS} or of {_WARP} up to {_MAX_PER_THREAD * _WARP}, "
            f"not {shape}"
        )
    return None


def tile_of(x: jax.Array) -> Tile:
    width = x.shape[-1]
    if width % THREADS:
        return _WarpRows(THREADS // _WARP, width)
    rows = 4 if width * x.dtype.itemsize <= 4096 else 2 if width <= 4096 else 1
    return Tile(rows, width) if rows > 1 else _OneRow(width)
