"""A jaxpr as XLA first sees it: calls inlined, equal operations merged, and dead ones dropped."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.extend import core

from jaxmp_kernels.backend import STAND_IN

KERNEL, BARRIER = "kernel", "optimization_barrier"
CALLS = ("jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "remat", "remat2")


@dataclasses.dataclass(eq=False, slots=True)
class Value:
    shape: tuple[int, ...]
    bytes: int
    constant: np.ndarray | None = None


class Operation(NamedTuple):
    name: str
    inputs: list[Value]
    outputs: list[Value]
    params: dict[str, Any]
    bodies: Sequence["Program"] = ()
    """Of a loop, a conditional, a `shard_map` or a kernel."""


class Program(NamedTuple):
    inputs: list[Value]
    operations: list[Operation]
    outputs: list[Value]


def read(jaxpr: Any) -> Program:
    return _Reader({}).program(jaxpr)


class _Reader:
    def __init__(self, known: dict[int, Program]) -> None:
        self._known = known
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
        values.update(zip(jaxpr.constvars, map(_value, jaxpr.constvars), strict=True))
        for variable, constant in zip(jaxpr.constvars, getattr(jaxpr, "consts", ()), strict=False):
            values[variable].constant = constant

        def find(x: Any) -> Value:
            return self._literal(x) if isinstance(x, core.Literal) else values[x]

        for equation in jaxpr.eqns:
            outputs = self._equation(equation, list(map(find, equation.invars)))
            values.update(zip(equation.outvars, outputs, strict=True))
        return list(map(find, jaxpr.outvars))

    def _equation(self, equation: Any, inputs: list[Value]) -> list[Value]:
        # Under `check_vma=True` a collective has a twin, which differs only in its result's type.
        name, params = equation.primitive.name.removesuffix("_invariant"), equation.params
        if name == "jit" and params["name"] == STAND_IN:
            name = KERNEL
        if name == BARRIER or params.get("differentiated"):  # What is recomputed is not merged.
            inputs = list(map(self._behind_a_barrier, inputs))
        if name == BARRIER:
            return inputs
        inner = [x for x in _flat(params.values()) if hasattr(x, "eqns")]
        if name in CALLS:
            return self._inline(inner[0], inputs)
        key = name, *inputs, *params.values()
        if key not in self._results:
            self._results[key] = outputs = list(map(_value, equation.outvars))
            bodies = list(map(self._body, inner))
            self._operations.append(Operation(name, inputs, outputs, params, bodies))
        return self._results[key]

    def _body(self, jaxpr: Any) -> Program:
        if id(jaxpr) not in self._known:
            self._known[id(jaxpr)] = _Reader(self._known).program(jaxpr)
        return self._known[id(jaxpr)]

    def _behind_a_barrier(self, x: Value) -> Value:
        self._operations.append(Operation(BARRIER, [x], [new := Value(x.shape, x.bytes)], {}))
        return new

    def _literal(self, x: Any) -> Value:
        array = np.asarray(x.val)
        key = array.dtype, array.shape, array.tobytes()
        return self._results.setdefault(key, [Value(array.shape, array.nbytes, array)])[0]


def _value(variable: Any) -> Value:
    kind = variable.aval
    return Value(kind.shape, kind.size * kind.dtype.itemsize)


def _flat(params: Any) -> list[Any]:
    return [x for param in params for x in (param if isinstance(param, tuple) else (param,))]
