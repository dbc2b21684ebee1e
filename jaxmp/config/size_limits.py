"""Refuses a model or a batch that is too large for XLA, however much memory there is.

Token ids, positions and other indices are int32, and XLA counts an array's bytes in an int64.
"""

import math

from jaxmp.models.config import ModelConfig
from jaxmp.utils.ranges import INT32_MAX, Range

MOST_DEVICES = 2**20
# This leaves room in an int64 for four bytes per element, and for sums over several arrays.
_MOST_ELEMENTS = 2**56


def check_arrays(model: ModelConfig, global_batch: int, tensor: int) -> None:
    """Checks the array sizes that follow from several settings, each of which is in range."""
    unit, length = math.lcm(model.pad_vocab_to, tensor), max(model.lengths)
    widths = {
        "--model.vocab-size, padded by --model.pad-vocab-to,": -(-model.vocab_size // unit) * unit,
        "The MLP's width (--model.mlp-hidden or --model.mlp-ratio)": model.mlp_width,
        "3 x --model.heads x the head size": 3 * model.heads * model.head_width,
        "--model.hidden": model.hidden,
    }
    tokens = global_batch * length
    for name, size in (widths | {"--global-batch x the sequence length": tokens}).items():
        Range(limit=INT32_MAX).check(name, size)
    widest, elements = max(widths, key=widths.__getitem__), Range(limit=_MOST_ELEMENTS)
    elements.check(f"{widest} x the tokens per step", widths[widest] * tokens)
    elements.check("The number of attention scores per step", tokens * model.heads * length)
