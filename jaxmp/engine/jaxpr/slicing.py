"""Runs only those operations of a traced function that some of its outputs need."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import partial_eval

_FEW = 8
"""Elements: enough for a counter, or a handful of random keys."""


class PartialProgram:
    """`program` takes no arguments. A part costs what it holds, however long the whole is."""

    def __init__(self, program: Any) -> None:
        self._jaxpr = program.jaxpr
        # Each random key comes from the last, so every part would otherwise start from the first.
        small, self._rest = _small_and_other(self._jaxpr)
        known = [*self._jaxpr.constvars, *(x for equation in small for x in equation.outvars)]
        values = jax.core.eval_jaxpr(self._jaxpr.replace(eqns=small, outvars=known), program.consts)
        self._known = dict(zip(known, values, strict=True))
        self._producers = {x: n for n, equation in enumerate(self._rest) for x in equation.outvars}
        self._effectful = [n for n, equation in enumerate(self._rest) if equation.effects]

    def outputs(self, numbers: Sequence[int]) -> list[Any]:
        """Arrays that the caller may consume: none is one that the function closed over."""
        whole = self._needed_for([self._jaxpr.outvars[n] for n in numbers])
        part, used = partial_eval.dce_jaxpr(whole, [True] * len(numbers))  # Also within calls.
        given = [self._known[x] for x in itertools.compress(whole.invars, used)]
        # Not under jit: layers that are alike then share their small compiled programs.
        arrays, borrowed = jax.core.eval_jaxpr(part, (), *given), set(map(id, given))
        return [x.copy() if id(x) in borrowed else x for x in arrays]

    def _needed_for(self, outputs: list[Any]) -> core.Jaxpr:
        numbers, inputs = set(self._effectful), []
        waiting = [*outputs, *(x for n in numbers for x in self._rest[n].invars)]
        while waiting:
            x = waiting.pop()
            if isinstance(x, core.Literal):
                continue
            if x in self._known:
                inputs.append(x)
            elif (number := self._producers[x]) not in numbers:
                numbers.add(number)
                waiting += self._rest[number].invars
        return self._jaxpr.replace(
            constvars=[],
            invars=list(dict.fromkeys(inputs)),
            outvars=outputs,
            eqns=[self._rest[n] for n in sorted(numbers)],
        )


def _small_and_other(jaxpr: core.Jaxpr) -> tuple[list[core.JaxprEqn], list[core.JaxprEqn]]:
    """The equations that need no large result and give none, and the others."""
    known, small, other = set(jaxpr.constvars), [], []
    for equation in jaxpr.eqns:
        is_ready = all(isinstance(x, core.Literal) or x in known for x in equation.invars)
        if is_ready and not equation.effects and all(_is_small(x) for x in equation.outvars):
            small.append(equation)
            known.update(equation.outvars)
        else:
            other.append(equation)
    return small, other


def _is_small(x: Any) -> bool:
    return bool(x.aval.size <= _FEW)
