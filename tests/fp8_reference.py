"""Rounds to FP8 in NumPy's float64, with none of jaxmp's code."""

import ml_dtypes
import numpy as np

from helpers import as_float64

E4M3, E5M2 = np.dtype(ml_dtypes.float8_e4m3fn), np.dtype(ml_dtypes.float8_e5m2)
LARGEST = {E4M3: 448.0, E5M2: 57344.0}


def least_scale(x, dtype):
    return 2.0 ** np.ceil(np.log2((np.abs(as_float64(x)).max() or 1.0) / LARGEST[dtype]))


def rounded(x, dtype, scale=None):
    scale = least_scale(x, dtype) if scale is None else float(scale)
    return (as_float64(x) / scale).astype(dtype).astype("f8") * scale


def relative_error(actual, expected):
    actual, expected = as_float64(actual), as_float64(expected)
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)
