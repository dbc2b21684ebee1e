"""Recognizes gradients that `optax.clip_by_global_norm` has just clipped, in the current trace.

XLA cannot fuse that clipping into a kernel, so it would write out every clipped gradient for the
kernel to read back. Given the gradients as they were, the kernel clips them as it loads them, with
the same roundings, and XLA drops the pass. What is recognized is the arithmetic itself,

    lax.select(is_small, gradient, (gradient / norm) * max_norm)

so anything else, like any call outside `jit`, simply keeps that pass. Only this module reads a
tracer's `parent` and `val`, which JAX does not document. A test fails if a new JAX drops them.
"""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.extend.core import primitives

from jaxmp.mesh import varying_axes
from jaxmp.optim.layout import LeafLayout
from jaxmp_kernels.remainder import Gradient


class Clipping(NamedTuple):
    """Holds each gradient before clipping, or None, and the `AdamScalars` that clip those."""

    unclipped: list[jax.Array | None]
    inverse_norm: jax.typing.ArrayLike = 1.0
    max_norm: jax.typing.ArrayLike = 1.0


class _Match(NamedTuple):
    gradient: jax.Array
    is_small: jax.Array
    norm: jax.Array
    max_norm: jax.Array

    @property
    def scalars(self) -> Hashable:
        """Returns a key that is equal for gradients that are clipped by the same numbers."""
        return self.gradient.dtype, *map(_source, self[1:])


def find(grads: Sequence[Gradient], layouts: Sequence[LeafLayout]) -> Clipping:
    """Finds how the largest clipped gradient was clipped, and all that were clipped alike."""
    matches = list(map(_match, grads, layouts))
    largest = max(filter(None, matches), key=lambda match: match.gradient.size, default=None)
    if largest is None:
        return Clipping([None] * len(grads))
    return Clipping(
        [x.gradient if x and x.scalars == largest.scalars else None for x in matches],
        jnp.where(largest.is_small, 1, 1 / largest.norm.astype(jnp.float32)),
        jnp.where(largest.is_small, 1, largest.max_norm.astype(jnp.float32)),
    )


def _match(clipped: Gradient, layout: LeafLayout) -> _Match | None:
    if not (choice := _operands(clipped, primitives.select_n_p)) or len(choice) != 3:
        return None
    is_small, scaled, gradient = choice
    if not (product := _operands(scaled, primitives.mul_p)):
        return None
    if not (quotient := _operands(product[0], primitives.div_p)) or quotient[0] is not gradient:
        return None
    match = _Match(gradient, is_small, quotient[1], product[1])
    if is_small.dtype != bool or any(x.ndim or varying_axes(x) for x in match[1:]):
        return None
    # A partial gradient has to be clipped before it is summed over the devices.
    return None if varying_axes(gradient) - set(layout.param_axes) else match


def _operands(x: Any, primitive: core.Primitive) -> list[Any]:
    """Returns the operands from which `primitive` computed `x`, or none if it did not."""
    equation = getattr(x, "parent", None)
    is_its_result = getattr(equation, "primitive", None) is primitive
    return list(getattr(equation, "in_tracers", ())) if is_its_result else []


def _source(scalar: Any) -> Hashable:
    """Identifies a scalar, which Optax casts, or writes as a constant, anew for each gradient."""
    if cast := _operands(scalar, primitives.convert_element_type_p):
        return scalar.dtype, _source(cast[0])
    variable = getattr(scalar, "val", None)
    return ("constant", float(variable.val)) if isinstance(variable, core.Literal) else id(scalar)
