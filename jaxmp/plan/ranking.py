"""The meshes of a number of devices, from the best to the worst."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any, get_args

from jaxmp.config.schema import MeshConfig, TrainConfig
from jaxmp.config.size_limits import MOST_DEVICES
from jaxmp.mesh import DATA, PIPELINE, TENSOR
from jaxmp.plan.estimate import Plan, Sizes, estimate, whole_sizes
from jaxmp.plan.hardware import H100, LARGEST_SHARE, Hardware, Verdict
from jaxmp.utils.nearest import all_divisors

NO_ROOM = "Parameters, gradients and optimizer state alone do not fit."


@dataclasses.dataclass(frozen=True)
class LeftOut:
    mesh: dict[str, int]
    reason: str


@dataclasses.dataclass(frozen=True)
class Ranking:
    plans: list[Plan]
    """By verdict. Within one by cost, or by memory if they do not fit."""
    left_out: list[LeftOut]


def rank(
    config: TrainConfig,
    devices: int,
    hardware: Hardware = H100,
    given: Mapping[str, int] = {},
    track: Callable[[list[TrainConfig]], Iterable[TrainConfig]] = iter,
) -> Ranking:
    """Axes in `given` keep their size. `track` wraps the slow part, to show its progress."""
    if not 1 <= devices <= MOST_DEVICES:
        raise ValueError(f"--devices must be from 1 to {MOST_DEVICES:,}, not {devices}.")
    hardware.check()
    dataclasses.replace(config, mesh=MeshConfig()).check()
    meshes = [mesh for mesh in _meshes(devices) if given.items() <= mesh.items()]
    if not meshes:
        sizes = " and ".join(f"--mesh.{axis} {size}" for axis, size in given.items())
        raise ValueError(f"No mesh of --devices {devices} has {sizes}. Change or drop one of them.")
    whole, possible, left_out = whole_sizes(config), [], []
    for mesh in meshes:
        candidate = on_mesh(config, mesh)
        try:
            hardware.check_tensor(mesh[TENSOR], devices)
            if mesh[PIPELINE] > config.model.blocks and not config.mesh.stage_layers:
                raise ValueError("The pipeline has more ranks than the model has layers.")
            candidate.check()
            _check_room(candidate, mesh, whole, hardware)
            possible.append(candidate)
        except ValueError as error:
            left_out.append(LeftOut(mesh, str(error)))
    plans = [estimate(candidate, hardware) for candidate in track(possible)]
    return Ranking(sorted(plans, key=_order), left_out)


def on_mesh(config: TrainConfig, mesh: Mapping[str, int]) -> TrainConfig:
    chunks = config.mesh.virtual_stages if mesh[PIPELINE] > 1 else 1
    sizes: dict[str, Any] = {**mesh, "virtual_stages": chunks}
    return dataclasses.replace(config, mesh=dataclasses.replace(config.mesh, **sizes))


def _meshes(devices: int) -> list[dict[str, int]]:
    sizes = all_divisors(devices)
    return [
        {DATA: devices // (tensor * pipeline), TENSOR: tensor, PIPELINE: pipeline}
        for tensor in sizes
        for pipeline in sizes
        if devices % (tensor * pipeline) == 0
    ]


def _check_room(
    config: TrainConfig, mesh: Mapping[str, int], whole: Sizes, hardware: Hardware
) -> None:
    """Spares the trace of a mesh that is too small even if everything divides evenly."""
    sums = mesh[PIPELINE] > 1 or config.microbatches(mesh[DATA]) > 1
    copies = mesh[DATA] if config.optimizer.zero else 1
    least = whole.parameters + whole.gradient_totals * sums + whole.optimizer / copies
    if least / (mesh[TENSOR] * mesh[PIPELINE]) > hardware.limit(LARGEST_SHARE):
        raise ValueError(NO_ROOM)


def _order(plan: Plan) -> tuple[int, float]:
    verdicts = get_args(Verdict.__value__)
    return verdicts.index(plan.fits), plan.memory.total if plan.fits == "no" else plan.cost
