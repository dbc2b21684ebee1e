"""Defines what peft's adapters do to a layer, and turns that into our LoRA or IA3."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from jaxmp.parallel.host_weights import LazyWeights, Shapes, Weights, row_chunks
from jaxmp.peft.ia3 import IA3, SCALES_INPUT
from jaxmp.peft.lora import LoRA
from jaxmp.peft.method import Method
from jaxmp.utils.trees import KeyPath


class LowRankChange(NamedTuple):
    """Adds `scale * a @ b` to a weight. DoRA then gives each column the norm `magnitude`."""

    a: np.ndarray
    b: np.ndarray
    scale: float
    magnitude: np.ndarray | None

    def applied(self, name: str, x: np.ndarray) -> np.ndarray:
        """Returns the layer's new "weight" or "bias". As in `merging.py`, sums are in fp64."""
        if name != "weight":
            return x
        new, b = np.empty(x.shape, np.float32), self.scale * self.b.astype(np.float64)
        for rows in row_chunks(x.shape):
            new[rows] = x[rows].astype(np.float64) + self.a[rows].astype(np.float64) @ b
        if self.magnitude is not None:
            new *= self.magnitude.astype(np.float64) / np.sqrt((new**2).sum(0, np.float64))
        return new


class ScaleChange(NamedTuple):
    """Multiplies each feature of a layer's input, or of its output, by one of IA3's `scales`."""

    scales: np.ndarray
    is_of_input: bool

    def applied(self, name: str, x: np.ndarray) -> np.ndarray:
        """Returns the layer's new "weight" or "bias"."""
        if self.is_of_input and name != "weight":
            return x
        scales = self.scales.astype(np.float32)
        return x.astype(np.float32) * (scales[:, None] if self.is_of_input else scales)


type Change = LowRankChange | ScaleChange


def as_method(
    changes: Mapping[KeyPath, Change], shapes: Shapes, rank: int, alpha: float
) -> tuple[Method, Weights] | None:
    """Returns the method and the weights that make `changes`, or None if no method of ours does.

    `shapes` are the base's. `rank` and `alpha` are those of the layers that have none of their own.
    """
    if any(path[0] != "blocks" for path in changes):
        return None
    layers = {path[:-1]: x for path, x in shapes.items() if path[0] == "blocks" and len(x) == 2}
    if scaled := {path: x for path, x in changes.items() if isinstance(x, ScaleChange)}:
        return _as_ia3(scaled, layers)
    low_rank = {path: x for path, x in changes.items() if isinstance(x, LowRankChange)}
    return _as_lora(low_rank, layers, rank, alpha)


def _as_ia3(
    changes: Mapping[KeyPath, ScaleChange], layers: Shapes
) -> tuple[Method, Weights] | None:
    offsets = {
        path: np.zeros(shape[0 if SCALES_INPUT[path[-1]] else 1], np.float32)
        for path, shape in layers.items()
        if path[-1] in SCALES_INPUT
    }
    for path, change in changes.items():
        offset = change.scales.astype(np.float32) - 1
        if SCALES_INPUT.get(path[-1]) == change.is_of_input:
            offsets[path] = offset
        elif offset.any():
            return None
    return IA3(), {(*path, "adapter", "offset"): x for path, x in offsets.items()}


def _as_lora(
    changes: Mapping[KeyPath, LowRankChange], layers: Shapes, rank: int, alpha: float
) -> tuple[Method, Weights] | None:
    """Our LoRA has one rank and one scale. So lower ranks are padded, and B takes up the scale."""
    if any(x.magnitude is not None for x in changes.values()):
        return None
    changes = {path: x for path, x in changes.items() if len(x.b)}
    if not changes:
        return None
    largest = max(len(x.b) for x in changes.values())
    partial = {path[-1] for path in layers.keys() - changes.keys()}
    targets = tuple(".".join(path) if path[-1] in partial else path[-1] for path in changes)
    method = LoRA(largest, alpha * (largest / rank), targets=targets)

    def read(path: KeyPath) -> np.ndarray:
        change = changes[path[:-3]]
        padding = (0, largest - len(change.b))
        if path[-2] == "a":
            return np.pad(change.a.astype(np.float32), ((0, 0), padding))
        factor = change.scale / (method.alpha / method.rank)
        return np.pad(change.b.astype(np.float32) * factor, (padding, (0, 0)))

    paths = ((*path, "adapter", name, "weight") for path in changes for name in "ab")
    return method, LazyWeights(paths, read)
