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


def overrides(module: object, cls: type, *method_names: str) -> bool:
    """Returns whether `module` is no `cls`, or replaces one of the named methods of `cls`.

    A fused path does the work of some methods without calling them, so it asks this first. If the
    answer is yes, it must call the methods instead, and record why with `choices.note`.
    """
    return not isinstance(module, cls) or any(
        getattr(module, name) != getattr(cls, name).__get__(module) for name in method_names
    )
