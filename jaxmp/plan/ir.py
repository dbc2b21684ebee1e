"""Simplifies a jaxpr into the program that XLA would start from.

Counting a jaxpr's own equations would overstate a step's memory and traffic. So, like XLA's first
passes, this inlines calls, merges common subexpressions and drops dead code. As in XLA, nothing is
merged across an optimization barrier, or with the recomputation of a `jax.checkpoint`.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import lax
from jax.extend import core
from jax.extend.core import primitives

from jaxmp.engine.jaxpr.dataflow import CALL_PRIMITIVES
from jaxmp_kernels.backend import STAND_IN

BARRIER = lax.optimization_barrier_p
KERNEL = core.Primitive("kernel")
"""A fused kernel is one operation, whose intermediate values take no device memory."""

# JAX does not export these primitives, so they are recognized by name and replaced. Under
# `check_vma=True`, a collective has an "invariant" twin that differs only in its result's type.
SHARD_MAP, REDUCE_SCATTER, PVARY = map(core.Primitive, ("shard_map", "reduce_scatter", "pvary"))
_UNEXPORTED = {x.name: x for x in (SHARD_MAP, REDUCE_SCATTER, PVARY)} | {
    "psum_invariant": lax.psum_p,
    "all_gather_invariant": lax.all_gather_p,
}
ALL_REDUCES = {lax.psum_p, lax.pmax_p, lax.pmin_p}
COLLECTIVES = {*ALL_REDUCES, lax.all_gather_p, REDUCE_SCATTER, lax.all_to_all_p, lax.ppermute_p}


@dataclasses.dataclass(eq=False, slots=True)
class Value:
    shape: tuple[int, ...]
    bytes: int
    constant: np.ndarray | None = None


class Operation(NamedTuple):
    primitive: core.Primitive
    inputs: list[Value]
    outputs: list[Value]
    params: dict[str, Any]
    bodies: Sequence["Program"] = ()  # A loop, conditional, `shard_map` or kernel has these.


@dataclasses.dataclass(eq=False)
class Program:
    inputs: list[Value]
    operations: list[Operation]
    outputs: list[Value]


def read(jaxpr: Any) -> Program:
    return _Reader({}).program(jaxpr)


class _Reader:
    def __init__(self, bodies: dict[int, Program]) -> None:
        self._bodies = bodies  # All readers share it, so a repeated body is read only once.
        self._operations: list[Operation] = []
        self._results: dict[Any, list[Value]] = {}

    def program(self, jaxpr: Any) -> Program:
        inputs = list(map(_value, jaxpr.invars))
        outputs = self._inline(jaxpr, inputs)
        needed, kept = set(outputs), []
        for operation in reversed(self._operations):
            if not needed.isdisjoint(operation.outputs):
                needed.update(operation.inputs)
                kept.append(operation)
        return Program(inputs, kept[::-1], outputs)

    def _inline(self, jaxpr: Any, inputs: Sequence[Value]) -> list[Value]:
        values = dict(zip(jaxpr.invars, inputs, strict=True))
        values |= {variable: _value(variable) for variable in jaxpr.constvars}
        for variable, constant in zip(jaxpr.constvars, getattr(jaxpr, "consts", ()), strict=False):
            values[variable].constant = constant

        def find(x: Any) -> Value:
            return self._literal(x) if isinstance(x, core.Literal) else values[x]

        for equation in jaxpr.eqns:
            outputs = self._equation(equation, list(map(find, equation.invars)))
            values.update(zip(equation.outvars, outputs, strict=True))
        return list(map(find, jaxpr.outvars))

    def _equation(self, equation: Any, inputs: list[Value]) -> list[Value]:
        primitive = _UNEXPORTED.get(equation.primitive.name, equation.primitive)
        params = equation.params
        if primitive is primitives.jit_p and params["name"] == STAND_IN:
            primitive = KERNEL
        if primitive is BARRIER or params.get("differentiated"):  # The latter is a recomputation.
            inputs = list(map(self._behind_a_barrier, inputs))
        if primitive is BARRIER:
            return inputs
        inner = list(core.jaxprs_in_params(params))
        if primitive in CALL_PRIMITIVES:
            return self._inline(inner[0], inputs)
        if platforms := params.get("branches_platforms"):  # Only a GPU's branch is compiled.
            chosen = next(n for n, names in enumerate(platforms) if not names or "cuda" in names)
            return self._inline(inner[chosen], inputs[1:])
        key = primitive, *inputs, *params.values()
        if key not in self._results:
            self._results[key] = outputs = list(map(_value, equation.outvars))
            bodies = list(map(self._body, inner))
            self._operations.append(Operation(primitive, inputs, outputs, params, bodies))
        return self._results[key]

    def _body(self, jaxpr: Any) -> Program:
        if id(jaxpr) not in self._bodies:
            self._bodies[id(jaxpr)] = _Reader(self._bodies).program(jaxpr)
        return self._bodies[id(jaxpr)]

    def _behind_a_barrier(self, x: Value) -> Value:
        self._operations.append(Operation(BARRIER, [x], [new := Value(x.shape, x.bytes)], {}))
        return new

    def _literal(self, x: Any) -> Value:
        array = np.asarray(x.val)
        key = array.dtype, array.shape, array.tobytes()
        return self._results.setdefault(key, [Value(array.shape, array.nbytes, array)])[0]


def _value(variable: Any) -> Value:
    aval = variable.aval
    return Value(aval.shape, aval.size * aval.dtype.itemsize)
