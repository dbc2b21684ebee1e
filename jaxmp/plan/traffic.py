"""Counts the bytes that a program sends over each mesh axis, and adds up its time.

Collectives are counted as rings: over n ranks, a device sends (n - 1) / n of the array in an
all-gather or a reduce-scatter, and twice that in an all-reduce. The time is that of the traffic
and of `device_time`, with no overlap.

In a pipeline, a conditional chooses each rank's pass at each tick from a constant schedule table.
The walk follows that table to the conditional, so that each rank is charged for its own passes.
"""

import functools
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from jax import lax

from jaxmp.mesh import AXES, DATA, PIPELINE, TENSOR
from jaxmp.optim.layout import as_axes
from jaxmp.plan import device_time
from jaxmp.plan.hardware import Hardware
from jaxmp.plan.ir import ALL_REDUCES, COLLECTIVES, KERNEL, Operation, Program, Value


class Cost(NamedTuple):
    """`sent` has the bytes that a device sends, in the shape (pipeline ranks, len(AXES))."""

    sent: np.ndarray
    seconds: float


def cost(
    program: Program, sizes: Mapping[str, int], hardware: Hardware, attended: float = 1
) -> Cost:
    """`attended` is as in `device_time.seconds`."""
    links = [hardware.link_rate(sizes, axis) for axis in AXES]

    own_seconds = functools.cache(lambda x: device_time.seconds(x, hardware.rates, attended))

    @functools.cache
    def walk(program: Program, *input_tables: Value | None) -> Cost:
        table_of = dict(zip(program.inputs, input_tables, strict=False))
        sent, seconds = np.zeros((sizes[PIPELINE], len(AXES))), own_seconds(program)
        for operation in program.operations:
            primitive = operation.primitive
            tables = [x if _is_schedule_table(x) else table_of.get(x) for x in operation.inputs]
            if primitive in COLLECTIVES:
                sent += (added := _sent(operation, sizes))
                seconds += (added.max(0) / links).sum()
            elif "axis_name" in operation.params and primitive is not lax.axis_index_p:
                raise NotImplementedError(f"The plan cannot count JAX's {primitive.name!r}.")
            elif primitive is KERNEL:
                continue
            elif primitive is lax.cond_p:
                mean = _mean_tick([walk(body) for body in operation.bodies], tables[0])
                sent, seconds = sent + mean.sent, seconds + mean.seconds
            elif operation.bodies:
                body, trips = walk(operation.bodies[0], *tables), operation.params.get("length", 1)
                sent, seconds = sent + trips * body.sent, seconds + trips * body.seconds
            elif tables and tables[0] is not None:  # A slice of a table stands for that table.
                table_of |= dict.fromkeys(operation.outputs, tables[0])
            elif primitive is lax.clamp_p:  # `lax.switch` clamps its index.
                table_of[operation.outputs[0]] = tables[1]
        return Cost(sent, seconds)

    total = walk(program)
    walk.cache_clear()  # `walk` refers to itself, so its cache would outlive this call.
    return total


def _is_schedule_table(x: Value) -> bool:
    return x.constant is not None and len(x.shape) == 3


def _mean_tick(branches: list[Cost], table: Value | None) -> Cost:
    """Returns a conditional's mean cost per tick, in which all ranks wait for the slowest."""
    sent, seconds = map(np.array, zip(*branches, strict=True))
    if table is None:  # The branch is unknown, so the most expensive one counts.
        return Cost(sent.max(0), seconds.max())
    branch = np.asarray(table.constant)[0]  # Its shape is (ticks, pipeline ranks).
    return Cost(sent[branch, np.arange(branch.shape[1])].mean(0), seconds[branch].max(1).mean())


def _sent(operation: Operation, sizes: Mapping[str, int]) -> np.ndarray:
    """Returns `Cost.sent` for one collective. One over several axes takes them in turn."""
    primitive, params = operation.primitive, operation.params
    arrays = operation.outputs if primitive is lax.all_gather_p else operation.inputs
    size: float = sum(x.bytes for x in arrays)
    sent = np.zeros((sizes[PIPELINE], len(AXES)))
    if primitive is lax.ppermute_p:
        sent[[source for source, _ in params["perm"]], AXES.index(PIPELINE)] = size
        return sent
    rounds = 2 if primitive in ALL_REDUCES else 1
    axes = as_axes(params.get("axis_name") or params.get("axes"))
    for axis in (axis for axis in (TENSOR, DATA, PIPELINE) if axis in axes):
        sent[:, AXES.index(axis)] = rounds * size * (1 - 1 / sizes[axis])
        size /= sizes[axis]
    return sent
