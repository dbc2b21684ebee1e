"""Estimates a program's peak memory by a liveness analysis, as XLA's buffer assignment does.

The operations run in the order in which they were traced. An array is live from the operation that
writes it to the last one that reads it, and the peak is the largest sum of live bytes at any
operation. A loop or a conditional adds the peak of its body while it runs.

Many values never get a buffer, so they are removed first. A view such as a reshape, or an update in
place, aliases its operand. An elementwise result is fused into its readers, which then keep its
operands live instead.
"""

import collections
from collections.abc import Iterable

import numpy as np
from jax import lax
from jax.extend.core import primitives

from jaxmp.plan.ir import BARRIER, KERNEL, PVARY, SHARD_MAP, Operation, Program, Value
from jaxmp.plan.traffic import COLLECTIVES

_VIEWS = {lax.reshape_p, lax.squeeze_p, lax.stop_gradient_p, lax.copy_p, primitives.name_p, PVARY}
_IN_PLACE = {lax.dynamic_update_slice_p, lax.scatter_p, lax.scatter_add_p}
_CONTROL_FLOW = {lax.scan_p, lax.while_p, lax.cond_p, SHARD_MAP}
_UNFUSED = {lax.dot_general_p, lax.sort_p, KERNEL, *_CONTROL_FLOW, *COLLECTIVES}
"""These read their operands from memory. Any other operation can compute them in its fusion."""


def peak(program: Program, *, outputs: bool = True) -> int:
    """Returns the peak in bytes, without the inputs. The outputs count only with `outputs`."""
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
        # A copy of an input, or an array of zeros, is not allocated until it is first read.
        if operation.primitive in _UNFUSED or not made.isdisjoint(operation.inputs):
            born |= dict.fromkeys(operation.outputs, time)
    dies |= dict.fromkeys(results, len(steps))

    # `allocated` lasts until it is freed, while `transient` applies during one operation.
    allocated, transient = np.zeros((2, len(steps) + 2), np.int64)
    counted = {x for x in born if outputs or x not in results}
    for x in counted:
        allocated[born[x]] += x.bytes
        allocated[dies.get(x, born[x]) + 1] -= x.bytes
    from_matmuls = {step.outputs[0] for step in steps if step.primitive is lax.dot_general_p}
    for time, operation in enumerate(steps):
        # cuBLAS returns its result in a tuple, whose buffers XLA does not hand on to a fusion.
        reusable = counted.intersection(operation.inputs)
        if operation.primitive not in (KERNEL, lax.add_p, primitives.add_jaxvals_p):
            reusable -= from_matmuls
        # Except in a matmul, a result can reuse the buffer of a dying operand of the same size.
        if operation.primitive is not lax.dot_general_p:
            freed = _sizes(x for x in reusable if dies[x] == time)
            taken = _sizes(x for x in operation.outputs if x in counted and born[x] == time)
            transient[time] -= sum((freed & taken).elements())
        if operation.bodies and operation.primitive is not KERNEL:
            transient[time] += max(peak(body, outputs=False) for body in operation.bodies)
    return int((allocated.cumsum() + transient).max())


def _without_views(program: Program) -> tuple[list[Operation], dict[Value, Value]]:
    """Returns the operations with each alias replaced by its root array, and the aliases' roots."""
    roots: dict[Value, Value] = {}
    operations = []
    for operation in program.operations:
        inputs = [roots.get(x, x) for x in operation.inputs]
        if operation.primitive in (*_VIEWS, *_IN_PLACE, BARRIER):
            roots[operation.outputs[0]] = inputs[0]
            operation = operation._replace(outputs=[])
        if operation.primitive not in _VIEWS:  # A barrier stays, because it ends a fusion.
            operations.append(operation._replace(inputs=inputs))
    return operations, roots


def _fused(operations: list[Operation], results: set[Value]) -> list[Operation]:
    """Returns the operations that write to memory, each with the arrays in memory that it reads.

    Like XLA, this computes an elementwise result within each of its readers, if that moves
    fewer bytes than storing it.
    """
    readers = collections.Counter(x for operation in operations for x in set(operation.inputs))
    stored = set(results)
    for operation in operations:
        if operation.primitive in _UNFUSED or operation.primitive is BARRIER:
            stored.update(operation.inputs)
        elif operation.primitive in _IN_PLACE:
            stored.add(operation.inputs[0])
    sources: dict[Value, set[Value]] = {}
    steps = []
    for operation in operations:
        reads = set().union(*(sources.get(x, (x,)) for x in operation.inputs))
        is_reduction = operation.primitive.name.startswith("reduce_")  # JAX has a dozen of these.
        fuses = not (is_reduction or operation.primitive in _UNFUSED)
        size = sum(x.bytes for x in reads)
        kept = []
        for x in operation.outputs:
            # Fused, each reader reads the sources. Stored, x is written once and read by each.
            is_cheaper = readers[x] * size <= size + x.bytes + readers[x] * x.bytes
            if fuses and x not in stored and is_cheaper:
                sources[x] = reads
            else:
                kept.append(x)
        if kept or not operation.outputs:
            steps.append(operation._replace(inputs=list(reads), outputs=kept))
    return steps


def _with_late_loops(steps: list[Operation]) -> list[Operation]:
    """Delays each loop until its results are needed, as XLA may. More is then live during it."""
    ordered: list[Operation] = []
    waiting: list[Operation] = []
    for step in steps:
        if any(not set(loop.outputs).isdisjoint(step.inputs) for loop in waiting):
            ordered, waiting = ordered + waiting, []
        (waiting if step.primitive is lax.scan_p else ordered).append(step)
    return ordered + waiting


def _sizes(values: Iterable[Value]) -> collections.Counter[int]:
    return collections.Counter(x.bytes for x in values)
