"""Accumulates gradients in a bf16 + int16 pair, which equals fp32 accumulation bit for bit."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jaxmp_kernels import backend, hardware
from jaxmp_kernels.elementwise import map_in_place
from jaxmp_kernels.remainder import SplitArray, join, split

KERNEL = hardware.Kernel("gradient accumulation", (9, 0), shared_memory=0)


def accumulate(
    accumulators: Sequence[SplitArray],
    gradients: Sequence[jax.Array],
    *,
    implementation: backend.Implementation = None,
) -> list[SplitArray]:
    """Adds each fp32, bf16 or fp16 gradient to its accumulator, in fp32 and in place.

    An accumulator's `high` half is the sum rounded to bf16, ready for a 16-bit reduction.

    >>> [accumulator] = accumulate([split(jnp.float32(256))], [jnp.bfloat16(1)])
    >>> float(join(*accumulator))
    257.0
    """
    for accumulator, gradient in zip(accumulators, gradients, strict=True):
        if gradient.shape != accumulator.high.shape:
            raise ValueError(
                f"Cannot add a gradient of shape {gradient.shape} to an accumulator of shape "
                f"{accumulator.high.shape}. Pass accumulators and gradients in the same order."
            )
    if not accumulators:
        return []
    arrays = list(accumulators), list(gradients)
    return backend.dispatch(KERNEL, implementation, _pallas, _reference, (), arrays)


def add_to_pair(pair: SplitArray, gradient: jax.Array, *_: object) -> tuple[SplitArray, None]:
    return split(join(*pair) + gradient.astype(jnp.float32)), None


def _pallas(pairs: list[SplitArray], gradients: list[jax.Array]) -> list[SplitArray]:
    return map_in_place(add_to_pair, pairs, gradients, jnp.zeros(1, jnp.float32))[0]


def _reference(pairs: list[SplitArray], gradients: list[jax.Array]) -> list[SplitArray]:
    return [add_to_pair(*both)[0] for both in zip(pairs, gradients, strict=True)]
