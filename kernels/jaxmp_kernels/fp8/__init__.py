"""Quantizes matrices to FP8 and multiplies them, with one scale for each matrix.

The recipe is that of Micikevicius et al., 2022, "FP8 Formats for Deep Learning": E4M3 for weights
and activations, and E5M2, with its wider range, for gradients. A scale comes from the matrix's
current values, so there is no state. It is a power of two, so applying it rounds nothing.

- `scaling.py` has the quantized matrix, and chooses its scale.
- `cast.py` has the kernel that writes a matrix in FP8, and its transpose, in one pass.
- `activation.py` has an MLP's activation and its derivative, which run within that pass.
- `matmul.py` has the matmul, which is cuBLASLt's on a GPU and emulated elsewhere.
"""

from jaxmp_kernels.fp8.cast import KERNEL, quantize, quantize_results
from jaxmp_kernels.fp8.matmul import check_device, matmul, unsupported
from jaxmp_kernels.fp8.scaling import E4M3, E5M2, Copies, Quantized, estimate_scale

__all__ = [
    "E4M3",
    "E5M2",
    "KERNEL",
    "Copies",
    "Quantized",
    "check_device",
    "estimate_scale",
    "matmul",
    "quantize",
    "quantize_results",
    "unsupported",
]
