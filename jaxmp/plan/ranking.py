"""Plans every mesh of a number of devices at each ZeRO stage, and ranks the plans."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, get_args

from jaxmp.config.schema import TrainConfig
from jaxmp.config.sections import MeshConfig
from jaxmp.config.size_limits import MOST_DEVICES
from jaxmp.mesh import DATA, PIPELINE, TENSOR
from jaxmp.plan.estimate import Plan, estimate, unsharded_bytes
from jaxmp.plan.hardware import LARGEST_SHARE, Fit, Hardware
from jaxmp.utils.nearest import all_divisors
from jaxmp.utils.ranges import Range

NO_ROOM = "Parameters, gradients and optimizer state alone do not fit."


@dataclasses.dataclass(frozen=True)
class LeftOut:
    """Says why a mesh was not planned at one `zero_stage`, or with None at any."""

    mesh: dict[str, int]
    reason: str
    zero_stage: int | None = None


@dataclasses.dataclass(frozen=True)
class Ranking:
    plans: list[Plan]
    left_out: list[LeftOut]


def rank(
    config: TrainConfig,
    devices: int,
    hardware: Hardware,
    given: Mapping[str, int],
    zero_stages: Sequence[int],
    track: Callable[[list[TrainConfig]], Iterable[TrainConfig]],
    document: int | None = None,
) -> Ranking:
    """Returns the plans that fit, by cost, and then the others, by memory.

    The axes in `given` keep their size. `track` wraps the slow loop, to show its progress.
    `document` is as in `estimate`.
    """
    Range(at_least=1, at_most=MOST_DEVICES).check("devices", devices, "--devices")
    hardware.check()
    dataclasses.replace(config, mesh=MeshConfig()).check()
    meshes = [mesh for mesh in _meshes(devices) if given.items() <= mesh.items()]
    if not meshes:
        sizes = " and ".join(f"--mesh.{axis} {size}" for axis, size in given.items())
        raise ValueError(f"No mesh of --devices {devices} has {sizes}. Change or drop one of them.")
    unsharded, possible, left_out = unsharded_bytes(config), [], []
    for mesh in meshes:
        candidate = on_mesh(config, mesh)
        try:
            hardware.check_tensor(mesh[TENSOR], devices)
            if mesh[PIPELINE] > config.model.blocks and not config.mesh.stage_layers:
                raise ValueError("The pipeline has more ranks than the model has layers.")
            candidate.check()
        except ValueError as error:
            left_out.append(LeftOut(mesh, str(error)))
            continue
        # On one data rank, all stages are the same program.
        stages = zero_stages if mesh[DATA] > 1 else zero_stages[:1]
        staged = [dataclasses.replace(candidate, zero_stage=stage) for stage in stages]
        # A lower bound that exceeds the limit saves the slow trace.
        limit = hardware.limit(max(config.memory_fraction or 0, LARGEST_SHARE))
        if have_room := [x for x in staged if _least_bytes(x, mesh, unsharded) <= limit]:
            possible += have_room
            left_out += [LeftOut(mesh, NO_ROOM, x.zero_stage) for x in staged if x not in have_room]
        else:
            left_out.append(LeftOut(mesh, NO_ROOM))
    plans = [estimate(candidate, hardware, document) for candidate in track(possible)]
    return Ranking(sorted(plans, key=_order), left_out)


def on_mesh(config: TrainConfig, mesh: Mapping[str, int]) -> TrainConfig:
    chunks = config.mesh.virtual_stages if mesh[PIPELINE] > 1 else 1
    sizes: dict[str, Any] = {**mesh, "virtual_stages": chunks}
    return dataclasses.replace(config, mesh=dataclasses.replace(config.mesh, **sizes))


def _meshes(devices: int) -> Iterator[dict[str, int]]:
    for tensor in all_divisors(devices):
        for pipeline in all_divisors(devices // tensor):
            yield {DATA: devices // (tensor * pipeline), TENSOR: tensor, PIPELINE: pipeline}


def _least_bytes(config: TrainConfig, mesh: Mapping[str, int], unsharded: tuple[int, ...]) -> float:
    """Returns a lower bound on a device's memory: no activations, and everything sharded evenly."""
    parameters, accumulators, optimizer = unsharded
    least = optimizer / (mesh[DATA] if config.optimizer.zero else 1)
    least += parameters / (mesh[DATA] if config.zero_stage == 3 else 1)
    if mesh[PIPELINE] > 1 or config.microbatches(mesh[DATA]) > 1:
        least += accumulators / (mesh[DATA] if config.zero_stage > 1 else 1)
    return least / (mesh[TENSOR] * mesh[PIPELINE])


def _order(plan: Plan) -> tuple[int, float]:
    fit = get_args(Fit.__value__).index(plan.fits)
    return fit, plan.memory.total if plan.fits == "no" else plan.cost
