"""Runs an MLP with its bias, activation, gate and dropout fused into the matmuls, as epilogues.

The forward kernel is the matmul of `up`, or of `gate` and `up` together. The backward kernel is
the matmul `grad @ down.T`. `jaxmp_kernels.activation` says what passes from one to the other.
LoRA's low-rank terms join both matmuls as further steps along K.

The backward kernel's gradients go to the outputs of ordinary column layers that nothing reads. XLA
removes those layers' matmuls, and their backward pass supplies the gradients of `x`, of their
weights and of their adapters, with the collectives that they need.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike

from jaxmp.mesh import TENSOR, manual_index, mark_varying, varying_axes
from jaxmp.nn import kernels, matmuls
from jaxmp.nn.dropout import LACKS_DRAWN_MASKS, has_hashed_masks, token_seeds
from jaxmp.nn.linear import (
    LINEAR_OUTPUT,
    Linear,
    LowRankAdapter,
    column_matmuls,
    finish_row,
    recomputed,
    with_bias,
)
from jaxmp.parallel.collectives import enter_tensor_region, sequence_shards
from jaxmp_kernels import backend, choices, matmul
from jaxmp_kernels.activation import (
    Activation,
    Form,
    Keeps,
    matmul_activation,
    matmul_activation_backward,
)


class Parts(NamedTuple):
    """Describes one call of an MLP."""

    columns: Sequence[Linear]  # The activation follows the first. A second one is its factor.
    down: Linear
    activation: Activation
    dropout: float  # It is 0 in a call without dropout keys.
    fuse: bool


def can_fuse(x: jax.Array, keys: jax.Array | None, parts: Parts) -> bool:
    """Returns and records whether the kernel runs."""
    layers = [*parts.columns, parts.down]
    if any(kernels.overrides(layer, Linear, "__call__") for layer in layers):
        choices.note(matmul.KERNEL, "needs linear layers that keep jaxmp's Linear.__call__")
        return False
    weights = [layer.weight.get_value() for layer in layers]
    rows, dtype = x.size // x.shape[-1] * sequence_shards(), parts.down.policy.compute_dtype
    unsupported = _unsupported(x, keys, parts) if parts.fuse else "is turned off by fuse=False"
    for weight in weights:
        unsupported = unsupported or matmul.unsupported(rows, weight.shape, dtype)
    reason = backend.why_not(matmul.KERNEL, kernels.implementation(), unsupported, x, *weights)
    choices.note(matmul.KERNEL, reason)
    return reason is None


def _unsupported(x: jax.Array, keys: jax.Array | None, parts: Parts) -> str | None:
    layers, last = [*parts.columns, parts.down], parts.down.adapter
    if any(layer.policy != parts.down.policy for layer in layers):
        return "needs the same policy in all linear layers"
    if any(layer.adapter and not isinstance(layer.adapter, LowRankAdapter) for layer in layers):
        return "takes no adapter but LoRA on the MLP's linear layers"
    if isinstance(last, LowRankAdapter) and last.dropout and keys is not None:
        return "has no LoRA dropout on the input of the MLP's last layer"
    if parts.dropout and not has_hashed_masks():
        return LACKS_DRAWN_MASKS
    if parts.dropout and x.ndim != 3:
        return f"needs (batch, sequence, hidden) for dropout, not the shape {x.shape}"
    return None


def fused_mlp(x: jax.Array, keys: jax.Array | None, parts: Parts) -> jax.Array:
    """Returns the output of the MLP, for which `can_fuse` must hold."""
    columns, (first, *second), down = parts.columns, parts.columns, parts.down
    unread, b_inputs = _project(x, keys, columns)
    like = unread[0]
    # The kernel sums the gradient of the first bias. A second one gets its own from XLA.
    unread[1:] = map(with_bias, second, unread[1:])
    bias_sink = None if first.bias is None else first.bias.read(jnp.float32, like)
    # Both `down` and its adapter's A multiply the activation's output.
    last = down.adapter if isinstance(down.adapter, LowRankAdapter) else None
    readers = [down] if last is None else [down, last.a]
    weights, sinks = zip(*(layer.weight.operands(like) for layer in readers), strict=True)
    # If the block runs again for the backward pass and nothing there needs this MLP's output, the
    # ordinary layers give the inputs. Then neither pass writes what it does not need.
    reruns = recomputed.value == "all but the output" and last is None and not parts.dropout
    operands = _Operands(
        _terms(x, columns, b_inputs, like),
        [None if layer.bias is None else layer.bias.operands(like)[0] for layer in columns],
        _hashed(keys, like.shape) if keys is not None and parts.dropout else None,
        weights,
        [_rows(y, like) for y in (with_bias(first, like), *unread[1:])] if reruns else None,
    )
    static = _Static(
        Form(parts.activation, "inputs" if reruns else _least_to_keep(parts), parts.dropout),
        learns_bias=first.bias is not None and not first.bias.is_frozen,
        grad_dtypes=tuple(None if x.weight.is_frozen else x.policy.grad_dtype for x in readers),
        sink_dtypes=tuple(sink.dtype for sink in sinks),
    )
    outputs = _mlp(static, operands, _Sinks([_rows(y, like) for y in unread], bias_sink, sinks))
    y, *reduced = (
        finish_row(layer, output.reshape(*like.shape[:-1], -1))
        for layer, output in zip(readers, outputs, strict=True)
    )
    if last is not None:
        y += last.b(last.scaled(checkpoint_name(reduced[0], LINEAR_OUTPUT)))
    return checkpoint_name(y, LINEAR_OUTPUT)


def _project(
    x: jax.Array, keys: jax.Array | None, layers: Sequence[Linear]
) -> tuple[list[jax.Array], dict[int, jax.Array]]:
    """Returns the column layers' outputs without biases and, by layer, the inputs of LoRA's B."""
    adapters: dict[int, Any] = {n: layer.adapter for n, layer in enumerate(layers) if layer.adapter}
    if not adapters:
        return column_matmuls(x, layers), {}
    x, adapter_input = matmuls.fan_out(x, 2)
    ys, group, b_inputs = column_matmuls(x, layers), list(adapters.values()), {}
    for n, reduced in zip(adapters, group[0].reduce(group, adapter_input, keys), strict=True):
        b_inputs[n] = adapters[n].scaled(reduced).astype(ys[n].dtype)
        ys[n] += adapters[n].b(b_inputs[n])
    return ys, b_inputs


def _least_to_keep(parts: Parts) -> Keeps:
    """Chooses what moves the fewest bytes, or under selective checkpointing keeps the fewest."""
    if len(parts.columns) == 2:
        return "inputs" if parts.down.policy.compute_dtype == jnp.float16 else "output"
    saves_memory = recomputed.value == "all but linear layers" and parts.activation != "relu"
    return "inputs" if saves_memory else "derivative"


def _rows(x: jax.Array, like: jax.Array) -> jax.Array:
    return mark_varying(x.astype(like.dtype), varying_axes(like)).reshape(-1, x.shape[-1])


def _terms(
    x: jax.Array, layers: Sequence[Any], b_inputs: dict[int, jax.Array], like: jax.Array
) -> list[matmul.Term]:
    """Returns the forward kernel's terms: the layers' own, and one for all of their adapters."""

    def value(layer: Any) -> jax.Array:
        return layer.weight.operands(like)[0].astype(like.dtype)

    terms = [(_rows(enter_tensor_region(x), like), *map(value, layers))]
    if b_inputs:
        # The inputs stand side by side, and each layer's B has rows of zeros for the other's.
        inputs = jnp.concatenate(list(b_inputs.values()), -1)
        bs = {n: value(layers[n].adapter.b) for n in b_inputs}
        stacked = (
            jnp.vstack([b if n == own else jnp.zeros_like(b) for n, b in bs.items()])
            for own in range(len(layers))
        )
        terms.append((_rows(enter_tensor_region(inputs), like), *stacked))
    return terms


def _hashed(keys: jax.Array, shape: tuple[int, ...]) -> list[jax.Array]:
    """Returns each token's two dropout seeds, and the global indices of this rank's features."""
    seeds = token_seeds(keys, shape, split=-1).reshape(-1, 2)
    features = jnp.arange(shape[-1]) + manual_index(TENSOR) * shape[-1]
    return [seeds[:, :1], seeds[:, 1:], features.astype(jnp.uint32)[None]]


class _Static(NamedTuple):
    form: Form
    learns_bias: bool
    grad_dtypes: tuple[DTypeLike | None, ...]  # A frozen weight's is None.
    sink_dtypes: tuple[jnp.dtype, ...]


class _Operands(NamedTuple):
    terms: Sequence[matmul.Term]
    biases: Sequence[jax.Array | None]
    hashed: Sequence[jax.Array] | None
    weights: Sequence[jax.Array]  # Each multiplies the activation's output.
    kept: list[jax.Array] | None  # The backward pass takes these, if given, and not the kernel's.


class _Sinks(NamedTuple):
    inputs: list[Any]  # They stand for the activation's input, and for a gated MLP's factor.
    bias: jax.Array | None
    weights: tuple[jax.Array | None, ...]


def _run(static: _Static, operands: _Operands, *, keep: bool) -> Any:
    terms, biases, hashed, weights, _ = operands
    inner, kept = matmul_activation(terms, static.form, biases=biases, hashed=hashed, keep=keep)
    ys = [matmuls.contract(inner, 1, w.astype(inner.dtype), 0, inner.dtype) for w in weights]
    return ys, inner, kept


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _mlp(static: _Static, operands: _Operands, sinks: _Sinks) -> list[jax.Array]:
    """Returns the activation's output times each of the weights."""
    return _run(static, operands, keep=False)[0]


def _forward(static: _Static, operands: _Operands, _: _Sinks) -> Any:
    ys, inner, kept = _run(static, operands, keep=operands.kept is None)
    named = operands.kept or [checkpoint_name(x, LINEAR_OUTPUT) for x in kept]
    if kept and kept[-1] is inner:
        inner = named[-1]  # Selective checkpointing would otherwise compute it again.
    is_needed = static.form.keeps != "inputs" and any(x is not None for x in static.grad_dtypes)
    return ys, (inner if is_needed else None, named, operands.weights)


def _backward(static: _Static, saved: Any, grads: Sequence[jax.Array]) -> Any:
    inner, kept, weights = saved
    terms = [(grad, weight.astype(grad.dtype)) for grad, weight in zip(grads, weights, strict=True)]
    rewrites = inner is None and any(dtype is not None for dtype in static.grad_dtypes)
    found = matmul_activation_backward(
        terms, static.form, kept, bias=static.learns_bias, output=rewrites
    )
    output: Any = found.output if rewrites else inner

    def weight_grad(grad: jax.Array, dtype: Any, sink_dtype: Any) -> Any:
        if dtype is None:
            return None
        return matmuls.contract(output, 0, grad, 0, dtype).astype(sink_dtype)

    weight_grads = tuple(map(weight_grad, grads, static.grad_dtypes, static.sink_dtypes))
    return None, _Sinks([found.input, found.factor][: len(kept)], found.bias, weight_grads)


_mlp.defvjp(_forward, _backward)
