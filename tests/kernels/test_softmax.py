"""Checks cross entropy's kernels against float64: in XLA, in the interpreter, and on a GPU."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gpus
from helpers import as_float64, bf16, f16, f32, random_tree
from jaxmp_kernels import softmax
from jaxmp_kernels.backend import abstract_mode
from kernel_cases import assert_rounded, call, cases


def make_inputs(shape, vocabulary, dtype):
    """The logits are far from 0, their padding is NaN, and the targets reach both ends."""
    logits = (100 + random_tree({"x": shape}, f32, scale=3)["x"]).astype(dtype)
    targets = jnp.asarray(np.linspace(0, vocabulary - 1, shape[0]), jnp.int32)
    factors = jnp.asarray((np.arange(shape[0]) + 2) % 3 * 1024, f32)
    return logits.at[:, vocabulary:].set(jnp.nan), targets, factors


def assert_float64s(losses, dlogits, inputs, vocabulary, dtype):
    logits, targets, factors = inputs
    expected, at_targets = np.zeros(logits.shape), (np.arange(len(targets)), np.asarray(targets))
    expected[:, :vocabulary] = np.exp(as_float64(logits)[:, :vocabulary] - 100)
    expected /= expected.sum(1, keepdims=True)
    np.testing.assert_allclose(losses, -np.log(expected[at_targets]), atol=2e-5)
    expected[at_targets] -= 1
    assert_rounded(dlogits, expected * as_float64(factors)[:, None], dtype, floor=2e-7)


@pytest.mark.parametrize(
    ("way", "shape", "vocabulary", "dtype"),
    cases(
        [((3, 5256), 5100, bf16), ((2, 128), 128, f32), ((3, 28800), 28700, f32)],
        [
            ((300, 50304), 50257, bf16),
            ((64, 32128), 32100, f16),
            ((9, 114688), 70000, bf16),
            ((300, 128256), 128256, bf16),
            ((100, 151936), 151665, f16),
            ((100, 262144), 262144, bf16),
            ((20, 262152), 262145, f32),
            ((70000, 136), 130, bf16),
        ],
    ),
)
def test_cross_entropy_and_its_dlogits(way, shape, vocabulary, dtype):
    inputs = make_inputs(shape, vocabulary, dtype)
    function = functools.partial(softmax.losses_and_dlogits, vocab_size=vocabulary)
    assert_float64s(*call(way, function, *inputs), inputs, vocabulary, dtype)


@pytest.mark.parametrize(
    ("way", "shape", "vocabulary", "ranks", "dtype"),
    cases(
        [((3, 408), 200, 3, bf16)],  # The last rank holds only padding.
        [((200, 50304), 50257, 8, bf16), ((100, 262144), 262000, 2, f16)],
    ),
)
def test_cross_entropy_over_shards_of_the_vocabulary(way, shape, vocabulary, ranks, dtype):
    def over_shards(logits, targets, factors, **options):
        shards = list(zip(jnp.split(logits, ranks, 1), range(0, shape[1], shape[1] // ranks)))  # noqa: B905
        parts = [
            softmax.softmax_statistics(x, targets - first, vocabulary - first, **options)
            for x, first in shards
        ]
        maximum = jnp.stack([part.maximum for part, _ in parts]).max(0)
        whole = softmax.Statistics(maximum, sum(part.sum_exp_below(maximum) for part, _ in parts))
        dlogits = [
            softmax.dlogits(x, targets - first, factors, vocabulary - first, whole, **options)
            for x, first in shards
        ]
        return whole.losses(sum(logits for _, logits in parts)), jnp.hstack(dlogits)

    inputs = make_inputs(shape, vocabulary, dtype)
    assert_float64s(*call(way, over_shards, *inputs), inputs, vocabulary, dtype)


@pytest.mark.parametrize("on_gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("vocabulary", [1000, 200], ids=["a little padding", "mostly padding"])
def test_xlas_one_pass_for_gpus_without_the_kernel(vocabulary, on_gpu):
    inputs = make_inputs((5, 1024), vocabulary, bf16)
    function = functools.partial(softmax.losses_and_dlogits, vocab_size=vocabulary)
    with abstract_mode():
        traced = jax.jit(functools.partial(function, implementation="xla")).trace(*inputs)
    assert "reduce_max" not in str(traced.jaxpr)
    assert_float64s(*traced.lower().compile()(*inputs), inputs, vocabulary, bf16)


@pytest.mark.parametrize(
    ("columns", "kernels"),
    [(262144, {"cross_entropy"}), (1000008, {"softmax_statistics", "dlogits"})],
)
def test_a_row_is_read_twice_only_if_a_cluster_cannot_hold_it(columns, kernels):
    function = functools.partial(softmax.losses_and_dlogits, vocab_size=columns - 1)
    shapes = map(jax.ShapeDtypeStruct, [(8, columns), (8,), (8,)], [bf16, jnp.int32, f32])
    with gpus.attached("9.0"):
        assert gpus.kernels_in(jax.jit(function).trace(*shapes)) == kernels
