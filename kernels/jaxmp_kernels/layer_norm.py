"""Computes LayerNorm and RMSNorm, forward and backward, reading each array once per pass.

The backward pass needs sums along rows, for the gradient of `x`, and down columns, for those of the
weights. XLA takes two kernels for that. Here a thread block holds a few complete rows, and its
threads divide the columns, so each thread keeps its column sums in registers while the block loops
over tiles. XLA then adds the blocks' partial sums. The kernel and the reference share their
formulas, which are all fp32, and differ in how they broadcast (`row_tiles.py`).
"""

import functools
import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxmp_kernels import backend, hardware, launch
from jaxmp_kernels.backend import Implementation, dispatch
from jaxmp_kernels.row_tiles import Rows, tile_of, unsupported
from jaxmp_kernels.tiling import THREADS

KERNEL = hardware.Kernel("norms", (9, 0), in_layer=True)
_ROWS = Rows()
_SHIFT_FEATURES = 32


class Statistics(NamedTuple):
    """Holds one fp32 number per row. RMSNorm has no `mean`."""

    mean: jax.Array | None
    inverse_std: jax.Array


class Normalized(NamedTuple):
    y: jax.Array
    statistics: Statistics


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
    implementation: Implementation = None,
) -> Normalized:
    """Normalizes the last dimension of `x`. Without a `bias` it is RMSNorm."""
    static = eps, jnp.dtype(dtype)
    arrays = x, (scale, bias)
    reason = unsupported(x.shape)
    return dispatch(KERNEL, implementation, _forward_pallas, _forward_xla, static, arrays, reason)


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
    reason = unsupported(x.shape)
    return dispatch(
        KERNEL, implementation, _backward_pallas, _backward_xla, (wanted,), (inputs,), reason
    )


def _is_wide(x: jax.Array) -> bool:
    """Returns whether a tile needs all registers, and leaves the column sums to shared memory.

    They take at most 96 KiB, which every GPU from the H100 on has.
    """
    return x.shape[-1] > (1024 if x.shape[-1] % THREADS else 2048)


def _mean(x: jax.Array) -> jax.Array:
    return x.sum(-1) * (1 / x.shape[-1])


def _centered(rows: Rows, x: jax.Array, mean: jax.Array | None) -> jax.Array:
    x32 = x.astype(jnp.float32)
    return x32 if mean is None else x32 - rows.per_row(mean, x)


def _statistics(rows: Rows, eps: float, x: jax.Array, *, centers: bool) -> Statistics:
    mean = _mean(x.astype(jnp.float32)) if centers else None
    centered = _centered(rows, x, mean)
    return Statistics(mean, lax.rsqrt(_mean(centered * centered) + eps))


def _statistics_in_one_pass(eps: float, x: jax.Array) -> Statistics:
    """Takes LayerNorm's two sums side by side, where XLA would read `x` once for each.

    The mean of the squares less the square of the mean cancels badly if the mean is large. So `x`
    is first shifted by the mean of a few features, which is within a few deviations of the mean.
    """
    shift = _mean(x[..., :_SHIFT_FEATURES].astype(jnp.float32))
    shifted = _centered(_ROWS, x, shift)
    mean = _mean(shifted)
    variance = jnp.maximum(_mean(shifted * shifted) - mean * mean, 0)
    return Statistics(mean + shift, lax.rsqrt(variance + eps))


def _normalized(
    rows: Rows, dtype: Any, x: jax.Array, weights: _Weights, statistics: Statistics
) -> Normalized:
    scale, bias = weights
    y = _x_hat(rows, x, statistics) * rows.per_column(scale, x)
    y = y if bias is None else y + rows.per_column(bias, x)
    return Normalized(y.astype(dtype), statistics)


def _forward(
    eps: float, dtype: Any, x: jax.Array, weights: _Weights, rows: Rows = _ROWS
) -> Normalized:
    statistics = _statistics(rows, eps, x, centers=weights[1] is not None)
    return _normalized(rows, dtype, x, weights, statistics)


def _forward_xla(eps: float, dtype: Any, x: jax.Array, weights: _Weights) -> Normalized:
    # The shift costs a few of fp32's bits at worst, which only a 16-bit result can spare.
    if weights[1] is None or jnp.dtype(dtype).itemsize > 2 or not backend.is_local(x):
        return _forward(eps, dtype, x, weights)
    return _normalized(_ROWS, dtype, x, weights, _statistics_in_one_pass(eps, x))


def _x_hat(rows: Rows, x: jax.Array, statistics: Statistics) -> jax.Array:
    return _centered(rows, x, statistics.mean) * rows.per_row(statistics.inverse_std, x)


def _summands(rows: Rows, wanted: _Wanted, inputs: _BackwardInputs) -> list[jax.Array]:
    """Returns the arrays whose column sums are the `wanted` gradients."""
    x, _, statistics, grad, residual_grad = inputs
    summands: Any = grad.astype(jnp.float32) * _x_hat(rows, x, statistics), grad, residual_grad
    return [summand.astype(jnp.float32) for summand in itertools.compress(summands, wanted)]


def _x_grad(rows: Rows, inputs: _BackwardInputs) -> jax.Array:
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
    # Without a barrier, XLA skips the rounding where it can, and writes the result in fp32 too.
    return _gradients(wanted, lax.optimization_barrier(_x_grad(_ROWS, inputs)), sums)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _forward_pallas(eps: float, dtype: Any, x: jax.Array, weights: _Weights) -> Normalized:
    tile = tile_of(x)
    forward = functools.partial(_forward, eps, dtype)

    def kernel(inputs: Any, *outputs: Any) -> None:
        number, (x_ref, weight_refs) = lax.axis_index("tile"), inputs
        loaded = tile.load(x_ref, number), jax.tree.map(tile.load_columns, weight_refs)
        for ref, value in zip(outputs, jax.tree.leaves(forward(*loaded, tile)), strict=True):
            launch.store(tile.window(ref, number), value)

    matrix = x.reshape(-1, tile.width)
    outputs = jax.eval_shape(forward, matrix, weights)
    results = launch.launch(
        kernel,
        (matrix, weights),
        [jax.ShapeDtypeStruct(a.shape, a.dtype) for a in jax.tree.leaves(outputs)],
        name="norm",
        grid=(len(matrix) // tile.rows,),
        grid_names=("tile",),
    )
    likes, structure = jax.tree.flatten(jax.eval_shape(forward, x, weights))
    return jax.tree.unflatten(structure, map(jnp.reshape, results, map(jnp.shape, likes)))


@functools.partial(jax.jit, static_argnums=0)
def _backward_pallas(wanted: _Wanted, arrays: _BackwardInputs) -> NormGradients:
    x, scale, statistics, grad, residual_grad = arrays
    tile, sum_count = tile_of(x), sum(wanted)
    tiles = x.size // tile.width // tile.rows
    # The grid is persistent: it has as many blocks as the registers can hold at once.
    blocks = min(tiles, min(max(3072 // tile.width, 2), 4) * launch.multiprocessors())
    shape, layout = tile.thread_sums_type
    is_wide = _is_wide(x)

    def kernel(inputs: Any, x_grad_ref: Any, *refs: Any) -> None:
        block, (scale_ref, *by_row), shared = lax.axis_index("block"), inputs, refs[1:]
        # A wide row's scale comes from the cache for each tile, which also spares registers.
        scale = None if is_wide else tile.load_columns(scale_ref)

        def step(iteration: jax.Array, sums: list[jax.Array]) -> list[jax.Array]:
            number = iteration * blocks + block
            statistics, (x, *grads) = jax.tree.map(lambda ref: tile.load(ref, number), by_row)
            own_scale = tile.load_columns(scale_ref) if scale is None else scale
            loaded = _BackwardInputs(x, own_scale, statistics, *grads)
            launch.store(tile.window(x_grad_ref, number), _x_grad(tile, loaded))
            summands = map(tile.thread_sums, _summands(tile, wanted, loaded))
            for ref, summand in zip(shared, summands, strict=False):
                launch.store(ref, plgpu.load(ref, layout=layout, optimized=False) + summand)
            return list(map(jnp.add, sums, summands))

        zeros = plgpu.layout_cast(jnp.zeros(shape, jnp.float32), layout)
        for ref in shared:
            launch.store(ref, zeros)
        iterations = lax.div(tiles - block + blocks - 1, blocks)
        sums = lax.fori_loop(0, iterations, step, [] if shared else [zeros] * sum_count)
        sums += [plgpu.load(ref, layout=layout, optimized=False) for ref in shared]
        for number, total in enumerate(sums):
            window = refs[0].at[block, pl.ds(number * tile.width, tile.width)]
            launch.store(window, total.sum(0) if total.ndim == 2 else total)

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
        scratch_types=[plgpu.SMEM(shape, jnp.float32)] * (sum_count if is_wide else 0),
    )
    sums = jnp.split(partial_sums[0].sum(0), sum_count) if any(wanted) else []
    return _gradients(wanted, x_grad.reshape(x.shape), sums)
