"""Finds out which fused kernels a run's step uses, and says why it cannot use the others."""

import contextlib
from collections.abc import Iterator

from jax.sharding import Mesh

from jaxmp.engine.step import TrainStep
from jaxmp.mesh import tracing_on
from jaxmp.nn import cudnn
from jaxmp.utils.trees import PyTree
from jaxmp_kernels import adam, attention, backend, choices, fp8, layer_norm, matmul, softmax

# The flag that turns each kernel off.
_FLAGS = {
    attention.KERNEL.name: "--model.attention xla",
    layer_norm.KERNEL.name: "--no-kernels",
    matmul.KERNEL.name: "--no-kernels",
    softmax.KERNEL.name: "--no-kernels",
    adam.KERNEL.name: "--optimizer.implementation xla",
}
_OPTIONAL = {fp8.KERNEL.name: "--no-kernels"}  # These are not mentioned unless a run needs them.


@contextlib.contextmanager
def tracing(step: TrainStep, mesh: Mesh, batch: PyTree) -> Iterator[choices.Choices | None]:
    """Traces `step` on the shapes in `batch`, and yields its choices, or None without a GPU.

    A step that runs within the context reuses this trace.
    """
    with tracing_on(mesh):
        has_gpu = backend.target().capability is not None
    if not has_gpu:
        yield None
        return
    with choices.recording() as found:
        step.trace(batch)
        yield found


def libraries(found: choices.Choices | None) -> str:
    """Names what computes attention and Adam, as in "cuDNN attention and Pallas Adam"."""
    used = found.used if found else []
    fused = {"Pallas": attention.KERNEL, "cuDNN": cudnn.KERNEL}
    library = next((name for name, kernel in fused.items() if kernel.name in used), "XLA")
    return f"{library} attention and {'Pallas' if adam.KERNEL.name in used else 'XLA'} Adam"


def lines(found: choices.Choices | None) -> Iterator[str]:
    """Yields a line that lists the kernels in use, and one with the reason for each other."""
    if found is None:
        *others, last = _FLAGS
        yield f"Fused kernels: none. Those for {', '.join(others)} and {last} need an NVIDIA GPU."
        return
    yield f"Fused kernels: {', '.join(found.used) or 'none'}"
    for name, reason in found.reasons.items():
        what = f"part of {name}" if name in found.used else name
        if reason == backend.TURNED_OFF and (flag := (_FLAGS | _OPTIONAL).get(name)):
            reason = f"{reason} by {flag}"
        yield f"Not fused: {what}. The kernel {reason}."
