"""Refuses a model or a batch that is too large for XLA, however much memory there is.

Token ids, positions and other indices are int32, and XLA counts an array's bytes in an int64.
"""

import math
from collections.abc import Mapping

from jaxmp.models.config import ModelConfig

INT32_MAX = 2**31 - 1
MOST_DEVICES = 2**20
_MOST_ELEMENTS = 2**56
"""This leaves room in an int64 for four bytes an element, and for sums over several arrays."""


def check_arrays(model: ModelConfig, global_batch: int, tensor: int) -> None:
    """Checks the sizes that follow from several settings, each of which is in range."""
    unit, length = math.lcm(model.pad_vocab_to, tensor), max(model.lengths)
    widths = {
        "--model.vocab-size, padded by --model.pad-vocab-to,": -(-model.vocab_size // unit) * unit,
        "The MLP's width (--model.mlp-hidden or --model.mlp-ratio)": model.mlp_width,
        "3 x --model.heads x the head size": 3 * model.heads * model.head_width,
        "--model.hidden": model.hidden,
    }
    tokens = global_batch * length
    _check(widths | {"--global-batch x the sequence length": tokens}, INT32_MAX, "an int32 holds")
    widest = max(widths, key=widths.__getitem__)
    arrays = {
        f"{widest} x the tokens of a step": widths[widest] * tokens,
        "The number of attention scores in a step": tokens * model.heads * length,
    }
    _check(arrays, _MOST_ELEMENTS, "an array has")


def _check(sizes: Mapping[str, int], most: int, holder: str) -> None:
    for name, size in sizes.items():
        if size > most:
            raise ValueError(f"{name} is {size:,}, but {holder} at most {most:,}. Make it smaller.")
