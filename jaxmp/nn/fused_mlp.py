"""Runs an MLP with its bias and activation fused into the matmuls, as their epilogues.

The forward kernel computes `activation(x @ up + bias)` and the activation's derivative. The
backward kernel multiplies by that derivative as it computes `grad @ down.T`. So the pre-activation
never reaches memory. Its gradient goes to the output of an ordinary column matmul that nothing
reads: XLA removes that matmul, and its backward pass supplies the gradients of `x` and `up`.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxmp.mesh import mark_varying, varying_axes
from jaxmp.nn import kernels, matmuls
from jaxmp.nn.linear import Linear, column_matmuls, finish_row
from jaxmp.parallel.collectives import enter_tensor_region, sequence_shards
from jaxmp_kernels import backend, choices, matmul
from jaxmp_kernels.activation import Activation, matmul_activation, matmul_activation_backward


def can_fuse(x: jax.Array, up: Linear, down: Linear, unsupported: str | None) -> bool:
    """Returns and records whether the kernel runs. `unsupported` is the MLP's reason against it."""
    if any(kernels.overrides(layer, Linear, "__call__") for layer in (up, down)):
        choices.note(matmul.KERNEL, "needs linear layers that keep jaxmp's Linear.__call__")
        return False
    weights = [layer.weight.get_value() for layer in (up, down)]
    rows = x.size // x.shape[-1] * sequence_shards()
    if up.adapter or down.adapter:
        unsupported = unsupported or "takes no adapter on the MLP's linear layers"
    if up.policy != down.policy:
        unsupported = unsupported or "needs the same policy in both linear layers"
    for weight in weights:
        unsupported = unsupported or matmul.unsupported(rows, weight.shape, up.policy.compute_dtype)
    reason = backend.why_not(matmul.KERNEL, kernels.implementation(), unsupported, x, *weights)
    choices.note(matmul.KERNEL, reason)
    return reason is None


def fused_mlp(x: jax.Array, up: Linear, down: Linear, activation: Activation) -> jax.Array:
    """Returns `down(activation(up(x)))`."""
    [inner_sink] = column_matmuls(x, [up])  # It only receives a gradient.
    gathered = enter_tensor_region(x).astype(inner_sink.dtype)
    bias = bias_sink = None
    if up.bias is not None:
        bias, bias_sink = up.bias.operands(inner_sink)[0], up.bias.read(jnp.float32, inner_sink)
    down_value, down_sink = down.weight.operands(beside=inner_sink)
    static = _Static(
        activation,
        learns_bias=up.bias is not None and not up.bias.is_frozen,
        grad_dtype=None if down.weight.is_frozen else down.policy.grad_dtype,
        sink_dtype=down_sink.dtype,
    )
    rows = mark_varying(gathered, varying_axes(inner_sink)).reshape(-1, x.shape[-1])
    operands = _Operands(rows, up.weight.operands(beside=inner_sink)[0], down_value, bias)
    y = _mlp(static, operands, bias_sink, inner_sink.reshape(len(rows), -1), down_sink)
    return finish_row(down, y.reshape(*gathered.shape[:-1], -1))


class _Static(NamedTuple):
    activation: Activation
    learns_bias: bool
    grad_dtype: DTypeLike | None  # It is None if `down` is frozen.
    sink_dtype: jnp.dtype


class _Operands(NamedTuple):
    x: jax.Array
    up: jax.Array
    down: jax.Array
    bias: jax.Array | None


def _run(static: _Static, operands: _Operands, *, derivative: bool) -> Any:
    x, up, down = (array.astype(operands.x.dtype) for array in operands[:3])
    inner, *rest = matmul_activation(x, up, operands.bias, static.activation, derivative=derivative)
    return matmuls.contract(inner, 1, down, 0, x.dtype), inner, *rest


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _mlp(static: _Static, operands: _Operands, *sinks: Any) -> jax.Array:
    """Runs the MLP. The `sinks` get the gradients of the bias, the pre-activation and `down`."""
    return _run(static, operands, derivative=False)[0]


def _forward(static: _Static, operands: _Operands, *_: Any) -> Any:
    y, inner, derivative = _run(static, operands, derivative=True)
    return y, (None if static.grad_dtype is None else inner, derivative, operands.down)


def _backward(static: _Static, saved: Any, grad: jax.Array) -> Any:
    inner, derivative, down = saved
    inner_grad, *sums = matmul_activation_backward(
        grad, down.astype(grad.dtype), derivative, static.activation, column_sums=static.learns_bias
    )
    down_grad = None
    if static.grad_dtype is not None:
        down_grad = matmuls.contract(inner, 0, grad, 0, static.grad_dtype).astype(static.sink_dtype)
    return None, sums[0] if sums else None, inner_grad, down_grad


_mlp.defvjp(_forward, _backward)
