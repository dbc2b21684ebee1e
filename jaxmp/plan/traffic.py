"""What a program sends over each axis, and how long it would take at a data sheet's rates."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from jaxmp.mesh import AXES, DATA, PIPELINE, TENSOR
from jaxmp.optim.layout import as_axes
from jaxmp.plan.hardware import FLOPS, Hardware
from jaxmp.plan.ir import Operation, Program, Value

COLLECTIVES = {"psum", "pmax", "pmin", "all_gather", "reduce_scatter", "all_to_all", "ppermute"}


class Cost(NamedTuple):
    sent: np.ndarray
    """The bytes that a device sends, as (pipeline ranks, AXES)."""
    seconds: float
    """With nothing overlapped, and each half of a tick as long as its slowest rank."""


def cost(program: Program, sizes: Mapping[str, int], hardware: Hardware) -> Cost:
    links = [hardware.link_rate(sizes, axis) for axis in AXES]
    known: dict[int, Cost] = {}

    def walk(program: Program, given: list[np.ndarray | None]) -> Cost:
        tables = dict(zip(program.inputs, given, strict=False))
        sent, seconds = np.zeros((sizes[PIPELINE], len(AXES))), 0.0
        for operation in program.operations:
            found = [tables.get(x, _table(x)) for x in operation.inputs]
            if operation.name in COLLECTIVES:
                sent += (own := _sent(operation, sizes))
                seconds += (own.max(0) / links).sum()
            elif "axis_name" in operation.params and operation.name != "axis_index":
                raise NotImplementedError(f"The plan cannot count JAX's {operation.name!r}.")
            elif operation.name == "dot_general":
                seconds += _flops(operation) / FLOPS
            elif operation.name == "cond":
                mean = _mean_tick([plain(body) for body in operation.bodies], found[0])
                sent, seconds = sent + mean.sent, seconds + mean.seconds
            elif operation.bodies:
                body, trips = operation.bodies[0], operation.params.get("length", 1)
                inner = walk(body, found) if any(x is not None for x in found) else plain(body)
                sent, seconds = sent + trips * inner.sent, seconds + trips * inner.seconds
            elif found and found[0] is not None:
                tables |= dict.fromkeys(operation.outputs, found[0])
            elif operation.name == "clamp":
                tables[operation.outputs[0]] = found[1]
        return Cost(sent, seconds)

    def plain(program: Program) -> Cost:
        if id(program) not in known:
            known[id(program)] = walk(program, [])
        return known[id(program)]

    return plain(program)


def _table(x: Value) -> np.ndarray | None:
    """The branch of each (tick, rank), if `x` is a table of the pipeline runner's tasks."""
    return None if x.constant is None or len(x.shape) != 3 else np.asarray(x.constant)[0]


def _mean_tick(branches: list[Cost], table: np.ndarray | None) -> Cost:
    """If no table chooses the branch, the dearest counts."""
    sent, seconds = map(np.array, zip(*branches, strict=True))
    if table is None:
        return Cost(sent.max(0), seconds.max())
    return Cost(sent[table, np.arange(table.shape[1])].mean(0), seconds[table].max(1).mean())


def _sent(operation: Operation, sizes: Mapping[str, int]) -> np.ndarray:
    """As a ring sends it. A collective over several axes takes them in turn."""
    name, params = operation.name, operation.params
    arrays = operation.outputs if name == "all_gather" else operation.inputs
    whole: float = sum(x.bytes for x in arrays)
    sent = np.zeros((sizes[PIPELINE], len(AXES)))
    if name == "ppermute":
        sent[[source for source, _ in params["perm"]], AXES.index(PIPELINE)] = whole
        return sent
    rounds = 2 if name in ("psum", "pmax", "pmin") else 1
    axes = as_axes(params.get("axis_name") or params.get("axes"))
    for axis in (axis for axis in (TENSOR, DATA, PIPELINE) if axis in axes):
        sent[:, AXES.index(axis)] = rounds * whole * (1 - 1 / sizes[axis])
        whole /= sizes[axis]
    return sent


def _flops(operation: Operation) -> int:
    (summed, _), _ = operation.params["dimension_numbers"]
    terms = math.prod(operation.inputs[0].shape[dim] for dim in summed)
    return 2 * terms * math.prod(operation.outputs[0].shape)
