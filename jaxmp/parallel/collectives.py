"""The tensor axis's collectives. Each is the identity outside a `shard_map` over that axis.

An array that is equal on all ranks can have its gradient in two forms. In the training step each
rank holds a term of it. That is what JAX's own derivatives give under `check_vma=False`, and it is
right wherever a model uses a parameter. In a user's `shard_map` each rank holds all of it, which
under `check_vma=False` takes the derivatives that are written out here.
"""

from contextlib import AbstractContextManager

import jax
import jax.numpy as jnp
from jax import lax

from jaxmp.mesh import TENSOR, manual_size, mark_varying, tracks_variance
from jaxmp.utils import nearest

_POSITIONS = 1
_in_step = jax.make_user_context(False)
_sequence_parallel = jax.make_user_context(False)


def partial_gradients() -> AbstractContextManager[None]:
    """The caller divides the loss by the tensor size, and sums unsplit parameters' gradients."""
    return _in_step(True)


def sequence_parallelism(on: bool) -> AbstractContextManager[None]:
    """Outside the tensor region, each rank holds only some of the positions."""
    return _sequence_parallel(on)


def is_sequence_parallel() -> bool:
    return bool(_sequence_parallel.value) and manual_size(TENSOR) > 1


def sequence_shards() -> int:
    """Among how many ranks a block's positions are divided."""
    return manual_size(TENSOR) if is_sequence_parallel() else 1


def enter_tensor_region(x: jax.Array) -> jax.Array:
    """The input of work that the ranks divide, with all its positions."""
    if manual_size(TENSOR) == 1 or _in_step.value:
        if is_sequence_parallel():
            _check_has_positions(x)
        return gather_positions(x)
    return mark_varying(x, [TENSOR]) if tracks_variance() else _sum_backward(x)


def leave_tensor_region(x: jax.Array) -> jax.Array:
    """Sums the ranks' partial results. Under sequence parallelism each keeps its positions."""
    if is_sequence_parallel():
        _check_has_positions(x)
        return lax.psum_scatter(x, TENSOR, scatter_dimension=_POSITIONS, tiled=True)
    return tensor_sum(x)


def gather_positions(x: jax.Array) -> jax.Array:
    """All positions of `x`, (samples, positions, ...), for work that mixes them in a block.

    Without sequence parallelism `x` has them already.
    """
    if not is_sequence_parallel():
        return x
    _check_has_positions(x, least=2)
    return lax.all_gather(x, TENSOR, axis=_POSITIONS, tiled=True)


def own_positions(x: jax.Array) -> jax.Array:
    """The inverse of `gather_positions`: the positions that this rank holds in a block."""
    if not is_sequence_parallel():
        return x
    _check_has_positions(x, least=2)
    check_sequence_length(x.shape[_POSITIONS], manual_size(TENSOR))
    return local_shard(x, _POSITIONS)


def check_sequence_length(length: int, ranks: int) -> None:
    if length % ranks:
        raise ValueError(
            f"Sequence parallelism cannot divide {length} positions among {ranks} tensor ranks. "
            f"Use a sequence length of {nearest.multiples(length, ranks)}."
        )


def local_shard(x: jax.Array, dim: int) -> jax.Array:
    length = x.shape[dim] // manual_size(TENSOR)
    return lax.dynamic_slice_in_dim(x, lax.axis_index(TENSOR) * length, length, dim % x.ndim)


def tensor_sum(x: jax.Array) -> jax.Array:
    """The sum of `x` over the tensor ranks, on each of them."""
    if TENSOR not in jax.sharding.get_abstract_mesh().manual_axes:
        return x
    if tracks_variance():
        return lax.psum(mark_varying(x, [TENSOR]), TENSOR)
    if manual_size(TENSOR) == 1:
        return x
    return lax.psum(x, TENSOR) if _in_step.value else _sum_forward(x)


def with_reduced_gradient(x: jax.Array) -> jax.Array:
    """For a result that is equal on all ranks, and whose own derivative needs all the gradient."""
    return _sum_backward(x) if _in_step.value and manual_size(TENSOR) > 1 else x


def gather_columns(x: jax.Array) -> jax.Array:
    """Joins the ranks' parts of the last dimension, as a column layer or a split table gives it."""
    if manual_size(TENSOR) == 1:
        return x
    if tracks_variance():
        return lax.all_gather(x, TENSOR, axis=x.ndim - 1, tiled=True, to="invarying")
    return _join_columns(x) if _in_step.value else _gather_forward(x)


def tensor_max(x: jax.Array) -> jax.Array:
    return lax.pmax(x, TENSOR) if manual_size(TENSOR) > 1 else x


def _check_has_positions(x: jax.Array, least: int = 3) -> None:
    if jnp.ndim(x) < least:
        raise ValueError(
            f"Sequence parallelism divides arrays of shape (samples, positions, features), but got "
            f"{jnp.shape(x)}. Keep those dimensions in the stream and the blocks, or turn it off."
        )


def _join_columns(x: jax.Array) -> jax.Array:
    return lax.all_gather(x, TENSOR, axis=x.ndim - 1, tiled=True)


@jax.custom_vjp
def _sum_backward(x: jax.Array) -> jax.Array:
    return x


@jax.custom_vjp
def _sum_forward(x: jax.Array) -> jax.Array:
    return lax.psum(x, TENSOR)


_gather_forward = jax.custom_vjp(_join_columns)
_gather_forward.defvjp(lambda x: (_join_columns(x), None), lambda _, grad: (local_shard(grad, -1),))
_sum_backward.defvjp(lambda x: (x, None), lambda _, grad: (lax.psum(grad, TENSOR),))
_sum_forward.defvjp(lambda x: (_sum_forward(x), None), lambda _, grad: (grad,))
