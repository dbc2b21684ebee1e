"""Program slicing: runs only the equations of a jaxpr that some of its outputs depend on.

A model's constructor creates all its parameters at once, which may not fit on a device. Traced to a
jaxpr, it can be run for one block's parameters at a time, and gives the same values.

Each random key is derived from the one before, so every slice would repeat the whole chain of keys.
The equations with tiny results are therefore run once, up front, and slices start from those.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import partial_eval

_SMALL_SIZE = 8
"""This many elements hold a counter, or a handful of random keys."""


class ProgramSlicer:
    """Slices a closed jaxpr without arguments. A slice's cost does not grow with the program."""

    def __init__(self, program: Any) -> None:
        self._jaxpr = program.jaxpr
        small, self._rest = _small_and_other(self._jaxpr)
        known = [*self._jaxpr.constvars, *(x for equation in small for x in equation.outvars)]
        values = jax.core.eval_jaxpr(self._jaxpr.replace(eqns=small, outvars=known), program.consts)
        self._known = dict(zip(known, values, strict=True))
        self._producers = {x: n for n, equation in enumerate(self._rest) for x in equation.outvars}
        self._effectful = [n for n, equation in enumerate(self._rest) if equation.effects]

    def run(self, indices: Sequence[int]) -> list[Any]:
        """Returns these outputs. They may be donated, because a closed-over array is copied."""
        jaxpr = self._slice([self._jaxpr.outvars[i] for i in indices])
        pruned, used = partial_eval.dce_jaxpr(jaxpr, [True] * len(indices))  # It also enters calls.
        inputs = [self._known[x] for x in itertools.compress(jaxpr.invars, used)]
        # Outside jit, identical layers share their small compiled programs.
        arrays, borrowed = jax.core.eval_jaxpr(pruned, (), *inputs), set(map(id, inputs))
        return [x.copy() if id(x) in borrowed else x for x in arrays]

    def _slice(self, outputs: list[Any]) -> core.Jaxpr:
        needed, inputs = set(self._effectful), []
        waiting = [*outputs, *(x for n in needed for x in self._rest[n].invars)]
        while waiting:
            x = waiting.pop()
            if isinstance(x, core.Literal):
                continue
            if x in self._known:
                inputs.append(x)
            elif (producer := self._producers[x]) not in needed:
                needed.add(producer)
                waiting += self._rest[producer].invars
        return self._jaxpr.replace(
            constvars=[],
            invars=list(dict.fromkeys(inputs)),
            outvars=outputs,
            eqns=[self._rest[n] for n in sorted(needed)],
        )


def _small_and_other(jaxpr: Any) -> tuple[list[core.JaxprEqn], list[core.JaxprEqn]]:
    """Separates the equations that neither need nor give a large result from the others."""
    known, small, other = set(jaxpr.constvars), [], []
    for equation in jaxpr.eqns:
        is_ready = all(isinstance(x, core.Literal) or x in known for x in equation.invars)
        is_small = all(x.aval.size <= _SMALL_SIZE for x in equation.outvars)
        if is_ready and not equation.effects and is_small:
            small.append(equation)
            known.update(equation.outvars)
        else:
            other.append(equation)
    return small, other
