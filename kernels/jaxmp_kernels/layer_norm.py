"""Layer and RMS normalization, each pass in one reading of its arrays. The arithmetic is fp32."""

import functools
import itertools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxmp_kernels import backend, hardware, launch
from jaxmp_kernels.tiling import THREADS

KERNEL = hardware.Kernel(
    "norms", (9, 0), shared_memory=hardware.RESERVED_SHARED_MEMORY, in_layer=True
)
_WIDEST = 4096
"""Features up to which a row and its column sums fit in a block's registers."""


class Statistics(NamedTuple):
    """fp32, one number a row."""

    mean: jax.Array | None
    inverse_std: jax.Array


class Normalized(NamedTuple):
    y: jax.Array
    statistics: Statistics
    copy: jax.Array | None


class NormGradients(NamedTuple):
    x: jax.Array
    scale: jax.Array | None
    bias: jax.Array | None
    bypass_sum: jax.Array | None


type _Wanted = tuple[bool, bool, bool]
"""Which of the sums in NormGradients."""


def normalize(
    x: jax.Array,
    scale: jax.Array,
    bias: jax.Array | None,
    eps: float,
    dtype: Any,
    *,
    copy: bool = False,
    implementation: backend.Implementation = None,
) -> Normalized:
    """Normalizes the last dimension of `x`. Without a `bias`, the mean stays in too.

    With `copy` the same pass writes `x` again, for a product that adds to it in place.
    """
    settings = eps, jnp.dtype(dtype), copy
    return backend.dispatch(
        KERNEL,
        implementation,
        functools.partial(_forward_pallas, *settings),
        functools.partial(_forward, _WholeRows(), *settings),
        x,
        scale,
        bias,
        unsupported=_unsupported(x),
    )


def normalize_backward(
    x: jax.Array,
    scale: jax.Array,
    statistics: Statistics,
    grad: jax.Array,
    bypass_grad: jax.Array | None = None,
    *,
    weights: bool = True,
    sum_bypass: bool = False,
    implementation: backend.Implementation = None,
) -> NormGradients:
    """The gradients of `normalize`. Those of the scale and bias, if `weights`, are fp32.

    `bypass_grad` came to `x` by a residual connection. It is added before the one rounding.
    With `sum_bypass` its columns are summed too, for the branch's last bias.
    """
    wanted = weights, weights and statistics.mean is not None, sum_bypass
    return backend.dispatch(
        KERNEL,
        implementation,
        functools.partial(_backward_pallas, wanted),
        functools.partial(_backward_reference, wanted),
        x,
        scale,
        statistics,
        grad,
        bypass_grad,
        unsupported=_unsupported(x),
    )


def _unsupported(x: jax.Array) -> str | None:
    *rows, width = x.shape
    if width % THREADS or width > _WIDEST or math.prod(rows) % 8 or not x.size:
        return (
            f"needs a multiple of 8 rows, and a multiple of {THREADS} features up to {_WIDEST}, "
            f"not {x.shape}"
        )
    return None


class _WholeRows:
    """Spreads a number a row, or a number a column, over the shape of `like`."""

    def each_row(self, values: jax.Array, like: jax.Array) -> jax.Array:
        return values[..., None]

    def each_column(self, values: jax.Array, like: jax.Array) -> jax.Array:
        return lax.broadcast_to_rank(values.astype(jnp.float32), like.ndim)


class _Tile(_WholeRows):
    """A few rows, whose columns a block's threads divide. Sums down a column stay in a thread."""

    def __init__(self, x: jax.Array) -> None:
        self.width = x.shape[-1]
        rows = x.size // self.width
        self.rows = 4 if self.width * x.dtype.itemsize <= _WIDEST else 2
        self.count = rows // self.rows
        vector = math.gcd(self.width // THREADS, 8)
        tiling = plgpu.Tiling(((1, THREADS * vector), (32 * vector,), (vector,)))
        self.layout = plgpu.Layout.TILED(tiling, warp_dims=(-3,), lane_dims=(-2,), vector_dim=-1)

    def each_row(self, values: jax.Array, like: jax.Array) -> jax.Array:
        return plgpu.layout_cast(lax.broadcast_in_dim(values, like.shape, (0,)), self.layout)

    def each_column(self, values: jax.Array, like: jax.Array) -> jax.Array:
        spread = lax.broadcast_in_dim(values.astype(jnp.float32), like.shape, (1,))
        return plgpu.layout_cast(spread, self.layout)

    def window(self, ref: Any, number: jax.Array) -> Any:
        return ref.at[pl.ds(number * self.rows, self.rows)]

    def load(self, refs: Any, number: jax.Array) -> Any:
        def load(ref: Any) -> jax.Array:
            layout = self.layout if ref.ndim == 2 else self.layout.reduce(1)
            return plgpu.load(self.window(ref, number), layout=layout, optimized=False)

        return jax.tree.map(load, refs)

    def load_columns(self, refs: Any) -> Any:
        layout = self.layout.reduce(0)
        return jax.tree.map(lambda ref: plgpu.load(ref, layout=layout, optimized=False), refs)


def _mean(x: jax.Array) -> jax.Array:
    return x.sum(-1) * (1 / x.shape[-1])


def _centered(rows: _WholeRows, x: jax.Array, mean: jax.Array | None) -> jax.Array:
    wide = x.astype(jnp.float32)
    return wide if mean is None else wide - rows.each_row(mean, x)


def _forward(
    rows: _WholeRows,
    eps: float,
    dtype: Any,
    copy: bool,
    x: jax.Array,
    scale: jax.Array,
    bias: jax.Array | None,
) -> Normalized:
    mean = None if bias is None else _mean(x.astype(jnp.float32))
    centered = _centered(rows, x, mean)
    inverse_std = lax.rsqrt(_mean(centered * centered) + eps)
    y = centered * rows.each_row(inverse_std, x) * rows.each_column(scale, x)
    y = y if bias is None else y + rows.each_column(bias, x)
    return Normalized(y.astype(dtype), Statistics(mean, inverse_std), x if copy else None)


def _normal(rows: _WholeRows, x: jax.Array, statistics: Statistics) -> jax.Array:
    return _centered(rows, x, statistics.mean) * rows.each_row(statistics.inverse_std, x)


def _terms(
    rows: _WholeRows,
    wanted: _Wanted,
    x: jax.Array,
    statistics: Statistics,
    grad: jax.Array,
    bypass_grad: Any,
) -> list[jax.Array]:
    """What the `wanted` gradients are the column sums of."""
    terms = grad.astype(jnp.float32) * _normal(rows, x, statistics), grad, bypass_grad
    return [term.astype(jnp.float32) for term in itertools.compress(terms, wanted)]


def _x_grad(
    rows: _WholeRows,
    x: jax.Array,
    scale: jax.Array,
    statistics: Statistics,
    grad: jax.Array,
    bypass_grad: jax.Array | None,
) -> jax.Array:
    normal = _normal(rows, x, statistics)
    scaled = grad.astype(jnp.float32) * rows.each_column(scale, x)
    level = scaled if statistics.mean is None else scaled - rows.each_row(_mean(scaled), x)
    across = level - normal * rows.each_row(_mean(scaled * normal), x)
    total = across * rows.each_row(statistics.inverse_std, x)
    return (total if bypass_grad is None else total + bypass_grad.astype(jnp.float32)).astype(
        x.dtype
    )


def _gradients(wanted: _Wanted, x_grad: jax.Array, sums: list[jax.Array]) -> NormGradients:
    remaining = iter(sums)
    return NormGradients(x_grad, *(next(remaining) if is_wanted else None for is_wanted in wanted))


def _backward_reference(
    wanted: _Wanted,
    x: jax.Array,
    scale: jax.Array,
    statistics: Statistics,
    grad: jax.Array,
    bypass_grad: jax.Array | None,
) -> NormGradients:
    rows = _WholeRows()
    terms = _terms(rows, wanted, x, statistics, grad, bypass_grad)
    if sums := [term.sum(tuple(range(x.ndim - 1))) for term in terms]:
        # Sums along rows and along columns are two kernels. With a barrier between them, each
        # reads the 16-bit arrays; without, XLA hands fp32 products from one to the other.
        x, grad, sums = lax.optimization_barrier((x, grad, sums))
    return _gradients(wanted, _x_grad(rows, x, scale, statistics, grad, bypass_grad), sums)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _forward_pallas(
    eps: float, dtype: Any, copy: bool, x: jax.Array, scale: jax.Array, bias: jax.Array | None
) -> Normalized:
    tile = _Tile(x)

    def kernel(inputs: Any, *outputs: Any) -> None:
        number, (x_ref, *weights) = lax.axis_index("tile"), inputs
        arrays = tile.load(x_ref, number), *tile.load_columns(weights)
        results = jax.tree.leaves(_forward(tile, eps, dtype, copy, *arrays))
        for ref, value in zip(outputs, results, strict=True):
            launch.store(tile.window(ref, number), value)

    def types(x: jax.Array) -> Normalized:
        whole = functools.partial(_forward, _WholeRows(), eps, dtype, copy)
        return jax.eval_shape(whole, x, scale, bias)

    matrix = x.reshape(-1, tile.width)
    results = launch.launch(
        kernel,
        (matrix, scale, bias),
        [jax.ShapeDtypeStruct(a.shape, a.dtype) for a in jax.tree.leaves(types(matrix))],
        name="norm",
        grid=(tile.count,),
        grid_names=("tile",),
    )
    likes, structure = jax.tree.flatten(types(x))
    return jax.tree.unflatten(structure, map(jnp.reshape, results, map(jnp.shape, likes)))


@functools.partial(jax.jit, static_argnums=0)
def _backward_pallas(
    wanted: _Wanted,
    x: jax.Array,
    scale: jax.Array,
    statistics: Statistics,
    grad: jax.Array,
    bypass_grad: jax.Array | None,
) -> NormGradients:
    tile = _Tile(x)
    # As many as have room for their registers at once.
    blocks = min(tile.count, min(max(3072 // tile.width, 2), 4) * launch.multiprocessors())
    sum_count = sum(wanted)

    def kernel(inputs: Any, x_grad_ref: Any, *sum_refs: Any) -> None:
        block, (scale_ref, *by_row) = lax.axis_index("block"), inputs
        scale = tile.load_columns(scale_ref)

        def step(turn: jax.Array, sums: list[jax.Array]) -> list[jax.Array]:
            number = turn * blocks + block
            statistics, (x, grad, bypass_grad) = tile.load(by_row, number)
            x_grad = _x_grad(tile, x, scale, statistics, grad, bypass_grad)
            launch.store(tile.window(x_grad_ref, number), x_grad)
            terms = _terms(tile, wanted, x, statistics, grad, bypass_grad)
            return [total + term.sum(0) for total, term in zip(sums, terms, strict=True)]

        zeros = plgpu.layout_cast(jnp.zeros(tile.width, jnp.float32), tile.layout.reduce(0))
        turns = lax.div(tile.count - block + blocks - 1, blocks)
        for number, total in enumerate(lax.fori_loop(0, turns, step, [zeros] * sum_count)):
            launch.store(sum_refs[0].at[block, pl.ds(number * tile.width, tile.width)], total)

    matrices = jax.tree.map(lambda a: a.reshape(-1, tile.width), (x, grad, bypass_grad))
    types = [jax.ShapeDtypeStruct(matrices[0].shape, x.dtype)]
    types += [jax.ShapeDtypeStruct((blocks, sum_count * tile.width), jnp.float32)] * any(wanted)
    x_grad, *partial_sums = launch.launch(
        kernel,
        (scale, jax.tree.map(jnp.ravel, statistics), matrices),
        types,
        name="norm_backward",
        grid=(blocks,),
        grid_names=("block",),
    )
    sums = jnp.split(partial_sums[0].sum(0), sum_count) if any(wanted) else []
    return _gradients(wanted, x_grad.reshape(x.shape), sums)
