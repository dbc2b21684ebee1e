"""The most memory that a program holds at once, if it runs in the order in which it was traced."""

import collections
from collections.abc import Iterable

import numpy as np

from jaxmp.plan.ir import BARRIER, KERNEL, Operation, Program, Value
from jaxmp.plan.traffic import COLLECTIVES

_VIEWS = {"reshape", "squeeze", "name", "stop_gradient", "copy", "pvary", BARRIER}
_UPDATES = {"dynamic_update_slice", "scatter", "scatter-add"}
"""They write into their first operand."""
_LAUNCHES = {"dot_general", "sort", "scan", "while", "cond", "shard_map", KERNEL, *COLLECTIVES}
"""They read their operands from memory, where any other operation can compute its own."""


def peak(program: Program, *, outputs: bool = True) -> int:
    """In bytes, without the inputs; and without the `outputs`, for which a loop has room."""
    operations, roots = _without_views(program)
    results = {roots.get(x, x) for x in program.outputs}
    steps = _with_late_loops(_fused(operations, results))
    born: dict[Value, int] = {}
    dies: dict[Value, int] = {}
    made = {x for operation in steps for x in operation.outputs}
    for time, operation in enumerate(steps):
        for x in made.intersection(operation.inputs):
            born.setdefault(x, time)
            dies[x] = time
        # A copy of an input, or an array of zeros, is made when it is first read.
        if operation.name in _LAUNCHES or not made.isdisjoint(operation.inputs):
            born |= dict.fromkeys(operation.outputs, time)
    dies |= dict.fromkeys(results, len(steps))

    changes = np.zeros((2, len(steps) + 2), np.int64)
    counted = {x for x in born if outputs or x not in results}
    for x in counted:
        changes[0, born[x]] += x.bytes
        changes[0, dies.get(x, born[x]) + 1] -= x.bytes
    for time, operation in enumerate(steps):
        if operation.name != "dot_general":  # A result can take the place of an operand that dies.
            freed = _sizes(x for x in counted.intersection(operation.inputs) if dies[x] == time)
            taken = _sizes(x for x in operation.outputs if x in counted and born[x] == time)
            changes[1, time] -= sum((freed & taken).elements())
        if operation.bodies and operation.name != KERNEL:
            changes[1, time] += max(peak(body, outputs=False) for body in operation.bodies)
    return int((changes[0].cumsum() + changes[1]).max())


def _without_views(program: Program) -> tuple[list[Operation], dict[Value, Value]]:
    """Each view gives way to its root. A barrier remains as a reader, since it ends a fusion."""
    roots: dict[Value, Value] = {}
    operations = []
    for operation in program.operations:
        inputs = [roots.get(x, x) for x in operation.inputs]
        if operation.name in _VIEWS or operation.name in _UPDATES:
            roots[operation.outputs[0]] = inputs[0]
            operation = operation._replace(outputs=[])
        if operation.name == BARRIER or operation.name not in _VIEWS:
            operations.append(operation._replace(inputs=inputs))
    return operations, roots


def _fused(operations: list[Operation], results: set[Value]) -> list[Operation]:
    """The operations that write to memory, each with the arrays in memory that it reads.

    Like XLA, this computes an elementwise result within each of its readers, if that moves
    fewer bytes than storing it.
    """
    readers = collections.Counter(x for operation in operations for x in set(operation.inputs))
    stored = set(results)
    for operation in operations:
        if operation.name in _LAUNCHES or operation.name == BARRIER:
            stored.update(operation.inputs)
        elif operation.name in _UPDATES:
            stored.add(operation.inputs[0])
    sources: dict[Value, set[Value]] = {}
    steps = []
    for operation in operations:
        reads = set().union(*(sources.get(x, (x,)) for x in operation.inputs))
        fuses = not (operation.name in _LAUNCHES or operation.name.startswith("reduce_"))
        size = sum(x.bytes for x in reads)
        kept = []
        for x in operation.outputs:
            if fuses and x not in stored and _is_cheaper_fused(size, x.bytes, readers[x]):
                sources[x] = reads
            else:
                kept.append(x)
        if kept or not operation.outputs:
            steps.append(operation._replace(inputs=list(reads), outputs=kept))
    return steps


def _with_late_loops(steps: list[Operation]) -> list[Operation]:
    """XLA may run what does not need a loop's results first, and hold it during the loop."""
    ordered: list[Operation] = []
    waiting: list[Operation] = []
    for step in steps:
        if any(not set(loop.outputs).isdisjoint(step.inputs) for loop in waiting):
            ordered, waiting = ordered + waiting, []
        (waiting if step.name == "scan" else ordered).append(step)
    return ordered + waiting


def _is_cheaper_fused(sources: int, result: int, readers: int) -> bool:
    return readers * sources <= sources + result + readers * result


def _sizes(values: Iterable[Value]) -> collections.Counter[int]:
    return collections.Counter(x.bytes for x in values)
