"""Finds which of a program's values XLA would write to memory, and what each writer reads.

A view such as a reshape, or an update in place, aliases its operand. An elementwise result is fused
into its readers, which then read its operands instead.
"""

import collections

from jax import lax
from jax.extend.core import primitives

from jaxmp.plan.ir import BARRIER, COLLECTIVES, KERNEL, PVARY, SHARD_MAP, Operation, Program, Value

VIEWS = {lax.reshape_p, lax.squeeze_p, lax.stop_gradient_p, lax.copy_p, primitives.name_p, PVARY}
IN_PLACE = {lax.dynamic_update_slice_p, lax.scatter_p, lax.scatter_add_p}
_CONTROL_FLOW = {lax.scan_p, lax.while_p, lax.cond_p, SHARD_MAP}
UNFUSED = {lax.dot_general_p, lax.sort_p, KERNEL, *_CONTROL_FLOW, *COLLECTIVES}
"""These read their operands from memory. Any other operation can compute them in its fusion."""


def fuse(program: Program) -> tuple[list[Operation], set[Value]]:
    """Returns the operations that write to memory, and the arrays that hold the results."""
    operations, roots = _without_views(program)
    results = {roots.get(x, x) for x in program.outputs}
    return _fused(operations, results), results


def _without_views(program: Program) -> tuple[list[Operation], dict[Value, Value]]:
    """Returns the operations with each alias replaced by its root array, and the aliases' roots."""
    roots: dict[Value, Value] = {}
    operations = []
    for operation in program.operations:
        inputs = [roots.get(x, x) for x in operation.inputs]
        if operation.primitive in (*VIEWS, *IN_PLACE, BARRIER):
            roots[operation.outputs[0]] = inputs[0]
            operation = operation._replace(outputs=[])
        if operation.primitive not in VIEWS:  # A barrier stays, because it ends a fusion.
            operations.append(operation._replace(inputs=inputs))
    return operations, roots


def _fused(operations: list[Operation], results: set[Value]) -> list[Operation]:
    """Returns the fusions, each with the arrays in memory that it reads.

    Like XLA, this computes an elementwise result within each of its readers, if that moves
    fewer bytes than storing it.
    """
    readers = collections.Counter(x for operation in operations for x in set(operation.inputs))
    stored = set(results)
    for operation in operations:
        if operation.primitive in UNFUSED or operation.primitive is BARRIER:
            stored.update(operation.inputs)
        elif operation.primitive in IN_PLACE:
            stored.add(operation.inputs[0])
    sources: dict[Value, set[Value]] = {}
    steps = []
    for operation in operations:
        reads = set().union(*(sources.get(x, (x,)) for x in operation.inputs))
        is_reduction = operation.primitive.name.startswith("reduce_")  # JAX has a dozen of these.
        fuses = not (is_reduction or operation.primitive in UNFUSED)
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
