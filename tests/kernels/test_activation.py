"""Checks the MLP's two fused matmuls against float64: in XLA, in the interpreter, and on a GPU."""

import contextlib
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from helpers import as_float64, assert_close, bf16, f16, f32, random_tree
from jaxmp_kernels import interpret_mode
from jaxmp_kernels.activation import Form, matmul_activation, matmul_activation_backward
from jaxmp_kernels.dropout import is_kept

ACTIVATIONS = {
    "gelu-tanh": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "gelu": lambda x: x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2,
    "relu": lambda x: np.maximum(x, 0),
    "silu": lambda x: x * (1 + np.tanh(x / 2)) / 2,
}


class Case(NamedTuple):
    sizes: tuple[int, int, int]
    form: Form
    dtype: object = bf16
    biased: bool = False
    gated: bool = False
    rank: int = 0

    def __str__(self):
        options = [name for name in ("biased", "gated", "rank") if getattr(self, name)]
        return "-".join(map(str, [*self.sizes, *self.form, jnp.dtype(self.dtype), *options]))


ONE_TILE = 256, 128, 128
INTERPRETED = [
    Case((256, 128, 384), Form("gelu-tanh"), biased=True),
    Case(ONE_TILE, Form("gelu", "input", 0.25), f16, gated=True, rank=8),
]
SMALL = [
    Case(ONE_TILE, Form("relu", dropout=0.1)),
    Case(ONE_TILE, Form("silu", "input"), biased=True, gated=True),
    Case(ONE_TILE, Form("gelu-tanh", "input", 0.5), f16),
]
LARGE = [
    Case((8448, 768, 1152), Form("gelu-tanh", dropout=0.1), biased=True),
    Case((2304, 2048, 4224), Form("silu"), f16, biased=True),
    Case((2304, 2048, 4224), Form("silu", "input"), gated=True, rank=80),
    Case((8448, 128, 1152), Form("relu", "input", 0.1), gated=True, biased=True),
]
WAYS = [
    ("xla", INTERPRETED + SMALL, ()),
    ("interpreted", INTERPRETED, ()),
    ("gpu", INTERPRETED + SMALL + LARGE, pytest.mark.gpu),
]


def inputs_of(case):
    rows, outer, inner = case.sizes

    def pair(depth, seed, transpose):
        shape = (inner, depth) if transpose else (depth, inner)
        x = random_tree({"x": (rows, depth)}, case.dtype, seed)["x"]
        return x, random_tree({"w": shape}, case.dtype, seed + 1, 3 * outer**-0.5)["w"]

    depths = [outer, case.rank] if case.rank else [outer]
    forward, backward = ([pair(n, n + 2 * t, t) for n in depths] for t in (0, 1))
    bias = random_tree({"bias": (inner,)}, f32, 2)["bias"].at[0].set(-200)
    factor = random_tree({"factor": (rows, inner)}, case.dtype, 3)["factor"]
    first, second = np.random.default_rng(0).integers(0, 2**32, (2, rows, 1), np.uint32)
    hashed = [first, second, np.arange(inner, dtype=np.uint32)[None] + np.uint32(1000)]
    options = {
        "bias": bias if case.biased else None,
        "factor": factor if case.gated else None,
        "hashed": hashed if case.form.dropout else None,
    }
    return forward, backward, options


def both_passes(form, implementation):
    def run(forward, backward, options):
        y, kept = matmul_activation(forward, form, **options, implementation=implementation)
        grads = matmul_activation_backward(
            backward,
            form,
            kept,
            factor=options["factor"],
            output=form.keeps == "input",
            implementation=implementation,
        )
        return y, kept, grads

    return jax.jit(run)


def assert_rounded(actual, expected, dtype, floor=4e-6):
    """Each element is its float64 value with one rounding, give or take fp32's errors."""
    assert actual.dtype == dtype
    rtol, atol = {bf16: 2**-8, f16: 2**-11}[dtype], floor * np.abs(expected).max()
    np.testing.assert_allclose(as_float64(actual), expected, rtol, atol, equal_nan=False)


@pytest.mark.parametrize(
    ("way", "case"),
    [pytest.param(way, x, marks=marks, id=f"{way}-{x}") for way, xs, marks in WAYS for x in xs],
)
def test_the_output_and_the_gradients(way, case):
    form, dtype, inputs = case.form, case.dtype, inputs_of(case)
    with interpret_mode() if way == "interpreted" else contextlib.nullcontext():
        y, kept, grads = both_passes(form, "xla" if way == "xla" else "pallas")(*inputs)
    hashed = inputs[2].pop("hashed")
    forward, backward, options = as_float64(inputs)
    mask = is_kept(form.dropout, *hashed) if hashed else np.ones(y.shape, bool)
    factor = options["factor"] if case.gated else 1

    def function(x):
        return ACTIVATIONS[form.activation](x) * mask / (1 - form.dropout)

    def slope(x):
        if form.activation == "relu":
            return (function(x) > 0) / (1 - form.dropout)
        return (function(x + 1e-6) - function(x - 1e-6)) / 2e-6

    wide = sum(x @ w for x, w in forward) + (options["bias"] if case.biased else 0)
    assert_rounded(y, function(wide) * factor, dtype)
    grad = sum(x @ w.T for x, w in backward)
    # The backward pass is checked on what it was given, which has been rounded.
    if form.keeps == "input":
        assert_rounded(kept[mask], wide[mask], dtype)
        derivative = slope(as_float64(kept))
        assert_rounded(grads.output, function(as_float64(kept)) * factor, dtype)
    elif form.activation == "relu":
        derivative = slope(as_float64(y))
    else:
        assert_rounded(kept, slope(wide), dtype, floor=2e-5)
        derivative = as_float64(kept)
    assert_rounded(grads.input, grad * derivative * factor, dtype)
    assert_close(grads.bias, (grad * derivative * factor).sum(0), 1e-5)
    if case.gated:
        assert_rounded(grads.factor, grad * function(as_float64(kept)), dtype)
    for result in jax.tree.leaves((y, grads._replace(bias=None))):
        assert not as_float64(result)[~mask].any()


def test_every_option_at_once_lowers_for_cuda():
    case = Case(ONE_TILE, Form("silu", "input", 0.1), biased=True, gated=True, rank=16)
    traced = both_passes(case.form, "pallas").trace(*inputs_of(case))
    assert traced.lower(lowering_platforms=("cuda",)).as_text().count("mosaic_gpu_v2") == 2


def test_what_needs_the_input_refuses_a_form_that_keeps_the_derivative():
    x = jnp.zeros((256, 256), bf16)
    with pytest.raises(ValueError, match='factor needs the activation, so use keeps="input"'):
        matmul_activation([(x, x)], Form("silu"), factor=x)
    with pytest.raises(ValueError, match='computed again with keeps="input"'):
        matmul_activation_backward([(x, x)], Form("silu"), x, output=True)
