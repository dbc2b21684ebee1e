"""Refuses a GPU that has no FP8, and says which of a run's layers multiply in FP8."""

import collections
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

from flax import nnx
from jax.sharding import Mesh

from jaxmp.mesh import TENSOR, tracing_on
from jaxmp.nn.fp8_matmuls import StaysWideWarning
from jaxmp.nn.linear import asks_for_fp8
from jaxmp.policy import Policy
from jaxmp_kernels import backend, fp8


def check_gpus(policy: Policy, mesh: Mesh) -> None:
    if policy.matmul == "fp8":
        with tracing_on(mesh):
            fp8.check_device()


def without_layer_warnings() -> AbstractContextManager[Any]:
    """Silences the layers that stay in bf16, because `lines` names them."""
    return warnings.catch_warnings(action="ignore", category=StaysWideWarning)


def lines(model: nnx.Module, mesh: Mesh) -> Iterator[str]:
    """Yields a line that counts the layers in FP8, and one for each shape that stays in bf16."""
    by_reason = collections.defaultdict(list)
    for path, layer in nnx.iter_graph(model):
        if asks_for_fp8(layer):
            shape = list(layer.weight.shape)
            if (dim := layer.weight.tensor_dim) is not None:
                shape[dim] //= mesh.shape[TENSOR]
            by_reason[fp8.unsupported(tuple(shape))].append(".".join(map(str, path)))
    if not (total := sum(map(len, by_reason.values()))):
        return
    with tracing_on(mesh):
        is_emulated = backend.target().capability is None
    if used := len(by_reason.pop(None, ())):
        how = "emulated, which is slower than bf16" if is_emulated else "on tensor cores"
        yield f"FP8: {used} of the blocks' {total} linear layers, {how}"
    else:
        yield f"FP8: none of the blocks' {total} linear layers, so this run is in bf16-O2"
    for reason, (first, *others) in by_reason.items():
        layers = f"{first} and {len(others)} more stay" if others else f"{first} stays"
        yield f"Note: {layers} in bf16, since FP8 {reason}."
