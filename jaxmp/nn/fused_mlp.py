"""Runs an MLP with its bias, activation, gate and dropout fused into the matmuls, as epilogues.

The forward kernel is the matmul of the layer that the activation follows: `up`, or in a gated MLP
`gate`, whose epilogue also multiplies by the output of `up`. The backward kernel is the matmul
`grad @ down.T`. `jaxmp_kernels.activation` says what passes from one to the other. LoRA's low-rank
terms join both matmuls as further steps along K.

The gradient of the activation's input goes to the output of an ordinary column layer that nothing
reads. XLA removes that layer's matmuls, and its backward pass supplies the gradients of `x`, of
its weight and of its adapter, with the collectives that they need.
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
from jaxmp.nn.dropout import has_hashed_masks, token_seeds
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
        return "lacks the dropout masks of runs that began in checkpoint format 1 or 2"
    if parts.dropout and x.ndim != 3:
        return f"needs (batch, sequence, hidden) for dropout, not the shape {x.shape}"
    return None


def fused_mlp(x: jax.Array, keys: jax.Array | None, parts: Parts) -> jax.Array:
    """Returns the output of the MLP, for which `can_fuse` must hold."""
    first, down = parts.columns[0], parts.down
    (unread, *others), low_rank_input = _project(x, keys, parts.columns)

    def rows(array: jax.Array) -> jax.Array:
        array = mark_varying(array.astype(unread.dtype), varying_axes(unread))
        return array.reshape(-1, array.shape[-1])

    def operands_of(layer: Linear) -> tuple[jax.Array, jax.Array]:
        return layer.weight.operands(beside=unread)

    pairs = [(rows(enter_tensor_region(x)), operands_of(first)[0])]
    if isinstance(first.adapter, LowRankAdapter):
        pairs.append((rows(enter_tensor_region(low_rank_input)), operands_of(first.adapter.b)[0]))
    factor = bias = bias_sink = hashed = None
    if others:
        factor = rows(checkpoint_name(with_bias(parts.columns[1], others[0]), LINEAR_OUTPUT))
    if first.bias is not None:
        bias, bias_sink = first.bias.operands(unread)[0], first.bias.read(jnp.float32, unread)
    if keys is not None and parts.dropout:
        hashed = _hashed(keys, unread.shape)
    # Both `down` and its adapter's A multiply the activation's output.
    last = down.adapter if isinstance(down.adapter, LowRankAdapter) else None
    readers = [down] if last is None else [down, last.a]
    values, sinks = zip(*map(operands_of, readers), strict=True)
    # If the block runs again for the backward pass and nothing there needs this MLP's output, an
    # ordinary matmul gives the activation's input. Then neither pass writes what it does not need.
    reruns = recomputed.value == "all but the output" and last is None and not parts.dropout
    saves_memory = recomputed.value == "all but linear layers" and parts.activation != "relu"
    keeps_input = bool(others) or reruns or saves_memory
    static = _Static(
        Form(parts.activation, "input" if keeps_input else "derivative", parts.dropout),
        learns_bias=first.bias is not None and not first.bias.is_frozen,
        grad_dtypes=tuple(None if x.weight.is_frozen else x.policy.grad_dtype for x in readers),
        sink_dtypes=tuple(sink.dtype for sink in sinks),
    )
    kept = rows(with_bias(first, unread)) if reruns else None
    operands = _Operands(pairs, bias, hashed, values, kept)
    outputs = _mlp(static, operands, factor, _Sinks(rows(unread), bias_sink, sinks))
    y, *reduced = (
        finish_row(layer, output.reshape(*unread.shape[:-1], -1))
        for layer, output in zip(readers, outputs, strict=True)
    )
    if last is not None:
        y += last.b(last.scaled(checkpoint_name(reduced[0], LINEAR_OUTPUT)))
    return checkpoint_name(y, LINEAR_OUTPUT)


def _project(
    x: jax.Array, keys: jax.Array | None, layers: Sequence[Linear]
) -> tuple[list[jax.Array], Any]:
    """Returns the column layers' outputs without their biases, and the input of the first's B."""
    adapters: dict[int, Any] = {n: layer.adapter for n, layer in enumerate(layers) if layer.adapter}
    if not adapters:
        return column_matmuls(x, layers), None
    x, adapter_input = matmuls.fan_out(x, 2)
    ys, group, inputs = column_matmuls(x, layers), list(adapters.values()), {}
    for n, reduced in zip(adapters, group[0].reduce(group, adapter_input, keys), strict=True):
        inputs[n] = adapters[n].scaled(reduced).astype(ys[n].dtype)
        ys[n] += adapters[n].b(inputs[n])
    return ys, inputs.get(0)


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

    @property
    def needs_output(self) -> bool:
        return any(dtype is not None for dtype in self.grad_dtypes)


class _Operands(NamedTuple):
    pairs: Sequence[matmul.Pair]
    bias: jax.Array | None
    hashed: Sequence[jax.Array] | None
    weights: Sequence[jax.Array]  # Each multiplies the activation's output.
    kept: jax.Array | None  # The backward pass takes this, if given, in place of the kernel's.


class _Sinks(NamedTuple):
    input: jax.Array  # It stands for the activation's input.
    bias: jax.Array | None
    weights: tuple[jax.Array | None, ...]


def _run(static: _Static, operands: _Operands, factor: Any, *, keep: bool) -> Any:
    inner, kept = matmul_activation(
        [(x, weight.astype(x.dtype)) for x, weight in operands.pairs],
        static.form,
        bias=operands.bias,
        factor=factor,
        hashed=operands.hashed,
        keep=keep,
    )
    ys = [
        matmuls.contract(inner, 1, w.astype(inner.dtype), 0, inner.dtype) for w in operands.weights
    ]
    return ys, inner, kept


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _mlp(static: _Static, operands: _Operands, factor: Any, sinks: _Sinks) -> list[jax.Array]:
    """Returns the activation's output times each of the weights."""
    return _run(static, operands, factor, keep=False)[0]


def _forward(static: _Static, operands: _Operands, factor: Any, _: _Sinks) -> Any:
    ys, inner, kept = _run(static, operands, factor, keep=operands.kept is None)
    kept = checkpoint_name(kept, LINEAR_OUTPUT) if operands.kept is None else operands.kept
    if static.form.keeps == "input" or not static.needs_output:
        inner = None
    elif static.form.activation == "relu":
        inner = kept  # They are one array, which selective checkpointing knows by this name.
    return ys, (inner, kept, factor, operands.weights)


def _backward(static: _Static, saved: Any, grads: Sequence[jax.Array]) -> Any:
    inner, kept, factor, weights = saved
    found = matmul_activation_backward(
        [(grad, weight.astype(grad.dtype)) for grad, weight in zip(grads, weights, strict=True)],
        static.form,
        kept,
        factor=factor,
        bias=static.learns_bias,
        output=static.needs_output and inner is None,
    )
    output: Any = found.output if inner is None else inner
    weight_grads = tuple(
        None if dtype is None else matmuls.contract(output, 0, grad, 0, dtype).astype(sink_dtype)
        for grad, dtype, sink_dtype in zip(
            grads, static.grad_dtypes, static.sink_dtypes, strict=True
        )
    )
    return None, found.factor, _Sinks(found.input, found.bias, weight_grads)


_mlp.defvjp(_forward, _backward)
