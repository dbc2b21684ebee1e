"""Describes the device that a program is traced for, and what a kernel needs of it.

A kernel is chosen while tracing, before JAX knows where the program will run. So the mesh decides:
`jax.set_mesh`, a `shard_map` or an operand's sharding names the kind of its devices. Without a mesh
JAX's default device decides.
"""

import dataclasses
from typing import Any, NamedTuple

import jax

KIB = 1024
# Mosaic GPU takes this much beside a kernel's own buffers, for reductions and barriers.
RESERVED_SHARED_MEMORY = 3 * KIB

type Capability = tuple[int, int]


class Device(NamedTuple):
    """Describes a device. Only an NVIDIA GPU attached to this process has a `capability`."""

    name: str
    capability: Capability | None = None
    shared_memory: int = 0  # One thread block may ask for this many bytes.
    multiprocessors: int = 0

    def __str__(self) -> str:
        if self.capability is None:
            return self.name
        return f"{self.name} (compute capability {_dotted(self.capability)})"


# Mosaic GPU assumes this device when it lowers for CUDA on a machine without a GPU.
H100 = Device("NVIDIA H100", (9, 0), 227 * KIB, 132)


@dataclasses.dataclass(frozen=True)
class Kernel:
    """Gives a fused kernel's name for users, and the compute capabilities that it compiles for.

    One of its thread blocks asks for `shared_memory` bytes. A kernel that is `in_layer` needs
    every mesh axis to be manual, and its layer supplies its derivative. One that is
    `differentiable` leaves a derivative to its XLA reference. Under `vmap` both kinds run in XLA,
    unless their caller says that they work per sample.
    """

    name: str
    oldest: Capability
    newest: Capability | None = None
    shared_memory: int = RESERVED_SHARED_MEMORY
    shared_memory_holds: str = "its tiles"
    in_layer: bool = False
    differentiable: bool = False

    def unmet_need(self, device: Device) -> str | None:
        """Says what `device` lacks, in words that follow "The kernel", or returns None."""
        found = device.capability
        if found is None or not self.oldest <= found <= (self.newest or found):
            return f"needs an NVIDIA GPU of compute capability {self._range}, not {device}"
        if self.shared_memory > device.shared_memory:
            return (
                f"needs {self.shared_memory / KIB:g} KiB of shared memory for "
                f"{self.shared_memory_holds}, and {device.name} has "
                f"{device.shared_memory / KIB:g} KiB"
            )
        return None

    @property
    def _range(self) -> str:
        if self.newest is None:
            return f"{_dotted(self.oldest)} or later"
        return " to ".join(map(_dotted, sorted({self.oldest, self.newest})))


def of_mesh(*arrays: jax.Array) -> Device | None:
    """Returns the device of the current mesh, or else of the arrays' mesh, if there is one."""
    meshes = jax.sharding.get_abstract_mesh(), *(jax.typeof(x).sharding.mesh for x in arrays)
    named = next((mesh.abstract_device for mesh in meshes if mesh.abstract_device), None)
    if named is None:
        return None
    if named.platform not in ("gpu", "cuda"):
        return Device(named.device_kind)
    try:
        attached = jax.local_devices(backend="gpu")
    except RuntimeError:  # JAX has no other way to say that there is none.
        attached = []
    for device in attached:
        if device.device_kind == named.device_kind:
            return _describe(device)
    return Device(f"a {named.device_kind} that is not attached to this process")


def default() -> Device:
    """Returns the device on which JAX runs a program that has no mesh."""
    chosen = jax.config.jax_default_device
    if isinstance(chosen, str):
        chosen = jax.local_devices(backend=chosen)[0]
    return _describe(chosen or jax.local_devices()[0])


def matmul_precision(dtype: Any) -> jax.lax.Precision | None:
    """Keeps fp32 matmuls in fp32, where a GPU would round their operands to TF32."""
    return jax.lax.Precision.HIGHEST if dtype == jax.numpy.float32 else None


def _describe(device: Any) -> Device:
    if device.platform != "gpu" or "cuda" not in device.client.platform_version.lower():
        return Device(device.device_kind)
    major, minor = map(int, device.compute_capability.split("."))
    # Mosaic GPU holds every kernel to the first device's limit, wherever it is to run.
    limit = min(
        getattr(x, "shared_memory_per_block_optin", H100.shared_memory)
        for x in (device, jax.local_devices()[0])
    )
    return Device(device.device_kind, (major, minor), limit, device.core_count)


def _dotted(capability: Capability) -> str:
    return ".".join(map(str, capability))
