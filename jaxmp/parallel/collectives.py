"""The tensor axis's collectives. Each is the identity outside a `shard_map` over that axis.

Under `check_vma=False` JAX would multiply the gradient of a `psum` by the axis size, so there
they carry their own derivatives.
"""

import jax
from jax import lax

from jaxmp.mesh import TENSOR, manual_size, mark_varying, tracks_variance


def enter_tensor_region(x: jax.Array) -> jax.Array:
    """Marks `x`, equal on all ranks, as the input of split work: its gradient is summed."""
    if manual_size(TENSOR) == 1:
        return x
    return mark_varying(x, [TENSOR]) if tracks_variance() else _sum_backward(x)


def leave_tensor_region(x: jax.Array) -> jax.Array:
    """Sums the ranks' partial results."""
    if TENSOR not in jax.sharding.get_abstract_mesh().manual_axes:
        return x
    if tracks_variance():
        return lax.psum(mark_varying(x, [TENSOR]), TENSOR)
    return _sum_forward(x) if manual_size(TENSOR) > 1 else x


def gather_columns(x: jax.Array) -> jax.Array:
    """Joins the ranks' parts of the last dimension."""
    if manual_size(TENSOR) == 1:
        return x
    if tracks_variance():
        return lax.all_gather(x, TENSOR, axis=x.ndim - 1, tiled=True, to="invarying")
    return _gather_forward(x)


def tensor_max(x: jax.Array) -> jax.Array:
    return lax.pmax(x, TENSOR) if manual_size(TENSOR) > 1 else x


@jax.custom_vjp
def _sum_backward(x: jax.Array) -> jax.Array:
    return x


@jax.custom_vjp
def _sum_forward(x: jax.Array) -> jax.Array:
    return lax.psum(x, TENSOR)


@jax.custom_vjp
def _gather_forward(x: jax.Array) -> jax.Array:
    return lax.all_gather(x, TENSOR, axis=x.ndim - 1, tiled=True)


def _own_columns(_: None, grad: jax.Array) -> tuple[jax.Array]:
    width = grad.shape[-1] // manual_size(TENSOR)
    return (lax.dynamic_slice_in_dim(grad, lax.axis_index(TENSOR) * width, width, grad.ndim - 1),)


_gather_forward.defvjp(lambda x: (_gather_forward(x), None), _own_columns)
_sum_backward.defvjp(lambda x: (x, None), lambda _, grad: (lax.psum(grad, TENSOR),))
_sum_forward.defvjp(lambda x: (_sum_forward(x), None), lambda _, grad: (grad,))
