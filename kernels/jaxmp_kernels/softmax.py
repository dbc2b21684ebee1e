"""Cross entropy and its gradient in one reading of the logits, which the gradient replaces."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxmp_kernels import backend, hardware, launch
from jaxmp_kernels.tiling import THREADS

KERNEL = hardware.Kernel(
    "cross entropy", (9, 0), shared_memory=hardware.RESERVED_SHARED_MEMORY, in_layer=True
)
"""It also needs room for one row of logits."""
_VECTOR = 8
_RUN = 4096
"""Columns that a loop takes at once."""


def losses_and_dlogits(
    logits: jax.Array,
    targets: jax.Array,
    factors: jax.Array,
    vocab_size: int,
    *,
    implementation: backend.Implementation = None,
) -> tuple[jax.Array, jax.Array]:
    """Each row's loss, and the gradient of `factors` times the losses, in the logits' dtype.

    `logits` are (rows, columns), and padding from `vocab_size` on. The arithmetic is fp32.
    Every target must be below `vocab_size`.
    """
    columns, unsupported = logits.shape[1], None
    if columns % THREADS or not logits.size:
        unsupported = f"needs rows of a multiple of {THREADS} columns, not {logits.shape}"
    kernel = dataclasses.replace(
        KERNEL,
        shared_memory=KERNEL.shared_memory + columns * logits.dtype.itemsize,
        shared_memory_holds=f"a row of {columns:,} logits",
    )
    return backend.dispatch(
        kernel,
        implementation,
        functools.partial(_pallas, vocab_size),
        functools.partial(_reference, vocab_size),
        logits,
        targets,
        factors,
        unsupported=unsupported,
    )


def _reference(
    vocab_size: int, logits: jax.Array, targets: jax.Array, factors: jax.Array
) -> tuple[jax.Array, jax.Array]:
    columns = jnp.arange(logits.shape[1])[None]
    wide = jnp.where(columns < vocab_size, logits.astype(jnp.float32), -jnp.inf)
    is_target, peak = columns == targets[:, None], wide.max(1)
    log_total = jnp.log(jnp.exp(wide - peak[:, None]).sum(1)) + peak
    slopes = jnp.exp(wide - log_total[:, None]) - is_target.astype(jnp.float32)
    losses = log_total - jnp.where(is_target, wide, 0).sum(1)
    return losses, (slopes * factors[:, None]).astype(logits.dtype)


def _layout(width: int) -> Any:
    return plgpu.Layout.WG_STRIDED((width,), vec_size=math.gcd(width // THREADS, _VECTOR))


@functools.partial(jax.jit, static_argnums=0)
def _pallas(
    vocab_size: int, logits: jax.Array, targets: jax.Array, factors: jax.Array
) -> tuple[jax.Array, jax.Array]:
    rows, columns = logits.shape
    run = _RUN
    runs = vocab_size // run
    # After the loop over runs without padding: what wide vectors can cover, and the rest.
    edges = sorted({runs * run, columns - columns % (THREADS * _VECTOR), columns})
    tails = [(start, stop - start) for start, stop in itertools.pairwise(edges)]

    def kernel(logits_ref: Any, inputs: Any, loss_ref: Any, row_ref: Any, arrived: Any) -> None:
        row = lax.axis_index("row")
        plgpu.copy_gmem_to_smem(
            logits_ref.at[row], row_ref, arrived, oob_mode=plgpu.OOBFillMode.PROMISE_IN_BOUNDS
        )
        target, factor = (ref[row] for ref in inputs)
        plgpu.barrier_wait(arrived)

        def read(start: Any, width: int) -> jax.Array:
            window, layout = row_ref.at[pl.ds(start, width)], _layout(width)
            wide = plgpu.load(window, layout=layout, optimized=False).astype(jnp.float32)
            if not isinstance(start, int) or start + width <= vocab_size:
                return wide
            places = plgpu.broadcasted_iota(jnp.int32, (width,), 0, layout=layout)
            return jnp.where(places < vocab_size - start, wide, -jnp.inf)

        def over_the_row(term: Callable[..., Any], join: Any, reduce: Any, first: float) -> Any:
            parts = [reduce(term(read(*tail))) for tail in tails]
            if runs:
                firsts = plgpu.layout_cast(jnp.full(run, first, jnp.float32), _layout(run))
                lanes = lax.fori_loop(
                    0, runs, lambda i, x: join(x, term(read(i * run, run))), firsts
                )
                parts.append(reduce(lanes))
            return functools.reduce(join, parts)

        peak = over_the_row(lambda x: x, jnp.maximum, jnp.max, -math.inf)
        total = over_the_row(lambda x: jnp.exp(x - peak), jnp.add, jnp.sum, 0.0)
        share = factor / total

        def write(start: Any, width: int) -> None:
            slopes = jnp.exp(read(start, width) - peak) * share
            logits_ref[row, pl.ds(start, width)] = slopes.astype(logits.dtype)

        if runs:
            pl.loop(0, runs)(lambda i: write(i * run, run))
        for tail in tails:
            write(*tail)
        below_peak = row_ref[target].astype(jnp.float32) - peak
        logits_ref[row, target] = (jnp.exp(below_peak) * share - factor).astype(logits.dtype)
        loss_ref[row] = jnp.log(total) - below_peak

    losses, slopes = launch.launch(
        kernel,
        (targets, factors),
        [jax.ShapeDtypeStruct((rows,), jnp.float32)],
        name="cross_entropy",
        overwritten=logits,
        grid=(rows,),
        grid_names=("row",),
        scratch_types=[plgpu.SMEM((columns,), logits.dtype), plgpu.Barrier()],
    )
    return losses, slopes
