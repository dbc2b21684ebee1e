"""Runs a quick subset of benchmarks/all_bit_patterns.py, and shows that its checks can fail."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.lax import bitcast_convert_type as view

import jaxmp
from all_bit_patterns import CHUNK, IMPLEMENTATIONS, as_inputs, sweep
from helpers import bf16, f32
from jaxmp_kernels import interpret_mode

UPPER = np.uint32([0, 1, 0x7F, 0x80, 0x3F80, 0x3F81, 0x7F7F, 0x7F80, 0x7F81, 0x7FC0, 0x7FFF])
LOWER = np.uint32([0, 1, 0x4000, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
EDGES = np.resize(np.concatenate([UPPER, UPPER | 0x8000])[:, None] << 16 | LOWER, 256)


def wrong_classes(split, join):
    totals = sweep(split, join, [EDGES, EDGES])
    for classes in totals.values():
        assert all(row["patterns"] for row in classes.values())
        assert sum(row["patterns"] for row in classes.values()) == 2 * EDGES.size
    return {
        check: {name for name, row in classes.items() if row["mismatches"]}
        for check, classes in totals.items()
    }


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
def test_every_class_is_right(implementation):
    with interpret_mode():
        assert not any(wrong_classes(*IMPLEMENTATIONS[implementation]).values())


def test_a_cast_and_the_bare_formulas_are_caught():
    def cast(x):
        return x.astype(bf16), jaxmp.split(x).remainder

    def bare_split(x):
        bits = view(x, jnp.uint32)
        return view(((bits + 0x8000) >> 16).astype(jnp.uint16), bf16), bits.astype(jnp.int16)

    def bare_join(high, remainder):
        return view((view(high, jnp.int16).astype(jnp.int32) << 16) + remainder, f32)

    wrong = wrong_classes(cast, jaxmp.join)
    assert "tie" in wrong["split"] & wrong["join of split"]
    wrong = wrong_classes(bare_split, bare_join)
    assert wrong["split"] == {"nan"}
    assert wrong["join of any pair"] == {"stale remainder of zero", "stale remainder of infinity"}


def test_a_full_chunk_lowers_for_cuda():
    x, pair = jax.eval_shape(as_inputs, jax.ShapeDtypeStruct((CHUNK,), jnp.uint32))
    for function, arguments in zip(IMPLEMENTATIONS["pallas"], ([x], pair), strict=True):
        lowered = jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",))
        assert lowered.as_text().count("custom_call @mosaic_gpu") == 1
