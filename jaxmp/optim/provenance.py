"""Finds out from a chain's jaxpr whether it returns a jaxmp optimizer's updates unchanged.

The optimizer labels its updates, and the labels are followed through the few operations that keep
a value or replace it by zero, which is all that `optax.MultiSteps` and `optax.apply_if_finite` do
to it. Any other operation loses the label, so a mistake can only be on the cautious side.
"""

import enum
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jax.extend import core
from jax.extend.core import primitives

from jaxmp.optim.elementwise import only_reshards
from jaxmp.utils.trees import KeyPath


class _Known(enum.Enum):
    ZERO = enum.auto()
    ZERO_OR_ONE = enum.auto()


type _Origin = str | _Known | None
"""A value is a labelled update (a string), a known constant or mask, or unknown (None)."""


def label(update: jax.Array, path: KeyPath) -> jax.Array:
    return checkpoint_name(update, repr(path))


def unchanged_updates(jaxpr: Any, paths: Sequence[KeyPath]) -> set[KeyPath]:
    """Returns the `paths` whose update the chain passes on unchanged. Each has one output."""
    origins = _follow(jaxpr, [None] * len(jaxpr.invars))
    return {path for path, origin in zip(paths, origins, strict=True) if origin == repr(path)}


def _follow(jaxpr: Any, inputs: Sequence[_Origin]) -> list[_Origin]:
    """Returns the origins of the results of `jaxpr`, given those of its arguments."""
    origins: dict[Any, _Origin] = dict(zip(jaxpr.invars, inputs, strict=True))

    def origin(x: Any) -> _Origin:
        if isinstance(x, core.Literal):
            return None if np.any(x.val) else _Known.ZERO
        return origins.get(x)

    for equation in jaxpr.eqns:
        results = _results(equation, [origin(x) for x in equation.invars])
        origins.update(zip(equation.outvars, results, strict=False))
    return [origin(x) for x in jaxpr.outvars]


def _results(equation: Any, inputs: list[_Origin]) -> list[_Origin]:
    """Returns the origins of an equation's results, or an empty list if nothing is known."""
    primitive, params = equation.primitive, equation.params
    if primitive is primitives.name_p:
        return [params["name"]]
    if primitive is primitives.broadcast_in_dim_p or only_reshards(primitive):
        return inputs[:1]
    if primitive is primitives.convert_element_type_p and equation.invars[0].aval.dtype == np.bool_:
        return [_Known.ZERO_OR_ONE]
    if primitive is primitives.mul_p and _Known.ZERO_OR_ONE in inputs:
        return [x for x in inputs if x != _Known.ZERO_OR_ONE]
    if primitive is primitives.jit_p:
        return _follow(params["jaxpr"].jaxpr, inputs)
    if primitive is primitives.cond_p:
        branches = [_follow(branch.jaxpr, inputs[1:]) for branch in params["branches"]]
        choices = [set(results) - {_Known.ZERO} for results in zip(*branches, strict=True)]
        return [origins.pop() if len(origins) == 1 else None for origins in choices]
    return []
