"""The plan of a run on one mesh."""

import dataclasses
import math
from typing import NamedTuple

import jax
import numpy as np

from jaxmp.config.schema import MeshConfig, TrainConfig
from jaxmp.engine.pipeline.schedule import IDLE, one_forward_one_backward
from jaxmp.engine.state import bytes_per_device
from jaxmp.engine.step import TrainStep
from jaxmp.mesh import AXES, DATA, PIPELINE, TENSOR
from jaxmp.optim.layout import as_axes
from jaxmp.plan import abstract_run, ir, memory, traffic
from jaxmp.plan.hardware import H100, Hardware, Verdict
from jaxmp.utils import trees
from jaxmp.utils.trees import PyTree


@dataclasses.dataclass(frozen=True)
class Memory:
    """Bytes on a device. All pipeline ranks run one program, and so hold as much as the fullest."""

    parameters: int
    """A frozen base included."""
    gradients: int
    optimizer: int
    activations: int
    """And all else that lasts less than a step."""
    reused: int
    """What gradients take over from activations that are no longer needed."""

    @property
    def total(self) -> int:
        return self.parameters + self.gradients + self.optimizer + self.activations - self.reused


@dataclasses.dataclass(frozen=True)
class Plan:
    mesh: dict[str, int]
    parameters: int
    microbatches: int
    micro_batch: int
    memory: Memory
    zero_saving: float | None
    """What ZeRO saves, as a share of what an even division of the optimizer's state would."""
    fits: Verdict
    sent: dict[str, int]
    """The bytes that the busiest device sends over each axis in a step."""
    bubble: float
    cost: float
    """A step's seconds at the data sheet's rates. It orders meshes, and predicts no time."""


def estimate(config: TrainConfig, hardware: Hardware = H100) -> Plan:
    config.check()
    hardware.check()
    mesh = abstract_run.mesh_of(config)
    hardware.check_tensor(mesh.shape[TENSOR], mesh.size)
    data, ranks = mesh.shape[DATA], mesh.shape[PIPELINE]
    microbatches = config.microbatches(data)
    step = abstract_run.abstract_step(config)
    traced = ir.read(abstract_run.trace(config, step))
    held = _memory(step, traced, microbatches, ranks)
    is_sharded = config.optimizer.zero and data > 1
    cost = traffic.cost(traced, mesh.shape, hardware)
    return Plan(
        mesh={axis: mesh.shape[axis] for axis in AXES},
        parameters=sum(x.size for x in jax.tree.leaves(abstract_run.model_of(config))),
        microbatches=microbatches,
        micro_batch=config.global_batch // (data * microbatches),
        memory=held,
        zero_saving=_zero_saving(step.abstract_state().optimizer, data) if is_sharded else None,
        fits=hardware.fits(held.total),
        sent=dict(zip(AXES, map(round, cost.sent.max(0)), strict=True)),
        bubble=bubble(ranks, config.mesh.virtual_stages, microbatches),
        cost=float(cost.seconds),
    )


def memory_of(config: TrainConfig, step: TrainStep) -> Memory:
    """Returns only the memory of `estimate`, for the step that `outline.abstract_step` gave."""
    traced = ir.read(abstract_run.trace(config, step))
    microbatches = config.microbatches(abstract_run.mesh_of(config).shape[DATA])
    return _memory(step, traced, microbatches, config.mesh.pipeline)


class Sizes(NamedTuple):
    """Bytes on one device that holds the whole model."""

    parameters: int
    gradient_totals: int
    optimizer: int


def whole_sizes(config: TrainConfig) -> Sizes:
    alone = dataclasses.replace(config, mesh=MeshConfig(data=1), micro_batch=None)
    step = abstract_run.abstract_step(alone)
    state = step.abstract_state()
    parameters = bytes_per_device((state.params, state.frozen))
    return Sizes(parameters, _gradient_bytes(step)[0], bytes_per_device(state.optimizer))


def bubble(ranks: int, chunks: int, microbatches: int) -> float:
    """The share of the schedule's passes in which a rank waits for another."""
    if ranks == 1:
        return 0.0
    schedule = one_forward_one_backward(ranks, chunks, microbatches)
    idle = np.concatenate([schedule.forward.stage, schedule.backward.stage]) == IDLE
    return float(idle[~idle.all(1)].mean())


def _zero_saving(optimizer: PyTree, data: int) -> float:
    leaves = jax.tree.leaves(optimizer)
    shards = [x for x in leaves if any(DATA in as_axes(entry) for entry in x.sharding.spec)]
    saved = bytes_per_device(shards) * (data - 1)
    return saved / ((bytes_per_device(leaves) + saved) * (1 - 1 / data))


def _memory(step: TrainStep, traced: ir.Program, microbatches: int, ranks: int) -> Memory:
    """The optimizer steps in place, so the peak lies within the passes."""
    state = step.abstract_state()
    [passes] = next(x.bodies for x in traced.operations if x.name == "shard_map")
    peak, (totals, results, shards) = memory.peak(passes), _gradient_bytes(step)
    if microbatches > 1 or ranks > 1:  # A pipeline's last loop carries ZeRO's shards too.
        gradients = totals + shards * (ranks > 1)
        activations = peak - gradients
    else:
        gradients, activations = results, memory.peak(passes, outputs=False)
    return Memory(
        parameters=bytes_per_device((state.params, state.frozen)),
        gradients=gradients,
        optimizer=bytes_per_device((state.step, state.optimizer)),
        activations=activations,
        reused=gradients + activations - peak,
    )


def _gradient_bytes(step: TrainStep) -> tuple[int, int, int]:
    """Of the running totals, of the reduced gradients, and of ZeRO's shards among those."""
    totals = results = shards = 0
    for path, x in trees.by_path(step.abstract_state().params).items():
        size = math.prod(x.sharding.shard_shape(x.shape))
        storage, dtype, layout = step.reduce_specs[path]
        totals += size * (4 if isinstance(storage, str) else storage.itemsize)
        results += (reduced := size // layout.num_shards * dtype.itemsize)
        shards += reduced * bool(layout.zero_axes)
    return totals, results, shards
