"""Tells a pullback's activations from the residuals that depend only on parameters.

A pullback is a pytree whose leaves are its residuals. Those that only parameters affect, such as a
weight or its cast, need not be kept for the backward pass. Tracing the forward pass again, on any
input, gives a pullback with fresh ones, and the activations are put into that. The rest of the
second forward pass is dead code.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import primitives

from jaxmp.engine.jaxpr.dataflow import depends_on
from jaxmp.engine.segments import Pullback, Segment
from jaxmp.parallel.accumulation import Arrays
from jaxmp.utils.trees import PyTree

_VIEW_PRIMITIVES = (primitives.reshape_p, primitives.name_p)


def sources(segment: Segment, params: Arrays, hidden: PyTree, microbatch: PyTree) -> list[Any]:
    """Returns the variable that each residual is a view of, or None if only parameters affect it.

    Several reshapes of one activation thus have the same source.
    """
    values = segment.values(params)
    trace = segment.function.vjp.trace(segment.trained, values, hidden, microbatch, jnp.int32(0))
    jaxpr, viewed = trace.jaxpr, dict[int, Any]()
    for equation in jaxpr.eqns:
        if equation.primitive in _VIEW_PRIMITIVES and not equation.params.get("dimensions"):
            operand, result = equation.invars[0], equation.outvars[0]
            viewed[id(result)] = viewed.get(id(operand), operand)
    varies = depends_on(jaxpr, [i >= len(values) for i in range(len(jaxpr.invars))])
    outputs = [
        viewed.get(id(x), x) if is_activation else None
        for x, is_activation in zip(jaxpr.outvars, varies, strict=True)
    ]
    return outputs[len(jax.tree.leaves(trace.out_info[0])) :]


def with_weights(
    pullback: Pullback, segment: Segment, params: Arrays, hidden: PyTree, microbatch: PyTree
) -> Pullback:
    """Returns `pullback` reading `params`, which lets go of the weights of its forward pass."""
    _, fresh = segment.forward(params, hidden, microbatch, 0)
    leaves, structure = jax.tree.flatten(fresh)
    found = sources(segment, params, hidden, microbatch)
    pairs = zip(found, jax.tree.leaves(pullback), leaves, strict=True)
    return jax.tree.unflatten(structure, [new if x is None else old for x, old, new in pairs])
