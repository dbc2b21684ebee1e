"""Checks how the kernel mode's entry points nest, and what each makes `dispatch` choose."""

import contextlib

import jax
import jax.numpy as jnp
import pytest

from jaxmp import Policy, adamw, nn
from jaxmp_kernels import backend, choices, interpret_mode


def traced_choices(implementation=None):
    """Returns the kernels that a norm and an Adam step use, and the reasons against the others."""
    norm, x = nn.LayerNorm(128, policy=Policy()), jnp.ones((8, 128))
    tx = adamw(0.1, implementation=implementation)
    with choices.recording() as found:
        jax.eval_shape(lambda x: tx.step(norm(x), tx.init(x), x), x)
    return set(found.used), found.reasons


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
@pytest.mark.parametrize("mode", [backend.abstract_mode, interpret_mode])
def test_use_kernels_turns_off_only_the_layers_inside_or_outside_another_mode(mode, order):
    contexts = [mode(), nn.use_kernels(False)]  # Each is made before the other is entered.
    with contextlib.ExitStack() as stack:
        for number in order:
            stack.enter_context(contexts[number])
        assert traced_choices("pallas") == ({"Adam"}, {"norms": "is turned off"})
        with nn.use_kernels(True):
            assert traced_choices("pallas") == ({"norms", "Adam"}, {})
    assert backend.mode() == backend.Mode()


def test_the_interpreter_runs_the_layers_kernels_by_default_but_not_adams():
    with jax.default_device(jax.devices("cpu")[0]):
        assert traced_choices()[0] == set()
        with interpret_mode():
            assert traced_choices()[0] == {"norms"}
        with backend.abstract_mode():
            assert traced_choices()[0] == {"norms", "Adam"}


def test_a_context_can_be_entered_again_and_no_trace_outlives_its_mode():
    is_on, turned_off = jax.jit(lambda: backend.mode().layer_kernels), nn.use_kernels(False)
    for _ in range(2):
        assert is_on()
        with turned_off:
            assert not is_on()
