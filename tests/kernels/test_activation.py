"""Checks the MLP's two fused matmuls against float64: in XLA, in the interpreter, and on a GPU."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from helpers import as_float64, assert_close, bf16, f16, f32, random_tree
from jaxmp_kernels.activation import Form, matmul_activation, matmul_activation_backward
from jaxmp_kernels.dropout import is_kept
from kernel_cases import assert_rounded, call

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
    Case((256, 128, 256), Form("gelu", "output", 0.25), gated=True, rank=8),
]
SMALL = [
    Case(ONE_TILE, Form("relu", dropout=0.1)),
    Case(ONE_TILE, Form("silu", "output"), biased=True, gated=True),
    Case(ONE_TILE, Form("gelu-tanh", "inputs", 0.5), f16, gated=True),
    Case(ONE_TILE, Form("gelu", "inputs"), f16),
]
LARGE = [
    Case((8448, 768, 1152), Form("gelu-tanh", dropout=0.1), biased=True),
    Case((2304, 2048, 4224), Form("silu", "inputs"), f16, biased=True, gated=True),
    Case((2304, 2048, 4224), Form("silu", "output"), gated=True, rank=80),
    Case((8448, 128, 1152), Form("relu", "output", 0.1), gated=True, biased=True),
]
WAYS = [
    ("xla", INTERPRETED + SMALL, ()),
    ("interpreted", INTERPRETED, ()),
    ("gpu", INTERPRETED + SMALL + LARGE, pytest.mark.gpu),
]


def inputs_of(case):
    rows, outer, inner = case.sizes
    count, depths = 1 + case.gated, [outer, case.rank] if case.rank else [outer]

    def term(depth, weight_shape, count, seed):
        x = random_tree({"x": (rows, depth)}, case.dtype, seed)["x"]
        shapes = dict.fromkeys("ab"[:count], weight_shape)
        return x, *random_tree(shapes, case.dtype, seed + 1, 3 * outer**-0.5).values()

    # The first column of the activation's input is exactly 0, and with biases the next is -200.
    forward = [term(n, (n, inner), count, 0) for n in depths]
    forward = [(x, first.at[:, 0].set(0), *rest) for x, first, *rest in forward]
    biases = list(random_tree(dict.fromkeys("ab"[:count], (inner,)), f32, 2).values())
    biases[0] = biases[0].at[:2].set(np.float32([0, -200]))
    first, second = np.random.default_rng(0).integers(0, 2**32, (2, rows, 1), np.uint32)
    hashed = [first, second, np.arange(inner, dtype=np.uint32)[None] + np.uint32(1000)]
    backward = [term(n, (inner, n), 1, 3) for n in depths]
    return forward, backward, biases * case.biased, hashed if case.form.dropout else None


def both_passes(form, forward, backward, biases, hashed, **options):
    y, kept = matmul_activation(forward, form, biases=biases, hashed=hashed, **options)
    output = form.keeps == "inputs"
    return y, kept, matmul_activation_backward(backward, form, kept, output=output, **options)


@pytest.mark.parametrize(
    ("way", "case"),
    [pytest.param(way, x, marks=marks, id=f"{way}-{x}") for way, xs, marks in WAYS for x in xs],
)
def test_the_output_and_the_gradients(way, case):
    form, (*arrays, hashed) = case.form, inputs_of(case)
    y, kept, grads = call(way, functools.partial(both_passes, form), *arrays, hashed)
    forward, backward, biases = as_float64(arrays)
    mask = is_kept(form.dropout, *hashed) if hashed else np.ones(y.shape, bool)
    check = functools.partial(assert_rounded, dtype=case.dtype, floor=4e-6)

    def function(x):
        return ACTIVATIONS[form.activation](x) * mask / (1 - form.dropout)

    def slope(x):
        if form.activation == "relu":
            return (function(x) > 0) / (1 - form.dropout)
        return (function(x + 1e-6) - function(x - 1e-6)) / 2e-6

    def projection(n):
        return sum(term[0] @ term[n + 1] for term in forward) + (biases[n] if biases else 0)

    wide, factor = projection(0), projection(1) if case.gated else 1
    check(y, function(wide) * factor)
    grad, rounded = sum(x @ w.T for x, w in backward), as_float64(kept[0])
    # The backward pass is checked on what it was given, which has been rounded.
    if form.keeps != "derivative":
        check(kept[0][mask], wide[mask])
        derivative = slope(rounded)
    elif form.activation == "relu":
        derivative = slope(rounded)
    else:
        check(kept[0], slope(wide), floor=2e-5)
        derivative = rounded
    if case.gated:
        check(grads.factor, grad * function(rounded))
    if form.keeps == "output":
        # This is checked on the true input and factor, so three roundings lie in between.
        exact = grad * slope(wide) * factor
        for part in (np.s_[:], np.s_[:, 0]):
            error = np.linalg.norm(as_float64(grads.input)[part] - exact[part])
            assert error <= 2**-8 * np.linalg.norm(exact[part])
        assert_close(grads.bias, exact.sum(0), 2**-7)
    else:
        if case.gated:
            check(kept[1], factor)
            factor = as_float64(kept[1])
        check(grads.input, grad * derivative * factor)
        assert_close(grads.bias, (grad * derivative * factor).sum(0), 1e-5)
    if form.keeps == "inputs":
        check(grads.output, function(rounded) * factor)
    for result in jax.tree.leaves((y, grads._replace(bias=None))):
        assert not as_float64(result)[~mask].any()


def test_every_option_at_once_lowers_for_cuda():
    case = Case(ONE_TILE, Form("silu", "output", 0.1), biased=True, gated=True, rank=16)
    function = functools.partial(both_passes, case.form, implementation="pallas")
    lowered = jax.jit(function).trace(*inputs_of(case)).lower(lowering_platforms=("cuda",))
    assert lowered.as_text().count("mosaic_gpu_v2") == 2


def test_a_form_that_keeps_too_little_is_refused():
    x = jnp.zeros((256, 256), f16)
    with pytest.raises(ValueError, match="with a gate cannot keep its derivative"):
        matmul_activation([(x, x, x)], Form("silu"))
    with pytest.raises(ValueError, match=r'cannot keep its output in float16.* Use keeps="inputs"'):
        matmul_activation([(x, x, x)], Form("silu", "output"))
    with pytest.raises(ValueError, match='computed again with keeps="inputs"'):
        matmul_activation_backward([(x, x)], Form("silu"), [x], output=True)
