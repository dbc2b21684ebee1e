"""Counts a step's model FLOPs, from which model FLOPs utilisation (MFU) follows.

Model FLOPs are those of the matmuls that the forward and backward passes need, whatever the mesh,
the kernels and recomputation add (Chowdhery et al., 2022, "PaLM", appendix B). A multiply-add is
two FLOPs, and a matmul's backward pass is one more matmul for each operand that needs a gradient.
The count is read from the model's layers, so a new family needs no formula of its own.
"""

import collections
import functools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from jaxmp import nn
from jaxmp.models.base import LanguageModel
from jaxmp.nn.attention import window_of
from jaxmp.parallel.weight import Frozen
from jaxmp.policy import is_frozen

# These are dense TFLOP/s by the name that CUDA reports, summing in fp32. jaxmp never uses TF32.
_H100_SXM = {"bfloat16": 989.4, "float16": 989.4, "float32": 66.9}
_H100_NVL = {"bfloat16": 835.5, "float16": 835.5, "float32": 60.0}
_A100 = {"bfloat16": 312.0, "float16": 312.0, "float32": 19.5}
_PEAKS = {
    "NVIDIA B200": {"bfloat16": 2250.0, "float16": 2250.0},
    "NVIDIA H200": _H100_SXM,
    "NVIDIA H200 NVL": _H100_NVL,
    "NVIDIA H100 80GB HBM3": _H100_SXM,
    "NVIDIA H100 NVL": _H100_NVL,
    "NVIDIA H100 PCIe": {"bfloat16": 756.0, "float16": 756.0, "float32": 51.2},
    "NVIDIA A100-SXM4-40GB": _A100,
    "NVIDIA A100-SXM4-80GB": _A100,
    "NVIDIA A100-PCIE-40GB": _A100,
    "NVIDIA A100 80GB PCIe": _A100,
    "NVIDIA L40S": {"bfloat16": 362.0, "float16": 362.0, "float32": 91.6},
    "NVIDIA L4": {"bfloat16": 121.0, "float16": 121.0, "float32": 30.3},
    "NVIDIA GeForce RTX 4090": {"bfloat16": 165.2, "float16": 165.2, "float32": 82.6},
}


def peak_flops(device_kind: str, dtype: DTypeLike) -> float | None:
    """Returns a device's published dense FLOP/s for matmuls in `dtype`, or None if unknown."""
    peak = _PEAKS.get(device_kind, {}).get(np.dtype(dtype).name)
    return None if peak is None else peak * 1e12


class ModelFlops:
    """Counts the FLOPs of training a model, which may be abstract, on one sample.

    If another head takes the LM head's place, as a classifier's does, only the blocks count.
    """

    def __init__(self, trained: nnx.Module) -> None:
        *_, model = (x for _, x in nnx.iter_graph(trained) if isinstance(x, LanguageModel))
        head = model.tokens if model.output is None else model.output
        # The rows that pad the vocabulary are no part of the model.
        has_lm_head = model is trained and not model.config.head_modules
        weights = head.size * head.weight.shape[1] if has_lm_head else 0
        self._per_target = _per_weight(head.weight) * weights
        self._model, self._virtual_tokens = model, model.virtual_tokens
        self._blocks_at = functools.cache(functools.partial(_Blocks, model))

    def lengths(self, batch: Mapping[str, Any]) -> tuple[int, ...]:
        """Returns the lengths of the batch's sequences, which may be below the model's own."""
        if not batch.keys() >= set(self._model.INPUTS):
            return self._model.config.lengths
        first, *others = (batch[name].shape[1] for name in self._model.INPUTS)
        return first + self._virtual_tokens, *others

    def per_sample(self, batch: Mapping[str, Any]) -> float:
        """Returns the mean over `batch`, of which it reads the shapes and any segments."""
        blocks = self._blocks_at(self.lengths(batch))
        total = blocks.fixed + (self._per_target and self._per_target * batch["targets"].shape[1])
        for (length, causal, window), flops in blocks.per_pair.items():
            keys = np.arange(1, length + 1) if causal else np.full(length, length)
            if causal and "segment_ids" in batch:
                keys = _keys_in_documents(batch["segment_ids"], self._virtual_tokens)
            total += flops * np.minimum(keys, window or length).sum(-1).mean()
        return float(total)

    def attended_share(self, document: int | None = None) -> float:
        """Returns the share of all pairs of a query and a key that self-attention does not mask.

        `document` is the length of the packed documents, if a sequence has several.
        """
        attended = pairs = 0.0
        for key, flops in self._blocks_at(self._model.config.lengths).per_pair.items():
            length, causal, window = key
            keys = np.arange(length) % (document or length) + 1 if causal else [length] * length
            attended += flops * np.minimum(keys, window or length).sum()
            pairs += flops * length**2
        return attended / pairs if pairs else 1


class _Blocks:
    """Counts the FLOPs of a model's blocks, for sequences of the given `lengths`."""

    def __init__(self, model: LanguageModel, lengths: tuple[int, ...]) -> None:
        self.fixed = 0
        # This has the FLOPs for each pair of a query and a key, by length, causality and window.
        self.per_pair = collections.Counter[tuple[int, bool, int | None]]()
        source, target = lengths[0], lengths[-1]
        for number, block in enumerate(model.blocks):
            self._add_block(block, source if number < model.encoder_blocks else target, source)

    def _add_block(self, block: nnx.Module, length: int, source: int) -> None:
        self.fixed += length * _per_token(block)
        for _, layer in nnx.iter_graph(block):
            if not isinstance(layer, nn.SelfAttention | nn.CrossAttention):
                continue
            # The scores and the weighted sum are two matmuls, with a gradient for both operands.
            per_pair = 12 * layer.heads * layer.head_size
            if isinstance(layer, nn.SelfAttention):
                window = window_of(layer)
                self.per_pair[length, layer.causal, window] += per_pair
            else:  # The key and value projections run on the source's tokens instead.
                projections = _per_token(layer.key) + _per_token(layer.value)
                self.fixed += per_pair * length * source + (source - length) * projections


def _per_token(module: nnx.Module) -> int:
    """Returns the FLOPs of multiplying one token by each of the module's matrices."""
    weights = nnx.to_flat_state(nnx.state(module, (nnx.Param, Frozen))).leaves
    return sum(_per_weight(x) * math.prod(x.shape) for x in weights if len(x.shape) > 1)


def _per_weight(weight: nnx.Variable[Any]) -> int:
    return 4 if is_frozen(weight) else 6


def _keys_in_documents(segment_ids: np.ndarray, virtual_tokens: int) -> np.ndarray:
    """Returns how many keys each query sees: the virtual tokens, and its document up to itself."""
    rows, length = segment_ids.shape
    is_first = np.diff(segment_ids, prepend=segment_ids[:, :1]) != 0
    starts = np.maximum.accumulate(np.where(is_first, np.arange(length), 0), axis=1)
    before = np.concatenate([np.zeros((rows, virtual_tokens), int), starts], axis=1)
    return np.arange(1, virtual_tokens + length + 1) - before
