"""Merges the weights of LoRA or IA3 into those of their base."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx

from jaxmp import nn
from jaxmp.parallel.host_weights import LazyWeights, Weights
from jaxmp.peft.flax_lora import FlaxLinear, LowRankDot
from jaxmp.peft.method import Arrays, LinearMethod, Method, by_adapted_layer, named, unmergeable
from jaxmp.peft.ptuning import PTuning
from jaxmp.utils import trees
from jaxmp.utils.trees import KeyPath


def merged_weights(methods: Sequence[Method], weights: Weights) -> Weights:
    """Returns the weights of a model without adapters that computes the same function.

    A layer is merged, into fp32, when one of its weights is read.
    """
    check_mergeable(methods)
    if not methods:
        return weights
    [method] = methods
    assert isinstance(method, LinearMethod)
    adapters = by_adapted_layer({path: path for path in weights})

    @functools.lru_cache(maxsize=1)  # A layer's bias and weight are read in turn.
    def merged_layer(path: KeyPath) -> dict[str, Any]:
        layer = {key: weights[*path, key] for key in ("weight", "bias") if (*path, key) in weights}
        adapter = {name: weights[where] for name, where in adapters[path].items()}
        return layer | _merged(method, path[-1], layer, adapter)

    def read(path: KeyPath) -> np.ndarray:
        return merged_layer(path[:-1])[path[-1]] if path[:-1] in adapters else weights[path]

    return LazyWeights((path for path in weights if "adapter" not in path), read)


def check_mergeable(methods: Sequence[Method]) -> None:
    if others := unmergeable(methods):
        fix = "Use it as it is, with jaxmp.load_pretrained or `jaxmp generate`"
        if named(methods) == PTuning.kind:
            fix += ", or export it as an adapter for peft"
        raise ValueError(f"A plain model's weights cannot hold {named(others)}. {fix}.")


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
