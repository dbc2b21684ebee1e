import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmp
from helpers import f16


def scales(setting, pattern):
    """Returns the scale after each step. The state passes through the host, as in a checkpoint."""
    tx, params = jaxmp.adamw(0.1, loss_scale=setting), jnp.ones(1, f16)
    state, step, found = tx.init(params), jax.jit(tx.step), []
    for mark in pattern:
        params, state = jax.device_get(step(f16([np.inf if mark == "x" else 1]), state, params))
        found.append(float(jaxmp.stats(state).loss_scale))
    assert jaxmp.stats(state).skipped == pattern.count("x")
    return found


def test_hysteresis_counts_consecutive_overflows():
    setting = jaxmp.DynamicLossScale(16, window=4, hysteresis=2)
    assert scales(setting, "x.xx....") == [16, 16, 16, 8, 8, 8, 8, 16]


def test_the_scale_stops_at_its_floor_and_stays_finite():
    assert scales(jaxmp.DynamicLossScale(16, floor=4), "xxxxx") == [16, 8, 4, 4, 4]
    assert scales(jaxmp.DynamicLossScale(2.0**63, window=1), "...") == [2.0**64] * 3


def test_the_default_starts_at_2_to_the_16():
    assert scales("dynamic", ".") == [65536]


def test_a_static_scale_skips_and_stays():
    assert scales(128.0, "xxx.") == [128] * 4


@pytest.mark.parametrize(
    "options",
    [
        {"floor": 0},
        {"initial": 0.5},
        {"initial": 2.0**65},
        {"window": 0},
        {"window": None},
        {"hysteresis": 1.5},
        {"factor": 1},
        {"factor": np.inf},
    ],
)
def test_bad_settings_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        jaxmp.DynamicLossScale(**options)
