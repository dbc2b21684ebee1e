"""Creates weights, already sharded under a mesh, with values that do not depend on the mesh."""

import functools

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

from jaxmp.mesh import TENSOR
from jaxmp.parallel.weight import Weight, tensor_spec
from jaxmp.policy import Policy
from jaxmp.utils import nearest


def normal(
    key: jax.Array,
    shape: tuple[int, ...],
    std: float,
    policy: Policy,
    tensor_dim: int | None = None,
    drawn_rows: int | None = None,
) -> Weight:
    """Draws a normally distributed weight. Any rows after the first `drawn_rows` are zero."""
    rows = shape[0] if drawn_rows is None else drawn_rows
    value = _draw(key, std, rows, shape, jnp.dtype(policy.param_dtype), _spec(shape, tensor_dim))
    return Weight(value, grad_dtype=policy.grad_dtype, tensor_dim=tensor_dim)


def constant(
    value: float, shape: tuple[int, ...], policy: Policy, tensor_dim: int | None = None
) -> Weight:
    array = jnp.broadcast_to(
        jnp.asarray(value, policy.param_dtype), shape, out_sharding=_spec(shape, tensor_dim)
    )
    return Weight(array, grad_dtype=policy.grad_dtype, tensor_dim=tensor_dim)


@functools.partial(jax.jit, static_argnums=(2, 3, 4, 5))
def _draw(
    key: jax.Array, std: float, rows: int, shape: tuple[int, ...], dtype: jnp.dtype, spec: P | None
) -> jax.Array:
    # Drawing in fp32 starts every precision recipe from the same weights, up to its rounding.
    value = (jax.random.normal(key, shape, jnp.float32, out_sharding=spec) * std).astype(dtype)
    if rows == shape[0]:
        return value
    return jnp.where(jax.lax.broadcasted_iota(int, shape, 0, out_sharding=spec) < rows, value, 0)


def _spec(shape: tuple[int, ...], tensor_dim: int | None) -> P | None:
    mesh = jax.sharding.get_abstract_mesh()
    if tensor_dim is None or TENSOR not in mesh.explicit_axes or mesh.shape[TENSOR] == 1:
        return None
    check_divides(shape[tensor_dim], mesh.shape[TENSOR], f"A weight of shape {shape}")
    return tensor_spec(tensor_dim)


def check_divides(length: int, ranks: int, what: str) -> None:
    if length % ranks:
        raise ValueError(
            f"{what} cannot be split over {ranks} tensor ranks: {length} does not divide by "
            f"{ranks}. Make it {nearest.multiples(length, ranks)}, or use a tensor size of "
            f"{nearest.divisors(ranks, length)}."
        )
