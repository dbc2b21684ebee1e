"""Computes LayerNorm and RMSNorm, forward and backward, reading each array once per pass.

The backward pass needs sums along rows, for the gradient of `x`, and down columns, for those of the
weights. XLA takes two kernels for that. Here a thread block holds a few complete rows, and its
threads divide the columns, so each thread keeps its column sums in registers while the block loops
over tiles. XLA then adds the blocks' partial sums. The kernel and the reference share their
formulas, which are all fp32, and differ in how they broadcast (`_Tile` and `_Rows`).
"""

import functools
import itertools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxmp_kernels import hardware, launch
from jaxmp_kernels.backend import Implementation, dispatch
from jaxmp_kernels.tiling import THREADS

KERNEL = hardware.Kernel("norms", (9, 0), in_layer=True)
_MAX_FEATURES = 4096  # Up to here, a row and its column sums fit in a block's registers.


class Statistics(NamedTuple):
    """Holds one fp32 number per row. RMSNorm has no `mean`."""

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
    residual_sum: jax.Array | None


class _BackwardInputs(NamedTuple):
    x: jax.Array
    scale: jax.Array
    statistics: Statistics
    grad: jax.Array
    residual_grad: jax.Array | None


type _Weights = tuple[jax.Array, jax.Array | None]  # They are the scale and the bias.
type _Wanted = tuple[bool, bool, bool]  # It says which of the three sums in NormGradients to take.


def normalize(
    x: jax.Array,
    scale: jax.Array,
    bias: jax.Array | None,
    eps: float,
    dtype: Any,
    *,
    copy: bool = False,
    implementation: Implementation = None,
) -> Normalized:
    """Normalizes the last dimension of `x`. Without a `bias` it is RMSNorm.

    With `copy` the same pass writes a copy of `x`, for a matmul that adds to it in place.
    """
    static = eps, jnp.dtype(dtype), copy
    arrays = x, (scale, bias)
    reason = _unsupported(x)
    return dispatch(KERNEL, implementation, _forward_pallas, _forward, static, arrays, reason)


def normalize_backward(
    x: jax.Array,
    scale: jax.Array,
    statistics: Statistics,
    grad: jax.Array,
    residual_grad: jax.Array | None = None,
    *,
    weights: bool = True,
    sum_residual: bool = False,
    implementation: Implementation = None,
) -> NormGradients:
    """Returns the gradient of `x` and, if `weights`, those of the scale and the bias in fp32.

    `residual_grad` reached `x` by a residual connection, and is added before the one rounding.
    With `sum_residual` its columns are summed too, for the sublayer's last bias.
    """
    wanted = weights, weights and statistics.mean is not None, sum_residual
    inputs = _BackwardInputs(x, scale, statistics, grad, residual_grad)
    reason = _unsupported(x)
    return dispatch(
        KERNEL, implementation, _backward_pallas, _backward_xla, (wanted,), (inputs,), reason
    )


def _unsupported(x: jax.Array) -> str | None:
    *rows, width = x.shape
    if width % THREADS or width > _MAX_FEATURES or math.prod(rows) % 8 or not x.size:
        return (
            f"needs a multiple of 8 rows, and a multiple of {THREADS} features up to "
            f"{_MAX_FEATURES}, not {x.shape}"
        )
    return None


class _Rows:
    """Broadcasts one number per row, or one per column, against `like`."""

    def per_row(self, values: jax.Array, like: jax.Array) -> jax.Array:
        return values[..., None]

    def per_column(self, values: jax.Array, like: jax.Array) -> jax.Array:
        return lax.broadcast_to_rank(values.astype(jnp.float32), like.ndim)


_ROWS = _Rows()


class _Tile(_Rows):
    """Loads and broadcasts a few rows, in a layout that divides the columns among the threads."""

    def __init__(self, x: jax.Array) -> None:
        self.width = x.shape[-1]
        self.rows = 4 if self.width * x.dtype.itemsize <= _MAX_FEATURES else 2
        self.count = x.size // self.width // self.rows
        vector = math.gcd(self.width // THREADS, 8)
        tiling = plgpu.Tiling(((1, THREADS * vector), (32 * vector,), (vector,)))
        self.layout = plgpu.Layout.TILED(tiling, warp_dims=(-3,), lane_dims=(-2,), vector_dim=-1)

    def per_row(self, values: jax.Array, like: jax.Array) -> jax.Array:
        return plgpu.layout_cast(lax.broadcast_in_dim(values, like.shape, (0,)), self.layout)

    def per_column(self, values: jax.Array, like: jax.Array) -> jax.Array:
        columns = lax.broadcast_in_dim(values.astype(jnp.float32), like.shape, (1,))
        return plgpu.layout_cast(columns, self.layout)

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


def _centered(rows: _Rows, x: jax.Array, mean: jax.Array | None) -> jax.Array:
    x32 = x.astype(jnp.float32)
    return x32 if mean is None else x32 - rows.per_row(mean, x)


def _forward(
    eps: float, dtype: Any, copy: bool, x: jax.Array, weights: _Weights, rows: _Rows = _ROWS
) -> Normalized:
    scale, bias = weights
    mean = None if bias is None else _mean(x.astype(jnp.float32))
    centered = _centered(rows, x, mean)
    inverse_std = lax.rsqrt(_mean(centered * centered) + eps)
    y = centered * rows.per_row(inverse_std, x) * rows.per_column(scale, x)
    y = y if bias is None else y + rows.per_column(bias, x)
    return Normalized(y.astype(dtype), Statistics(mean, inverse_std), x if copy else None)


def _x_hat(rows: _Rows, x: jax.Array, statistics: Statistics) -> jax.Array:
    return _centered(rows, x, statistics.mean) * rows.per_row(statistics.inverse_std, x)


def _summands(rows: _Rows, wanted: _Wanted, inputs: _BackwardInputs) -> list[jax.Array]:
    """Returns the arrays whose column sums are the `wanted` gradients."""
    x, _, statistics, grad, residual_grad = inputs
    summands: Any = grad.astype(jnp.float32) * _x_hat(rows, x, statistics), grad, residual_grad
    return [summand.astype(jnp.float32) for summand in itertools.compress(summands, wanted)]


def _x_grad(rows: _Rows, inputs: _BackwardInputs) -> jax.Array:
    x, scale, statistics, grad, residual_grad = inputs
    x_hat = _x_hat(rows, x, statistics)
    x_hat_grad = grad.astype(jnp.float32) * rows.per_column(scale, x)
    x_grad = x_hat_grad
    if statistics.mean is not None:
        x_grad -= rows.per_row(_mean(x_hat_grad), x)
    x_grad -= x_hat * rows.per_row(_mean(x_hat_grad * x_hat), x)
    x_grad *= rows.per_row(statistics.inverse_std, x)
    if residual_grad is not None:
        x_grad += residual_grad.astype(jnp.float32)
    return x_grad.astype(x.dtype)


def _gradients(wanted: _Wanted, x_grad: jax.Array, sums: list[jax.Array]) -> NormGradients:
    remaining = iter(sums)
    return NormGradients(x_grad, *(next(remaining) if is_wanted else None for is_wanted in wanted))


def _backward_xla(wanted: _Wanted, inputs: _BackwardInputs) -> NormGradients:
    row_axes = tuple(range(inputs.x.ndim - 1))
    if sums := [summand.sum(row_axes) for summand in _summands(_ROWS, wanted, inputs)]:
        # Sums along rows and along columns are two kernels. With a barrier between them, each
        # reads the 16-bit arrays; without, XLA passes fp32 arrays from one to the other.
        x, grad, sums = lax.optimization_barrier((inputs.x, inputs.grad, sums))
        inputs = inputs._replace(x=x, grad=grad)
    return _gradients(wanted, _x_grad(_ROWS, inputs), sums)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _forward_pallas(
    eps: float, dtype: Any, copy: bool, x: jax.Array, weights: _Weights
) -> Normalized:
    tile = _Tile(x)
    forward = functools.partial(_forward, eps, dtype, copy)

    def kernel(inputs: Any, *outputs: Any) -> None:
        number, (x_ref, weight_refs) = lax.axis_index("tile"), inputs
        results = forward(tile.load(x_ref, number), tile.load_columns(weight_refs), tile)
        for ref, value in zip(outputs, jax.tree.leaves(results), strict=True):
            launch.store(tile.window(ref, number), value)

    matrix = x.reshape(-1, tile.width)
    outputs = jax.eval_shape(forward, matrix, weights)
    results = launch.launch(
        kernel,
        (matrix, weights),
        [jax.ShapeDtypeStruct(a.shape, a.dtype) for a in jax.tree.leaves(outputs)],
        name="norm",
        grid=(tile.count,),
        grid_names=("tile",),
    )
    likes, structure = jax.tree.flatten(jax.eval_shape(forward, x, weights))
    return jax.tree.unflatten(structure, map(jnp.reshape, results, map(jnp.shape, likes)))


@functools.partial(jax.jit, static_argnums=0)
def _backward_pallas(wanted: _Wanted, arrays: _BackwardInputs) -> NormGradients:
    x, scale, statistics, grad, residual_grad = arrays
    tile = _Tile(x)
    # The grid is persistent: it has as many blocks as the registers can hold at once.
    blocks = min(tile.count, min(max(3072 // tile.width, 2), 4) * launch.multiprocessors())
    sum_count = sum(wanted)

    def kernel(inputs: Any, x_grad_ref: Any, *sum_refs: Any) -> None:
        block, (scale_ref, *by_row) = lax.axis_index("block"), inputs
        scale = tile.load_columns(scale_ref)

        def step(iteration: jax.Array, sums: list[jax.Array]) -> list[jax.Array]:
            number = iteration * blocks + block
            statistics, (x, grad, residual_grad) = tile.load(by_row, number)
            loaded = _BackwardInputs(x, scale, statistics, grad, residual_grad)
            x_grad = _x_grad(tile, loaded)
            launch.store(tile.window(x_grad_ref, number), x_grad)
            summands = _summands(tile, wanted, loaded)
            return [total + summand.sum(0) for total, summand in zip(sums, summands, strict=True)]

        zeros = plgpu.layout_cast(jnp.zeros(tile.width, jnp.float32), tile.layout.reduce(0))
        iterations = lax.div(tile.count - block + blocks - 1, blocks)
        for number, total in enumerate(lax.fori_loop(0, iterations, step, [zeros] * sum_count)):
            launch.store(sum_refs[0].at[block, pl.ds(number * tile.width, tile.width)], total)

    matrices = jax.tree.map(lambda a: a.reshape(-1, tile.width), (x, grad, residual_grad))
    outputs = [jax.ShapeDtypeStruct(matrices[0].shape, x.dtype)]
    if any(wanted):
        outputs.append(jax.ShapeDtypeStruct((blocks, sum_count * tile.width), jnp.float32))
    x_grad, *partial_sums = launch.launch(
        kernel,
        (scale, jax.tree.map(jnp.ravel, statistics), matrices),
        outputs,
        name="norm_backward",
        grid=(blocks,),
        grid_names=("block",),
    )
    sums = jnp.split(partial_sums[0].sum(0), sum_count) if any(wanted) else []
    return _gradients(wanted, x_grad.reshape(x.shape), sums)
