"""torch.compile with its default backend, but able to compile a model without running it.

A peer compiles while another has its turn on the GPU, and has no room for activations then.
"""

import contextlib
import functools

import torch
import torch._functorch.config
import torch._inductor
from torch._inductor.async_compile import shutdown_compile_workers

_is_running = True


def _inductor(graph, inputs):
    results = [node.meta["example_value"] for node in graph.graph.output_node().args[0]]
    kinds = [(x.shape, x.stride(), x.dtype, x.device, x.requires_grad) for x in results]
    program = torch._inductor.compile(graph, inputs)

    def zeros(shape, stride, dtype, device, requires_grad):
        x = torch.empty_strided(shape, stride, dtype=dtype, device=device)
        x.untyped_storage().fill_(0)
        return x.requires_grad_(requires_grad)

    return lambda *args: program(*args) if _is_running else [zeros(*kind) for kind in kinds]


OPTIONS = {"backend": _inductor, "dynamic": False, "fullgraph": True}
compiled = functools.partial(torch.compile, **OPTIONS)


@contextlib.contextmanager
def without_running():
    """Within it, a compiled function compiles its forward and backward pass, and returns zeros."""
    global _is_running
    _is_running = False
    try:
        with torch._functorch.config.patch(force_non_lazy_backward_lowering=True):
            yield
    finally:
        _is_running = True
        shutdown_compile_workers()
