"""Counts the bytes that a program sends over each mesh axis, and its time at data-sheet rates.

Collectives are counted as rings: over n ranks, a device sends (n - 1) / n of the array in an
all-gather or a reduce-scatter, and twice that in an all-reduce. The time is that of the traffic
and the matmuls, with no overlap.

In a pipeline, a conditional chooses each rank's pass at each tick from a constant schedule table.
The walk follows that table to the conditional, so that each rank is charged for its own passes.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from jax import lax

from jaxmp.mesh import AXES, DATA, PIPELINE, TENSOR
from jaxmp.optim.layout import as_axes
from jaxmp.plan.hardware import FLOPS, Hardware
from jaxmp.plan.ir import REDUCE_SCATTER, Operation, Program, Value

_ALL_REDUCES = {lax.psum_p, lax.pmax_p, lax.pmin_p}
COLLECTIVES = {*_ALL_REDUCES, lax.all_gather_p, REDUCE_SCATTER, lax.all_to_all_p, lax.ppermute_p}


class Cost(NamedTuple):
    """`sent` has the bytes that a device sends, in the shape (pipeline ranks, len(AXES))."""

    sent: np.ndarray
    seconds: float


def cost(program: Program, sizes: Mapping[str, int], hardware: Hardware) -> Cost:
    links = [hardware.link_rate(sizes, axis) for axis in AXES]
    cache: dict[int, Cost] = {}

    def walk(program: Program, input_tables: list[np.ndarray | None]) -> Cost:
        tables = dict(zip(program.inputs, input_tables, strict=False))
        sent, seconds = np.zeros((sizes[PIPELINE], len(AXES))), 0.0
        for operation in program.operations:
            primitive = operation.primitive
            operand_tables = [tables.get(x, _table(x)) for x in operation.inputs]
            if primitive in COLLECTIVES:
                sent += (added := _sent(operation, sizes))
                seconds += (added.max(0) / links).sum()
            elif "axis_name" in operation.params and primitive is not lax.axis_index_p:
                raise NotImplementedError(f"The plan cannot count JAX's {primitive.name!r}.")
            elif primitive is lax.dot_general_p:
                seconds += _flops(operation) / FLOPS
            elif primitive is lax.cond_p:
                mean = _mean_tick(
                    [cached_walk(body) for body in operation.bodies], operand_tables[0]
                )
                sent, seconds = sent + mean.sent, seconds + mean.seconds
            elif operation.bodies:
                body, trips = operation.bodies[0], operation.params.get("length", 1)
                inner = (
                    walk(body, operand_tables)
                    if any(x is not None for x in operand_tables)
                    else cached_walk(body)
                )
                sent, seconds = sent + trips * inner.sent, seconds + trips * inner.seconds
            elif (
                operand_tables and operand_tables[0] is not None
            ):  # A slice of a table stands for that table.
                tables |= dict.fromkeys(operation.outputs, operand_tables[0])
            elif primitive is lax.clamp_p:  # `lax.switch` clamps its index.
                tables[operation.outputs[0]] = operand_tables[1]
        return Cost(sent, seconds)

    def cached_walk(program: Program) -> Cost:
        if id(program) not in cache:
            cache[id(program)] = walk(program, [])
        return cache[id(program)]

    return cached_walk(program)


def _table(x: Value) -> np.ndarray | None:
    """Returns the branch of each (tick, rank) if `x` is a pipeline's schedule table, or None."""
    return None if x.constant is None or len(x.shape) != 3 else np.asarray(x.constant)[0]


def _mean_tick(branches: list[Cost], table: np.ndarray | None) -> Cost:
    """Returns a conditional's mean cost per tick, in which all ranks wait for the slowest."""
    sent, seconds = map(np.array, zip(*branches, strict=True))
    if table is None:  # The branch is unknown, so the most expensive one counts.
        return Cost(sent.max(0), seconds.max())
    return Cost(sent[table, np.arange(table.shape[1])].mean(0), seconds[table].max(1).mean())


def _sent(operation: Operation, sizes: Mapping[str, int]) -> np.ndarray:
    """Returns `Cost.sent` for one collective. One over several axes takes them in turn."""
    primitive, params = operation.primitive, operation.params
    arrays = operation.outputs if primitive is lax.all_gather_p else operation.inputs
    size: float = sum(x.bytes for x in arrays)
    sent = np.zeros((sizes[PIPELINE], len(AXES)))
    if primitive is lax.ppermute_p:
        sent[[source for source, _ in params["perm"]], AXES.index(PIPELINE)] = size
        return sent
    rounds = 2 if primitive in _ALL_REDUCES else 1
    axes = as_axes(params.get("axis_name") or params.get("axes"))
    for axis in (axis for axis in (TENSOR, DATA, PIPELINE) if axis in axes):
        sent[:, AXES.index(axis)] = rounds * size * (1 - 1 / sizes[axis])
        size /= sizes[axis]
    return sent


def _flops(operation: Operation) -> int:
    (contracted, _), _ = operation.params["dimension_numbers"]
    depth = math.prod(operation.inputs[0].shape[dim] for dim in contracted)
    return 2 * depth * math.prod(operation.outputs[0].shape)
