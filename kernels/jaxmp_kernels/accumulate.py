"""Gradient accumulation into a bf16 + int16 pair, equal to fp32 accumulation bit for bit."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jaxmp_kernels import backend, hardware
from jaxmp_kernels.elementwise import map_in_place
from jaxmp_kernels.remainder import SplitArray, join, split

KERNEL = hardware.Kernel("gradient accumulation", (9, 0))


def accumulate(
    totals: Sequence[SplitArray],
    gradients: Sequence[jax.Array],
    *,
    implementation: backend.Implementation = None,
) -> list[SplitArray]:
    """Adds each fp32, bf16 or fp16 gradient to its total, in fp32 and in place.

    A total's `high` half is the sum rounded to bf16, ready for a 16-bit reduction.

    >>> [total] = accumulate([split(jnp.float32(256))], [jnp.bfloat16(1)])
    >>> float(join(*total))
    257.0
    """
    for total, gradient in zip(totals, gradients, strict=True):
        if gradient.shape != total.high.shape:
            raise ValueError(
                f"Cannot add a gradient of shape {gradient.shape} to a total of shape "
                f"{total.high.shape}. Pass totals and gradients in the same order."
            )
    if not totals:
        return []
    return backend.dispatch(
        KERNEL,
        implementation,
        _accumulate_pallas,
        _accumulate_reference,
        list(totals),
        list(gradients),
    )


def add_to_pair(total: SplitArray, gradient: jax.Array, *_: object) -> tuple[SplitArray, None]:
    return split(join(*total) + gradient.astype(jnp.float32)), None


def _accumulate_pallas(totals: list[SplitArray], gradients: list[jax.Array]) -> list[SplitArray]:
    return map_in_place(add_to_pair, totals, gradients, jnp.zeros(1, jnp.float32))[0]


def _accumulate_reference(totals: list[SplitArray], gradients: list[jax.Array]) -> list[SplitArray]:
    return [add_to_pair(*pair)[0] for pair in zip(totals, gradients, strict=True)]
