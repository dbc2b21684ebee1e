"""Multiplies FP8 matrices, on a GPU's FP8 tensor cores or by emulation."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxmp_kernels import backend, hardware
from jaxmp_kernels.fp8.scaling import Quantized

_TENSOR_CORES = hardware.Kernel("FP8", (8, 9), shared_memory=0)
_MULTIPLE = 16

_ALONG_ROWS = ((1,), (1,)), ((), ())
# Without a named algorithm, XLA may widen the operands and multiply in bf16, and not say so.
_ACCURATE = lax.DotAlgorithmPreset.ANY_F8_ANY_F8_F32
_FAST = lax.DotAlgorithmPreset.ANY_F8_ANY_F8_F32_FAST_ACCUM


def check_device(*arrays: jax.Array) -> None:
    """Refuses a GPU that has no FP8 tensor cores, on which emulation would only cost time."""
    device = backend.target(*arrays)
    if device.capability is not None and (unmet := _TENSOR_CORES.unmet_need(device)):
        raise ValueError(
            f"FP8 {unmet}. Use the precision bf16-O2, which also resumes a run that began in fp8."
        )


def unsupported(weight_shape: tuple[int, ...]) -> str | None:
    """Says why cuBLASLt cannot take such a weight, in words that follow "FP8", or returns None."""
    if any(length % _MULTIPLE for length in weight_shape):
        return (
            f"needs a multiple of {_MULTIPLE} inputs and outputs on each tensor rank, not "
            f"{weight_shape[0]} and {weight_shape[1]}"
        )
    return None


def matmul(
    a: Quantized, b: Quantized, dtype: Any, *, fast: bool = False, out_sharding: Any = None
) -> jax.Array:
    """Returns `a @ b` in `dtype`. It reads `a.matrix` and `b.transposed`.

    Hopper's FP8 tensor cores sum with about 14 bits. cuBLASLt moves their partial sums to fp32 as
    it goes, unless `fast` is set. The emulation always sums in fp32.
    """
    # The product is scaled after it is rounded, which needs the range of bf16 or fp32.
    wide = jnp.bfloat16 if dtype == jnp.bfloat16 else jnp.float32
    dot = functools.partial(
        lax.dot_general, dimension_numbers=_ALONG_ROWS, out_sharding=out_sharding
    )

    def native(left: jax.Array, right: jax.Array) -> jax.Array:
        return dot(left, right, precision=_FAST if fast else _ACCURATE, preferred_element_type=wide)

    def emulated(*operands: jax.Array) -> jax.Array:
        # Without the barrier, XLA may drop a cast to FP8 together with the one back.
        operands = lax.optimization_barrier(operands)
        return dot(*(x.astype(jnp.float32) for x in operands), precision="highest").astype(wide)

    if min(*a.matrix.shape, *b.transposed.shape) <= 1:
        product = emulated(a.matrix, b.transposed)  # XLA has no FP8 call for a single token.
    elif backend.mode().abstract:
        product = native(a.matrix, b.transposed)
    else:
        product = lax.platform_dependent(a.matrix, b.transposed, cuda=native, default=emulated)
    # XLA hands this factor to cuBLASLt, which also adds an accumulator or a bias that follows.
    return (product * (a.scale * b.scale).astype(wide)).astype(dtype)
