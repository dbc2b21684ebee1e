"""Finds the outputs of a jaxpr that are just its inputs, handed on unchanged."""

from collections.abc import Collection, Iterator
from typing import Any

from jax.extend import core
from jax.extend.core import primitives
from jax.interpreters import partial_eval

from jaxmp.engine.jaxpr.dataflow import CALL_PRIMITIVES

_MOVES = (*CALL_PRIMITIVES, primitives.scan_p, primitives.transpose_p)


def only_passes_on(jaxpr: Any, numbers: Collection[int]) -> bool:
    """Returns whether these outputs are the inputs of the same numbers, with nothing computed."""
    wanted = [n in numbers for n in range(len(jaxpr.outvars))]
    pruned, used = partial_eval.dce_jaxpr(jaxpr, wanted)
    return all(used[n] for n in numbers) and all(x.primitive in _MOVES for x in _needed(pruned))


def _needed(jaxpr: Any) -> Iterator[Any]:
    """Yields the equations that the outputs need, without those kept only for a side effect."""
    needed = set(map(id, jaxpr.outvars))
    for equation in reversed(jaxpr.eqns):
        if any(id(x) in needed for x in equation.outvars):
            needed.update(map(id, equation.invars))
            yield equation
            for inner in core.jaxprs_in_params(equation.params):
                yield from _needed(inner)
