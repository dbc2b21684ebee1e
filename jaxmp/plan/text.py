"""Formats plans and rankings as lines of text."""

import collections
import dataclasses
from collections.abc import Iterator, Sequence

from jaxmp.config.schema import TrainConfig
from jaxmp.mesh import DATA, PIPELINE
from jaxmp.plan.estimate import Plan, Time
from jaxmp.plan.hardware import DEFAULT_SHARE, LARGEST_SHARE, MARGIN, Hardware
from jaxmp.plan.ranking import NO_ROOM, Ranking, on_mesh
from jaxmp.plan.remedies import Remedy, Search

LARGER_SHARE = f"--memory-fraction {LARGEST_SHARE}"
_GOOD_ZERO_SAVING = 0.99
_LISTED = 4


def describe_plan(plan: Plan, config: TrainConfig, hardware: Hardware) -> Iterator[str]:
    memory, (data, tensor, pipeline) = plan.memory, plan.mesh.values()
    yield _describe_model(plan.parameters, config)
    yield (
        f"{data * tensor * pipeline} device(s): data {data}, tensor {tensor}, pipeline {pipeline}; "
        f"{f'ZeRO-{plan.zero_stage}; ' if plan.zero_stage > 1 else ''}"
        f"{plan.microbatches} microbatch(es) of {plan.micro_batch} on each"
    )
    rows = {
        "Memory per device": None,
        "  parameters": memory.parameters,
        "  gradients": memory.gradients,
        "  optimizer state": memory.optimizer,
        "  activations and workspace": memory.activations,
        "  reused by gradients": -memory.reused,
        "  total": memory.total,
        "Sent by a device per step": None,
        **{f"  {axis} axis": size for axis, size in plan.sent.items()},
    }
    for name, size in rows.items():
        yield f"\n{name}" if size is None else f"{name:28}{_size(size):>12}"
    yield f"\n{'Pipeline bubble':28}{plan.bubble:>12.1%}"
    if plan.zero_saving is not None:
        yield f"{'ZeRO saves, of the ideal':28}{plan.zero_saving:>12.1%}"
    yield ""
    yield from _describe_time(plan.time, config)
    yield ""
    yield from _describe_fit(plan, config, hardware)


def describe_ranking(ranking: Ranking, config: TrainConfig, hardware: Hardware) -> Iterator[str]:
    if plans := ranking.plans:
        yield _describe_model(plans[0].parameters, config) + "\n"
        header = [
            *plans[0].mesh,
            "ZeRO",
            "microbatches",
            "memory",
            "sent",
            "bubble",
            "step",
            "fits",
        ]
        yield from _table([header, *(_row(plan) for plan in plans)])
        yield (
            "\nPlans that fit come first, by the time of a step, which is calculated from the "
            f"{hardware.gpu.upper()}'s published rates.\n"
        )
    reasons = collections.defaultdict(list)
    for entry in ranking.left_out:
        stage = f" at ZeRO-{entry.zero_stage}" if entry.zero_stage else ""
        reasons[entry.reason].append("x".join(map(str, entry.mesh.values())) + stage)
    if reasons:
        yield "Left out (data x tensor x pipeline):"
        for reason, meshes in reasons.items():
            more = f" and {len(meshes) - _LISTED} more" if len(meshes) > _LISTED else ""
            yield f"  {', '.join(meshes[:_LISTED])}{more}: {reason}"
        yield ""
    if plans and plans[0].fits != "no":
        yield from _describe_time(plans[0].time, config)
        yield f"\nBest: {_flags(plans[0], config)}"
        yield from _describe_fit(plans[0], config, hardware)
    elif plans or NO_ROOM in reasons:
        yield "No mesh fits. Try more --devices."
        if plans:
            yield f"The mesh that takes the least memory is {_flags(plans[0], config)}."
            yield from _advice(plans[0], config, hardware)
    else:
        yield "No mesh of these devices can run these settings, for the reasons above."


def describe_remedies(remedies: Sequence[Remedy]) -> Iterator[str]:
    for remedy in remedies:
        flags = " ".join(saving.flags for saving in remedy.savings)
        effects = "; ".join(saving.effect for saving in remedy.savings)
        yield f"  {flags:<52} {_size(remedy.total):>10}  {effects}"


def _advice(plan: Plan, config: TrainConfig, hardware: Hardware) -> Iterator[str]:
    """Yields only settings with which the run has been planned again, and fits."""
    search = Search(dataclasses.replace(on_mesh(config, plan.mesh), zero_stage=plan.zero_stage))
    shares = {(present := config.memory_fraction or DEFAULT_SHARE): ""}
    if present < LARGEST_SHARE:
        shares[LARGEST_SHARE] = f"{LARGER_SHARE} and "
    for share, condition in shares.items():
        if remedies := search.remedies(hardware.limit(share)):
            yield f"It would fit with {condition}any one of these lines:"
            yield from describe_remedies(remedies)
            return
    yield (
        "No smaller micro-batch or other saving is enough on this mesh. Shard the model over "
        "more devices (--devices N ranks their meshes), or make it or its sequences smaller."
    )


def _describe_model(parameters: int, config: TrainConfig) -> str:
    lengths = " + ".join(map(str, config.model.lengths))
    return (
        f"{config.model.display_name()} of {parameters:,} parameters in {config.precision}; a step "
        f"takes {config.global_batch} sequences of {lengths}"
    )


def _describe_time(time: Time, config: TrainConfig) -> Iterator[str]:
    basis = "within 15% of the runs timed there"
    if time.basis == "calculated":
        basis = "calculated from its published rates, and not compared with a run"
    yield f"Time on the {time.gpu.upper()}, {basis}"
    rows = {"a step": _duration(time.step_seconds), "tokens/s": _rounded(time.tokens_per_second)}
    rows["MFU"] = f"{time.mfu:.0%}"
    if time.days is not None and time.gpu_days is not None:
        rows[f"{time.steps:,} step(s){' left' * (time.steps != config.steps)}"] = _duration(
            time.days * 86_400
        )
        rows |= {"tokens": f"{time.tokens:.3g}", "GPU-days": _rounded(time.gpu_days)}
    yield from (f"  {name:26}{text:>12}" for name, text in rows.items())
    if time.days is None:
        yield "For the run's time, give --steps: a plan does not count an epoch's sequences."


def _describe_fit(plan: Plan, config: TrainConfig, hardware: Hardware) -> Iterator[str]:
    given = config.memory_fraction
    most = max(given or 0, LARGEST_SHARE)
    present, largest = (_size(hardware.limit(x)) for x in (given or DEFAULT_SHARE, most))
    total, device = plan.memory.total, f"{hardware.gib:g} GiB"
    if plan.fits == "yes":
        how = f"with --memory-fraction {given}" if given else "by default"
        yield f"It fits: JAX takes {present} of a device's {device} {how}."
    elif plan.fits == "no":
        yield (
            f"It does not fit: JAX can have {largest} of a device's {device}, with "
            f"--memory-fraction {most}."
        )
        yield from _advice(plan, config, hardware)
    else:
        yield f"It fits only with {LARGER_SHARE}, which gives JAX {largest} instead of {present}."
    if hardware.fits(total * (1 + MARGIN), given) != plan.fits:
        yield f"That is close, since a run can take {MARGIN:.0%} more than its plan."
    if plan.zero_saving is not None and plan.zero_saving < _GOOD_ZERO_SAVING:
        yield (
            f"Some parameters have no dimension that divides by --mesh.data {plan.mesh[DATA]}, so "
            "ZeRO pads such a matrix, and replicates such a vector. A size that divides "
            f"--model.hidden {config.model.hidden} would save more."
        )


def _flags(plan: Plan, config: TrainConfig) -> str:
    flags = " ".join(f"--mesh.{axis} {size}" for axis, size in plan.mesh.items())
    if config.mesh.virtual_stages > 1 and plan.mesh[PIPELINE] == 1:
        flags += " --mesh.virtual-stages 1"
    if plan.zero_stage > 1:
        flags += f" --zero-stage {plan.zero_stage}"
    return flags


def _row(plan: Plan) -> list[str]:
    return [
        *map(str, plan.mesh.values()),
        "off" if plan.zero_saving is None else str(plan.zero_stage),
        f"{plan.microbatches} of {plan.micro_batch}",
        _size(plan.memory.total),
        _size(sum(plan.sent.values())),
        f"{plan.bubble:.1%}",
        _duration(plan.cost),
        plan.fits,
    ]


def _table(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)][:-1]
    for row in rows:
        yield "  ".join([*map(str.rjust, row, widths), row[-1]])


def _duration(seconds: float) -> str:
    units = {"days": 86_400, "h": 3600, "min": 60, "s": 1}
    unit, length = next(((x, n) for x, n in units.items() if seconds >= 2 * n), ("ms", 1e-3))
    return f"{_rounded(seconds / length)} {unit}"


def _rounded(x: float) -> str:
    """Shows three digits, since an estimate has no more."""
    return f"{float(f'{x:.3g}'):,.12g}"


def _size(size: int) -> str:
    unit, scale = ("GiB", 2**30) if abs(size) >= 2**30 / 10 else ("MiB", 2**20)
    return f"{size / scale:,.2f} {unit}" if size else "0"
