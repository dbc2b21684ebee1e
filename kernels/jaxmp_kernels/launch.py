"""Launches a Mosaic GPU kernel, on the GPU or in Pallas's interpreter."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.sharding import ManualAxisType

from jaxmp_kernels import backend, hardware
from jaxmp_kernels.primitives import require_cuda, retype, varying_type

_INTERPRETED_MULTIPROCESSORS = 2


def store(ref: Any, value: jax.Array) -> None:
    """Stores to global memory at any width. From JAX 0.12 on, an assignment needs full sectors."""
    if hasattr(plgpu, "store"):
        plgpu.store(ref, value, optimized=False)
    else:
        ref[...] = value


def multiprocessors() -> int:
    """Returns the GPU's number of multiprocessors, which sets the size of a persistent grid."""
    if backend.mode().interpret:
        return _INTERPRETED_MULTIPROCESSORS
    return backend.target().multiprocessors or hardware.H100.multiprocessors


def as_kernel(
    body: Callable[..., None],
    outputs: Sequence[Any],
    *,
    name: str,
    approximate: bool,
    own_barriers: bool = False,
    **options: Any,
) -> Callable[..., list[Any]]:
    """Returns `plgpu.kernel(body, **options)` for the GPU, or for the interpreter in that mode.

    With `own_barriers`, Pallas does not synchronize a warpgroup around each of its stores.
    """
    return plgpu.kernel(
        body,
        out_type=list(outputs),
        kernel_name=f"jaxmp_{name}",
        # Lane semantics lets one rule serve vectors and single elements.
        compiler_params=plgpu.CompilerParams(
            approx_math=approximate,
            lowering_semantics=plgpu.LoweringSemantics.Lane,
            unsafe_no_auto_barriers=own_barriers,
        ),
        interpret=plgpu.InterpretGPUParams() if backend.mode().interpret else None,
        **options,
    )


def launch(
    body: Callable[..., None],
    inputs: Any,
    outputs: Sequence[jax.ShapeDtypeStruct],
    *,
    name: str,
    overwritten: Any = None,
    **options: Any,
) -> list[Any]:
    """Runs `body(input refs, *output refs, *scratch)`. `options` are those of `plgpu.kernel`.

    `overwritten` is an array or a pytree of them. Its refs come before those arguments, and its new
    value is the last result.
    """
    leaves, structure = jax.tree.flatten((inputs, overwritten))
    varying = varying_type(leaves)
    leaves = [retype(require_cuda(x), ManualAxisType()) for x in leaves]
    # Without the barrier, XLA may pass a slice as a pointer that lacks Mosaic's alignment.
    inputs, overwritten = jax.tree.unflatten(structure, list(map(lax.optimization_barrier, leaves)))

    def run(*refs: Any) -> list[jax.Array]:
        bound = functools.partial(body, *refs)
        with jax.enable_x64(False):  # The kernels count in int32, whatever the user's default is.
            return as_kernel(bound, outputs, name=name, approximate=True, **options)(inputs)

    def run_in_place(refs: list[Any]) -> None:
        for ref, result in zip(refs, run(refs[-1]), strict=False):
            ref[...] = result

    if overwritten is None:
        results = run()
    else:  # jax.new_ref would not do, because its effect cannot pass through custom_vmap.
        blanks = [jnp.zeros(x.shape, x.dtype) for x in outputs]
        results = pl.run_state(run_in_place)([*blanks, overwritten])
    return jax.tree.map(lambda x: retype(x, varying), list(results))
