"""Refuses to differentiate a step whose derivative JAX would take to be zero.

A bf16 weight is rounded, and a sharded 16-bit weight is gathered, by operations on its bits, which
have no derivative.
"""

from typing import Any, NoReturn

import jax
import jax.numpy as jnp

from jaxmp.optim.arguments import Inputs
from jaxmp.utils.trees import PyTree


def refuse_if_lost(inputs: Inputs, other_inputs: PyTree) -> None:
    """Makes JAX raise an error if it differentiates what such a weight is computed from.

    The check has no result, so the compiled program stays as it is.
    """
    leaves = zip(inputs.params, inputs.grads, inputs.stored, inputs.layout.leaves, strict=True)
    lost = [
        (param, grad, stored)
        for param, grad, stored, place in leaves
        if (param.dtype == jnp.bfloat16 and jax.tree.leaves(stored))
        or (param.dtype != jnp.float32 and place.zero_axes)
    ]
    if lost:
        sources = jax.tree.leaves((lost, inputs.limits, other_inputs))
        _no_derivative([x for x in sources if isinstance(x, jax.core.Tracer)])


@jax.custom_jvp
def _no_derivative(arrays: list[Any]) -> list[Any]:
    return arrays


@_no_derivative.defjvp
def _refuse(primals: Any, tangents: Any) -> NoReturn:
    raise TypeError(
        "A jaxmp optimizer cannot be differentiated on bf16 parameters, or on fp16 parameters "
        "with shard_axis: it works on their bits, so the derivative would be zero. Give it "
        "float32 parameters and cast them in the loss function, or pass its arguments through "
        "jax.lax.stop_gradient if you need no derivative of the step."
    )
