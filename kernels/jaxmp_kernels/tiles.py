"""Defines the tiles of an array that one thread block of `map_in_place` loads and stores."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir.dialects import llvm

from jaxmp_kernels import backend, launch, rounding, tiling
from jaxmp_kernels.scaled import BLOCK, Blocks, RowBlocks, ScaledArray, is_scaled

_WARPS, _VECTOR = 4, 8
# JAX 0.12 refuses a write to an operand, and 0.11 cannot be told that there is none.
_READ_ONLY: dict[str, Any] = {"write": False} if hasattr(plgpu.RefType, "write") else {}


# A tile tells an elementwise rule where its elements are in their array. Its `blocks` reduce over
# the blocks of scaled moments, and stochastic rounding computes its noise from its `indices`.
type Tile = ArrayTile | FlatTile


@dataclasses.dataclass(frozen=True)
class ArrayTile:
    """Treats an entire array as one tile, as the XLA reference does."""

    like: jax.Array

    @property
    def blocks(self) -> Blocks:
        return RowBlocks(self.like.shape[-1] if self.like.ndim else 1)

    def indices(self) -> jax.Array:
        return rounding.flat_indices(self.like)


@dataclasses.dataclass(frozen=True)
class FlatTile:
    """Loads and stores tile `number` of `span`, in flattened arrays."""

    span: tiling.Span
    number: jax.Array

    @staticmethod
    def flatten(tree: Any) -> Any:
        return jax.tree.map(lambda x: x.reshape(-1), tree)

    @property
    def blocks(self) -> Blocks:
        return RowBlocks(self.span.width)

    def prefetch(self, refs: Any) -> None:
        """Does nothing, because unscaled arrays reach the full memory bandwidth as they are."""

    def load(self, refs: Any) -> Any:
        return jax.tree.map(self._load, refs)

    def _load(self, ref: Any) -> jax.Array:
        if self.span.width == 1:
            return self._window(ref)[...]
        return plgpu.load(self._window(ref), layout=self._layout, optimized=False)

    def store(self, ref: Any, value: jax.Array) -> None:
        self._window(ref)[...] = value

    def total(self, x: jax.Array) -> jax.Array:
        return jnp.sum(x) if x.ndim else x

    def indices(self) -> jax.Array:
        if (width := self.span.width) == 1:
            return self._first
        return self._first + plgpu.broadcasted_iota(jnp.int32, (width,), 0, layout=self._layout)

    @property
    def _first(self) -> jax.Array:
        return self.number * self.span.width + self.span.start % 2**30

    @property
    def _layout(self) -> Any:
        return plgpu.Layout.WG_STRIDED((self.span.width,), vec_size=self.span.vector)

    def _window(self, ref: Any) -> Any:
        span = self.span
        window = self.number if span.width == 1 else pl.ds(self.number * span.width, span.width)
        return ref.at[span.start : span.stop].at[window]


class ScaledTile(FlatTile):
    """Lays a tile out with one row per block of 32, so that a block lies within four lanes."""

    @staticmethod
    def flatten(tree: Any) -> Any:
        def rows(x: Any) -> Any:
            if is_scaled(x):
                return ScaledArray(rows(x.values), x.scales.reshape(-1))
            return x.reshape(-1, BLOCK)

        return jax.tree.map(rows, tree, is_leaf=is_scaled)

    @property
    def blocks(self) -> Blocks:
        return self

    def largest(self, x: jax.Array) -> jax.Array:
        return x.max(1)

    def least(self, x: jax.Array) -> jax.Array:
        return x.min(1)

    def broadcast(self, x: jax.Array) -> jax.Array:
        return plgpu.layout_cast(lax.broadcast_in_dim(x, self._shape, (0,)), self._layout)

    def prefetch(self, refs: Any) -> None:
        """Prefetches into L2. The rule takes so many registers that too few loads are in flight."""
        windows = [self._window(ref) for ref in jax.tree.leaves(refs)]

        # plgpu.async_prefetch would need a TMA descriptor for every array.
        @plgpu.inline_mgpu(arg_types=(plgpu.RefType(**_READ_ONLY),) * len(windows))
        def prefetch(_: Any, *memrefs: Any) -> None:
            with mgpu.single_thread():
                for memref, window in zip(memrefs, windows, strict=True):
                    size = math.prod(window.shape) * window.dtype.itemsize
                    code = f"cp.async.bulk.prefetch.L2.global [$0], {size};"
                    pointer = mgpu.utils.memref_ptr(memref)
                    llvm.inline_asm(None, [pointer], code, "l", has_side_effects=True)

        prefetch(*windows)

    def load(self, refs: Any) -> Any:
        loaded = super().load(refs)
        if not backend.mode().interpret:
            # Without the barrier, the assembler moves each load to its first use, serializing them.
            plgpu.inline_mgpu()(lambda _: mgpu.warpgroup_barrier())()
        return loaded

    def _load(self, ref: Any) -> jax.Array:
        layout = self._layout if ref.ndim == 2 else self._layout.reduce(1)
        return plgpu.load(self._window(ref), layout=layout, optimized=False)

    def store(self, ref: Any, value: jax.Array) -> None:
        if backend.mode().interpret:
            return super().store(ref, value)
        return launch.store(self._window(ref), value)

    def total(self, x: jax.Array) -> jax.Array:
        return x.sum(1).sum()

    def indices(self) -> jax.Array:
        row, column = (
            plgpu.broadcasted_iota(jnp.int32, self._shape, axis, layout=self._layout)
            for axis in range(2)
        )
        return self._first + row * BLOCK + column

    @property
    def _shape(self) -> tuple[int, int]:
        return self.span.width // BLOCK, BLOCK

    @property
    def _layout(self) -> Any:
        rows = tiling.THREADS * _VECTOR // BLOCK
        tiles = plgpu.Tiling(((rows, BLOCK), (rows // _WARPS, BLOCK), (_VECTOR,)))
        return plgpu.Layout.TILED(tiles, warp_dims=(-5,), lane_dims=(-3, -2), vector_dim=-1)

    def _window(self, ref: Any) -> Any:
        span, (rows, _) = self.span, self._shape
        return ref.at[span.start // BLOCK : span.stop // BLOCK].at[pl.ds(self.number * rows, rows)]


def tile_type(state: Any) -> type[FlatTile]:
    return ScaledTile if any(map(is_scaled, jax.tree.leaves(state, is_scaled))) else FlatTile


def fits(state: Any) -> bool:
    """Returns whether tiles can cover `state`. Scaled arrays need complete blocks and tiles."""
    x = jax.tree.leaves(state)[0]
    return tile_type(state) is FlatTile or (x.shape[-1] % BLOCK == 0 and x.size % tiling.TILE == 0)
