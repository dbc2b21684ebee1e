"""The switch for the layers' Pallas kernels."""

from contextlib import AbstractContextManager

import jax

from jaxmp_kernels import Implementation

_allowed = jax.make_user_context(True)


def use_kernels(allowed: bool) -> AbstractContextManager[None]:
    """With False, layers that are traced in this context leave all their work to XLA.

    Otherwise norms, MLPs and the loss take a Pallas kernel where the GPU and the shapes allow it.
    Kernels have a first derivative only.
    """
    return _allowed(bool(allowed))


def implementation() -> Implementation:
    """Ask in the forward pass: the backward pass may be traced after the context has ended."""
    return None if _allowed.value else "xla"
