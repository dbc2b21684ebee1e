"""Defines the sections of a run's settings for the mesh, the cluster and the optimizer.

The docstring under a field is its flag's help text, and the `Range` in its type is its valid range.
"""

import dataclasses
import sys
from typing import Annotated, Literal

from jaxmp.config.size_limits import MOST_DEVICES
from jaxmp.models.config import Depth
from jaxmp.utils import ranges
from jaxmp.utils.ranges import Count, Index, Positive, Range, Rate, SettingError

Dtype = Literal["fp32", "bf16", "fp16"]
NonNegative = Annotated[float, ranges.NON_NEGATIVE]
_Int32 = Annotated[int, Range(limit=ranges.INT32_MAX)]
Devices = Annotated[int, Range(at_least=1, limit=MOST_DEVICES)]
# These never reach a device, and people give a huge number to mean "never" or "all".
HostCount = Annotated[int, Range(at_least=1, limit=sys.maxsize)]


@dataclasses.dataclass(frozen=True)
class MeshConfig:
    """How the devices are arranged for data, tensor and pipeline parallelism."""

    data: Devices | None = None
    """Data-parallel size. By default, the number of devices divided by the other two sizes."""
    tensor: Devices = 1
    """Tensor-parallel size. A tensor-parallel group must lie within one host."""
    pipeline: Devices = 1
    """Pipeline-parallel size."""
    virtual_stages: Depth = 1
    """Stages per pipeline rank (interleaved schedule). More shrink the bubble, but send more."""
    stage_layers: tuple[_Int32, ...] = ()
    """Number of layers in each stage. By default an even split, with the fewest in the last."""
    split_rank: _Int32 | None = None
    """The stage at which an encoder-decoder's decoder starts. By default set by layer counts."""
    sequence_parallel: bool = False
    """Also shard norms, dropout and the residual stream, along the sequence, over tensor ranks."""


@dataclasses.dataclass(frozen=True)
class ClusterConfig:
    """Multi-process runs. Slurm, Open MPI and Kubernetes Indexed Jobs need none of these flags."""

    coordinator: str | None = None
    """HOST:PORT of process 0. By default JAX_COORDINATOR_ADDRESS."""
    num_processes: Count | None = None
    """Number of processes in the run."""
    process_id: Index | None = None
    """Rank of this process, counted from 0."""
    local_devices: tuple[Index, ...] = ()
    """This process's GPUs. By default all, or under srun and mpirun its share of the host's."""
    join_timeout: Count = 300
    """Seconds to wait for all processes to start."""
    peer_timeout: Count = 60
    """Seconds after which a silent process counts as dead, and the others exit."""
    stall_timeout: Count = 1800
    """All processes exit if no step ends for this many seconds, compiling and saving included."""

    def check(self) -> None:
        if self.coordinator:
            check_address("--coordinator", self.coordinator)
        if self.num_processes is not None and (self.process_id or 0) >= self.num_processes:
            raise ValueError(
                f"--process-id {self.process_id} is too high for --num-processes "
                f"{self.num_processes}. Count from 0 to {self.num_processes - 1}."
            )


def check_address(label: str, address: str) -> None:
    """Checks the coordinator's address. `label` is the flag or the variable that gave it."""
    host, _, port = address.rpartition(":")
    if not (host and port.isdecimal() and 0 < int(port) < 2**16):
        message = f"{label} must be HOST:PORT, such as node1:29500, not {address!r}."
        raise SettingError(message, "cluster.coordinator")


@dataclasses.dataclass(frozen=True)
class OptimizerConfig:
    """The optimizer, and its learning-rate schedule, which starts with a linear warm-up."""

    name: Literal["adamw", "muon"] = "adamw"
    """muon takes the blocks' matrices, in steps of AdamW's size, and leaves the rest to AdamW."""
    schedule: Literal["cosine", "linear", "constant", "wsd"] = "cosine"
    """What follows the warm-up. wsd (warmup-stable-decay) holds the peak, then falls linearly."""
    learning_rate: Annotated[float, Range(at_least=0, at_most=1000)] = 6e-4
    """Peak learning rate, reached at the end of the warm-up."""
    warmup_steps: Index | None = None
    """Length of the warm-up. By default a tenth of the schedule, and at most 2000."""
    stable_steps: Index | None = None
    """The step after which wsd decays. By default the last fifth does, or what is left of it."""
    decay_steps: HostCount | None = None
    """The step at which the decay ends. By default --steps."""
    final_ratio: Annotated[float, Range(at_least=0, at_most=1)] = 0.1
    """Final learning rate, as a fraction of the peak."""
    momentum: Rate = 0.95
    """Muon's beta, the decay rate of its Nesterov momentum."""
    b1: Rate = 0.9
    """Adam's beta1, the decay rate of the first moment."""
    b2: Rate = 0.95
    """Adam's beta2, the decay rate of the second moment."""
    eps: NonNegative = 1e-8
    """Adam's epsilon, which is added to the update's denominator."""
    weight_decay: NonNegative = 0.1
    """Decoupled weight decay. It applies to matrices, not to biases and norms."""
    clip_norm: Positive | None = 1.0
    """Clip the gradients to this global norm. None turns clipping off."""
    master: Literal["auto", "remainder", "full", "none"] = "auto"
    """fp32 master weights, as a copy or a remainder (the low 16 bits). auto picks by the dtype."""
    mu_dtype: Literal[Dtype, "int8"] = "fp32"
    """Storage format of the first moment. fp16 and int8 keep one scale per 32 elements."""
    nu_dtype: Literal[Dtype, "int8"] = "fp32"
    """Storage format of the second moment. fp16 and int8 keep one scale per 32 elements."""
    zero: bool = True
    """Shard the optimizer state over the data-parallel ranks (ZeRO-1, distributed optimizer)."""
    loss_scale: Literal["auto", "dynamic", "none"] | Positive = "auto"
    """Loss scaling. auto is dynamic if anything uses fp16, and a number is a static scale."""
    implementation: Literal["auto", "pallas", "xla"] = "auto"
    """Implementation of the Adam update. auto is the fused Pallas kernel wherever it can run."""

    def check(self) -> None:
        if self.name != "muon" and self.momentum != OptimizerConfig.momentum:
            raise SettingError(
                "--optimizer.momentum needs --optimizer.name muon. Adam's is --optimizer.b1.",
                "optimizer.momentum",
            )
        if self.schedule != "wsd" and self.stable_steps is not None:
            raise SettingError(
                "--optimizer.stable-steps needs --optimizer.schedule wsd. Add that, or drop it.",
                "optimizer.stable_steps",
            )
