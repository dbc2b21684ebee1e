"""An MLP whose bias and activation run within its products."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxmp.mesh import mark_varying, varying_axes
from jaxmp.nn import kernels, matmuls
from jaxmp.nn.linear import Linear, column_products, finish_row
from jaxmp.parallel.collectives import enter_tensor_region, sequence_shards
from jaxmp_kernels import backend, choices, matmul
from jaxmp_kernels.activation import Activation, matmul_activation, matmul_activation_backward


def can_fuse(x: jax.Array, up: Linear, down: Linear, unsupported: str | None) -> bool:
    """Whether the kernel takes this MLP. `unsupported` is the MLP's own reason against it."""
    if any(kernels.overrides(layer, Linear, "__call__") for layer in (up, down)):
        choices.note(matmul.KERNEL, "needs linear layers that keep jaxmp's Linear.__call__")
        return False
    weights = [layer.weight.get_value() for layer in (up, down)]
    rows = x.size // x.shape[-1] * sequence_shards()
    reasons = [unsupported, _unsupported_layers(up, down)]
    reasons += [matmul.unsupported(rows, w.shape, up.policy.compute_dtype) for w in weights]
    first = next(filter(None, reasons), None)
    reason = backend.why_not(matmul.KERNEL, kernels.implementation(), first, x, *weights)
    choices.note(matmul.KERNEL, reason)
    return reason is None


def _unsupported_layers(up: Linear, down: Linear) -> str | None:
    if up.adapter or down.adapter:
        return "takes no adapter on the MLP's linear layers"
    if up.policy != down.policy:
        return "needs the same policy in both linear layers"
    return None


def fused_mlp(x: jax.Array, up: Linear, down: Linear, activation: Activation) -> jax.Array:
    """`down(activation(up(x)))`."""
    # Never read, and so never computed. Its gradient takes the usual way to `x` and the weight.
    [inner_sink] = column_products(x, [up])
    whole = enter_tensor_region(x).astype(inner_sink.dtype)
    bias = bias_sink = None
    if up.bias is not None:
        bias, bias_sink = up.bias.operands(inner_sink)[0], up.bias.read(jnp.float32, inner_sink)
    down_value, down_sink = down.weight.operands(beside=inner_sink)
    kind = _Kind(
        activation,
        learns_bias=up.bias is not None and not up.bias.is_frozen,
        grad_dtype=None if down.weight.is_frozen else down.policy.grad_dtype,
        sink_dtype=down_sink.dtype,
    )
    rows = mark_varying(whole, varying_axes(inner_sink)).reshape(-1, x.shape[-1])
    operands = _Operands(rows, up.weight.operands(beside=inner_sink)[0], down_value, bias)
    y = _mlp(kind, operands, bias_sink, inner_sink.reshape(len(rows), -1), down_sink)
    return finish_row(down, y.reshape(*whole.shape[:-1], -1))


class _Kind(NamedTuple):
    activation: Activation
    learns_bias: bool
    grad_dtype: DTypeLike | None
    """Of the second weight. None if that is frozen."""
    sink_dtype: jnp.dtype


class _Operands(NamedTuple):
    x: jax.Array
    up: jax.Array
    down: jax.Array
    bias: jax.Array | None


def _run(kind: _Kind, operands: _Operands, *, slopes: bool) -> Any:
    x, up, down = (array.astype(operands.x.dtype) for array in operands[:3])
    inner, *rest = matmul_activation(x, up, operands.bias, kind.activation, slopes=slopes)
    return matmuls.contract(inner, 1, down, 0, x.dtype), inner, *rest


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _mlp(
    kind: _Kind, operands: _Operands, bias_sink: Any, inner_sink: jax.Array, down_sink: jax.Array
) -> jax.Array:
    return _run(kind, operands, slopes=False)[0]


def _forward(kind: _Kind, operands: _Operands, *_: Any) -> Any:
    y, inner, slopes = _run(kind, operands, slopes=True)
    return y, (None if kind.grad_dtype is None else inner, slopes, operands.down)


def _backward(kind: _Kind, saved: Any, grad: jax.Array) -> Any:
    inner, slopes, down = saved
    inner_grad, *sums = matmul_activation_backward(
        grad, down.astype(grad.dtype), slopes, kind.activation, column_sums=kind.learns_bias
    )
    down_grad = None
    if kind.grad_dtype is not None:
        down_grad = matmuls.contract(inner, 0, grad, 0, kind.grad_dtype).astype(kind.sink_dtype)
    return None, sums[0] if sums else None, inner_grad, down_grad


_mlp.defvjp(_forward, _backward)
