"""Records which kernels a trace takes, and why it leaves the others to XLA."""

import contextlib
from collections.abc import Iterator

import jax

from jaxmp_kernels.hardware import Kernel


class Choices:
    """Lists the kernels in use and, for each that falls back to XLA, the first reason.

    A reason completes the sentence "The kernel ...". A kernel that serves only some of its calls is
    in both `used` and `reasons`.
    """

    def __init__(self) -> None:
        self.used: list[str] = []
        self.reasons: dict[str, str] = {}


# It is part of the key of JAX's trace caches, so no cached trace can hide a choice.
_recording = jax.make_user_context(None)


@contextlib.contextmanager
def recording() -> Iterator[Choices]:
    """Collects the choices of everything that is traced within this context."""
    with _recording(choices := Choices()):
        yield choices


def note(kernel: Kernel, reason: str | None) -> None:
    """Records that `kernel` is used or, given a reason, that XLA does its work."""
    if (choices := _recording.value) is None:
        return
    if reason is not None:
        choices.reasons.setdefault(kernel.name, reason)
    elif kernel.name not in choices.used:
        choices.used.append(kernel.name)
