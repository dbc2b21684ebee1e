"""What the kernels share: the choice of one by shape, and its launch."""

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
from jaxmp_kernels.hardware import Kernel
from jaxmp_kernels.primitives import require_cuda, retype, varying_type

_INTERPRETED_MULTIPROCESSORS = 2
NOT_LOCAL = "needs arrays on no mesh, or a shard_map over all of its axes"


def choose[T](
    kernel: Kernel,
    implementation: backend.Implementation,
    unsupported: str | None,
    pallas: Callable[..., T],
    xla: Callable[..., T],
    *args: Any,
) -> T:
    """As `backend.dispatch`, for the kernels of layers, which `vmap` and `grad` may meet."""
    reason = why_not(kernel, implementation, unsupported, *jax.tree.leaves(args))
    if not backend.is_interpreting():
        pallas = _transformable(pallas, xla)
    elif reason is None:
        implementation = "pallas"
    return backend.dispatch(kernel, implementation, pallas, xla, *args, unsupported=reason)


def why_not(
    kernel: Kernel,
    implementation: backend.Implementation,
    unsupported: str | None,
    *arrays: jax.Array,
) -> str | None:
    """Says why `choose` would leave `arrays` to XLA, or returns None if it would not."""
    if implementation is None and backend.is_interpreting():
        implementation = "pallas"
    unsupported = unsupported if is_local(*arrays) else NOT_LOCAL
    return backend.why_not(kernel, implementation, unsupported, *arrays)


def _transformable[T](pallas: Callable[..., T], xla: Callable[..., T]) -> Callable[..., T]:
    """Under `vmap` the reference takes over. A derivative is refused in plain words."""
    batchable = jax.custom_batching.custom_vmap(lambda *args: pallas(*args))

    @batchable.def_vmap
    def batched(size: int, is_batched: Any, *args: Any) -> tuple[T, Any]:
        axes = jax.tree.map(lambda flag: 0 if flag else None, tuple(is_batched))
        results = jax.vmap(xla, axes, axis_size=size)(*args)
        return results, jax.tree.map(lambda _: True, results)

    def refuse(*_: Any) -> Any:
        raise TypeError(
            "A Pallas kernel has no derivative of its own, so a layer that uses one has no second "
            'derivative. Trace it under jaxmp.nn.use_kernels(False), or pass implementation="xla".'
        )

    kernel = jax.custom_jvp(lambda *args: batchable(*args))
    kernel.defjvp(refuse)
    return kernel


def is_local(*arrays: jax.Array) -> bool:
    """Whether the arrays are one device's own, with no sharding for XLA to follow."""
    meshes = jax.sharding.get_abstract_mesh(), *(jax.typeof(x).sharding.mesh for x in arrays)
    return not any(mesh.explicit_axes or mesh.auto_axes for mesh in meshes)


def store(ref: Any, value: jax.Array) -> None:
    """To global memory, however narrow. From JAX 0.12 on, an assignment wants whole sectors."""
    if hasattr(plgpu, "store"):
        plgpu.store(ref, value, optimized=False)
    else:
        ref[...] = value


def multiprocessors() -> int:
    """Sets the size of a persistent grid, and so only the speed."""
    if backend.is_interpreting():
        return _INTERPRETED_MULTIPROCESSORS
    return backend.target().multiprocessors or hardware.H100.multiprocessors


def as_kernel(
    body: Callable[..., None],
    outputs: Sequence[jax.ShapeDtypeStruct],
    *,
    name: str,
    approximate: bool,
    **options: Any,
) -> Callable[..., list[jax.Array]]:
    """`plgpu.kernel`, which takes the `options`, on the GPU or in the interpreter."""
    return plgpu.kernel(
        body,
        out_type=list(outputs),
        kernel_name=f"jaxmp_{name}",
        # Lane semantics lets one rule serve vectors and single elements.
        compiler_params=plgpu.CompilerParams(
            approx_math=approximate, lowering_semantics=plgpu.LoweringSemantics.Lane
        ),
        interpret=plgpu.InterpretGPUParams() if backend.is_interpreting() else None,
        **options,
    )


def launch(
    body: Callable[..., None],
    inputs: Any,
    outputs: Sequence[jax.ShapeDtypeStruct],
    *,
    name: str,
    overwritten: jax.Array | None = None,
    **options: Any,
) -> list[jax.Array]:
    """Runs `body(input refs, *output refs, *scratch)`. `options` are those of `plgpu.kernel`.

    The ref of `overwritten` is the first argument, and its new value the last result.
    """
    leaves, structure = jax.tree.flatten((inputs, overwritten))
    varying = varying_type(leaves)
    leaves = [retype(require_cuda(x), ManualAxisType()) for x in leaves]
    # Or XLA may pass a slice as a pointer into its array, less aligned than Mosaic demands.
    inputs, overwritten = jax.tree.unflatten(structure, list(map(lax.optimization_barrier, leaves)))

    def run(*refs: Any) -> list[jax.Array]:
        bound = functools.partial(body, *refs)
        return as_kernel(bound, outputs, name=name, approximate=True, **options)(inputs)

    def run_in_place(refs: list[Any]) -> None:
        for ref, result in zip(refs, run(refs[-1]), strict=False):
            ref[...] = result

    if overwritten is None:
        results = run()
    else:  # Not with jax.new_ref, whose effect cannot pass through custom_vmap.
        blanks = [jnp.zeros(kind.shape, kind.dtype) for kind in outputs]
        results = pl.run_state(run_in_place)([*blanks, overwritten])
    return [retype(x, varying) for x in results]
