"""Taint analysis of a jaxpr: some inputs are marked, and a rule carries the marks to the outputs.

The walk enters calls. It treats any other equation, also a loop or a conditional, as one operation.
"""

from collections.abc import Callable, Sequence
from typing import Any

from jax.extend import core
from jax.extend.core import primitives

from jaxmp.mesh import TENSOR
from jaxmp.optim.layout import as_axes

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
    """Returns whether each output is surely computed from a value with this `checkpoint_name`.

    A loop often hands such a value through unread, so this follows it into the loop's body.
    """

    def rule(equation: Any, marks: list[bool]) -> bool | list[bool]:
        if equation.primitive is primitives.scan_p:
            return reads_named(equation.params["jaxpr"], name, marks)
        if len(equation.outvars) > 1 or any(core.jaxprs_in_params(equation.params)):
            return False
        return any(marks) or (
            equation.primitive is primitives.name_p and equation.params["name"] == name
        )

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
