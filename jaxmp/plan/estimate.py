"""Plans a run on one mesh: its memory, its traffic, its pipeline bubble and its time."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any, Literal

import jax
import numpy as np

from jaxmp.checkpoint import run_record
from jaxmp.config.schema import TrainConfig
from jaxmp.config.sections import MeshConfig
from jaxmp.data.phases import Phase, Phases
from jaxmp.engine.pipeline.schedule import IDLE, one_forward_one_backward
from jaxmp.engine.state import bytes_per_device
from jaxmp.engine.step import TrainStep
from jaxmp.mesh import AXES, DATA, PIPELINE, TENSOR
from jaxmp.metrics.flops import ModelFlops
from jaxmp.parallel.reducer import ReduceSpec
from jaxmp.plan import abstract_run, ir, memory, traffic
from jaxmp.plan.hardware import H100, Fit, Hardware
from jaxmp.utils import trees

_SECONDS_A_DAY = 86_400
_SHORTEST_TIMED_STEP = 0.004  # A shorter one waits for the host, which the plan does not count.


@dataclasses.dataclass(frozen=True)
class Memory:
    """Counts the bytes on one device. Pipeline ranks run one program, so all need the same.

    `parameters` includes a frozen base. `activations` has every array that lasts less than a step,
    such as the weights that ZeRO-3 gathers.
    `reused` is what gradients take over from activations no longer needed; `total` subtracts it.
    """

    parameters: int
    gradients: int
    optimizer: int
    activations: int
    reused: int
    total: int


@dataclasses.dataclass(frozen=True)
class Time:
    """Estimates a step of the full batch, and the steps that are left, without any saving.

    `basis` says whether such estimates have been compared with timed runs. The run's own figures
    are None if its length depends on the data, which a plan does not read.
    """

    gpu: str
    basis: Literal["checked against runs", "calculated"]
    step_seconds: float
    tokens_per_second: float
    mfu: float
    steps: int | None
    tokens: int | None
    days: float | None
    gpu_days: float | None


@dataclasses.dataclass(frozen=True)
class Plan:
    """Estimates one mesh at one ZeRO stage. Its fields are the keys of `jaxmp plan --json`.

    `zero_saving` is the optimizer state that ZeRO saves as a fraction of the ideal, or None without
    ZeRO. `sent` has the bytes that the busiest device sends over each axis per step. `cost`, by
    which plans are ranked, is `time.step_seconds`.
    """

    mesh: dict[str, int]
    zero_stage: int
    parameters: int
    microbatches: int
    micro_batch: int
    memory: Memory
    zero_saving: float | None
    fits: Fit
    sent: dict[str, int]
    bubble: float
    cost: float
    time: Time


def estimate(config: TrainConfig, hardware: Hardware = H100, document: int | None = None) -> Plan:
    """`document` is the length of packed documents. By default one fills a sequence."""
    config.check()
    hardware.check()
    if config.policy.matmul == "fp8" and hardware.rates.fp8_flops is None:
        raise ValueError(
            f"The {hardware.gpu.upper()} has no FP8. Use --precision bf16-O2, or another --gpu."
        )
    mesh = abstract_run.mesh_of(config)
    hardware.check_tensor(mesh.shape[TENSOR], mesh.size)
    data, ranks = mesh.shape[DATA], mesh.shape[PIPELINE]
    microbatches = config.microbatches(data)
    step = abstract_run.abstract_step(config)
    traced = ir.read(abstract_run.trace(config, step))
    needed = _memory(config, step, traced)
    is_sharded = config.optimizer.zero and data > 1
    flops = ModelFlops(abstract_run.model_of(config))
    cost = traffic.cost(traced, mesh.shape, hardware, flops.attended_share(document))
    step_flops = config.global_batch * flops.per_sample(abstract_run.sample_of(config, document))
    return Plan(
        mesh={axis: mesh.shape[axis] for axis in AXES},
        zero_stage=config.zero_stage,
        parameters=sum(x.size for x in jax.tree.leaves(abstract_run.model_of(config))),
        microbatches=microbatches,
        micro_batch=config.global_batch // (data * microbatches),
        memory=needed,
        zero_saving=_zero_saving(config, step, data) if is_sharded else None,
        fits=hardware.fits(needed.total, config.memory_fraction),
        sent=dict(zip(AXES, map(round, cost.sent.max(0)), strict=True)),
        bubble=bubble(ranks, config.mesh.virtual_stages, microbatches),
        cost=float(cost.seconds),
        time=_time(config, float(cost.seconds), step_flops, mesh.size, hardware),
    )


def _time(
    config: TrainConfig, seconds: float, flops: float, devices: int, hardware: Hardware
) -> Time:
    """A smaller batch of the ramp is taken to have the full one's tokens a second."""
    per_sample = sum(config.model.lengths)
    rate = config.global_batch * per_sample / seconds
    is_timed = hardware.gpu == "h100" and devices == 1 and seconds >= _SHORTEST_TIMED_STEP
    basis: Any = "checked against runs" if is_timed else "calculated"
    is_fp32 = config.policy.compute_dtype == np.float32
    peak = devices * (hardware.rates.fp32_flops if is_fp32 else hardware.rates.flops)
    of_a_step = hardware.gpu, basis, seconds, rate, flops / seconds / peak
    if config.epochs is not None:
        return Time(*of_a_step, None, None, None, None)
    ramp = Phases([Phase(0, config.global_batch, config.ramp_batches, config.ramp_steps)])
    stored = run_record.resumed(config.out, config.branch_from)
    done = min(stored.last_step if stored else 0, config.steps)
    tokens = (ramp.samples(config.steps) - ramp.samples(done)) * per_sample
    days = tokens / rate / _SECONDS_A_DAY
    return Time(*of_a_step, config.steps - done, tokens, days, days * devices)


def memory_of(config: TrainConfig, step: TrainStep | None = None) -> Memory:
    """Returns only the memory of `estimate`. Pass the abstract `step` if it is already built."""
    step = step or abstract_run.abstract_step(config)
    return _memory(config, step, ir.read(abstract_run.trace(config, step)))


def unsharded_bytes(config: TrainConfig) -> tuple[int, int, int]:
    """Returns the bytes of the parameters, gradient accumulators and optimizer on one device."""
    alone = dataclasses.replace(config, mesh=MeshConfig(data=1), micro_batch=None)
    step = abstract_run.abstract_step(alone)
    state = step.abstract_state()
    parameters = bytes_per_device((state.params, state.frozen))
    return parameters, _gradient_bytes(alone, step)[0], bytes_per_device(state.optimizer)


def bubble(ranks: int, chunks: int, microbatches: int) -> float:
    """Returns the fraction of the schedule's passes in which a rank waits for another."""
    if ranks == 1:
        return 0.0
    schedule = one_forward_one_backward(ranks, chunks, microbatches)
    idle = np.concatenate([schedule.forward.stage, schedule.backward.stage]) == IDLE
    return float(idle[~idle.all(1)].mean())


def _zero_saving(config: TrainConfig, step: TrainStep, data: int) -> float:
    wholes, shards, _ = zip(*_sizes(config, step), strict=True)
    return (1 - sum(shards) / sum(wholes)) / (1 - 1 / data)


def _memory(config: TrainConfig, step: TrainStep, traced: ir.Program) -> Memory:
    # The optimizer updates in place, so the peak lies in the forward and backward passes.
    [passes] = next(x.bodies for x in traced.operations if x.primitive is ir.SHARD_MAP)
    state, peak = step.abstract_state(), memory.peak(passes)
    accumulators, reduced, zero_shards = _gradient_bytes(config, step)
    if config.mesh.pipeline > 1:  # A pipeline's last loop also carries ZeRO's shards.
        gradients, activations = accumulators + zero_shards, peak - accumulators - zero_shards
    elif config.microbatches(abstract_run.mesh_of(config).shape[DATA]) > 1:
        gradients, activations = accumulators, peak - accumulators
    else:
        gradients, activations = reduced, memory.peak(passes, outputs=False)
    parameters = bytes_per_device((state.params, state.frozen))
    optimizer = bytes_per_device((state.step, state.optimizer))
    reused, total = gradients + activations - peak, parameters + optimizer + peak
    return Memory(parameters, gradients, optimizer, activations, reused, total)


def _gradient_bytes(config: TrainConfig, step: TrainStep) -> tuple[int, int, int]:
    """Returns the bytes of the accumulators, the reduced gradients, and ZeRO-1's shards of them."""
    accumulators = reduced = zero_shards = 0
    for whole, shard, (storage, dtype, layout) in _sizes(config, step):
        itemsize = 4 if isinstance(storage, str) else storage.itemsize
        accumulators += (whole if config.zero_stage == 1 else shard) * itemsize
        reduced += shard * dtype.itemsize
        zero_shards += shard * dtype.itemsize if layout.zero_axes and config.zero_stage == 1 else 0
    return accumulators, reduced, zero_shards


def _sizes(config: TrainConfig, step: TrainStep) -> Iterator[tuple[int, int, ReduceSpec]]:
    """Yields the elements of each parameter that a device computes with, and of its ZeRO shard."""
    for path, x in trees.by_path(step.abstract_state().params).items():
        shape, spec = x.sharding.shard_shape(x.shape), step.reduce_specs[path]
        if config.zero_stage == 3:
            shape = spec.layout.gathered_shape(shape)
        yield math.prod(shape), math.prod(spec.layout.shard_shape(shape)), spec
