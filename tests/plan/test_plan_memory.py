"""The liveness analysis, on small programs whose peaks can be counted by hand."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from jaxmp.plan import ir, memory
from jaxmp_kernels.backend import stand_in

SQUARE = jax.ShapeDtypeStruct((64, 64), jnp.float32)


def chain(x):
    return x @ x @ x @ x @ x


def kept(x):
    """Three matmuls' results stay live while a fourth and a fifth are computed."""
    a = x @ x
    b = a @ x
    c = b @ x
    return c @ x @ c @ b @ a


def fused(x):
    return jnp.exp(jnp.sin(x) * 2).sum()


def dead_and_repeated(x):
    kept(x)
    return (x @ x) @ (x @ x)


def looped(x):
    return lax.scan(lambda x, _: (kept(x), None), x, length=9)[0]


def beside_a_loop(x):
    """Nothing orders the two, so `a` and `b` may wait while the loop runs."""
    total = looped(x)
    a = x @ x
    b = a @ x
    return total @ b @ a


def after_a_loop(x):
    total, x = lax.optimization_barrier((looped(x), x))
    a = x @ x
    b = a @ x
    return total @ b @ a


@pytest.mark.parametrize(
    ("function", "arrays"),
    [
        (chain, 2),
        (kept, 5),
        (jax.jit(jax.checkpoint(kept)), 5),
        (fused, 0),
        (dead_and_repeated, 2),
        (lambda x: stand_in(kept, x), 1),
        (looped, 1 + 5),
        (beside_a_loop, 2 + 1 + 5),
        (after_a_loop, 1 + 5),
    ],
)
def test_the_peak_is_the_arrays_that_are_live_at_once(function, arrays):
    traced = ir.read(jax.make_jaxpr(function)(SQUARE))
    assert memory.peak(traced) == pytest.approx(arrays * 4 * SQUARE.size, abs=16)
