"""Estimates a program's peak memory by a liveness analysis, as XLA's buffer assignment does.

The operations run in the order in which they were traced. An array is live from the operation that
writes it to the last one that reads it, and the peak is the largest sum of live bytes at any
operation. A loop or a conditional adds the peak of its body while it runs. Views and fused
values get no buffer, so they are removed first.
"""

import collections
from collections.abc import Iterable

import numpy as np
from jax import lax
from jax.extend.core import primitives

from jaxmp.plan.fusion import UNFUSED, fuse
from jaxmp.plan.ir import KERNEL, Operation, Program, Value


def peak(program: Program, *, outputs: bool = True) -> int:
    """Returns the peak in bytes, without the inputs. The outputs count only with `outputs`."""
    fusions, results = fuse(program)
    steps = _with_late_loops(fusions)
    born: dict[Value, int] = {}
    dies: dict[Value, int] = {}
    made = {x for operation in steps for x in operation.outputs}
    for time, operation in enumerate(steps):
        for x in made.intersection(operation.inputs):
            born.setdefault(x, time)
            dies[x] = time
        # A copy of an input, or an array of zeros, is not allocated until it is first read.
        if operation.primitive in UNFUSED or not made.isdisjoint(operation.inputs):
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
