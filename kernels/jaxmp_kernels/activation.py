"""Fuses an MLP's bias, activation, gate and dropout into its matmuls, forward and backward.

An epilogue runs on a tile of a matmul's fp32 accumulator while that is still in registers, which
saves writing the tile to memory and reading it back. The forward epilogue computes

    output = dropout(activation(x @ weight + bias) * factor)

where `factor` is the up projection of a gated MLP. It also stores one of two things for the
backward epilogue, which follows the matmul `grad @ down.T`:

- The activation's "derivative". The backward epilogue then only multiplies by it.
- The activation's "input". The backward epilogue then computes the output again, beside the
  gradients, so the output need not be kept in between. A gated MLP always does this.

Dropout replaces the input of a dropped element by a number so negative that the activation and its
derivative are both zero. So what is stored holds the mask, and the backward pass hashes nothing.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxmp_kernels import matmul
from jaxmp_kernels.backend import Implementation, dispatch
from jaxmp_kernels.dropout import is_kept
from jaxmp_kernels.matmul import KERNEL, Pair

Activation = Literal["gelu-tanh", "gelu", "relu", "silu"]

FUNCTIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "gelu-tanh": jax.nn.gelu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
}

_DROPPED = -8192.0  # fp16 holds it, and fp32 holds its cube.


class Form(NamedTuple):
    """Holds the settings on which the forward and the backward kernel must agree."""

    activation: Activation
    keeps: Literal["derivative", "input"] = "derivative"
    dropout: float = 0.0


class Gradients(NamedTuple):
    """Holds the gradients of the activation's input, the factor and the bias, and the output."""

    input: jax.Array
    factor: jax.Array | None
    bias: jax.Array | None
    output: jax.Array | None


def matmul_activation(
    pairs: Sequence[Pair],
    form: Form,
    *,
    bias: jax.Array | None = None,
    factor: jax.Array | None = None,
    hashed: Sequence[jax.Array] | None = None,
    keep: bool = True,
    implementation: Implementation = None,
) -> tuple[jax.Array, jax.Array | None]:
    """Returns the output and, with `keep`, the array that the backward kernel needs.

    The activation's input is `bias` plus the sum of `x @ weight` over the `pairs`. For dropout,
    `hashed` holds the arguments of `is_kept`: two columns of seeds, and a row of feature indices.
    ReLU's output also serves as its derivative, which its sign gives.
    """
    is_own_derivative = form[:2] == ("relu", "derivative")
    static = form, keep and not is_own_derivative
    extras = None if bias is None else bias[None], factor, hashed
    reason = _unsupported(pairs, form, factor)
    output, *kept = dispatch(
        KERNEL, implementation, _forward_pallas, _forward_xla, static, (pairs, extras), reason
    )
    return output, [output, *kept][-1] if keep else None


def matmul_activation_backward(
    pairs: Sequence[Pair],
    form: Form,
    kept: jax.Array,
    *,
    factor: jax.Array | None = None,
    bias: bool = True,
    output: bool = False,
    implementation: Implementation = None,
) -> Gradients:
    """Returns the gradients, given that the output's is the sum of `grad @ weight.T` over `pairs`.

    `bias` asks for the bias's gradient, in fp32. `output` asks for the forward pass's output,
    which needs a `form` that keeps the input.
    """
    if output and form.keeps != "input":
        raise ValueError('The output can only be computed again with keeps="input".')
    static, arrays = (form, bias, output), (pairs, (kept, factor))
    reason = _unsupported(pairs, form, factor)
    results = iter(
        dispatch(KERNEL, implementation, _backward_pallas, _backward_xla, static, arrays, reason)
    )
    present = {"input": True, "factor": factor is not None, "output": output, "bias": bias}
    found: dict[str, Any] = {
        name: next(results) if is_there else None for name, is_there in present.items()
    }
    return Gradients(**found)


def _unsupported(pairs: Sequence[Pair], form: Form, factor: jax.Array | None) -> str | None:
    if factor is not None and form.keeps != "input":
        raise ValueError('The gradient of a factor needs the activation, so use keeps="input".')
    x, weight = pairs[0]
    return matmul.unsupported(len(x), weight.shape, x.dtype)


type _WithDerivative = Callable[[jax.Array], tuple[jax.Array, ...]]


def _forward_epilogue(
    function: _WithDerivative, form: Form, keep: bool, x: jax.Array, extras: Any
) -> list[jax.Array]:
    bias, factor, hashed = extras
    if bias is not None:
        x += bias.astype(jnp.float32)
    if form.dropout:
        x = jnp.where(is_kept(form.dropout, *hashed), x, _DROPPED)
    y, derivative = (_scaled(form, value) for value in function(x))
    if factor is not None:
        y *= factor.astype(jnp.float32)
    return [y, x if form.keeps == "input" else derivative] if keep else [y]


def _backward_epilogue(
    function: _WithDerivative, form: Form, output: bool, grad: jax.Array, extras: Any
) -> list[jax.Array]:
    kept, factor = (None if x is None else x.astype(jnp.float32) for x in extras)
    assert kept is not None
    if form.keeps == "derivative":
        is_relu = form.activation == "relu"
        return [jnp.where(kept > 0, _scaled(form, grad), 0) if is_relu else grad * kept]
    y, derivative = (_scaled(form, value) for value in function(kept))
    if factor is None:
        results = [grad * derivative, y]
    else:
        results = [grad * derivative * factor, grad * y, y * factor]
    return results if output else results[:-1]


def _scaled(form: Form, x: jax.Array) -> jax.Array:
    return x * (1 / (1 - form.dropout)) if form.dropout else x


def _by_autodiff(form: Form) -> _WithDerivative:
    return lambda x: jax.jvp(FUNCTIONS[form.activation], (x,), (jnp.ones_like(x),))


def _forward_xla(form: Form, keep: bool, pairs: Sequence[Pair], extras: Any) -> list[jax.Array]:
    epilogue = functools.partial(_forward_epilogue, _by_autodiff(form), form, keep)
    return matmul.reference(pairs, epilogue, extras)


def _backward_xla(
    form: Form, sums: bool, output: bool, pairs: Sequence[Pair], extras: Any
) -> list[jax.Array]:
    epilogue = functools.partial(_backward_epilogue, _by_autodiff(form), form, output)
    return matmul.reference(pairs, epilogue, extras, transpose=True, column_sums=sums)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _forward_pallas(form: Form, keep: bool, pairs: Sequence[Pair], extras: Any) -> list[jax.Array]:
    epilogue = functools.partial(_forward_epilogue, _WITH_DERIVATIVE[form.activation], form, keep)
    return matmul.with_epilogue(pairs, epilogue, extras, name="activation")


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _backward_pallas(
    form: Form, sums: bool, output: bool, pairs: Sequence[Pair], extras: Any
) -> list[jax.Array]:
    return matmul.with_epilogue(
        pairs,
        functools.partial(_backward_epilogue, _WITH_DERIVATIVE[form.activation], form, output),
        extras,
        name="activation_backward",
        transpose=True,
        column_sums=sums,
        in_place=form.keeps == "input",
    )


def _reciprocal(x: jax.Array) -> jax.Array:
    """Returns `1 / x` in two instructions, where a division takes ten."""
    return jnp.square(lax.rsqrt(x))


def _times_sigmoid(
    x: jax.Array, exponent: jax.Array, x_du_dx: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Returns `x * sigmoid(u)` and its derivative, given `exponent = -u / ln 2`."""
    sigmoid = _reciprocal(1 + jnp.exp2(exponent))
    return x * sigmoid, sigmoid * (1 + x_du_dx * (1 - sigmoid))


def _gelu_tanh(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    # It is written as a sigmoid, because the GPU's fast tanh has only 11 bits.
    linear = 2 * math.sqrt(2 / math.pi)
    cubic, square, base = 0.044715 * linear, x * x, -1 / math.log(2)
    exponent = x * (square * (cubic * base) + linear * base)
    return _times_sigmoid(x, exponent, x * (square * (3 * cubic) + linear))


def _gelu(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    # Abramowitz and Stegun's 26.2.17 is within 8e-8, and shares its exp with the derivative.
    density = jnp.exp2(x * x * (-0.5 / math.log(2)) - math.log2(2 * math.pi) / 2)
    t = _reciprocal(1 + 0.2316419 * jnp.abs(x))
    series = 1.330274429 * t
    for coefficient in (-1.821255978, 1.781477937, -0.356563782, 0.319381530):
        series = (series + coefficient) * t
    cdf = jnp.where(x < 0, density * series, 1 - density * series)
    return x * cdf, cdf + x * density


_WITH_DERIVATIVE: dict[str, _WithDerivative] = {
    "gelu-tanh": _gelu_tanh,
    "gelu": _gelu,
    "relu": lambda x: (jnp.where(x <= 0, 0, x), (x > 0).astype(x.dtype)),
    "silu": lambda x: _times_sigmoid(x, x * (-1 / math.log(2)), x),
}
