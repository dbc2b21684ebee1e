"""Chooses between a Pallas kernel and its XLA reference."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Literal

import jax
from jax import lax

from jaxmp_kernels import choices, hardware
from jaxmp_kernels.hardware import Device, Kernel

type Implementation = Literal["pallas", "xla"] | None

STAND_IN = "kernel_stand_in"
"""The name of the `jit` that marks a kernel's place in an outline."""
TURNED_OFF = "is turned off"
_interpreting = jax.make_user_context(False)
_outlining = jax.make_user_context(False)


def interpret_mode() -> AbstractContextManager[None]:
    """Within this context, `implementation="pallas"` runs on the CPU, in Pallas's interpreter."""
    return _interpreting(True)


def is_interpreting() -> bool:
    return bool(_interpreting.value)


def abstract_mode() -> AbstractContextManager[None]:
    """Within this context, any machine traces what an H100 would, with stand-ins for kernels."""
    return _outlining(True)


def is_abstract() -> bool:
    return bool(_outlining.value)


def stand_in[T](reference: Callable[..., T], *args: Any) -> T:
    """`reference(*args)`, marked as one kernel, whose inner values take no device memory."""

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
    if is_abstract():
        return hardware.H100
    return hardware.of_mesh(*arrays) or hardware.default()


def is_partitioned(x: jax.Array) -> bool:
    """Whether `x` may lie on several devices, which only XLA's own operations can follow."""
    mesh = jax.typeof(x).sharding.mesh
    return any(size > 1 for axis, size in mesh.shape.items() if axis not in mesh.manual_axes)


def why_not(
    kernel: Kernel, implementation: Implementation, unsupported: str | None, *arrays: jax.Array
) -> str | None:
    """Says why XLA does the work of `kernel` on `arrays`, or returns None if the kernel does.

    `unsupported` is the caller's own reason, such as a shape. Every reason follows "The kernel".
    """
    if implementation == "xla":
        return TURNED_OFF
    device = target(*arrays)
    # The interpreter plays an H100. So does Mosaic GPU, when a CPU lowers a program for CUDA.
    if implementation == "pallas" and (is_interpreting() or device.capability is None):
        device = hardware.H100
    return kernel.unmet_need(device) or unsupported


def dispatch[T](
    kernel: Kernel,
    implementation: Implementation,
    pallas: Callable[..., T],
    xla: Callable[..., T],
    *args: Any,
    unsupported: str | None = None,
) -> T:
    """Calls `pallas` on `args` if `kernel` suits them and the device, and otherwise `xla`."""
    check_implementation(implementation)
    arrays = jax.tree.leaves(args)
    if unsupported is None and any(map(is_partitioned, arrays)):
        unsupported = (
            "works on each device's shard, but the sharding of these arrays is not known. Pass "
            "param_specs"
        )
    reason = why_not(kernel, implementation, unsupported, *arrays)
    if reason and implementation == "pallas":
        raise refusal(kernel, reason)
    choices.note(kernel, reason)
    if reason:
        return xla(*args)
    if is_abstract():
        return stand_in(xla, *args)
    if implementation == "pallas":
        return pallas(*args)
    # Without a mesh, the arguments of a jitted function may still turn out to lie on the CPU.
    return lax.platform_dependent(*args, cuda=pallas, default=xla)


def refusal(kernel: Kernel, reason: str) -> ValueError:
    return ValueError(
        f'The Pallas kernel for {kernel.name} {reason}. Use implementation="xla" instead, or None '
        "to choose by the hardware and the shapes."
    )
