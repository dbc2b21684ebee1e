"""Describes the GPUs and the network that a plan is for."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Annotated, Literal, NamedTuple

from jaxmp.config.schema import flag
from jaxmp.mesh import DATA, PIPELINE, TENSOR
from jaxmp.utils.ranges import POSITIVE, Positive, check_ranges

type Fit = Literal["yes", "with a larger share", "no"]

DEFAULT_SHARE = 0.75  # JAX takes this share of a GPU's memory, unless --memory-fraction sets one.
LARGEST_SHARE = 0.95  # CUDA and NCCL need the rest.
MARGIN = 0.15  # A run may take this much more memory than its plan.
_MOST_GIB, _MOST_MIB = 2000, 2**21  # A larger --device-memory was given in MiB, or in bytes.


class GPU(NamedTuple):
    """Holds the published rates of an SXM GPU in a DGX host, and its GiB as CUDA reports them.

    FLOP/s are dense, and `flops` is for 16 bits. `bandwidth` is the memory's bytes/s, and the links
    have those of one direction. `network` is one GPU's link between hosts.
    """

    memory: float
    flops: float
    fp8_flops: float | None
    fp32_flops: float
    bandwidth: float
    nvlink: float
    network: float


GPUS = {
    "a100": GPU(79.15, 312e12, None, 19.5e12, 2039e9, 300e9, 25e9),
    "h100": GPU(79.17, 989e12, 1979e12, 67e12, 3350e9, 450e9, 50e9),
    "h200": GPU(139.8, 989e12, 1979e12, 67e12, 4800e9, 450e9, 50e9),
    "b200": GPU(178.3, 2250e12, 4500e12, 75e12, 7700e9, 900e9, 50e9),
}


@dataclasses.dataclass(frozen=True)
class Hardware:
    """The default hardware is hosts with eight H100 80GB each."""

    device_memory: Positive | None = None
    """A device's memory in GiB, as CUDA reports it. By default that of --gpu."""
    devices_per_host: Annotated[int, POSITIVE] = 8
    """The number of GPUs in a host. The tensor axis must lie within one host."""
    gpu: Literal["a100", "h100", "h200", "b200"] = "h100"
    """The GPU whose memory and published rates the plan takes. The A100 is the one of 80 GB."""

    @property
    def rates(self) -> GPU:
        return GPUS[self.gpu]

    @property
    def gib(self) -> float:
        return self.device_memory or self.rates.memory

    def check(self) -> None:
        check_ranges(self, label=flag)
        if (memory := self.gib) > _MOST_GIB:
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
        return int(self.gib * 2**30 * share)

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
            return self.rates.nvlink
        links = self.devices_per_host // sizes[TENSOR] if axis == DATA else 1
        return min(links * self.rates.network, self.rates.nvlink)


H100 = Hardware()
