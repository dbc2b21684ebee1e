"""Refuses to differentiate a step whose derivative JAX would wrongly take to be zero.

Rounding a master weight to bf16, and all-gathering a 16-bit parameter, are done on integer bit
patterns, which have no derivative.
"""

from typing import Any, NoReturn

import jax
import jax.numpy as jnp

from jaxmp.optim.arguments import Inputs
from jaxmp.utils.trees import PyTree


def forbid_differentiation(inputs: Inputs, other_inputs: PyTree) -> None:
    """Makes JAX raise an error if it differentiates any input of such a parameter.

    The check has no result, so the compiled program stays as it is.
    """
    leaves = zip(inputs.params, inputs.grads, inputs.masters, inputs.layout.leaves, strict=True)
    bitwise = [
        (param, grad, stored)
        for param, grad, stored, layout in leaves
        if (param.dtype == jnp.bfloat16 and jax.tree.leaves(stored))
        or (param.dtype != jnp.float32 and layout.zero_axes)
    ]
    if bitwise:
        sources = jax.tree.leaves((bitwise, inputs.clip_settings, other_inputs))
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
