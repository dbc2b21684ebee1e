"""Describes the GPUs and the network that a plan is for."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Annotated, Literal

from jaxmp.config.schema import flag
from jaxmp.mesh import DATA, PIPELINE, TENSOR
from jaxmp.utils.ranges import POSITIVE, Positive, check_ranges

type Fit = Literal["yes", "with a larger share", "no"]

DEFAULT_SHARE = 0.75  # JAX takes this share of a GPU's memory, unless --memory-fraction sets one.
LARGEST_SHARE = 0.95  # CUDA and NCCL need the rest.
MARGIN = 0.15  # A run may take this much more memory than its plan.
_MOST_GIB, _MOST_MIB = 2000, 2**21  # A larger --device-memory was given in MiB, or in bytes.

# An H100 SXM's dense 16-bit FLOP/s, and the bytes/s one way of its NVLink and its network link.
FLOPS, _WITHIN_A_HOST, _BETWEEN_HOSTS = 989e12, 450e9, 50e9


@dataclasses.dataclass(frozen=True)
class Hardware:
    """The default hardware is hosts with eight H100 80GB each."""

    device_memory: Positive = 79.17
    """A device's memory in GiB, as CUDA reports it."""
    devices_per_host: Annotated[int, POSITIVE] = 8
    """The number of GPUs in a host. The tensor axis must lie within one host."""

    def check(self) -> None:
        check_ranges(self, label=flag)
        if (memory := self.device_memory) > _MOST_GIB:
            unit, gib = ("bytes", memory / 2**30) if memory > _MOST_MIB else ("MiB", memory / 2**10)
            raise ValueError(
                f"--device-memory is in GiB, and no device has {memory:,.0f} GiB. If that is "
                f"{unit}, give {gib:.4g}."
            )

    def check_tensor(self, tensor: int, devices: int) -> None:
        if devices > self.devices_per_host and self.devices_per_host % tensor:
            raise ValueError(
                f"The tensor axis would span hosts of {self.devices_per_host} devices. Use a size "
                "that divides that, or set --devices-per-host."
            )

    def limit(self, share: float) -> int:
        return int(self.device_memory * 2**30 * share)

    def fits(self, size: float, share: float | None = None) -> Fit:
        """Says whether `size` bytes fit if JAX takes `share`, or by default its usual one."""
        if size <= self.limit(share or DEFAULT_SHARE):
            return "yes"
        return "with a larger share" if size <= self.limit(LARGEST_SHARE) else "no"

    def link_rate(self, sizes: Mapping[str, int], axis: str) -> float:
        """Returns bytes/s. In NCCL's rings, a host's data ranks pool their network links."""
        order = [TENSOR, DATA, PIPELINE]
        span = math.prod(sizes[name] for name in order[: order.index(axis) + 1])
        if span <= self.devices_per_host:
            return _WITHIN_A_HOST
        links = self.devices_per_host // sizes[TENSOR] if axis == DATA else 1
        return min(links * _BETWEEN_HOSTS, _WITHIN_A_HOST)


H100 = Hardware()
