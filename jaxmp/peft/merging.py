"""Merges the weights of LoRA or IA3 into those of their base."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx

from jaxmp import nn
from jaxmp.peft.flax_lora import FlaxLinear, LowRankDot
from jaxmp.peft.method import Arrays, LinearMethod, Method, by_adapted_layer, named, unmergeable
from jaxmp.peft.ptuning import PTuning
from jaxmp.utils import trees
from jaxmp.utils.trees import KeyPath


def merged_weights(methods: Sequence[Method], weights: Arrays) -> Arrays:
    """Returns the weights of a model without adapters that computes the same function."""
    check_mergeable(methods)
    for method in methods:
        assert isinstance(method, LinearMethod)
        base = {path: x for path, x in weights.items() if "adapter" not in path}
        weights = base | changed_weights(method, weights)
    return weights


def check_mergeable(methods: Sequence[Method]) -> None:
    if others := unmergeable(methods):
        fix = "Use the run as it is, with jaxmp.load_pretrained or `jaxmp generate`"
        if named(methods) == PTuning.kind:
            fix += ", or export it as an adapter for peft"
        raise ValueError(f"A plain model's weights cannot hold {named(others)}. {fix}.")


def changed_weights(method: LinearMethod, weights: Arrays) -> dict[KeyPath, Any]:
    """Returns the new fp32 values of those base weights that an adapter changes."""
    changed: dict[KeyPath, Any] = {}
    for path, adapter in by_adapted_layer(weights).items():
        layer = {key: weights[*path, key] for key in ("weight", "bias") if (*path, key) in weights}
        new = _merged(method, path[-1], layer, adapter)
        changed |= {(*path, key): x for key, x in new.items()}
    return changed


def merge_layer(method: LinearMethod, name: str, layer: nn.Linear | FlaxLinear) -> None:
    """Moves the adapter of the layer called `name`, if it has one, into its weights."""
    if not isinstance(layer, nn.Linear):
        if isinstance(layer.dot_general, LowRankDot):
            layer.dot_general.merge_into(layer)
    elif layer.adapter is not None:
        held = {key: x for key in ("weight", "bias") if (x := getattr(layer, key)) is not None}
        adapter = trees.by_path(nnx.state(layer.adapter))
        for key, x in _merged(method, name, trees.bare(held), adapter).items():
            setattr(layer, key, held[key].replace(x.astype(held[key].dtype)))
        layer.adapter = nnx.data(None)


def _merged(
    method: LinearMethod, name: str, layer: dict[str, Any], adapter: Arrays
) -> dict[str, Any]:
    with jax.default_matmul_precision("highest"):
        new = method.merged(name, *jax.tree.map(_widened, (layer, adapter)))
    return {key: x.astype(np.float32) for key, x in new.items()}


def _widened(x: Any) -> Any:
    """Uses fp64 on the host, so that a merged base's fingerprint does not depend on the BLAS."""
    return x.astype(np.float64 if isinstance(x, np.ndarray) else np.float32)
