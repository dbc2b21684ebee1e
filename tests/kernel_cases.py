"""Runs one test over a kernel's XLA reference, the kernel in the interpreter, and on a GPU."""

import contextlib
import functools

import jax
import numpy as np
import pytest

from helpers import as_float64, bf16, f16, f32
from jaxmp_kernels import interpret_mode

ROUNDING = {bf16: 2**-8, f16: 2**-11, f32: 2e-6}
gpu = pytest.mark.gpu


def cases(cheap, large):
    """Runs every case on a GPU, and only the `cheap` ones in XLA and in the interpreter."""
    ways = [("xla", cheap, ()), ("interpreted", cheap, ()), ("gpu", cheap + large, gpu)]
    return [pytest.param(way, *case, marks=marks) for way, some, marks in ways for case in some]


def call(way, function, *arrays):
    with interpret_mode() if way == "interpreted" else contextlib.nullcontext():
        implementation = "xla" if way == "xla" else "pallas"
        return jax.jit(functools.partial(function, implementation=implementation))(*arrays)


def assert_rounded(actual, expected, dtype, floor=1e-6):
    """Each element is its float64 value with one rounding, give or take fp32's errors."""
    assert actual.dtype == dtype
    largest = np.abs(expected).max()
    np.testing.assert_allclose(
        as_float64(actual), expected, rtol=ROUNDING[dtype], atol=floor * largest, equal_nan=False
    )
