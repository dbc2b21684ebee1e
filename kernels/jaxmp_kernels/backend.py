"""Chooses between a Pallas kernel and its XLA reference, while a program is traced.

Every kernel's entry point calls `dispatch`, which decides from the caller's `implementation`, the
target device, the arrays' sharding and shapes, and the current `Mode`. Whenever XLA does the work,
the reason is recorded in `choices`.
"""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Literal, NamedTuple

import jax
from jax import lax

from jaxmp_kernels import choices, hardware
from jaxmp_kernels.hardware import Device, Kernel

type Implementation = Literal["pallas", "xla"] | None

STAND_IN = "kernel_stand_in"  # The name of the `jit` that marks a kernel in an abstract trace.
TURNED_OFF = "is turned off"
NOT_LOCAL = "needs arrays on no mesh, or a shard_map over all of its axes"
_UNKNOWN_SHARDING = (
    "works on each device's shard, but the sharding of these arrays is not known. Pass param_specs"
)


class Mode(NamedTuple):
    """Switches all kernels at trace time. It is part of the key of JAX's trace caches."""

    layer_kernels: bool = True
    interpret: bool = False
    abstract: bool = False


_mode = jax.make_user_context(Mode())


def mode() -> Mode:
    return _mode.value


class ModeChange(AbstractContextManager[None]):
    """Changes some fields of the mode while it is entered, and leaves the others as they are."""

    def __init__(self, **fields: bool) -> None:
        self._fields = fields

    def __enter__(self) -> None:
        self._context = _mode(mode()._replace(**self._fields))
        self._context.__enter__()

    def __exit__(self, *error: Any) -> None:
        self._context.__exit__(*error)


def interpret_mode() -> AbstractContextManager[None]:
    """Returns a context in which Pallas kernels run on the CPU, in Pallas's interpreter.

    The layers' kernels then run by default. The other kernels need `implementation="pallas"`.
    """
    return ModeChange(interpret=True)


def abstract_mode() -> AbstractContextManager[None]:
    """Returns a context in which any machine traces as an H100 does, with stand-ins for kernels."""
    return ModeChange(abstract=True)


def stand_in[T](reference: Callable[..., T], *args: Any) -> T:
    """Returns `reference(*args)`, marked so that the planner counts no memory for its internals."""

    def kernel(*args: Any) -> T:
        return reference(*args)

    kernel.__name__ = STAND_IN
    return jax.jit(kernel)(*args)


def check_implementation(implementation: object) -> None:
    if implementation not in ("pallas", "xla", None):
        raise ValueError(
            f'Unknown implementation {implementation!r}. Use "pallas", "xla", or None for the '
            "faster one that works here."
        )


def target(*arrays: jax.Array) -> Device:
    """Returns the device that the current trace, which reads `arrays`, is for."""
    if mode().abstract:
        return hardware.H100
    return hardware.of_mesh(*arrays) or hardware.default()


def is_partitioned(x: jax.Array) -> bool:
    """Returns whether `x` may lie on several devices, which only XLA's operations can handle."""
    mesh = jax.typeof(x).sharding.mesh
    return any(size > 1 for axis, size in mesh.shape.items() if axis not in mesh.manual_axes)


def is_local(*arrays: jax.Array) -> bool:
    """Returns whether every mesh axis is manual, so that the arrays' types carry no sharding."""
    meshes = jax.sharding.get_abstract_mesh(), *(jax.typeof(x).sharding.mesh for x in arrays)
    return not any(mesh.explicit_axes or mesh.auto_axes for mesh in meshes)


def why_not(
    kernel: Kernel, implementation: Implementation, unsupported: str | None, *arrays: jax.Array
) -> str | None:
    """Says why XLA does the work of `kernel` on `arrays`, or returns None if the kernel does.

    `unsupported` is the caller's own reason. A reason completes the sentence "The kernel ...".
    """
    if implementation == "xla":
        return TURNED_OFF
    device = target(*arrays)
    # The interpreter emulates an H100, and Mosaic GPU assumes one when a CPU lowers for CUDA.
    if _ignores_device(kernel, implementation) and (mode().interpret or device.capability is None):
        device = hardware.H100
    if kernel.in_layer and not is_local(*arrays):
        unsupported = NOT_LOCAL
    elif any(map(is_partitioned, arrays)):
        unsupported = _UNKNOWN_SHARDING
    return kernel.unmet_need(device) or unsupported


def dispatch[T](
    kernel: Kernel,
    implementation: Implementation,
    pallas: Callable[..., T],
    xla: Callable[..., T],
    static: tuple[Any, ...],
    args: tuple[Any, ...],
    unsupported: str | None = None,
    *,
    per_sample: bool = False,
) -> T:
    """Returns `pallas(*static, *args)` if `kernel` suits `args` and the device, or else `xla`'s.

    `per_sample` says that every argument and result has the batch, or 1, as its first axis.
    `vmap` then keeps the kernel, and gives it a larger batch.
    """
    pallas, xla = functools.partial(pallas, *static), functools.partial(xla, *static)
    check_implementation(implementation)
    reason = why_not(kernel, implementation, unsupported, *jax.tree.leaves(args))
    if reason and implementation == "pallas":
        raise ValueError(
            f'The Pallas kernel for {kernel.name} {reason}. Use implementation="xla" instead, or '
            "None to choose by the hardware and the shapes."
        )
    choices.note(kernel, reason)
    if reason:
        return xla(*args)
    if mode().abstract:
        return stand_in(xla, *args)
    if (kernel.in_layer or kernel.differentiable) and not mode().interpret:
        pallas = _with_transformation_rules(pallas, xla, kernel.differentiable, per_sample)
    if _ignores_device(kernel, implementation):
        return pallas(*args)
    # Without a mesh, the arguments of a jitted function may still turn out to lie on the CPU.
    return lax.platform_dependent(*args, cuda=pallas, default=xla)


def _ignores_device(kernel: Kernel, implementation: Implementation) -> bool:
    """Returns whether Pallas is wanted even on a machine without a GPU."""
    return implementation == "pallas" or (kernel.in_layer and mode().interpret)


def _with_transformation_rules(
    pallas: Callable[..., Any], xla: Callable[..., Any], differentiable: bool, per_sample: bool
) -> Any:
    """Gives `pallas` the rules for `vmap` and for a derivative that `dispatch` describes."""
    batchable = jax.custom_batching.custom_vmap(lambda *args: pallas(*args))

    @batchable.def_vmap
    def batched(size: int, is_batched: Any, *args: Any) -> tuple[Any, Any]:
        axes = jax.tree.map(lambda flag: 0 if flag else None, tuple(is_batched))
        if per_sample:
            stacked = jax.vmap(lambda *args: args, axes, axis_size=size)(*args)
            batch = max(x.shape[1] for x in jax.tree.leaves(stacked))
            whole = jax.tree.map(lambda x: x.repeat(batch // x.shape[1], 1), stacked)
            joined = batchable(*jax.tree.map(lambda x: lax.collapse(x, 0, 2), whole))
            results = jax.tree.map(lambda x: x.reshape(size, -1, *x.shape[1:]), joined)
        else:
            results = jax.vmap(xla, axes, axis_size=size)(*args)
        return results, jax.tree.map(lambda _: True, results)

    def refuse(*_: Any) -> Any:
        raise TypeError(
            "A Pallas kernel has no derivative of its own, so a layer that uses one has no second "
            'derivative. Trace it under jaxmp.nn.use_kernels(False), or pass implementation="xla".'
        )

    kernel = jax.custom_jvp(lambda *args: batchable(*args))
    kernel.defjvp(functools.partial(jax.jvp, xla) if differentiable else refuse)
    return kernel
