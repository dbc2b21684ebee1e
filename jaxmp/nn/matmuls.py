"""Defines matmuls and bias additions that compute a weight's gradient in the gradient dtype.

Each is a `custom_vjp` that reads the weight's value but sends the gradient to its sink, where JAX
would round it to the weight's dtype. `jaxmp.parallel.weight` explains sinks.
"""

import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from jax.typing import DTypeLike

from jaxmp.mesh import mark_varying, varying_axes
from jaxmp.parallel.weight import LayerVariable, Weight
from jaxmp.policy import Policy
from jaxmp_kernels.hardware import matmul_precision


def matmul(
    x: jax.Array, weight: LayerVariable, policy: Policy, *, transpose: bool = False
) -> jax.Array:
    """Returns `x @ weight`, or `x @ weight.T`, in the compute dtype with fp32 accumulation."""
    return _flat_matmul(x, weight.operands(beside=x), policy, transpose, weight.is_frozen)


def joint_matmul(x: jax.Array, weights: Sequence[Weight], policy: Policy) -> list[jax.Array]:
    """Returns `x @ weight` for each of a few narrow, replicated weights, in one pass over `x`."""
    values, sinks = zip(*(weight.operands(beside=x) for weight in weights), strict=True)
    operands = jnp.hstack(values), jnp.hstack(sinks)
    joint = _flat_matmul(x, operands, policy, transpose=False, is_frozen=False)
    return list(lax.split(joint, [value.shape[1] for value in values], x.ndim - 1))


def _flat_matmul(
    x: jax.Array, operands: Sequence[jax.Array], policy: Policy, transpose: bool, is_frozen: bool
) -> jax.Array:
    value, sink = operands
    rows = as_rows(x, [value], policy, int(transpose))
    grad_dtype = None if is_frozen else policy.grad_dtype
    static = _Static(int(transpose), spec_of(rows), grad_dtype, sink.dtype)
    return from_rows(_matmul(static, rows, value, sink), x)


def as_rows(x: jax.Array, weights: Sequence[jax.Array], policy: Policy, axis: int = 0) -> jax.Array:
    """Returns `x` as a matrix in the compute dtype, to contract with `axis` of the `weights`."""
    x = x.astype(policy.compute_dtype)
    for weight in weights:
        if x.shape[-1] != weight.shape[axis]:
            raise ValueError(
                f"This layer takes {weight.shape[axis]} features, but got the shape {x.shape}."
            )
        x = mark_varying(x, varying_axes(weight))
    # Given more than two dimensions, XLA would transpose activations to join the batch axes.
    return x.reshape(-1, x.shape[-1])


def from_rows(y: jax.Array, x: jax.Array) -> jax.Array:
    """Gives the matrix `y` the leading dimensions of `x`."""
    spec = (*spec_of(x)[:-1], spec_of(y)[-1])
    return lax.reshape(y, (*x.shape[:-1], y.shape[-1]), out_sharding=sharded(x, spec))


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def fan_out(x: jax.Array, count: int) -> tuple[jax.Array, ...]:
    """Returns `x` for each of `count` matmuls, so that XLA sums their gradients within them."""
    return (x,) * count


fan_out.defvjp(lambda x, count: ((x,) * count, None), lambda _, __, grads: (sum_of_matmuls(grads),))


def sum_of_matmuls(products: Iterable[jax.Array]) -> jax.Array:
    # XLA fuses an addition into a matmul only if the matmul is its first operand and has none yet.
    return functools.reduce(lambda total, product: product + total, products)


def add_bias(x: jax.Array, bias: LayerVariable) -> jax.Array:
    """Returns `x + bias` in the dtype of `x`. The bias's gradient is summed in fp32."""
    return _add_bias(x, bias.read(jnp.float32, beside=x))


def scale_features(x: jax.Array, factors: jax.Array) -> jax.Array:
    """Returns `x * factors` in the dtype of `x`. It computes in fp32, also for the gradients."""
    return _scale(x, lax.broadcast_to_rank(factors, x.ndim))


def spec_of(x: jax.Array) -> tuple[Any, ...]:
    return tuple(jax.typeof(x).sharding.spec)


def sharded(like: jax.Array, spec: tuple[Any, ...]) -> NamedSharding | None:
    """Returns the `out_sharding` that ambiguous operations need on Explicit axes, or else None."""
    mesh = jax.typeof(like).sharding.mesh
    return NamedSharding(mesh, P(*spec)) if mesh.explicit_axes else None


class _Static(NamedTuple):
    weight_axis: int
    x_spec: tuple[Any, ...]
    grad_dtype: DTypeLike | None  # It is None for a frozen weight, whose input is then not saved.
    sink_dtype: jnp.dtype


def contract(
    a: jax.Array, a_axis: int, b: jax.Array, b_axis: int, dtype: Any, spec: Any = None
) -> jax.Array:
    """Multiplies two matrices along the given axes, accumulating in fp32, and returns `dtype`."""
    spec = spec or (spec_of(a)[1 - a_axis], spec_of(b)[1 - b_axis])
    return lax.dot_general(
        a,
        b,
        (((a_axis,), (b_axis,)), ((), ())),
        precision=matmul_precision(a.dtype),
        preferred_element_type=dtype if dtype == a.dtype else jnp.float32,
        out_sharding=sharded(a, spec) or sharded(b, spec),
    ).astype(dtype)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _matmul(static: _Static, x: jax.Array, value: jax.Array, sink: jax.Array) -> jax.Array:
    return contract(x, 1, value.astype(x.dtype), static.weight_axis, x.dtype)


def _matmul_forward(static: _Static, x: jax.Array, value: jax.Array, sink: jax.Array) -> Any:
    return _matmul(static, x, value, sink), (None if static.grad_dtype is None else x, value)


def _matmul_backward(static: _Static, saved: tuple[jax.Array, jax.Array], grad: jax.Array) -> Any:
    x, value = saved
    dtype = grad.dtype
    x_grad = contract(grad, 1, value.astype(dtype), 1 - static.weight_axis, dtype, static.x_spec)
    if static.grad_dtype is None:
        return x_grad, None, None
    left, right = (grad, x) if static.weight_axis else (x, grad)
    weight_grad = contract(left, 0, right, 0, static.grad_dtype, spec_of(value))
    return x_grad, None, weight_grad.astype(static.sink_dtype)


_matmul.defvjp(_matmul_forward, _matmul_backward)


@jax.custom_vjp
def _add_bias(x: jax.Array, bias: jax.Array) -> jax.Array:
    return x + lax.broadcast_to_rank(bias.astype(x.dtype), x.ndim)


_add_bias.defvjp(
    lambda x, bias: (_add_bias(x, bias), None),
    lambda _, grad: (grad, grad.astype(jnp.float32).sum(tuple(range(grad.ndim - 1)))),
)


# The derivative is written out so that the backward pass keeps `x`, not its fp32 copy.
@jax.custom_vjp
def _scale(x: jax.Array, factors: jax.Array) -> jax.Array:
    return (x.astype(jnp.float32) * factors).astype(x.dtype)


def _scale_backward(saved: tuple[jax.Array, jax.Array], grad: jax.Array) -> Any:
    x, factors = saved
    per_token = grad.astype(jnp.float32) * x.astype(jnp.float32)
    return _scale(grad, factors), per_token.sum(tuple(range(x.ndim - 1)), keepdims=True)


_scale.defvjp(lambda x, factors: (_scale(x, factors), (x, factors)), _scale_backward)
