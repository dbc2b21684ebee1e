"""Computes cross entropy and its gradient in one read of the logits, which the dlogits overwrite.

A thread block copies one token's row of logits into shared memory. It passes over that copy three
times: for the maximum, for the sum of exponentials, and to write `softmax - one_hot(target)`. So
global memory is read and written once, but the vocabulary must fit in shared memory.
"""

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

from jaxmp_kernels import hardware, launch
from jaxmp_kernels.backend import Implementation, dispatch
from jaxmp_kernels.tiling import THREADS

KERNEL = hardware.Kernel("cross entropy", (9, 0), in_layer=True)
_VECTOR = 8
_CHUNK = 4096  # One iteration of a loop takes this many columns.


def losses_and_dlogits(
    logits: jax.Array,
    targets: jax.Array,
    factors: jax.Array,
    vocab_size: int,
    *,
    implementation: Implementation = None,
) -> tuple[jax.Array, jax.Array]:
    """Returns each row's loss, and the gradient of `factors` times the losses in the logits' dtype.

    `logits` are (rows, columns), with padding from column `vocab_size` on. The arithmetic is fp32.
    Every target must be below `vocab_size`.
    """
    columns, reason = logits.shape[1], None
    if columns % THREADS or not logits.size:
        reason = f"needs rows of a multiple of {THREADS} columns, not {logits.shape}"
    kernel = dataclasses.replace(
        KERNEL,
        shared_memory=KERNEL.shared_memory + columns * logits.dtype.itemsize,
        shared_memory_holds=f"a row of {columns:,} logits",
    )
    arrays = logits, targets, factors
    return dispatch(kernel, implementation, _pallas, _reference, (vocab_size,), arrays, reason)


def _reference(
    vocab_size: int, logits: jax.Array, targets: jax.Array, factors: jax.Array
) -> tuple[jax.Array, jax.Array]:
    columns = jnp.arange(logits.shape[1])[None]
    x = jnp.where(columns < vocab_size, logits.astype(jnp.float32), -jnp.inf)
    is_target, maximum = columns == targets[:, None], x.max(1)
    logsumexp = jnp.log(jnp.exp(x - maximum[:, None]).sum(1)) + maximum
    dlogits = jnp.exp(x - logsumexp[:, None]) - is_target.astype(jnp.float32)
    losses = logsumexp - jnp.where(is_target, x, 0).sum(1)
    return losses, (dlogits * factors[:, None]).astype(logits.dtype)


def _layout(width: int) -> Any:
    return plgpu.Layout.WG_STRIDED((width,), vec_size=math.gcd(width // THREADS, _VECTOR))


@functools.partial(jax.jit, static_argnums=0)
def _pallas(
    vocab_size: int, logits: jax.Array, targets: jax.Array, factors: jax.Array
) -> tuple[jax.Array, jax.Array]:
    rows, columns = logits.shape
    chunks = vocab_size // _CHUNK
    # A loop covers the chunks without padding. One tail then takes full vectors, and one the rest.
    edges = sorted({chunks * _CHUNK, columns - columns % (THREADS * _VECTOR), columns})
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
            x = plgpu.load(window, layout=layout, optimized=False).astype(jnp.float32)
            if not isinstance(start, int) or start + width <= vocab_size:
                return x
            indices = plgpu.broadcasted_iota(jnp.int32, (width,), 0, layout=layout)
            return jnp.where(indices < vocab_size - start, x, -jnp.inf)

        def reduce_row(f: Callable[..., Any], combine: Any, reduce: Any, identity: float) -> Any:
            """Reduces `f(row)`. `combine` is the elementwise form of `reduce`."""
            partials = [reduce(f(read(*tail))) for tail in tails]
            if chunks:
                start = plgpu.layout_cast(jnp.full(_CHUNK, identity, jnp.float32), _layout(_CHUNK))
                lanes = lax.fori_loop(
                    0, chunks, lambda i, x: combine(x, f(read(i * _CHUNK, _CHUNK))), start
                )
                partials.append(reduce(lanes))
            return functools.reduce(combine, partials)

        maximum = reduce_row(lambda x: x, jnp.maximum, jnp.max, -math.inf)
        sum_exp = reduce_row(lambda x: jnp.exp(x - maximum), jnp.add, jnp.sum, 0.0)
        scale = factor / sum_exp

        def write(start: Any, width: int) -> None:
            dlogits = jnp.exp(read(start, width) - maximum) * scale
            logits_ref[row, pl.ds(start, width)] = dlogits.astype(logits.dtype)

        if chunks:
            pl.loop(0, chunks)(lambda i: write(i * _CHUNK, _CHUNK))
        for tail in tails:
            write(*tail)
        shifted = row_ref[target].astype(jnp.float32) - maximum
        logits_ref[row, target] = (jnp.exp(shifted) * scale - factor).astype(logits.dtype)
        loss_ref[row] = jnp.log(sum_exp) - shifted

    losses, dlogits = launch.launch(
        kernel,
        (targets, factors),
        [jax.ShapeDtypeStruct((rows,), jnp.float32)],
        name="cross_entropy",
        overwritten=logits,
        grid=(rows,),
        grid_names=("row",),
        scratch_types=[plgpu.SMEM((columns,), logits.dtype), plgpu.Barrier()],
    )
    return losses, dlogits
