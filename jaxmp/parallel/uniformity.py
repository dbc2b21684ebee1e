"""Finds the values of a jaxpr that are *uniform*: surely the same on all devices of a `shard_map`.

Only with a uniform index may each device slice its shard of a stack before the gather. JAX's
varying-axis types would tell, but not under `check_vma=False`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core


def uniformity(jaxpr: core.Jaxpr, inputs: Sequence[bool]) -> Callable[[Any], bool]:
    """Returns a test of whether a variable is uniform, given which of the inputs are."""
    uniform = {x for x, same in zip(jaxpr.invars, inputs, strict=True) if same}
    constants = zip(jaxpr.constvars, jaxpr.consts, strict=True)
    uniform |= {x for x, value in constants if not isinstance(value, jax.core.Tracer)}

    def is_uniform(x: Any) -> bool:
        return isinstance(x, core.Literal) or x in uniform

    for equation in jaxpr.eqns:
        if all(map(is_uniform, equation.invars)) and not _depends_on_device(equation):
            uniform.update(equation.outvars)
    return is_uniform


def uniform_in_loop(body: core.Jaxpr, inputs: list[bool], first: int, carried: int) -> list[bool]:
    """Returns which inputs are uniform in every iteration. The carry starts at input `first`."""
    while True:
        is_uniform, narrowed = uniformity(body, inputs), list(inputs)
        for number, output in enumerate(body.outvars[:carried], first):
            narrowed[number] &= is_uniform(output)
        if narrowed == inputs:
            return inputs
        inputs = narrowed


def _depends_on_device(equation: Any) -> bool:
    inner = (x for jaxpr in core.jaxprs_in_params(equation.params) for x in jaxpr.eqns)
    is_callback = "callback" in equation.params
    return "axis_name" in equation.params or is_callback or any(map(_depends_on_device, inner))
