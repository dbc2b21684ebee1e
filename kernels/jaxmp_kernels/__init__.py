"""Holds Pallas Mosaic GPU kernels, each beside its XLA reference. They know only arrays."""

from jaxmp_kernels.accumulate import accumulate
from jaxmp_kernels.adam import AdamLeaf, AdamRule, AdamScalars, adam_step
from jaxmp_kernels.backend import Implementation, interpret_mode
from jaxmp_kernels.gradient_norm import sum_squares
from jaxmp_kernels.remainder import SplitArray, join, split
from jaxmp_kernels.scaled import ScaledArray

__all__ = [
    "AdamLeaf",
    "AdamRule",
    "AdamScalars",
    "Implementation",
    "ScaledArray",
    "SplitArray",
    "accumulate",
    "adam_step",
    "interpret_mode",
    "join",
    "split",
    "sum_squares",
]
