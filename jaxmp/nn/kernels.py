"""Decides whether a layer may take its fused path."""

from contextlib import AbstractContextManager

from jaxmp_kernels import Implementation, backend


def use_kernels(allowed: bool) -> AbstractContextManager[None]:
    """Returns a context that allows or forbids the Pallas kernels of the layers traced within it.

    By default attention, norms, MLPs and the loss take one wherever the GPU and the shapes allow
    it. They have a first derivative only. cuDNN attention and Adam have their own settings.
    """
    return backend.ModeChange(layer_kernels=bool(allowed))


def implementation() -> Implementation:
    """Returns the `implementation` for a layer's kernel.

    Call it in the forward pass, because the backward pass may be traced after `use_kernels` ends.
    """
    return None if backend.mode().layer_kernels else "xla"


def overrides(module: object, cls: type, *method_names: str) -> bool:
    """Returns whether `module` is no `cls`, or replaces one of the named methods of `cls`.

    A fused path does the work of some methods without calling them, so it asks this first. If the
    answer is yes, it must call the methods instead, and record why with `choices.note`.
    """
    return not isinstance(module, cls) or any(
        getattr(module, name) != getattr(cls, name).__get__(module) for name in method_names
    )
