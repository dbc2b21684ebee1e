"""Runs an MLP in FP8, with its activation fused into the casts between the matmuls.

One `custom_vjp` covers the activation and `down`. Its backward pass hands the column layers their
gradients in FP8, through the sinks of `fp8_matmuls.matmuls_with_sinks`. It keeps only the
activation's inputs, and computes the output again for the gradient of `down`.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from jaxmp.nn import fp8_matmuls, kernels, linear, matmuls
from jaxmp.nn.fp8_matmuls import Matmul
from jaxmp.nn.fused_mlp import Parts
from jaxmp.nn.linear import LINEAR_OUTPUT, Linear, LowRankAdapter
from jaxmp_kernels import backend, choices, fp8
from jaxmp_kernels.activation import Activation
from jaxmp_kernels.fp8 import E4M3, E5M2, Copies, activation


def can_fuse(x: jax.Array, parts: Parts) -> bool:
    """Returns whether `fused_mlp` applies, and records the reason if not."""
    if reason := _unsupported(x, parts):
        choices.note(fp8.KERNEL, f"takes in the MLP's activation only {reason}")
    return reason is None


def _unsupported(x: jax.Array, parts: Parts) -> str | None:
    layers = [*parts.columns, parts.down]
    if not parts.fuse:
        return "with fuse=True"
    if any(kernels.overrides(layer, Linear, "__call__") for layer in layers):
        return "with linear layers that keep jaxmp's Linear.__call__"
    if any(layer.policy != parts.down.policy or not linear.uses_fp8(layer, x) for layer in layers):
        return "if all linear layers have one policy, and a shape that suits FP8"
    adapters = [layer.adapter for layer in parts.columns if layer.adapter]
    if parts.down.adapter or not all(isinstance(x, LowRankAdapter) for x in adapters):
        return "without an adapter on the last layer, and with no other than LoRA before it"
    if parts.dropout:
        return "without dropout inside the MLP"
    if not backend.is_local(x, *(layer.weight.get_value() for layer in layers)):
        return "on no mesh, or in a shard_map over all of its axes"
    return None


def fused_mlp(x: jax.Array, keys: jax.Array | None, parts: Parts) -> jax.Array:
    """Returns the output of the MLP, for which `can_fuse` must hold."""
    columns, down = parts.columns, parts.down

    def multiply(x: jax.Array, layers: Sequence[Linear]) -> Any:
        return fp8_matmuls.matmuls_with_sinks(x, [layer.weight for layer in layers], down.policy)

    x, adapter_input = linear.with_adapter_input(x, columns)
    products, gradient_sinks = linear.in_tensor_region(multiply, x, columns)
    projected = linear.finish(columns, adapter_input, products, keys)
    weight, sink = down.weight.operands(beside=projected[0])
    inputs = [matmuls.as_rows(y, [weight], down.policy) for y in projected]
    learns = tuple(not layer.weight.is_frozen for layer in columns)
    static = _Static(parts.activation, Matmul.of(inputs[0], down.weight, down.policy), learns)
    y = _activation_and_matmul(static, inputs, gradient_sinks, weight, sink)
    y = linear.finish_row(down, matmuls.from_rows(y, projected[0]))
    return checkpoint_name(y, LINEAR_OUTPUT)


class _Static(NamedTuple):
    activation: Activation
    down: Matmul
    columns_learn: tuple[bool, ...]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _activation_and_matmul(static: _Static, *operands: Any) -> jax.Array:
    return _forward(static, *operands)[0]


def _forward(static: _Static, inputs: Any, _: Any, weight: jax.Array, __: Any) -> Any:
    function, down = activation.Forward(static.activation), static.down
    copies = [Copies(E4M3, matrix=True)]
    [output] = fp8.quantize_results(function, inputs, copies, implementation=down.implementation)
    return down.forward(output, weight), (inputs, weight)


def _backward(static: _Static, saved: Any, y_grad: jax.Array) -> Any:
    (inputs, weight), down = saved, static.down
    quantized = down.quantize_gradient(y_grad)
    function, grad = activation.Backward(static.activation), down.input_gradient(quantized, weight)
    # Each result is an operand of one weight's gradient, which reads it transposed.
    copies = [Copies(E5M2, matrix=True, transposed=learns) for learns in static.columns_learn]
    copies.append(Copies(E4M3, transposed=down.learns))
    *input_grads, output = fp8.quantize_results(
        function, [grad, *inputs], copies, implementation=down.implementation
    )
    # Only biases and LoRA read the gradients in the compute dtype. XLA drops them otherwise.
    *wide, _ = function(*(x.astype(jnp.float32) for x in (grad, *inputs)))
    wide = [x.astype(grad.dtype) for x in wide]
    return wide, input_grads, None, down.weight_gradient(output, quantized)


_activation_and_matmul.defvjp(_forward, _backward)
