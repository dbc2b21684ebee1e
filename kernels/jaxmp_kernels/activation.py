"""Fuses an MLP's bias, activation, gate and dropout into its matmuls, forward and backward.

An epilogue runs on a tile of a matmul's fp32 accumulator while that is still in registers, which
saves writing the tile to memory and reading it back. The forward epilogue computes

    output = dropout(activation(input) * factor)

where `input` is the first projection with its bias, and `factor` is the second one of a gated MLP.
The backward epilogue follows the matmul `grad @ down.T`. What is kept for it is one of:

- "derivative": the activation's, without a gate. The backward epilogue only multiplies by it.
- "inputs": `input` and `factor`. The backward epilogue also writes the output again, for the
  gradient of `down`, so that need not be kept in between.
- "output": `input` and the output, with a gate. The factor is `output / activation(input)`, so it
  is never written. A floating-point quotient is as precise as its operands unless they underflow,
  so this needs the range of bf16.

Dropout replaces the input of a dropped element by a number so negative that the activation and its
derivative are both zero. So what is kept holds the mask, and the backward pass hashes nothing.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxmp_kernels import matmul
from jaxmp_kernels.backend import Implementation, dispatch
from jaxmp_kernels.dropout import is_kept
from jaxmp_kernels.matmul import KERNEL, Term

Activation = Literal["gelu-tanh", "gelu", "relu", "silu"]
Keeps = Literal["derivative", "inputs", "output"]

FUNCTIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "gelu-tanh": jax.nn.gelu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
}

_DROPPED = -8192.0  # fp16 holds it, and fp32 holds its cube.
_TINY = 2.0**-60  # It stands in for an input of 0, whose output would tell nothing of the factor.


class Form(NamedTuple):
    """Holds the settings on which the forward and the backward kernel must agree."""

    activation: Activation
    keeps: Keeps = "derivative"
    dropout: float = 0.0


class Gradients(NamedTuple):
    """Holds the gradients of the activation's input, the factor and the bias, and the output."""

    input: jax.Array
    factor: jax.Array | None
    bias: jax.Array | None
    output: jax.Array | None


def matmul_activation(
    terms: Sequence[Term],
    form: Form,
    *,
    biases: Sequence[jax.Array | None] = (),
    hashed: Sequence[jax.Array] | None = None,
    keep: bool = True,
    implementation: Implementation = None,
) -> tuple[jax.Array, list[jax.Array]]:
    """Returns the output and, with `keep`, the arrays that the backward kernel needs.

    The input is the sum of `x @ weight` over the `terms` (x, weight), plus its bias. Terms with a
    second weight also make the factor, which takes the second of `biases`. For dropout, `hashed`
    holds the arguments of `is_kept`: two columns of seeds, and a row of feature indices.
    """
    is_own_derivative = form[:2] == ("relu", "derivative")  # The output's sign gives it.
    static = form, keep and not is_own_derivative
    extras = [None if bias is None else bias[None] for bias in biases], hashed
    reason = _unsupported(terms, form, is_gated=len(terms[0]) == 3)
    output, *kept = dispatch(
        KERNEL, implementation, _forward_pallas, _forward_xla, static, (terms, extras), reason
    )
    if keep and (is_own_derivative or form.keeps == "output"):
        kept.append(output)
    return output, kept


def matmul_activation_backward(
    terms: Sequence[Term],
    form: Form,
    kept: Sequence[jax.Array],
    *,
    bias: bool = True,
    output: bool = False,
    implementation: Implementation = None,
) -> Gradients:
    """Returns the gradients, given that the output's is the sum of `grad @ weight.T` over `terms`.

    `bias` asks for the gradient of the input's bias, in fp32. `output` asks for the forward pass's
    output. The gradients of inputs that were `kept` take their memory.
    """
    if output and form.keeps != "inputs":
        raise ValueError('The output can only be computed again with keeps="inputs".')
    static, arrays, is_gated = (form, bias, output), (terms, kept), len(kept) == 2
    reason = _unsupported(terms, form, is_gated=is_gated)
    results = iter(
        dispatch(KERNEL, implementation, _backward_pallas, _backward_xla, static, arrays, reason)
    )
    present = {"input": True, "factor": is_gated, "output": output, "bias": bias}
    found: dict[str, Any] = {name: next(results) if x else None for name, x in present.items()}
    return Gradients(**found)


def _unsupported(terms: Sequence[Term], form: Form, *, is_gated: bool) -> str | None:
    x, weight, *_ = terms[0]
    special = "derivative" if not is_gated else "output" if x.dtype != jnp.float16 else "inputs"
    if form.keeps not in ("inputs", special):
        raise ValueError(
            f"An MLP {'with' if is_gated else 'without'} a gate cannot keep its {form.keeps} in "
            f'{x.dtype}. Use keeps="{special}".'
        )
    return matmul.unsupported(len(x), weight.shape, x.dtype)


type _WithDerivative = Callable[[jax.Array], tuple[jax.Array, ...]]


def _forward_epilogue(
    function: _WithDerivative, form: Form, keep: bool, products: list[jax.Array], extras: Any
) -> list[jax.Array]:
    biases, hashed = extras
    x, *factors = (
        product if bias is None else product + bias.astype(jnp.float32)
        for product, bias in itertools.zip_longest(products, biases)
    )
    if keep and form.keeps == "output" and form.activation != "relu":
        x = jnp.where(jnp.abs(x) < _TINY, _TINY, x)
    if form.dropout:
        x = jnp.where(is_kept(form.dropout, *hashed), x, _DROPPED)
    y, derivative = (_scaled(form, value) for value in function(x))
    kept = {"derivative": [derivative], "inputs": [x, *factors], "output": [x]}[form.keeps]
    return [y * factors[0] if factors else y, *(kept if keep else ())]


def _backward_epilogue(
    function: _WithDerivative, form: Form, output: bool, products: list[jax.Array], kept: Any
) -> list[jax.Array]:
    [grad], (first, *second) = products, (x.astype(jnp.float32) for x in kept)
    if form.keeps == "derivative":
        is_relu = form.activation == "relu"
        return [jnp.where(first > 0, _scaled(form, grad), 0) if is_relu else grad * first]
    y, derivative = (_scaled(form, value) for value in function(first))
    if not second:
        return [grad * derivative, y][: 1 + output]
    [factor] = second
    if form.keeps == "output":
        # An activation this small comes from far below zero, where its derivative is as small.
        factor = jnp.where(jnp.abs(y) < _TINY**2, 0, factor / y)
    return [grad * derivative * factor, grad * y, y * factor][: 2 + output]


def _scaled(form: Form, x: jax.Array) -> jax.Array:
    return x * (1 / (1 - form.dropout)) if form.dropout else x


def _by_autodiff(form: Form) -> _WithDerivative:
    return lambda x: jax.jvp(FUNCTIONS[form.activation], (x,), (jnp.ones_like(x),))


def _forward_xla(form: Form, keep: bool, terms: Sequence[Term], extras: Any) -> list[jax.Array]:
    epilogue = functools.partial(_forward_epilogue, _by_autodiff(form), form, keep)
    return matmul.reference(terms, epilogue, extras)


def _backward_xla(
    form: Form, sums: bool, output: bool, terms: Sequence[Term], extras: Any
) -> list[jax.Array]:
    epilogue = functools.partial(_backward_epilogue, _by_autodiff(form), form, output)
    return matmul.reference(terms, epilogue, extras, transpose=True, column_sums=sums)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _forward_pallas(form: Form, keep: bool, terms: Sequence[Term], extras: Any) -> list[jax.Array]:
    epilogue = functools.partial(_forward_epilogue, WITH_DERIVATIVE[form.activation], form, keep)
    return matmul.with_epilogue(terms, epilogue, extras, name="activation")


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _backward_pallas(
    form: Form, sums: bool, output: bool, terms: Sequence[Term], extras: Any
) -> list[jax.Array]:
    return matmul.with_epilogue(
        terms,
        functools.partial(_backward_epilogue, WITH_DERIVATIVE[form.activation], form, output),
        extras,
        name="activation_backward",
        transpose=True,
        column_sums=sums,
        # The gradient of `down` still needs a kept output, so only inputs are overwritten.
        in_place={"derivative": 0, "inputs": len(extras), "output": 1}[form.keeps],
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


WITH_DERIVATIVE: dict[str, _WithDerivative] = {
    "gelu-tanh": _gelu_tanh,
    "gelu": _gelu,
    "relu": lambda x: (jnp.where(x <= 0, 0, x), (x > 0).astype(x.dtype)),
    "silu": lambda x: _times_sigmoid(x, x * (-1 / math.log(2)), x),
}
