"""The collectives of tensor and sequence parallelism. Without a manual tensor axis they do nothing.

Take Megatron's MLP on two ranks. Both hold x, and rank i holds the columns Ai and the rows Bi:

    y = gelu(x @ A0) @ B0 + gelu(x @ A1) @ B1            the + is an all-reduce

Megatron keeps the full gradient of a replicated array on every rank. Each has all of dy, computes
its own dxi, and all-reduces dx = dx0 + dx1 at the column layer's input (its operator f).

The training step keeps partial gradients: the true gradient is the sum of what the ranks hold.
Each rank starts from half the loss, and so holds some dyi. The transpose of the forward all-reduce
is an all-reduce, dy = dy0 + dy1, and dxi then stays partial. That is also one all-reduce in each
direction, but it is what JAX derives by itself under `check_vma=False`. So a model may use a
replicated parameter anywhere, unmarked, and the step sums its partial gradients once at the end.

A user's own `shard_map` gets full gradients, as in Megatron. JAX inserts the collectives under
`check_vma=True`, and the `custom_vjp`s at the end of this file do so under `check_vma=False`.
"""

import jax
import jax.numpy as jnp
from jax import lax

from jaxmp.mesh import TENSOR, manual_size, mark_varying, tracks_variance
from jaxmp.utils import nearest

_SEQUENCE_DIM = 1
partial_gradients = jax.make_user_context(False)
"""Under `partial_gradients(True)`, the caller divides the loss and sums the gradients, as above."""
sequence_parallelism = jax.make_user_context(False)
"""This context shards the sequence axis over the tensor ranks, outside tensor-parallel layers."""


def is_sequence_parallel() -> bool:
    return bool(sequence_parallelism.value) and manual_size(TENSOR) > 1


def sequence_shards() -> int:
    """Returns the number of ranks over which a block's sequence axis is sharded."""
    return manual_size(TENSOR) if is_sequence_parallel() else 1


def enter_tensor_region(x: jax.Array) -> jax.Array:
    """Prepares the input of a column-parallel layer, with its full sequence (Megatron's f)."""
    if manual_size(TENSOR) == 1 or partial_gradients.value:
        if is_sequence_parallel():
            _check_has_sequence(x)
        return gather_positions(x)
    return mark_varying(x, [TENSOR]) if tracks_variance() else _sum_backward(x)


def leave_tensor_region(x: jax.Array) -> jax.Array:
    """Sums a row-parallel layer's outputs (Megatron's g), or reduce-scatters their sequence."""
    if is_sequence_parallel():
        _check_has_sequence(x)
        return lax.psum_scatter(x, TENSOR, scatter_dimension=_SEQUENCE_DIM, tiled=True)
    return tensor_sum(x)


def gather_positions(x: jax.Array) -> jax.Array:
    """All-gathers the sequence axis of `x`, (batch, sequence, ...), for work that mixes tokens.

    Without sequence parallelism it returns `x`.
    """
    if not is_sequence_parallel():
        return x
    _check_has_sequence(x, min_ndim=2)
    return lax.all_gather(x, TENSOR, axis=_SEQUENCE_DIM, tiled=True)


def own_positions(x: jax.Array) -> jax.Array:
    """Returns this rank's shard of the sequence axis. It is the inverse of `gather_positions`."""
    if not is_sequence_parallel():
        return x
    _check_has_sequence(x, min_ndim=2)
    check_sequence_length(x.shape[_SEQUENCE_DIM], manual_size(TENSOR))
    return local_shard(x, _SEQUENCE_DIM)


def check_sequence_length(length: int, ranks: int) -> None:
    if length % ranks:
        raise ValueError(
            f"Sequence parallelism cannot divide a sequence of {length} among {ranks} tensor "
            f"ranks. Use a sequence length of {nearest.multiples(length, ranks)}."
        )


def local_shard(x: jax.Array, dim: int) -> jax.Array:
    length = x.shape[dim] // manual_size(TENSOR)
    return lax.dynamic_slice_in_dim(x, lax.axis_index(TENSOR) * length, length, dim % x.ndim)


def tensor_sum(x: jax.Array) -> jax.Array:
    """Returns the sum of `x` over the tensor ranks, on each of them."""
    if TENSOR not in jax.sharding.get_abstract_mesh().manual_axes:
        return x
    if tracks_variance():
        return lax.psum(mark_varying(x, [TENSOR]), TENSOR)
    if manual_size(TENSOR) == 1:
        return x
    return lax.psum(x, TENSOR) if partial_gradients.value else _sum_forward(x)


def with_reduced_gradient(x: jax.Array) -> jax.Array:
    """Marks a replicated result whose own backward rule needs the full gradient, not a partial."""
    return _sum_backward(x) if partial_gradients.value and manual_size(TENSOR) > 1 else x


def shared_by_shards(x: jax.Array) -> jax.Array:
    """Marks a replicated weight that each tensor rank applies to its own shard of the features."""
    is_summed = manual_size(TENSOR) == 1 or partial_gradients.value or tracks_variance()
    return x if is_summed else _sum_backward(x)


def gather_columns(x: jax.Array) -> jax.Array:
    """All-gathers the last dimension, which a column layer or a split LM head leaves sharded."""
    if manual_size(TENSOR) == 1:
        return x
    if tracks_variance():
        return lax.all_gather(x, TENSOR, axis=x.ndim - 1, tiled=True, to="invarying")
    return _all_gather_columns(x) if partial_gradients.value else _gather_forward(x)


def tensor_max(x: jax.Array) -> jax.Array:
    return lax.pmax(x, TENSOR) if manual_size(TENSOR) > 1 else x


def _check_has_sequence(x: jax.Array, min_ndim: int = 3) -> None:
    if jnp.ndim(x) < min_ndim:
        raise ValueError(
            f"Sequence parallelism shards arrays of shape (batch, sequence, features), but got "
            f"{jnp.shape(x)}. Keep those dimensions in the hidden states, or turn it off."
        )


def _all_gather_columns(x: jax.Array) -> jax.Array:
    return lax.all_gather(x, TENSOR, axis=x.ndim - 1, tiled=True)


_sum_backward = jax.custom_vjp(lambda x: x)
_sum_backward.defvjp(lambda x: (x, None), lambda _, grad: (lax.psum(grad, TENSOR),))

_sum_forward = jax.custom_vjp(lambda x: lax.psum(x, TENSOR))
_sum_forward.defvjp(lambda x: (_sum_forward(x), None), lambda _, grad: (grad,))

_gather_forward = jax.custom_vjp(_all_gather_columns)
_gather_forward.defvjp(
    lambda x: (_all_gather_columns(x), None), lambda _, grad: (local_shard(grad, -1),)
)
