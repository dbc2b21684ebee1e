"""Runs an MLP in FP8, with its activation fused into the casts between the matmuls.

The column layers' gradients are made in FP8, which JAX must never add up, as `vmap` would. So one
`custom_vjp` has the backward pass of the activation and of all the matmuls, and the column layers'
own pass nothing on. Their biases and LoRA lie in between, and are differentiated as usual. The
backward pass keeps the activation's inputs, and computes its output again for `down`.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from jaxmp.mesh import mark_varying, varying_axes
from jaxmp.nn import fp8_matmuls, kernels, linear, matmuls
from jaxmp.nn.fp8_matmuls import Matmul
from jaxmp.nn.fused_mlp import Parts
from jaxmp.nn.linear import LINEAR_OUTPUT, Linear, LowRankAdapter
from jaxmp.parallel.collectives import (
    enter_tensor_region,
    gather_positions,
    is_sequence_parallel,
    sequence_parallelism,
)
from jaxmp_kernels import backend, choices, fp8
from jaxmp_kernels.activation import Activation
from jaxmp_kernels.fp8 import E4M3, E5M2, Copies, Quantized, activation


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
    columns, down, policy = parts.columns, parts.down, parts.down.policy
    x, adapter_input = linear.with_adapter_input(x, columns)
    whole = enter_tensor_region(x)
    variables = [layer.weight for layer in (*columns, down)]
    weights, sinks = zip(*(weight.operands(beside=whole) for weight in variables), strict=True)
    rows = matmuls.as_rows(whole, weights[:-1], policy)
    *first, last = (
        Matmul.of(rows, policy, *own) for own in zip(variables, weights, sinks, strict=True)
    )
    learns = any(matmul.learns for matmul in first)
    static = _Static(parts.activation, tuple(first), last, learns and is_sequence_parallel())

    products, quantized = _project(static, learns and not static.regathers, rows, weights[:-1])
    products = [matmuls.from_rows(y, whole) for y in products]
    projected = linear.finish(columns, adapter_input, products, keys)
    inputs = [matmuls.as_rows(y, weights[-1:], policy) for y in projected]
    targets = jax.tree.map(lambda y: mark_varying(y, varying_axes(inputs[0])), (rows, sinks))
    y = _finish(static, inputs, x if static.regathers else quantized, weights, targets)
    y = linear.finish_row(down, matmuls.from_rows(y, projected[0]))
    return checkpoint_name(y, LINEAR_OUTPUT)


class _Static(NamedTuple):
    activation: Activation
    columns: tuple[Matmul, ...]
    down: Matmul
    regathers: bool  # The backward pass keeps only this rank's shard of the input's sequence.


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _project(static: _Static, keep: bool, x: jax.Array, weights: Any) -> tuple[Any, Quantized]:
    """Returns the column layers' products and, with `keep`, `x` for their weights' gradients."""
    products, quantized = fp8_matmuls.forward(static.columns, x, weights, keep=False)
    # Without a backward pass nothing reads the transpose, so the kernel need not write it.
    return products, quantized._replace(transposed=jnp.zeros_like(x.T, E4M3) if keep else None)


def _project_forward(static: _Static, keep: bool, x: jax.Array, weights: Any) -> Any:
    return fp8_matmuls.forward(static.columns, x, weights, keep=keep), None


_project.defvjp(_project_forward, lambda *_: (None, None))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _finish(static: _Static, inputs: Any, x: Any, weights: Any, targets: Any) -> jax.Array:
    """Returns the product of `down`. `targets` has the MLP's input and the weights' sinks."""
    function, down = activation.Forward(static.activation), static.down
    copies = [Copies(E4M3, matrix=True)]
    [output] = fp8.quantize_results(function, inputs, copies, implementation=down.implementation)
    return down.forward(output, weights[-1])


def _forward(static: _Static, inputs: Any, x: Any, weights: Any, targets: Any) -> Any:
    return _finish(static, inputs, x, weights, targets), (inputs, x, weights)


def _backward(static: _Static, saved: Any, y_grad: jax.Array) -> Any:
    (inputs, x, (*weights, last)), down = saved, static.down
    quantized = down.quantize_gradient(y_grad)
    if static.regathers:
        # Without the barrier, XLA would keep what the forward pass gathered.
        x, quantized = lax.optimization_barrier((x, quantized))
        x = _gathered_again(x, down)
    function, grad = activation.Backward(static.activation), down.input_gradient(quantized, last)
    # Each result is an operand of one weight's gradient, which reads it transposed.
    copies = [Copies(E5M2, matrix=True, transposed=matmul.learns) for matmul in static.columns]
    copies.append(Copies(E4M3, transposed=down.learns))
    *grads, output = fp8.quantize_results(
        function, [grad, *inputs], copies, implementation=down.implementation
    )
    last_grad = down.weight_gradient(output, quantized)
    x_grad, weight_grads = fp8_matmuls.backward(static.columns, x, weights, grads)
    # Only biases and LoRA read the gradients in the compute dtype. XLA drops them otherwise.
    *wide, _ = function(*(y.astype(jnp.float32) for y in (grad, *inputs)))
    wide = [y.astype(grad.dtype) for y in wide]
    return wide, None, None, (x_grad, (*weight_grads, last_grad))


_finish.defvjp(_forward, _backward)


def _gathered_again(shard: jax.Array, matmul: Matmul) -> Quantized:
    with sequence_parallelism(True):  # The backward pass is traced outside the forward's context.
        rows = gather_positions(shard).astype(matmul.dtype).reshape(-1, shard.shape[-1])
    return fp8.quantize(rows, Copies(E4M3, transposed=True), implementation=matmul.implementation)
