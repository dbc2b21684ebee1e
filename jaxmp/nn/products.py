"""Matrix products and bias sums that compute a weight's gradient directly in the gradient dtype."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from jaxmp.mesh import mark_varying, varying_axes
from jaxmp.parallel.weight import Weight
from jaxmp.policy import Policy


def matmul(x: jax.Array, weight: Weight, policy: Policy, *, transpose: bool = False) -> jax.Array:
    """`x @ weight`, or `x @ weight.T`, in the compute dtype with fp32 accumulation."""
    value, sink = weight.operands(beside=x)
    if x.shape[-1] != value.shape[transpose]:
        raise ValueError(
            f"This layer takes {value.shape[transpose]} features, but got the shape {x.shape}."
        )
    # As a matrix, or XLA transposes activations to bring the batch dimensions together.
    rows = mark_varying(x.astype(policy.compute_dtype), varying_axes(value)).reshape(
        -1, x.shape[-1]
    )
    kind = _Product(int(transpose), jnp.dtype(policy.grad_dtype), sink.dtype)
    product = _matmul(kind, rows, value, sink)
    spec = (*spec_of(x)[:-1], spec_of(product)[-1])
    return lax.reshape(product, (*x.shape[:-1], product.shape[-1]), out_sharding=sharded(x, spec))


def add_bias(x: jax.Array, bias: Weight) -> jax.Array:
    """`x + bias` in the dtype of `x`. The bias's gradient is summed in fp32."""
    return _add_bias(x, bias.read(jnp.float32, beside=x))


def precision(dtype: Any) -> lax.Precision | None:
    """Keeps fp32 products in fp32, where a GPU would round their operands to TF32."""
    return lax.Precision.HIGHEST if dtype == jnp.float32 else None


def spec_of(x: jax.Array) -> tuple[Any, ...]:
    return tuple(jax.typeof(x).sharding.spec)


def sharded(like: jax.Array, spec: tuple[Any, ...]) -> NamedSharding | None:
    """The `out_sharding` that Explicit axes ask for where it is ambiguous."""
    mesh = jax.typeof(like).sharding.mesh
    return NamedSharding(mesh, P(*spec)) if mesh.explicit_axes else None


class _Product(NamedTuple):
    weight_axis: int
    grad_dtype: jnp.dtype
    sink_dtype: jnp.dtype


def _contract(
    a: jax.Array, a_axis: int, b: jax.Array, b_axis: int, dtype: Any, like: jax.Array | None = None
) -> jax.Array:
    spec = (spec_of(a)[1 - a_axis], spec_of(b)[1 - b_axis]) if like is None else spec_of(like)
    return lax.dot_general(
        a,
        b,
        (((a_axis,), (b_axis,)), ((), ())),
        precision=precision(a.dtype),
        preferred_element_type=dtype if dtype == a.dtype else jnp.float32,
        out_sharding=sharded(a, spec) or sharded(b, spec),
    ).astype(dtype)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _matmul(kind: _Product, x: jax.Array, value: jax.Array, sink: jax.Array) -> jax.Array:
    return _contract(x, 1, value.astype(x.dtype), kind.weight_axis, x.dtype)


def _matmul_forward(kind: _Product, x: jax.Array, value: jax.Array, sink: jax.Array) -> Any:
    return _matmul(kind, x, value, sink), (x, value)


def _matmul_backward(kind: _Product, saved: tuple[jax.Array, jax.Array], grad: jax.Array) -> Any:
    x, value = saved
    x_grad = _contract(grad, 1, value.astype(x.dtype), 1 - kind.weight_axis, x.dtype, like=x)
    left, right = (grad, x) if kind.weight_axis else (x, grad)
    weight_grad = _contract(left, 0, right, 0, kind.grad_dtype, like=value)
    return x_grad, None, weight_grad.astype(kind.sink_dtype)


_matmul.defvjp(_matmul_forward, _matmul_backward)


@jax.custom_vjp
def _add_bias(x: jax.Array, bias: jax.Array) -> jax.Array:
    return x + lax.broadcast_to_rank(bias.astype(x.dtype), x.ndim)


_add_bias.defvjp(
    lambda x, bias: (_add_bias(x, bias), None),
    lambda _, grad: (grad, grad.astype(jnp.float32).sum(tuple(range(grad.ndim - 1)))),
)
