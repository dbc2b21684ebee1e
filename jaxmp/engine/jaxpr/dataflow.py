"""Taint analysis of a jaxpr: some inputs are marked, and a rule carries the marks to the outputs.

The walk enters calls. It treats any other equation, also a loop or a conditional, as one operation.
"""

from collections.abc import Callable, Sequence
from typing import Any

from jax import lax
from jax.extend import core
from jax.extend.core import primitives

from jaxmp.mesh import TENSOR
from jaxmp.optim.layout import as_axes
from jaxmp.policy import is_float

CALL_PRIMITIVES = (
    primitives.jit_p,
    primitives.closed_call_p,
    primitives.custom_jvp_call_p,
    primitives.custom_vjp_call_p,
    primitives.remat_p,
)
_REPLICATING = (primitives.psum_p, primitives.pmax_p, primitives.pmin_p, primitives.all_gather_p)


def depends_on(jaxpr: Any, inputs: Sequence[bool]) -> list[bool]:
    """Returns whether each output may depend on the marked inputs."""
    return _propagate(jaxpr, inputs, lambda _, marks: any(marks))


def reads_named(jaxpr: Any, name: str, inputs: Sequence[bool] = ()) -> list[bool]:
    """Returns whether each output is a differentiable function of a value with this `name`.

    Loops and conditionals often hand such a value through unread, so this enters their bodies. It
    assumes that any other equation with a body, such as a kernel, does not read the value.
    """

    def rule(equation: Any, marks: list[bool]) -> bool | list[bool]:
        primitive, bodies = equation.primitive, list(core.jaxprs_in_params(equation.params))
        if primitive in (primitives.scan_p, primitives.cond_p):
            marks = marks[1:] if primitive is primitives.cond_p else marks
            return list(map(any, zip(*(reads_named(x, name, marks) for x in bodies), strict=True)))
        if primitive is lax.optimization_barrier_p:
            return marks
        if bodies or primitive is primitives.stop_gradient_p:
            return False
        is_named = primitive is primitives.name_p and equation.params["name"] == name
        return [(is_named or any(marks)) and is_float(x.aval) for x in equation.outvars]

    return _propagate(jaxpr, inputs or [False] * len(jaxpr.invars), rule)


def differs_by_tensor_rank(jaxpr: Any, inputs: Sequence[bool]) -> list[bool]:
    """Returns whether each output differs among the tensor ranks, if the marked inputs do.

    JAX's own varying-axis types would tell, but the step runs with `check_vma=False`. A loop or a
    conditional that contains a sum or a gather over the axis is assumed to give replicated results.
    """

    def rule(equation: Any, marks: list[bool]) -> bool:
        return not _replicates(equation) and (any(marks) or _names_tensor_axis(equation))

    return _propagate(jaxpr, inputs, rule)


def _propagate(
    jaxpr: Any, inputs: Sequence[bool], rule: Callable[[Any, list[bool]], bool | list[bool]]
) -> list[bool]:
    marked = {id(x) for x, mark in zip(jaxpr.invars, inputs, strict=True) if mark}
    for equation in jaxpr.eqns:
        marks = [id(x) in marked for x in equation.invars]
        if equation.primitive in CALL_PRIMITIVES:
            [inner] = core.jaxprs_in_params(equation.params)
            marks = _propagate(inner, marks, rule)
        else:
            found = rule(equation, marks)
            marks = found if isinstance(found, list) else [found] * len(equation.outvars)
        marked |= {id(x) for x, mark in zip(equation.outvars, marks, strict=True) if mark}
    return [id(x) in marked for x in jaxpr.outvars]


def _replicates(equation: Any) -> bool:
    if equation.primitive in _REPLICATING:
        return _names_tensor_axis(equation)
    inner = core.jaxprs_in_params(equation.params)
    return any(_replicates(nested) for jaxpr in inner for nested in jaxpr.eqns)


def _names_tensor_axis(equation: Any) -> bool:
    return TENSOR in as_axes(equation.params.get("axis_name") or equation.params.get("axes"))
